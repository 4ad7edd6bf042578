"""The `Prefer` header, of RFC 7240."""

import re
from collections.abc import Iterable

from msgspec import Struct

MAX_WAIT_SECONDS = 3600

_ELEMENT = re.compile(r'(?:[^,"]|"(?:[^"\\]|\\.?)*"?)+')  # A comma inside quotes divides nothing.


class Prefer(Struct, frozen=True):
    wait_seconds: int | None = None
    respond_async: bool = False


def read_prefer(headers: Iterable[str]) -> Prefer:
    """As the RFC demands, the first of each name counts, and what is not understood is ignored."""
    given: dict[str, str] = {}
    for header in headers:
        for element in _ELEMENT.findall(header):
            name, _, value = element.partition(";")[0].partition("=")
            given.setdefault(name.strip().lower(), value.strip().strip('"'))
    wait = given.get("wait", "")
    seconds = int(min(float(wait), MAX_WAIT_SECONDS)) if wait.isascii() and wait.isdigit() else None
    return Prefer(seconds, "respond-async" in given)
