import json
import logging

import pytest

from callgate_gateway.core.secrets import Scrubber
from callgate_gateway.telemetry.logs import configure_logging

SECRET = 'a "quoted" sécret'


@pytest.fixture
def logged(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])

    def logged(log_format):
        configure_logging(lambda: Scrubber([SECRET]), log_format, lambda text: text.replace("argument", "[redacted]"))
        logging.getLogger("callgate.upstream").info("an argument\nand \x1b[2J%s", SECRET)
        logging.getLogger("callgate").error("An argument crashed", exc_info=ValueError(f"argument {SECRET}"))
        return capsys.readouterr().err.splitlines()

    yield logged
    logging.getLogger("callgate").setLevel(logging.NOTSET)


def test_a_text_line_cannot_pass_for_another(logged):
    first, continued, second, exception = logged("text")
    assert first.endswith(" INFO an [redacted]") and continued == "  and ?[2J[redacted]"
    assert second.endswith(" ERROR An argument crashed") and exception == "  ValueError: [redacted] [redacted]"


def test_json_is_one_scrubbed_object_on_each_line(logged):
    lines = logged("json")
    assert all(line.isprintable() for line in lines)
    first, second = map(json.loads, lines)
    assert list(first) == ["time", "level", "logger", "pid", "message"]
    assert (first["level"], first["message"]) == ("info", "an [redacted]\nand \x1b[2J[redacted]")
    assert (second["message"], second["exception"]) == ("An argument crashed", "ValueError: [redacted] [redacted]")
