import signal
import socket
from contextlib import closing

import apsw
import httpx
import pytest

from callgate_gateway.cli import main
from tests.support.commands import Ran, process, read_until
from tests.support.gateway import NO_TLS, bearer, tool, write_deployment


@pytest.fixture
def refused(callgate, capsys):
    """`serve` sets signal handlers, so it needs the main thread."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["serve", *arguments])
        return Ran(ended.value.code, *capsys.readouterr())

    return run


def test_serve_holds_its_folder_until_sigterm_ends_it_cleanly(tmp_path, refused):
    config = write_deployment(tmp_path, rules=[])
    with process("serve", "-c", config) as server:
        url = read_until(server.stderr, "Serving on").split()[-1]
        assert httpx.get(f"{url}/v1/tools", headers=bearer("alice"), verify=NO_TLS).json() == {"tools": []}
        assert refused().failed_with("another gateway is using")
        server.send_signal(signal.SIGTERM)
        assert server.wait() == 0 and "Traceback" not in server.stderr.read()


def test_serve_prints_every_error_and_does_not_start(tmp_path, refused):
    write_deployment(tmp_path, tools=[tool("a"), tool("b")])
    ran = refused()
    assert ran.status == 1 and ran.err.count('no upstream is named "api"') == 2
    assert not (tmp_path / ".callgate").exists()


def test_a_bad_or_taken_address_is_one_line_of_error(tmp_path, refused):
    write_deployment(tmp_path, rules=[])
    assert refused("--listen", "localhost").failed_with("should be a host and a port")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert refused("--listen", address).failed_with(f"cannot listen on {address}: Address already in use")


def test_state_from_a_later_version_is_one_line_of_error(tmp_path, refused):
    write_deployment(tmp_path, rules=[])
    (tmp_path / ".callgate").mkdir()
    with closing(apsw.Connection(str(tmp_path / ".callgate/audit.db"))) as database:
        database.execute("PRAGMA user_version = 999")
    assert refused().failed_with("from a later Callgate")
