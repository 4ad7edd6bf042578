"""A call's text as it is searched: the names and values in its arguments and result, with letter case folded away."""

import re
from typing import Any

import msgspec

from callgate_gateway.audit.records import CUT, CallRecord, Whole

# Folded text has no capital A to Z, so these two never match anything that is searched for.
_BETWEEN, _NUL = "B", "N"
_CUT_MARK = re.compile(rf"{re.escape(CUT)}(: [\d,]+ (characters in all|more))?\]$")


class Searched(msgspec.Struct, gc=False):
    """The part of a CallRecord that is indexed, which takes half as long to decode."""

    call_id: str
    agent: str | None
    run_id: str | None
    tool: str | None
    arguments: Any
    outcome: str
    effect: str | None = None
    rule: str | None = None
    allowed_by: str | None = None
    attempts: int = 0
    result: Any = None
    error: dict[str, Any] | None = None
    passages: tuple[str, ...] = ()
    arguments_cut: Whole | None = None
    result_cut: Whole | None = None


def fold(text: str) -> str:
    """As both databases can store it. Neither has to know the cases of any script."""
    return _storable(text.casefold())


def searched_text(call: CallRecord | Searched, *, cut: bool) -> str:
    """Each text once, kept apart so that no match runs from one into the next."""
    values: list[Any] = [call.arguments, call.result, *call.passages]
    if call.error:
        values.append(call.error.get("detail"))  # What the upstream answered in place of a result.
    found: dict[str, None] = {}
    for value in values:  # It grows as it is read.
        kind = type(value)
        if kind is str:
            found[value] = None
        elif kind is dict:
            values += value
            values += value.values()
        elif kind is list:
            values += value
        elif value is not None:
            found[str(value)] = None
    texts = [_CUT_MARK.sub("", text) for text in found] if cut else found
    return _storable(_BETWEEN.join(map(str.casefold, texts)))


def is_cut(call: CallRecord | Searched) -> bool:
    return call.arguments_cut is not None or call.result_cut is not None


def _storable(folded: str) -> str:
    if not folded.isascii():  # Turkish pairs I with a dotless i, and i with a dotted I.
        folded = folded.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i").replace("i\N{COMBINING DOT ABOVE}", "i")
    return folded.replace("\0", _NUL)
