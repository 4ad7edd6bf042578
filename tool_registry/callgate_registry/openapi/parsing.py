"""A document's bytes as JSON values. Documents run to megabytes, so no lines are kept for what is sound."""

from codecs import BOM_UTF8
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

import msgspec

from callgate_registry.json_text import read_json
from callgate_registry.parsed import Parsed, Unreadable
from callgate_registry.written_schemas import keep_text
from callgate_registry.yaml_text import read_yaml

MAX_DOCUMENT_BYTES = 32 * 1024 * 1024


class BadDocument(Unreadable):
    """Nothing can be imported from it. The text completes "the document ..."."""


def parse(content: bytes) -> Any:
    if len(content) > MAX_DOCUMENT_BYTES:
        raise BadDocument(f"is over {MAX_DOCUMENT_BYTES >> 20} MiB")
    try:
        parsed = _read(content.removeprefix(BOM_UTF8))
        for line, message in parsed.errors:
            raise Unreadable(message, line)
    except Unreadable as fault:
        raise BadDocument(f"cannot be read: {fault}", fault.line) from None
    return parsed.value


def _read(content: bytes) -> Parsed:
    try:
        value = msgspec.json.decode(content)
        # A repeated key is dropped, and its quotes with it. Only then is the slower reader needed, to find it.
        lost = content.count(b'"') - msgspec.json.encode(value).count(b'"')
    except (ValueError, RecursionError):
        return _read_yaml(content)
    return read_json(content) if lost and lost + content.count(rb"\u0022") else Parsed(value)


def _read_yaml(content: bytes) -> Parsed:
    parsed, *others = read_yaml(content, hand_written=False) or [Parsed()]
    if others:
        raise Unreadable("it holds more than one YAML document", others[0].lines[()])
    schemas = {at[:-1] for at in parsed.spellings if at[-1:] in (("const",), ("default",))}
    for location in schemas | {at[:-2] for at in parsed.spellings if at[-2:-1] == ("enum",)}:
        with suppress(LookupError):  # What `<<` merged is no longer where it was written.
            keep_text(reduce(getitem, location, parsed.value), location, parsed.spellings)
    return parsed
