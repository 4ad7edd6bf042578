"""Taking secrets out of a value before any of it is stored."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus

import msgspec

from gateway.config.settings import AuditSettings
from gateway.secrets import REDACTED, Secrets, is_secret_name, plain_name
from tool_registry.files import Location
from tool_registry.schemas import Schema

_MAX_DEPTH = 70
_MIN_ECHO_CHARS = 4
_MIN_FOUND_ECHO_CHARS = 8  # What follows `token:` in prose is often an ordinary word.
_ECHO_HEAD_CHARS = 32  # Messages quote the start of a long value, so that much identifies it.
_MAX_ECHOES = 100
_MAX_LEARNT, _MAX_LEARNT_CHARS = 4096, 32
_SCALARS = frozenset({int, float, bool, type(None)})

# A name and its value inside text: a query string, a header, YAML, or JSON that is cut or comes line by line.
_NAME_IN_TEXT = re.compile(r"""(?<![\w-])([\w-]{2,60})\\?["']? ?[:=] ?""")
_VALUE_IN_TEXT = re.compile(r"""\\?"(?:[^"\\]|\\[^"])*\\?"?|'[^']*'?|(?:(?i:bearer|basic) )?[^\s&,;"'}]+""")

_TOKEN_SHAPES = re.compile(
    "|".join(
        (
            r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[^-]|-(?!----))*(?:-----END [A-Z ]{0,20}-----)?",
            r"(?<=://)[^\s/:@]{0,200}:[^\s/@]{1,500}(?=@)",  # A login in a URL.
            r"(?<=[Bb]earer )[\w.~+/-]{16,}=*",
            r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # A JWT.
            r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
            r"\b(?:cg_|gh[pousr]_|github_pat_|glpat-|hf_|npm_|sk-|[sr]k_live_|[sr]k_test_|whsec_|xox[abeprs]-|AIza)[\w-]{20,}",
        )
    )
)
_MIN_TOKEN_CHARS = 12
_ONE_WORD = re.compile(r"\w[\w.+=:-]*")

Marks = dict[str | int, "Marks | None"]  # A tree of the places that a schema calls secret; None is such a place.


class Redactor:
    def __init__(self, secrets: Secrets, settings: AuditSettings) -> None:
        self.scrubber = secrets.elsewhere
        self._names = frozenset(map(plain_name, settings.redact_keys))
        self._patterns = settings.redact_patterns
        self.max_bytes = settings.max_bytes
        self._harmless: set[str] = set()

    def is_harmless(self, value: Any, depth: int = 0) -> bool:
        """Whether it surely has nothing to hide. The same names and short values come in call after call."""
        kind = type(value)
        if kind is str:
            return value in self._harmless or self._learn(value)
        if kind is dict and not (value.keys() <= self._harmless or all(map(self._is_harmless_name, value))):
            return False
        if kind is dict or kind is list:
            for item in value.values() if kind is dict else value:
                if type(item) not in _SCALARS and not (depth < _MAX_DEPTH and self.is_harmless(item, depth + 1)):
                    return False
        return True

    def _is_harmless_name(self, name: str) -> bool:
        return name in self._harmless or (self._learn(name) and not self.is_secret(name))

    def _learn(self, text: str) -> bool:
        if text.lstrip().startswith(("{", "[")) or self.text(text) != text:
            return False
        if len(text) <= _MAX_LEARNT_CHARS and not self.is_secret(text):
            if len(self._harmless) >= _MAX_LEARNT:
                self._harmless.clear()
            self._harmless.add(text)
        return True

    def is_secret(self, name: str) -> bool:
        return is_secret_name(name) or (bool(self._names) and plain_name(name) in self._names)

    def text(self, text: str, hide: Callable[[str], str] = lambda _: REDACTED) -> str:
        text = self.without_tokens(text, hide)
        return self._without_named_values(text, hide) if ":" in text or "=" in text else text

    def without_tokens(self, text: str, hide: Callable[[str], str]) -> str:
        text = self.scrubber.text(text)
        if len(text) >= _MIN_TOKEN_CHARS:
            text = _TOKEN_SHAPES.sub(lambda found: hide(found[0]), text)
        for pattern in self._patterns:
            text = pattern.sub(lambda found: hide(found[0]) if found[0] else "", text)
        return text

    def _without_named_values(self, text: str, hide: Callable[[str], str]) -> str:
        parts, done = [], 0
        for name in _NAME_IN_TEXT.finditer(text):
            if name.start() >= done and self.is_secret(name[1]) and (value := _VALUE_IN_TEXT.match(text, name.end())):
                mark = value[0][0] if value[0][0] in "\"'" else ""
                parts += [text[done : name.end()], mark, hide(value[0].strip("\\\"'")), mark]
                done = value.end()
        return "".join([*parts, text[done:]]) if parts else text


