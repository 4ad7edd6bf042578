"""Keeping known secret values out of text."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from html import escape
from typing import Any
from urllib.parse import quote, quote_plus

REDACTED = "[redacted]"

# A credential shorter than this is as likely to be an ordinary word or number, so results keep it.
_MIN_IN_RESULTS = 8
_MIN_ELSEWHERE = 4

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|token|authorization|cookie|credential|apikey|accesskey|privatekey|secretkey"
    r"|signingkey|sessionkey|connectionstring|cardnumber|cvv|cvc)s?(value|hash|confirmation)?$|^(pwd|jwt|ssn|otp|pin)$"
)
_NOT_SECRET = re.compile(r"(page|next|continuation|sync|progress)token$|tokens$")


def is_secret_name(name: str) -> bool:
    return _ends_like_a_secret(name[-64:])


@lru_cache(maxsize=4096)
def _ends_like_a_secret(name: str) -> bool:
    plain = plain_name(name)
    return bool(_SECRET_NAME.search(plain)) and not _NOT_SECRET.search(plain)


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


class Scrubber:
    """Replaces some values, in each spelling that an echo of them is likely to have."""

    def __init__(self, values: Iterable[str]) -> None:
        spellings = set()
        for value in values:
            in_json = json.dumps(value)[1:-1]
            spellings |= {value, in_json, in_json.replace("/", "\\/"), json.dumps(value, ensure_ascii=False)[1:-1]}
            spellings |= {quote(value), quote(value, safe=""), quote_plus(value), escape(value)}
        self._spellings = sorted(spellings, key=len, reverse=True)
        self._encoded = [spelling.encode() for spelling in self._spellings]

    def __bool__(self) -> bool:
        return bool(self._spellings)

    def text(self, text: str) -> str:
        for spelling in self._spellings:
            if spelling in text:
                text = text.replace(spelling, REDACTED)
        return text

    def data(self, data: bytes) -> bytes:
        for spelling in self._encoded:
            if spelling in data:
                data = data.replace(spelling, REDACTED.encode())
        return data

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return value


class Secrets:
    """A result loses only sure credentials, since it must arrive intact. Errors and logs lose what might be one too."""

    def __init__(self, credentials: Iterable[str] = (), private: Iterable[str] = ()) -> None:
        credentials = {value for value in credentials if len(value) >= _MIN_ELSEWHERE}
        self.in_results = Scrubber(value for value in credentials if len(value) >= _MIN_IN_RESULTS)
        self.elsewhere = Scrubber(credentials | {value for value in private if len(value) >= _MIN_IN_RESULTS})

    def for_reply(self, upstream: str, *, failed: bool) -> Scrubber:
        return self.elsewhere if failed else self.in_results
