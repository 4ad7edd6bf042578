"""The words of a result, and the targets among a call's arguments. Both sides are cut into words the same way."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from callgate_registry.definition import Effect
from callgate_registry.routes import McpRoute
from callgate_registry.tool import Tool

SHORT_CHARS = 5
WHOLE = b"="  # Starts a short value that was all of a field. No word has it.

_MAX_NAME_CHARS = 80
_PIECE_CHARS = 1 << 16  # A thread holds the GIL for one piece at a time.
_TO_SPACES = bytes(byte if byte > 127 or chr(byte).isalnum() or chr(byte) in "@._+-" else 32 for byte in range(256))
_PUNCTUATION = re.compile(r"[^\w\x00-\x7f]")
_TO_DOTS = str.maketrans("\u3002\uff0e\uff61", "...")  # IDNA reads each as a dot.
_SPACE = re.compile(r"\s")

_AUTHORITY = re.compile(r"(?:(?<=[a-z0-9]:)//|https?:[/\\]*|(?<=[(\"'=])//(?=[\w-]+\.\w)|\b(?=www\.))([^\s/?#<>\"]+)")
_HOST = re.compile(r"\[[\da-f:.]+]|[\w.%-]+")
_BARE_HOST = re.compile(r"(?://)?((?:[\w-]+\.)+[^\W\d_]{2,}\.?|\d+(?:\.\d+){3})(?::\d+)?([/?#]\S*)?")
_ADDRESS = re.compile(r"(?<![\w.+'%=-])[\w.+'%=-]+@[\w-]+(?:\.[\w-]+)+")
_CODE = re.compile(r"(?=(?:\D*\d){3})\S{6,}|(?=(?:\D*\d){8})[a-z]{0,2}[\d+(][\da-z()]{0,5}(?:[ .-][\da-z()]{1,5})+")
_DATE_OR_AMOUNT = re.compile(
    r"(\d{4}[-/]\d\d?([-/]\d\d?)?|\d\d?[-/.]\d\d?[-/.]\d{4})([t ]\d\d?:[\d:.]+ ?(z|utc|[+-][\d:]+)?)?"
    r"|\d\d?:\d\d[\d:.apm-]*|[-$€£]?\d{1,3}(,?\d{3})*\.\d\d?"
)
_NAME_PARTS = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")

# By the last word of an argument's name: what says whom or what a call is for, and what it opens.
_IDS = frozenset({"id", "uuid", "guid"})
_PLACES = frozenset({"url", "uri", "host", "hostname", "domain", "link", "site", "website", "endpoint", "webhook"})
_PARTIES = frozenset({
    "to", "cc", "bcc", "recipient", "receiver", "payee", "beneficiary", "destination", "account", "iban", "phone",
    "email", "user", "username", "login", "member", "owner", "assignee", "reviewer", "participant", "attendee",
    "password", "passphrase",
})  # fmt: skip


_Fields = dict[str, list[Any]]  # Values by the field's name, in lower case.


class Candidate(NamedTuple):
    """A value that aims a call."""

    value: str
    words: tuple[bytes, ...]  # A source must have supplied all of them.
    is_short_id: bool = False


def has_targets(tool: Tool) -> bool:
    return tool.route is not None and (tool.effect is not Effect.READ or tool.open_world)


def split(text: str) -> list[bytes]:
    text = text.lower()
    return (text if text.isascii() else _PUNCTUATION.sub(" ", text)).encode().translate(_TO_SPACES).split()


def plain(word: bytes) -> bytes:
    """Without a sentence's full stop, or a host's www."""
    word = word.strip(b".")
    return word[4:] if word.startswith(b"www.") and b"@" not in word else word


def words_in(texts: list[str], most: int) -> set[bytes]:
    """Not yet `plain`. Past `most`, only addresses and hosts are added, and past twice that nothing."""
    text, start = "\n".join(texts), 0
    if len(text) <= _PIECE_CHARS:
        return set(split(text))
    words: set[bytes] = set()
    while start < len(text) and len(words) <= 2 * most:
        space = _SPACE.search(text, start + _PIECE_CHARS)
        end = space.end() if space else len(text)
        found = split(text[start:end])
        words.update(found if len(words) <= most else filter(is_address, found))
        start = end
    return words


def is_address(word: bytes) -> bool:
    return b"." in word.strip(b".0123456789")


def whole_fields(texts: Iterable[str]) -> set[bytes]:
    return {WHOLE + text.lower().encode() for text in texts if len(text) <= SHORT_CHARS}


def texts_in(value: Any, marked: frozenset[str] = frozenset(), aside: _Fields | None = None) -> list[str]:
    """Its keys, strings and integers. The values of `marked` fields, in any letter case, go to `aside`."""
    texts: list[str] = []
    keys: set[str] = set()
    values = [value]
    for item in values:
        kind = type(item)
        if kind is str:
            texts.append(item)
        elif kind is dict:
            keys.update(item)
            if aside is None or marked.isdisjoint(map(str.lower, item)):
                values += item.values()
            else:
                for key, field in item.items():
                    (aside.setdefault(name, []) if (name := key.lower()) in marked else values).append(field)
        elif kind is list:
            values += item
        elif kind is int:
            texts.append(str(item))
        elif kind is float and item.is_integer():
            texts.append(str(int(item)))
    texts += keys
    return texts


def by_trust(tool: Tool, content: Any, *, failed: bool) -> tuple[list[str], list[str]]:
    """A result's trusted texts, and its untrusted ones. An error vouches for nothing."""
    if isinstance(tool.route, McpRoute) and type(content) is list:
        content = [_parsed(block) for block in content]
    if not tool.untrusted:
        return [] if failed else texts_in(content), []
    if isinstance(tool.untrusted, frozenset) and not failed:
        names = frozenset(map(str.lower, tool.untrusted))
        marked: _Fields = {}
        if type(content) is list:  # Plain text beside records has no fields to tell it by.
            prose = [item for item in content if type(item) is str]
            trusted = texts_in([item for item in content if type(item) is not str], names, marked)
        else:
            prose, trusted = [], texts_in(content, names, marked)
        if len(marked) == len(names):  # Else a mark is misspelt, or its field has another name by now.
            return trusted, texts_in([*marked.values(), prose])
    return [], texts_in(content)


