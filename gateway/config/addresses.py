"""A host and a port, as written in callgate.yaml."""

from typing import Annotated

from pydantic import AfterValidator


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("should be a host and a port, such as 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def _check(value: str) -> str:
    split_address(value)
    return value


Address = Annotated[str, AfterValidator(_check)]
