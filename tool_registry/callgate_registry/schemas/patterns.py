"""Matching a schema's regular expressions in bounded time.

Most run on the validator's linear engine. Lookaround and backreferences need backtracking, which the validator can
neither time nor do without the interpreter lock, so those are rewritten from ECMA-262 for the `regex` package.
"""

import re
import sys
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jsonschema_rs

from callgate_registry.schemas.allowance import allowance
from callgate_registry.schemas.values import cut

LINEAR = jsonschema_rs.RegexOptions()

_FREE_SECONDS = 1e-5  # Of each match, so that many short texts do not add up to a refusal.
_LONG_TEXT = 2_000
_CLASSES = {  # The first and last character of each range.
    "d": "09",
    "w": "09AZ__az",
    "s": "\t\r  \xa0\xa0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f\u3000\u3000\ufeff\ufeff",
}
_ESCAPE = r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[ux]\{\w+\}|k<\w+>|c[A-Za-z]|.)"
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|[.$]", re.DOTALL)
_TOKEN_IN_CLASS = re.compile(rf"{_ESCAPE}|\[", re.DOTALL)
_FLAGS = re.compile(r"(?:\^?\(\?([a-z]+)\))?")


@lru_cache(maxsize=4096)
def linear_test(pattern: str) -> Callable[[str], bool] | None:
    try:
        return jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=LINEAR).is_valid
    except jsonschema_rs.ValidationError:
        return None


def pattern_test(pattern: str) -> Callable[[str], bool]:
    return linear_test(pattern) or partial(_backtrack, pattern)


def _backtrack(pattern: str, text: str) -> bool:
    """Once the allowance is exceeded, the answer means nothing."""
    if allowance.exceeded:
        return True
    if (known := allowance.matches.get((pattern, text))) is not None:
        return known
    if (compiled := _compiled(pattern)) is None:
        allowance.exceeded = f"the pattern {cut(pattern, 200)} is not in a syntax that the gateway can run"
        return True
    started = time.thread_time()
    try:
        seconds = max(allowance.pattern_seconds_left, 0)
        found = compiled.search(text, timeout=seconds, concurrent=len(text) > _LONG_TEXT) is not None
    except (TimeoutError, MemoryError):
        allowance.exceeded = (
            f"matching text of {len(text):,} characters to the pattern {cut(pattern, 200)} goes over the limit of "
            f"{allowance.pattern_limit * 1000:.0f} ms. Send text that plainly matches, or less of it"
        )
        return True
    allowance.pattern_seconds_left -= max(time.thread_time() - started - _FREE_SECONDS, 0)
    allowance.matches[pattern, text] = found
    return found


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> Any:
    import regex  # Few schemas need it, and it is slow to import.

    flags = _FLAGS.findall(pattern)[0]
    plain = {".": "." if "s" in flags else r"[^\n\r\u2028\u2029]", "$": "$" if "m" in flags else r"\Z"}
    plain |= {"[]": "(?!)", "[^]": "(?s:.)"}
    try:
        return regex.compile(_TOKEN.sub(lambda token: plain.get(token[0]) or _outside_class(token[0]), pattern))
    except (regex.error, ValueError):
        return None


def _outside_class(token: str) -> str:
    if token.startswith("["):
        return f"[{_TOKEN_IN_CLASS.sub(lambda inner: _in_class(inner[0]), token[1:-1])}]"
    return f"[{_in_class(token)}]" if token[1].lower() in _CLASSES else _in_class(token)


def _in_class(token: str) -> str:
    if token == "[":
        return r"\["
    letter, rest = token[1], token[2:]
    if letter.lower() in _CLASSES:
        return _ranges(_CLASSES[letter.lower()], negated=letter.isupper())
    if not rest:
        return token
    if letter == "k":
        return rf"\g{rest}"
    if letter == "c":
        return _character(ord(rest) % 32)
    if rest.startswith("{"):
        return _character(int(rest[1:-1], 16))
    return _character(ord(bytes.fromhex(rest.replace(r"\u", "")).decode("utf-16-be")))


def _ranges(ends: str, *, negated: bool) -> str:
    codes = list(map(ord, ends))
    if negated:
        codes = [0, *(code + (1 if at % 2 else -1) for at, code in enumerate(codes)), sys.maxunicode]
    return "".join(f"{_character(low)}-{_character(high)}" for low, high in zip(codes[::2], codes[1::2], strict=True))


def _character(code: int) -> str:
    return rf"\U{code:08x}"
