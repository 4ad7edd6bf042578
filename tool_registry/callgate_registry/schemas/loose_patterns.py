"""Regular expressions that JavaScript accepts only without its `u` flag, respelt as the validator reads them."""

import re
from functools import lru_cache

import jsonschema_rs

MISREAD = re.compile(r"\\[<>]")  # The validator takes these for the edges of a word.

_KNOWN_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|u\{[0-9a-fA-F]+\}|[pP]\{[\w=]+\}|c[A-Za-z]|[dDsSwWfnrtv])"
_OCTAL = r"[0-3][0-7]{0,2}|[4-7][0-7]?"
_CLASS = r"\[(?:\\.|[^\]\\])*\]"
_TOKEN = re.compile(rf"{_CLASS}|{_KNOWN_ESCAPE}|\\k<\w+>|\\[0-9]+|\\.|\{{[0-9]+(?:,[0-9]*)?\}}|.", re.DOTALL)
_IN_CLASS = re.compile(rf"{_KNOWN_ESCAPE}|\\c[0-9_]|\\(?:{_OCTAL})|\\.|.", re.DOTALL)
_GROUP = re.compile(rf"{_CLASS}|\\.|(\((?!\?)|\(\?P?<\w)", re.DOTALL)
_IS_SET = re.compile(r"\\(?:[dDsSwW]|[pP]\{.*)")
# JavaScript would read letters, but whoever writes these has another language's anchors in mind.
_ANCHORS = {r"\A": "^", r"\z": "$", r"\Z": "$"}


@lru_cache(maxsize=4096)
def respelt(pattern: str) -> str:
    """The pattern itself, if the validator takes it or no spelling would help."""
    if _is_valid(pattern) and not MISREAD.search(pattern):
        return pattern
    groups = sum(map(bool, _GROUP.findall(pattern)))
    strict = _TOKEN.sub(lambda token: _outside_class(token[0], groups, has_names="(?<" in pattern), pattern)
    return strict if _is_valid(strict) else pattern


def _is_valid(pattern: str) -> bool:
    try:
        jsonschema_rs.Draft202012Validator({"pattern": pattern})
    except ValueError:
        return False
    return True


def _outside_class(token: str, groups: int, *, has_names: bool) -> str:
    if token in ("{", "}", "]"):
        return "\\" + token
    if len(token) > 1 and token[0] == "[":
        return _class(token[1:-1])
    if token[0] != "\\" or len(token) == 1 or token in (r"\b", r"\B"):
        return token
    if token.startswith(r"\k<"):
        return token if has_names else token[1:]
    if token[1] in "0123456789" and (token[1] == "0" or len(token) > 9 or int(token[1:]) > groups):
        octal = re.match(_OCTAL, token[1:])
        return _character(int(octal[0], 8)) + token[1 + octal.end() :] if octal else token[1:]
    return token if token[1] in "123456789" else _ANCHORS.get(token) or _escape(token)


def _class(inside: str) -> str:
    """A hyphen beside a set such as `\\w` is only a hyphen."""
    negation = "^" if inside.startswith("^") else ""
    atoms, written, at = _IN_CLASS.findall(inside[len(negation) :]), [], 0
    while at < len(atoms):
        span = atoms[at : at + 3] if atoms[at + 1 : at + 2] == ["-"] and at + 2 < len(atoms) else [atoms[at]]
        is_range = len(span) == 3 and not any(map(_IS_SET.fullmatch, span))
        written.append("-".join(map(_in_class, span[::2])) if is_range else "".join(map(_in_class, span)))
        at += len(span)
    return f"[{negation}{''.join(written)}]"


def _in_class(atom: str) -> str:
    if len(atom) == 1:
        return "\\" + atom if atom in "-[^" else atom
    if atom[1] in "01234567":
        return _character(int(atom[1:], 8))
    if atom[1] == "c" and len(atom) == 3:
        return _character(ord(atom[2]) % 32)
    return atom if atom in (r"\b", r"\-") else _escape(atom)


def _escape(token: str) -> str:
    """One that means nothing stands for its character."""
    if token == r"\c":
        return r"\\c"
    return token if token[1] in r"^$\.*+?()[]{}|" or re.fullmatch(_KNOWN_ESCAPE, token) else token[1]


def _character(code: int) -> str:
    return rf"\x{code:02x}"
