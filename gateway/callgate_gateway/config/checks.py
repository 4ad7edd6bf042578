"""Checks that several settings share."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema
from yarl import URL

from callgate_gateway.config.address import LOOPBACK, split_address


def must(holds: Callable[[Any], object], advice: str = "is not valid") -> AfterValidator:
    """Keeps the value as written. `holds` may also raise a ValueError of its own."""

    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(advice)
        return value

    return AfterValidator(check)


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
    BeforeValidator(lambda value: f"{LOOPBACK}:{value}" if str(value).isdecimal() else value),
    WithJsonSchema({"type": ["string", "integer"]}),
]
