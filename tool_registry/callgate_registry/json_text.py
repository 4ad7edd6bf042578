"""Reading JSON with the line of each key. The standard library decides what is JSON."""

import json
import re
import sys
from collections.abc import Iterator
from io import StringIO
from math import inf
from typing import Any

from callgate_registry.parsed import HALF_A_PAIR, MAX_DEPTH, TOO_BIG, TOO_LARGE, Location, Parsed, Unreadable

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[^\s,:"\[\]{}]+')
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_json(content: bytes) -> Parsed:
    try:
        text = content.decode("utf-8-sig")
        json.loads(text, parse_int=str)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"not valid JSON: {error.reason}; save it as UTF-8", line) from None
    except json.JSONDecodeError as error:
        cause, position = _explain(error)
        raise Unreadable(f"not valid JSON: {cause}", text.count("\n", 0, position) + 1) from None
    except RecursionError:
        raise Unreadable(TOO_BIG) from None
    parsed, tokens = Parsed(), _tokens(text)
    token, parsed.lines[()] = next(tokens)
    parsed.value = _value(token, parsed.lines[()], (), tokens, parsed)
    return parsed


def _explain(error: json.JSONDecodeError) -> tuple[str, int]:
    """The cause, and where it is."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and after.startswith(("}", "]")):
        return "remove the comma after the last entry", len(before)
    if after.startswith(("//", "/*", "#")):
        cause = "JSON has no comments; remove this one, or write the file as YAML"
    elif after.startswith("```"):
        cause = "remove the Markdown fence"
    elif error.msg.startswith("Invalid \\"):
        cause = r"this backslash starts no escape; write \\ for a backslash"
    elif error.msg.startswith("Invalid control"):
        cause = r"a closing quote is missing, or the text holds a line break or a tab; write those as \n and \t"
    elif error.msg == "Extra data":
        cause = "more follows the end of the document; several entries go in one list, as in [a, b]"
    elif not after:
        cause = "it ends before its last bracket is closed"
    elif after[0].isspace() or not after[0].isprintable():
        cause = f"it has the invisible character U+{ord(after[0]):04X}"
    elif after[0].isdigit() and before.rstrip(",")[-1:].isdigit():
        cause = "a number has no leading zero, comma or space; if it is text, put it in double quotes"
    elif error.msg.startswith("Expecting ','"):
        cause = "a comma or a closing bracket is missing before this"
    elif after[0].isalpha() or after[0] in "'\u2018\u2019\u201c\u201d\u201e":
        cause = "keys and text go in straight double quotes; the only bare words are true, false and null"
    else:
        cause = f"{error.msg.lower().removesuffix(' at')} at column {error.colno}"
    return cause, error.pos


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    for line, written in enumerate(StringIO(text, newline=None), 1):
        for token in _TOKEN.findall(written):
            yield token, line


def _value(token: str, line: int, location: Location, rest: Iterator[tuple[str, int]], parsed: Parsed) -> Any:
    """Walks text that is known to be JSON, since the library gives no positions and hides repeated keys."""
    if len(location) > MAX_DEPTH:
        raise Unreadable(TOO_BIG, line)
    if token == "[":
        items: list[Any] = []
        for token, line in rest:
            if token == "]":
                break
            parsed.lines.setdefault(place := (*location, len(items)), line)
            items.append(_value(token, line, place, rest, parsed))
        return items
    if token == "{":
        members: dict[str, Any] = {}
        for token, line in rest:
            if token == "}":
                break
            key = _scalar(token, line)
            parsed.lines.setdefault(place := (*location, key), line)
            if key in members:
                parsed.repeated(place, line)
            token, line = next(rest)
            members[key] = _value(token, line, place, rest, parsed)
        return members
    if isinstance(value := _scalar(token, line), int | float):
        parsed.spellings[location] = sys.intern(token)
    return value


def _scalar(token: str, line: int) -> Any:
    if token[0] == '"' and "\\" not in token:  # Most are, and the same few keys recur thousands of times.
        return sys.intern(token[1:-1])
    if token.isdigit() and len(token) < 20:
        return int(token)
    if token in ("NaN", "Infinity", "-Infinity"):
        raise Unreadable(f"not valid JSON: {token} is not a JSON number", line)
    try:
        value = json.loads(token)
    except ValueError:  # Python limits the digits of an integer.
        value = inf
    if value in (inf, -inf):
        raise Unreadable(TOO_LARGE, line)
    if isinstance(value, str) and _SURROGATE.search(value):
        raise Unreadable(HALF_A_PAIR, line)
    return value
