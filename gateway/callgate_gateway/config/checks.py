"""Checks that several settings share."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema
from yarl import URL

_LOOPBACK = "127.0.0.1"


def must(holds: Callable[[Any], object], advice: str = "is not valid") -> AfterValidator:
    """Keeps the value as written. `holds` may also raise a ValueError of its own."""

    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(advice)
        return value

    return AfterValidator(check)


def split_address(address: str) -> tuple[str, int]:
    """A port alone is on loopback, so that nothing is exposed unasked."""
    host, _, port = address.rpartition(":") if ":" in address else (_LOOPBACK, "", address)
    if not re.fullmatch(r"[^\s/@]*[^\s/@:]|::", host) or not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError("should be a host and a port, such as 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def parse_url(value: str) -> URL:
    """An empty one for what is no URL."""
    try:
        return URL(value)
    except ValueError:
        return URL()


def is_http(value: str) -> bool:
    with suppress(ValueError):
        return (url := URL(value)).scheme in ("http", "https") and bool(url.host)
    return False


Address = Annotated[str, must(split_address)]
ListenAddress = Annotated[
    Address,
    BeforeValidator(lambda value: f"{_LOOPBACK}:{value}" if str(value).isdecimal() else value),
    WithJsonSchema({"type": ["string", "integer"]}),
]
