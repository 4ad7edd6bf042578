"""Finding a named field's value in text that is not JSON as a whole: a fragment, YAML, XML, a query or a log line."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache

from callgate_gateway.masking.text import Span, Text

_STRING = rb""""(?:[^"\\\xff]++|\\[^\xff])*+"?|'(?:[^'\\\xff]++|\\[^\xff])*+'?"""
_QUOTED = re.compile(_STRING + rb'|(\\++")[^\xff]*?(?:(?<!\\)\1|(?=\n\xff)|\Z)')
_BRACKET = re.compile(rb"([\[{(])|([\]})])|(\n?\xff)|" + _STRING)
_IN_JSON = re.compile(rb"(?:[^,}\]\n\xff(]++|\([^)\n\xff]*+\)?)++")
_IN_QUERY = re.compile(rb"[^&;\s\"<>\xff]++")
_LINE = re.compile(rb"[^\r\n\xff]++")
_BLOCK = re.compile(rb"(?:[|>][+-]?)?(?:[\r\n]*\n[ \t-][^\n\xff]*+)++")
_INDENT = re.compile(rb"\s*+(?:- )?")
_SPACE = re.compile(rb"\s*+")


def values(text: Text, name: str) -> Iterator[Span]:
    data = text.data
    for key in _keys(name):
        resume = 0
        while found := key.search(text.lower, resume):
            start = found.end()
            if found["tag"]:
                closing = re.compile(rb"</(?:[\w.-]+:)?%s\s*>|\n\xff" % re.escape(found["name"]))
                end, resume = last.span() if (last := closing.search(text.lower, start)) else (len(data), len(data))
            else:
                start, end = _value(data, start, is_quoted=bool(found["quote"]), sign=found["sign"])
                resume = max(end, found.end())
            if end > start:
                yield start, end


@lru_cache(maxsize=4096)
def spellings(name: str) -> list[bytes]:
    cases = {name, name.lower(), name.upper(), name.title()}  # The view is in lower case only for ASCII.
    return sorted({each.encode().lower() for case in cases for each in (case, json.dumps(case)[1:-1])})


@lru_cache(maxsize=4096)
def _keys(name: str) -> list[re.Pattern[bytes]]:
    key = (
        rb"(?P<name>%(name)s)(?:(?<![a-z0-9_]%(name)s)|(?<=\\[nrt]%(name)s))"
        rb"(?:(?<=[<:]%(name)s)(?P<tag>(?:\s[^<>\xff]*+)?(?<!/)>)"
        rb"|(?:(?P<quote>\\*+[\"']|&quot;)\s*+|[*`]{0,2}[ \t]*+)(?P<sign>=>|[:=])(?:\*\*)?[ \t]*+)"
    )
    return [re.compile(key % {b"name": re.escape(each)}) for each in spellings(name)]


def _value(data: bytes, start: int, *, is_quoted: bool, sign: bytes) -> Span:
    if is_quoted and (space := _SPACE.match(data, start)):
        start = space.end()
    if data.startswith((b"{", b"[", b"("), start):
        return start, closing_bracket(data, start)
    if found := _QUOTED.match(data, start):
        quote = found[1] or data[start : start + 1]
        return start + len(quote), found.end() - (len(quote) if found[0].endswith(quote) else 0)
    if is_quoted:
        found = _IN_JSON.match(data, start)
    elif sign == b"=":
        found = _IN_QUERY.match(data, start)
    elif (found := _BLOCK.match(data, start)) and (indent := _INDENT.match(data, start, found.end())):
        return indent.end(), found.end()  # So that it is still YAML.
    else:
        found = _LINE.match(data, start)
    return found.span() if found else (start, start)


def closing_bracket(data: bytes, start: int, depth: int = 0) -> int:
    """A value that was cut short runs to the end of its string."""
    for found in _BRACKET.finditer(data, start):
        if found[3]:
            return found.start()
        depth += bool(found[1]) - bool(found[2])
        if depth == 0:
            return found.end()
    return len(data)
