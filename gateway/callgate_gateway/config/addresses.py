"""A host and a port, as written in callgate.yaml."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema
from yarl import URL

_LOOPBACK = "127.0.0.1"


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


def _check(value: str) -> str:
    split_address(value)
    return value


Address = Annotated[str, AfterValidator(_check)]
ListenAddress = Annotated[
    Address,
    BeforeValidator(lambda value: f"{_LOOPBACK}:{value}" if str(value).isdecimal() else value),
    WithJsonSchema({"type": ["string", "integer"]}),
]
