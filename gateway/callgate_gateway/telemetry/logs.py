"""The process's own log lines, which never hold a configured secret or a raw control character."""

import json
import logging
import re
from collections.abc import Callable

from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.secrets import Scrubber

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Formatter(logging.Formatter):
    def __init__(self, scrubber: Callable[[], Scrubber], redact: Callable[[str], str], as_json: bool) -> None:
        super().__init__()
        self._scrubber = scrubber
        self._redact = redact
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        scrub = self._scrubber().text
        message = scrub(record.getMessage())
        # What an upstream, a library or an exception says may quote a call, so that is redacted as well.
        words = {"message": message if record.name == "callgate" else self._redact(message)}
        if record.exc_info:
            words["exception"] = self._redact(scrub(self.formatException(record.exc_info)))
        if self._as_json:
            about = {"time": timestamp(record.created), "level": record.levelname.lower(), "logger": record.name}
            return json.dumps({**about, "pid": record.process, **words})
        line = f"{self.formatTime(record)} {record.levelname} " + "\n".join(words.values())
        return _CONTROL.sub("?", line).replace("\n", "\n  ")


def configure_logging(
    scrubber: Callable[[], Scrubber], log_format: str = "text", redact: Callable[[str], str] = str
) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(scrubber, redact, as_json=log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("callgate").setLevel(logging.INFO)
