"""Reading JSON with the line of each key. The standard library decides what is JSON."""

import json
import re
from collections.abc import Iterator
from math import inf
from typing import Any

from callgate_registry.parsed import HALF_A_PAIR, MAX_DEPTH, TOO_BIG, TOO_LARGE, Location, Parsed, Unreadable

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|[^\s,:"\[\]{}]+|\r\n?|\n')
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
    return _Builder(text).document()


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


class _Builder:
    """Walks text that is known to be JSON, since the library gives no positions and hides repeated keys."""

    def __init__(self, text: str) -> None:
        self._parsed = Parsed()
        self._line = 1
        self._tokens = self._scan(text)

    def document(self) -> Parsed:
        first = next(self._tokens)
        self._parsed.lines[()] = self._line
        self._parsed.value = self._value(first, ())
        return self._parsed

    def _scan(self, text: str) -> Iterator[str]:
        for found in _TOKEN.finditer(text):
            if found[0].isspace():
                self._line += 1
            else:
                yield found[0]

    def _value(self, token: str, location: Location) -> Any:
        if len(location) > MAX_DEPTH:
            raise Unreadable(TOO_BIG, self._line)
        if token == "{":
            return self._object(location)
        if token == "[":
            items: list[Any] = []
            while (token := next(self._tokens)) != "]":
                self._parsed.lines[place := (*location, len(items))] = self._line
                items.append(self._value(token, place))
            return items
        if isinstance(value := self._scalar(token), int | float):
            self._parsed.spellings[location] = token
        return value

    def _object(self, location: Location) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while (token := next(self._tokens)) != "}":
            key = self._scalar(token)
            if key in members:
                self._parsed.repeated((*location, key), self._line)
            self._parsed.lines.setdefault((*location, key), self._line)
            members[key] = self._value(next(self._tokens), (*location, key))
        return members

    def _scalar(self, token: str) -> Any:
        if token in ("NaN", "Infinity", "-Infinity"):
            raise Unreadable(f"not valid JSON: {token} is not a JSON number", self._line)
        try:
            value = json.loads(token)
        except ValueError:  # Python limits the digits of an integer.
            value = inf
        if value in (inf, -inf):
            raise Unreadable(TOO_LARGE, self._line)
        if isinstance(value, str) and _SURROGATE.search(value):
            raise Unreadable(HALF_A_PAIR, self._line)
        return value