class Redaction:
    """The redaction of one call. What it hides in one place, it also hides wherever that is echoed."""

    __slots__ = ("_echoes", "_hidden", "_redactor")

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._hidden: set[str] = set()
        self._echoes: re.Pattern[str] | None = None

    def value(self, value: Any, schema: Schema | None = None) -> Any:
        known = len(self._hidden)
        locations = schema.secret_locations(value) if schema else ()
        if not locations and not known and self._redactor.is_harmless(value):
            return value
        cleaned = self._hide(value) if () in locations else self._clean(value, _marks(locations), 0)
        if len(self._hidden) == known:
            return cleaned
        self._echoes = re.compile("|".join(_echo_patterns(self._hidden)))
        return self._clean(cleaned, {}, 0)

    def text(self, text: str) -> str:
        text = self._redactor.text(text, self._hide_found)
        return self._echoes.sub(REDACTED, text) if self._echoes else text

    def _clean(self, value: Any, marks: Marks, depth: int) -> Any:
        if isinstance(value, str):
            return self._hide(value) if marks else self._clean_text(value, depth)
        if not isinstance(value, dict | list):
            return REDACTED if self._echoes and type(value) is not bool and str(value) in self._hidden else value
        if depth > _MAX_DEPTH:
            return "…"
        if isinstance(value, list):
            return [self._member(item, marks.get(index, {}), depth) for index, item in enumerate(value)]
        secret = self._redactor.is_secret
        return {
            self.text(key): self._member(item, None if secret(key) else marks.get(key, {}), depth)
            for key, item in value.items()
        }

    def _member(self, value: Any, marks: Marks | None, depth: int) -> Any:
        return self._hide(value) if marks is None else self._clean(value, marks, depth + 1)

    def _clean_text(self, text: str, depth: int) -> str:
        # MCP results, and arguments that a model encoded twice, hold JSON inside a string.
        if text.lstrip()[:1] in ("{", "["):
            with suppress(ValueError, RecursionError):
                inner = msgspec.json.decode(text)
                cleaned = self._clean(inner, {}, depth + 1)
                return text if cleaned == inner else msgspec.json.encode(cleaned).decode()
        return self.text(text)

    def _hide_found(self, secret: str) -> str:
        if len(secret) >= _MIN_FOUND_ECHO_CHARS and REDACTED not in secret:
            self._hide(secret)
        return REDACTED

    def _hide(self, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value
        pending = [value]
        while pending and len(self._hidden) < _MAX_ECHOES:
            item = pending.pop()
            if isinstance(item, dict | list):
                pending += item.values() if isinstance(item, dict) else item
            elif item not in (None, True, False, REDACTED) and len(str(item)) >= _MIN_ECHO_CHARS:
                self._hidden.add(str(item))
        return REDACTED


class ForApprover(Redaction):
    """Hides secret fields and tokens, and no other text: `password='…'` in a command could hide what it does."""

    __slots__ = ()

    def text(self, text: str) -> str:
        return self._redactor.without_tokens(text, lambda found: REDACTED if _ONE_WORD.fullmatch(found) else found)

    def _clean_text(self, text: str, depth: int) -> str:
        return self.text(text)

    def _hide(self, value: Any) -> Any:
        return value if value is None or isinstance(value, bool) else REDACTED


def _marks(locations: Iterable[Location]) -> Marks:
    root: Marks = {}
    for *steps, last in locations:
        node: Marks | None = root
        for step in steps:
            node = None if node is None else node.setdefault(step, {})
        if node is not None:
            node[last] = None
    return root


def _echo_patterns(secrets: Iterable[str]) -> Iterable[str]:
    for secret in sorted(secrets, key=len, reverse=True):
        head = secret[:_ECHO_HEAD_CHARS]
        rest = "" if head == secret else f'[^"]{{0,{2 * len(secret)}}}'
        for spelling in {head, json.dumps(head)[1:-1], quote(head, safe=""), quote_plus(head)}:
            yield re.escape(spelling) + rest
