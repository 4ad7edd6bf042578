"""Matching URIs against patterns, whatever a server makes of their spelling.

Servers differ in what they decode and what they ignore, so a URI has several readings. A grant must match all of them,
and a restriction need match only one.
"""

import re
from functools import lru_cache
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from pydantic_core import Url

from callgate_registry.offering import qualified

MAX_URI_CHARS = 8192
MAX_TEMPLATE_CHARS = 1024  # Of one that a caller gives. Matching it takes far longer than matching a URI.
_MAX_DECODINGS = 4

# In the shape of a template, these stand for a variable. No URI that is let through holds either.
_SEGMENT, _SEGMENTS = "\x01", "\x02"
_HOLES = {"+": _SEGMENTS, "/": "/" + _SEGMENTS, ".": "." + _SEGMENT, ";": ";" + _SEGMENT, "?": "", "&": "", "#": ""}
EXPRESSION = re.compile(r"\{([+#./;?&]?)([^{}]*)\}")

# Those with only one reading. A web URL has only one if it has a path, and a host that cannot be a number.
_PLAIN = re.compile(
    r"(?!file://[^/]|callgate:|(?:https?|wss?|ftp):(?!//(?:[\w-]+\.)*[a-z][\w-]*/))"
    r"[a-z][a-z0-9+.-]*://(?:[a-z0-9_.-]*[a-z0-9_-])?(?:/[\w-][\w.-]*)*",
    re.ASCII,
)
_QUALIFIERS = re.compile(f"^(?:{qualified('[^/]*', '')})+")
_HEAD = re.compile(r"[^:/?#]*:(?://[^/?#]*)?")
_AUTHORITY = re.compile(r"([^:/?#]*)://(?:[^/?#]*@)?([^/?#]*)")
_DELIMITER = re.compile(r"(%(?:2F|5C|3F|23|40|3A|25|2A))", re.IGNORECASE)
_TAIL = re.compile(r"[?#].*", re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|^\s|\s$")
_DOT_SEGMENT = re.compile(r"[/:]\.\.? *(?:[/;?#]|$)|(?:^|[=?#])\.\. *(?:/|$)")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Readings(NamedTuple):
    literal: str  # With only what cannot change its structure decoded.
    decoded: str
    bare: tuple[str, str]  # Those two, without a query or fragment.
    loose: frozenset[str]  # All that a lenient server might take it for, in lower case.


def fault_in(uri: str) -> str | None:
    """Why it is refused whatever policy says, as a clause."""
    if len(uri) > MAX_URI_CHARS:
        return f"it is longer than {MAX_URI_CHARS} characters"
    if _PLAIN.fullmatch(uri):
        return None
    decoded = _decoded(uri)
    if not uri or _CONTROL.search(uri) or re.search("[\x00-\x02]", decoded):
        return "it is empty, or has a control character or a space at one end"
    if unquote(decoded) != decoded:
        return "it is percent-encoded too many times over"
    return 'it has a "." or ".." segment' if _DOT_SEGMENT.search(re.sub(r"[\t\r\n]", "", decoded)) else None


def readings(uri: str) -> Readings:
    if _PLAIN.fullmatch(uri):
        return Readings(uri, uri, (uri, uri), frozenset([uri.lower().replace("///", "/").replace("//", "/")]))
    bare = _TAIL.sub("", uri)
    literal, decoded = _literal(uri), _lower_head(_decoded(uri))
    forms = literal, decoded, _literal(bare), _lower_head(_decoded(bare))
    parsed = _as_parsed(uri)
    others = parsed, _TAIL.sub("", parsed), _TAIL.sub("", decoded), _decoded(_loose(forms[2]))
    loose = {_loose(form) for form in (*forms, *others)}
    return Readings(literal, decoded, forms[2:], frozenset(loose | {form.rstrip("/") for form in loose}))


def grants(pattern: str, uri: Readings) -> bool:
    own = _pattern(pattern)
    pairs = {(own.literal, uri.literal), (own.decoded, uri.decoded)}
    # Or `*.md` would grant `secret.txt?.md`.
    pairs |= set(zip(own.bare, uri.bare, strict=True))
    return all(_matches_by_part(*pair) for pair in pairs)


def restricts(pattern: str, uri: Readings) -> bool:
    return any(_matches(form, each) for form in _loose_patterns(pattern) for each in uri.loose)


def shape_of(template: str) -> str:
    """A template with a mark in place of each variable. `restricts` holds of it if it does of every expansion."""
    return EXPRESSION.sub(lambda found: _HOLES.get(found[1], _SEGMENT), template)


def may_match(pattern: str, shape: Readings, *, loosely: bool = False) -> bool:
    """Whether the pattern matches some expansion of a template."""
    own = _pattern(pattern).bare[1].replace("*", _SEGMENTS)
    return any(overlap(_loose(own), each) for each in shape.loose) if loosely else overlap(own, shape.bare[1])


def overlap(one: str, other: str) -> bool:
    """Whether two shapes have an expansion in common."""
    seen, pending = set(), [(0, 0)]
    while pending:
        if (place := pending.pop()) in seen:
            continue
        seen.add(place)
        i, j = place
        a, b = one[i : i + 1], other[j : j + 1]
        if not a and not b:
            return True
        if a in (_SEGMENT, _SEGMENTS) or (a and (b == _SEGMENTS or (b == _SEGMENT and a != "/"))):
            pending.append((i + 1, j))
        if b in (_SEGMENT, _SEGMENTS) or (b and (a == _SEGMENTS or (a == _SEGMENT and b != "/"))):
            pending.append((i, j + 1))
        if a == b:
            pending.append((i + 1, j + 1))
    return False


@lru_cache(maxsize=16_384)
def _pattern(pattern: str) -> Readings:
    return readings(pattern)


@lru_cache(maxsize=16_384)
def _loose_patterns(pattern: str) -> set[str]:
    own = _pattern(pattern)
    # Without its host, `file://*/key` would be about every folder.
    parsed = own.literal if own.literal.startswith("file:") else _as_parsed(pattern)
    return {_loose(own.literal), _loose(own.decoded), _loose(parsed)}


@lru_cache(maxsize=16_384)
def _pieces(pattern: str) -> list[str]:
    return pattern.split("*")


def _matches(pattern: str, text: str) -> bool:
    """Only `*` is special: `?` and `[` mean something else in a URI."""
    first, *rest = _pieces(pattern)
    if not rest or not text.startswith(first):
        return text == pattern
    at = len(first)
    for piece in rest[:-1]:
        if (found := text.find(piece, at)) < 0:
            return False
        at = found + len(piece)
    return text.endswith(rest[-1], at)


def _matches_by_part(pattern: str, text: str) -> bool:
    """A `*` inside the host stays inside it, or `https://*.example.com/*` would grant any host."""
    own = _HEAD.match(pattern)
    if own is None or "*" not in own[0] or "//" not in own[0] or (own[0] == pattern and pattern.endswith("*")):
        return _matches(pattern, text)
    head = _HEAD.match(text)
    return bool(head and _matches(own[0], head[0]) and _matches(pattern[own.end() :], text[head.end() :]))


def _literal(uri: str) -> str:
    parts = _DELIMITER.split(uri)
    return _lower_head("".join(part.upper() if index % 2 else unquote(part) for index, part in enumerate(parts)))


def _decoded(uri: str) -> str:
    for _ in range(_MAX_DECODINGS):
        uri = normalize("NFKC", unquote(uri))
    return uri.replace("\\", "/")


def _as_parsed(uri: str) -> str:
    """By the WHATWG URL standard, as in the MCP SDKs, to which `file:a` is `file:///a` and `0x7f.1` is `127.0.0.1`."""
    uri = _QUALIFIERS.sub("", uri)  # The server may be another gateway.
    try:
        url = Url(uri)
    except ValueError:
        return _decoded(uri)
    return _decoded(f"file://{url.path}" if url.scheme == "file" else str(url))  # Many servers ignore a file's host.


def _lower_head(uri: str) -> str:
    head = _HEAD.match(uri)
    return head[0].lower() + uri[head.end() :] if head else uri


@lru_cache(maxsize=256)
def _loose(uri: str) -> str:
    """Without what many servers ignore: case, a user, a default port, a host's last dot and repeated slashes."""
    uri = uri.casefold()
    if found := _AUTHORITY.match(uri):
        scheme = found[1]
        host = found[2].removesuffix(_DEFAULT_PORTS.get(scheme, "")).removesuffix(":").removesuffix(".")
        uri = f"{scheme}://{'' if (scheme, host) == ('file', 'localhost') else host}{uri[found.end() :]}"
    return re.sub(r"/+", "/", uri)
