"""A call's text as it is searched: the names and values in its arguments and result, with letter case folded away."""

import re
from typing import Any

from callgate_gateway.audit.records import CUT, CallRecord

# Folded text has no capital A to Z, so these two never match anything that is searched for.
_BETWEEN, _NUL = "B", "N"
_CUT_MARK = re.compile(rf"{re.escape(CUT)}(: [\d,]+ (characters in all|more))?\]$")


def fold(text: str) -> str:
    """As both databases can store it. Neither has to know the cases of any script."""
    return _storable(text.casefold())


def searched_text(call: CallRecord) -> str:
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
    texts = [_CUT_MARK.sub("", text) for text in found] if is_cut(call) else found
    return _storable(_BETWEEN.join(map(str.casefold, texts)))


def is_cut(call: CallRecord) -> bool:
    return call.arguments_cut is not None or call.result_cut is not None


def _storable(folded: str) -> str:
    if not folded.isascii():  # Turkish pairs I with a dotless i, and i with a dotted I.
        folded = folded.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i").replace("i\N{COMBINING DOT ABOVE}", "i")
    return folded.replace("\0", _NUL)
