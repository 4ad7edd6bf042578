"""The process's own log lines, which never hold a configured secret or a raw control character."""

import logging
import re
from collections.abc import Callable

from gateway.secrets import Scrubber

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Formatter(logging.Formatter):
    def __init__(self, scrubber: Callable[[], Scrubber]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._scrubber = scrubber

    def format(self, record: logging.LogRecord) -> str:
        return _CONTROL.sub("?", self._scrubber().text(super().format(record))).replace("\n", "\n  ")


def configure_logging(scrubber: Callable[[], Scrubber]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(scrubber))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("callgate").setLevel(logging.INFO)
