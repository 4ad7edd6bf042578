import asyncio
import logging

import pytest

from callgate_gateway.cli import main
from tests.support.commands import Ran


@pytest.fixture
def callgate(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder. It gets a thread, so that the test's own gateway can answer it."""
    for name in ("CALLGATE_URL", "CALLGATE_KEY", "ANALYST_KEY", "ADMIN_KEY", "SALES_URL", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])

    def run(arguments):
        capsys.readouterr()  # Drops what the test's own gateway has logged.
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return Ran(ended.value.code, *capsys.readouterr())

    return lambda *arguments: asyncio.to_thread(run, arguments)
