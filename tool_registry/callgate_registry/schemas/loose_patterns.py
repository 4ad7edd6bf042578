"""Regular expressions that JavaScript accepts only without its `u` flag, respelt as the validator reads them."""

import re
from functools import lru_cache

import jsonschema_rs

# The validator takes `\<` for the edge of a word, and knows neither POSIX's classes nor a character in two halves.
MISREAD = re.compile(r"\\[<>]|\[:[a-z]+:\]|\\u[dD][89abAB]")

_KNOWN_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|u\{[0-9a-fA-F]+\}|[pP]\{[\w=]+\}|c[A-Za-z]|[dDsSwWfnrtv])"
_OCTAL = r"[0-3][0-7]{0,2}|[4-7][0-7]?"
_CLASS = r"\[(?:\\.|[^\]\\])*\]"
_TOKEN = re.compile(rf"{_CLASS}|{_KNOWN_ESCAPE}|\\k<\w+>|\\[0-9]+|\\.|\{{[0-9]+(?:,[0-9]*)?\}}|.", re.DOTALL)
_IN_CLASS = re.compile(rf"{_KNOWN_ESCAPE}|\\c[0-9_]|\\(?:{_OCTAL})|\\.|.", re.DOTALL)
_GROUP = re.compile(rf"{_CLASS}|\\.|(\((?!\?)|\(\?P?<\w)", re.DOTALL)
_IS_SET = re.compile(r"\\(?:[dDsSwW]|[pP]\{.*)")
# JavaScript would read letters, but whoever writes these has another language's anchors in mind.
_ANCHORS = {r"\A": "^", r"\z": "$", r"\Z": "$"}
_POSIX = {
    "alpha": "A-Za-z",
    "digit": "0-9",
    "alnum": "A-Za-z0-9",
    "upper": "A-Z",
    "lower": "a-z",
    "word": r"\w",
    "xdigit": "0-9A-Fa-f",
    "space": r"\x09-\x0d\x20",
    "blank": r"\x09\x20",
    "cntrl": r"\x00-\x1f\x7f",
    "print": r"\x20-\x7e",
    "graph": r"\x21-\x7e",
    "ascii": r"\x00-\x7f",
    "punct": r"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e",
}
_POSIX_NAME = rf"\[:({'|'.join(_POSIX)}):\]"
_POSIX_CLASS = re.compile(rf"\\.|\[(?>{_POSIX_NAME}|\\.|[^\]\\])*\]", re.DOTALL)
_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_PAIR = re.compile(
    rf"({_HIGH}|\[(?:{_HIGH}(?:-{_HIGH})?)+\])({_LOW}|\[(?:{_LOW}(?:-{_LOW})?)+\])|{_CLASS}|\\.", re.DOTALL
)


@lru_cache(maxsize=4096)
def respelt(pattern: str) -> str:
    """The pattern itself, if the validator takes it or no spelling would help."""
    if _is_valid(pattern) and not MISREAD.search(pattern):
        return pattern
    plain = _PAIR.sub(_joined, _POSIX_CLASS.sub(_without_posix, pattern))
    groups = sum(map(bool, _GROUP.findall(plain)))
    strict = _TOKEN.sub(lambda token: _outside_class(token[0], groups, has_names="(?<" in plain), plain)
    return strict if _is_valid(strict) else pattern


def _without_posix(token: re.Match[str]) -> str:
    return token[0][0] + re.sub(_POSIX_NAME, lambda named: _POSIX[named[1]], token[0][1:])


def _joined(token: re.Match[str]) -> str:
    """A high surrogate and then a low one, or a class of either, as the class of the characters that they spell."""
    if not token[1]:
        return token[0]
    highs, lows = _spans(token[1], 0xD800), _spans(token[2], 0xDC00)
    if lows == [(0, 1023)]:
        spans = [(first << 10, last << 10 | 1023) for first, last in highs]
    else:
        each = sorted({high for first, last in highs for high in range(first, last + 1)})
        spans = [(high << 10 | first, high << 10 | last) for high in each for first, last in lows]
    return "[" + "".join(rf"\u{{{0x10000 + first:x}}}-\u{{{0x10000 + last:x}}}" for first, last in spans) + "]"


def _spans(surrogates: str, base: int) -> list[tuple[int, int]]:
    found = re.findall(r"\\u(\w{4})(?:-\\u(\w{4}))?", surrogates)
    return [(int(first, 16) - base, int(last or first, 16) - base) for first, last in found]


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