def _parsed(block: Any) -> Any:
    """Most MCP servers give their JSON as text."""
    if type(block) is not dict or not isinstance(text := block.get("text", block.get("resource")), str | dict):
        return block
    if isinstance(text, dict):
        return "\n".join(texts_in(text))
    with suppress(ValueError, RecursionError):
        if text.startswith(("{", "[")):
            return msgspec.json.decode(text)
    return text


def candidates(tool: Tool, arguments: dict[str, Any]) -> Iterator[Candidate]:
    """What the gateway itself supplied is not among them."""
    values = [(name, value) for name, value in arguments.items() if name not in tool.supplied]
    for name, value in values:
        if type(value) is dict:
            values += value.items()
            values += (("", key) for key in value if not key.isidentifier())
        elif type(value) is list:
            values += ((name, item) for item in value)
        elif type(value) is str:
            yield from _in_text(_role(name), value.strip(), tool.open_world)
        elif type(value) in (int, float) and value % 1 == 0:
            role, digits = _role(name), str(int(value))
            if role == "id" or (role == "party" and len(digits) > SHORT_CHARS):
                yield from _in_text(role, digits, tool.open_world)


@lru_cache(maxsize=1024)
def _role(name: str) -> str:
    parts = [part.lower().removesuffix("s") for part in _NAME_PARTS.findall(name[-_MAX_NAME_CHARS:])]
    if len(parts) > 1 and parts[-1] in ("name", "number", "addres"):
        parts.pop()
    last = parts[-1] if parts else ""
    return "id" if last in _IDS else "place" if last in _PLACES else "party" if last in _PARTIES else ""


def _in_text(role: str, written: str, open_world: bool) -> Iterator[Candidate]:
    if role and not written.isascii():
        written = written.translate(_TO_DOTS)
    text = written.lower()
    found = list(_hosts(text)) if "//" in text or "www." in text or "http" in text else []
    if "@" in text:
        addresses = [address.strip("'") for address in _ADDRESS.findall(written)]
        # One that a sentence only mentions is sent nothing.
        if role or len(text.split(None, 4 * len(addresses))) <= 4 * len(addresses):
            found += addresses
            if role and text.count("@") > len(addresses):  # Some are in a form that is not understood.
                found.append(written)
    if not found and text:
        if (bare := _BARE_HOST.fullmatch(text)) and (role == "place" or open_world or bare[2]):
            found = [bare[1]]
        elif role == "id" and len(text) <= SHORT_CHARS:
            yield Candidate(written, tuple(map(plain, split(text))), is_short_id=True)
        elif (role or (len(text) <= 4 * _MAX_NAME_CHARS and _CODE.fullmatch(text))) and (
            role == "id" or not _DATE_OR_AMOUNT.fullmatch(text)
        ):
            found = [written]
    for value in found:
        yield Candidate(value, tuple(map(plain, split(value))))


def _hosts(text: str) -> Iterator[str]:
    for authority in _AUTHORITY.findall(text):
        # Browsers end a host at a backslash, and most libraries do not.
        for reading in dict.fromkeys((authority.partition("\\")[0], authority)):
            if host := _HOST.match(reading.rpartition("@")[2].translate(_TO_DOTS)):
                yield host[0].rstrip(".")
