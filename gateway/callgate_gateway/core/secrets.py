"""Keeping known secret values out of text."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from html import escape
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus

import msgspec

from callgate_gateway.core.issued_tokens import IssuedTokens
from callgate_gateway.core.secret_names import SHORT_CHARS, is_ordinary, is_short_word

REDACTED = "[redacted]"

_MAX_NESTING = 3  # Of JSON inside a string of JSON.
_ALPHANUMERIC = re.compile(r"[A-Za-z0-9]+")
_ESCAPED_ALPHANUMERIC = re.compile(r"\\u00(?:3[0-9]|[46][1-9a-fA-F]|[57][0-9aA])")
_NUMBER_CHARS = "0123456789+-.eE"
_NUMBER = re.compile(r"[0-9+.eE-]*")
_STARTS_LIKE_JSON = re.compile(r"\s*[{\[]")
_JSON = msgspec.json.Decoder(msgspec.Raw)


class Scrubber:
    """Replaces some values, in each spelling that an echo of them is likely to have.

    An ordinary value is replaced only where it stands alone. Text with nothing to replace is returned as it came.
    """

    def __init__(self, values: Iterable[str]) -> None:
        self.issued: IssuedTokens | None = None
        # A value's longest run of letters and digits is in all its spellings, so one search rules them all out.
        self._replacements: list[tuple[str, list[str], re.Pattern[str] | None]] = []
        for value in sorted(set(values), key=lambda value: (-len(value), value)):
            run, written = max(_ALPHANUMERIC.findall(value), key=len, default=""), spellings(value)
            self._replacements.append((run, written, _standing_alone(written) if is_ordinary(value) else None))
        self._runs = tuple({run for run, _, _ in self._replacements})
        self.longest = max((len(written[0]) for _, written, _ in self._replacements), default=0)

    def text(self, text: str, nesting: int = 0, *, claims_json: bool = False) -> str:
        """If the text is JSON, or lines of it, so is the answer. A lone string or number counts only if claimed."""
        if self.issued and (tokens := self.issued.suspects(text.encode(errors="replace"))):
            text = Scrubber(tokens).text(text, nesting, claims_json=claims_json)
        for run in self._runs:
            if run in text:
                break
        else:
            if not (self._runs and "\\" in text and _ESCAPED_ALPHANUMERIC.search(text)):
                return text
        runs = [run for run in self._runs if run in text]
        if nesting < _MAX_NESTING and (claims_json or _STARTS_LIKE_JSON.match(text)) and _is_json(text):
            return self._json(text, runs, nesting)
        cleaned = text
        for run, written, alone in self._replacements:
            if run in runs and alone:
                cleaned = alone.sub(REDACTED, cleaned)
            elif run in runs:
                for spelling in written:
                    cleaned = cleaned.replace(spelling, REDACTED)
        return text if cleaned == text else cleaned

    def data(self, data: bytes) -> bytes:
        """For bytes that are not text."""
        if self.issued and (tokens := self.issued.suspects(data)):
            data = Scrubber(tokens).data(data)
        if not any(run.encode() in data for run in self._runs):
            return data
        text = data.decode(errors="surrogateescape")
        cleaned = self.text(text, _MAX_NESTING)
        return data if cleaned is text else cleaned.encode(errors="surrogateescape")

    def value(self, value: Any) -> Any:
        text = msgspec.json.encode(value).decode()
        cleaned = self.text(text, claims_json=True)
        return value if cleaned is text else msgspec.json.decode(cleaned)

    def _json(self, text: str, runs: list[str], nesting: int) -> str:
        """Rewrites only the strings and numbers that hold a secret, so that all else keeps its spelling."""
        hits = [found.start() for found in _ESCAPED_ALPHANUMERIC.finditer(text)] if "\\" in text else []
        for run in runs:
            position = -1
            while (position := text.find(run or '"', position + 1)) >= 0:
                hits.append(position)

        @cache
        def rewritten(literal: str) -> str:
            plain = json.loads(literal) if literal[0] == '"' else literal
            cleaned = self.text(plain, nesting + 1)
            return literal if cleaned is plain else json.dumps(cleaned if literal[0] == '"' else REDACTED)

        parts, done = [], 0
        for start, end in _literals_at(text, sorted(hits)):
            if (literal := rewritten(text[start:end])) != text[start:end]:
                parts += [text[done:start], literal]
                done = end
        return "".join([*parts, text[done:]]) if parts else text


class Secret(NamedTuple):
    value: str
    sure: bool = True  # Else it only might be a credential, as a tenant's name in a header might.
    upstream: str | None = None  # The only one in whose replies it is looked for.


class Secrets:
    """A result loses only sure credentials, since it must arrive intact. Errors and logs lose what might be one too."""

    def __init__(self, secrets: Iterable[Secret] = ()) -> None:
        self._secrets = [secret for secret in secrets if len(secret.value) >= (4 if secret.sure else 8)]
        self._scrubbers: dict[tuple[str | None, str], Scrubber] = {}
        self._shared = cache(Scrubber)  # Most upstreams have no secret that is theirs alone.
        self.elsewhere = Scrubber(secret.value for secret in self._secrets)

    def include(self, issued: IssuedTokens) -> None:
        """From now on every scrubber also takes out the tokens that are obtained at run time."""
        for scrubber in (self.elsewhere, *self._scrubbers.values()):
            scrubber.issued = issued

    def for_reply(self, upstream: str | None, *, failed: bool) -> Scrubber:
        use = "error" if failed else "result"
        return self._scrubbers.get((upstream, use)) or self._make(upstream, use)

    def for_record(self, upstream: str | None) -> Scrubber:
        return self._scrubbers.get((upstream, "record")) or self._make(upstream, "record")

    def _make(self, upstream: str | None, use: str) -> Scrubber:
        secrets = [secret for secret in self._secrets if secret.upstream in (None, upstream)]
        if use == "record":
            secrets = [secret for secret in secrets if secret.sure or len(secret.value) >= SHORT_CHARS]
        elif use == "result":  # A password such as `redis` is too common a word to take out of every upstream's data.
            secrets = [each for each in secrets if each.sure and (each.upstream or not is_short_word(each.value))]
        scrubber = self._scrubbers[upstream, use] = self._shared(frozenset(secret.value for secret in secrets))
        scrubber.issued = self.elsewhere.issued
        return scrubber


def spellings(value: str) -> list[str]:
    """As it is, and as JSON, URLs and HTML write it. The longest comes first."""
    if value.isascii() and value.isalnum():
        return [value]
    in_json, in_url = json.dumps(value)[1:-1], quote(value, safe="", errors="replace")
    written = {value, in_json, in_json.replace("/", "\\/"), json.dumps(value, ensure_ascii=False)[1:-1], escape(value)}
    written |= {in_url, in_url.replace("%2F", "/"), quote_plus(value, errors="replace")}
    written.add(re.sub("%..", lambda found: found[0].lower(), in_url))
    return sorted(written, key=lambda spelling: (-len(spelling), spelling))


def _standing_alone(written: list[str]) -> re.Pattern[str]:
    """Not as part of `PLATFORM-12` or `10002000.5`. An escape such as `%20` before it is no part of the word."""
    patterns = []
    for text in map(re.escape, written):
        # The literal comes first, and looks back over itself, which lets `re` skip to it.
        before = rf"(?:(?<!\w{text})(?<!\w-{text})(?<!\d\.{text})|(?<=%\w\w{text})|(?<=\\[nrt]{text}))"
        patterns.append(rf"{text}{before}(?!-?\w|\.\d)")
    return re.compile("|".join(patterns))


def _is_json(text: str) -> bool:
    try:
        _JSON.decode_lines(text)
    except (ValueError, RecursionError):
        return False
    return True


def _literals_at(text: str, positions: list[int]) -> Iterator[tuple[int, int]]:
    """The spans of the strings and numbers of valid JSON that hold these positions, found by counting quotes."""
    if "\\" in text:
        text = text.replace("\\\\", "__").replace('\\"', "__")
    counted = 0  # Always outside any string.
    for position in positions:
        if position < counted:
            continue
        if text.count('"', counted, position) % 2:
            start, counted = text.rfind('"', 0, position), text.index('"', position) + 1
        else:
            start = counted + len(text[counted:position].rstrip(_NUMBER_CHARS))
            counted = number.end() if (number := _NUMBER.match(text, position)) else position
        if start < counted:
            yield start, counted
