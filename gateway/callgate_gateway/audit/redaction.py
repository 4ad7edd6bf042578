"""Taking secrets out of a value before any of it is stored."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from callgate_gateway.audit.cutting import MARGIN_CHARS, Head, cut
from callgate_gateway.audit.records import CUT
from callgate_gateway.config.settings import AuditSettings
from callgate_gateway.core.secret_forms import TOKENS, Finder, Span, is_card_number
from callgate_gateway.core.secret_names import is_secret_name, is_service_key, plain_name
from callgate_gateway.core.secrets import REDACTED, Scrubber, Secrets, spellings
from callgate_registry.files import Location
from callgate_registry.schemas import Schema

_MAX_DEPTH = 70
_MIN_ECHO_CHARS = 4
_MIN_FOUND_ECHO_CHARS = 8  # What follows `token:` in prose is often an ordinary word.
_ECHO_HEAD_CHARS = 32  # Messages quote the start of a long value, so that much identifies it.
_MAX_ECHOES = 200
_MAX_LEARNT, _MAX_LEARNT_CHARS = 4096, 32
_SCALARS = frozenset({int, float, bool, type(None)})
_MIN_CARD_NUMBER = 3 * 10**13
_JSON, _JSON_OR_FLAG = re.compile(r"\s*[{\[]"), re.compile(r"\s*[{\[-]")
_PAIR_NAMES = frozenset({"name", "Name", "key", "Key", "field", "header", "ParameterKey", "ParameterName"})
_PAIR_VALUES = frozenset({"value", "Value", "values", "val", "ParameterValue"})

# In an event, the fields that hold more of the gateway's own fields, and those that hold what someone else wrote.
_OWN_PARTS = frozenset({"steps", "check", "failed", "left", "repeats", "untrusted_targets", "edits"})
_OTHERS_WORDS = frozenset({"goal", "note", "reason", "message", "user", "address", "value"})

# What is cut off is searched only for these, in lower case and with every separator as a quote. Each costs one pass.
_NAME_ENDS = (b"pass", b'pwd"', b"secret", b"token", b'key"', b'auth"', b"authoriz", b"credential", b"cookie")
_FOLDED = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ=:' \\>", b'abcdefghijklmnopqrstuvwxyz""""""')
_MAX_MENTIONS = 1000
_MENTION_BYTES, _MAX_SECRET_BYTES = 200, 8192
_MEMBER_TEXT = re.compile(r'"([^"]*)"(\s*:)?')

_STEP_CHARS, _MAX_TOKEN_CHARS = 16_384, 4096
_ONE_WORD = re.compile(r"\w[\w.+=:-]*")

Marks = dict[str | int, "Marks | None"]  # A tree of the places that a schema calls secret; None is such a place.


class Redactor:
    """What one deployment hides."""

    def __init__(self, secrets: Secrets, settings: AuditSettings) -> None:
        self.secrets = secrets
        self.scrubber = secrets.for_record(None)
        self.patterns = settings.redact_patterns
        self.max_bytes = settings.max_bytes
        self.margin = max(MARGIN_CHARS, self.scrubber.longest)
        self.name_ends = (*_NAME_ENDS, *(name.lower().encode().translate(_FOLDED) for name in settings.redact_keys))
        self._names = frozenset(filter(None, map(plain_name, settings.redact_keys)))
        self.is_secret = self._is_secret if self._names else is_secret_name
        self.finder = Finder(self.is_secret, sorted(self._names))
        self._harmless: set[str] = set()

    def is_harmless(self, value: Any) -> bool:
        """Whether it surely has nothing to hide. The same names and short values come in call after call."""
        known, texts = self._harmless, set()
        pending: list[tuple[Any, int]] = [(value if type(value) is dict else [value], 0)]
        for members, depth in pending:
            if type(members) is dict:
                if not known.issuperset(members):
                    texts |= members.keys() - known
                members = members.values()
            for item in members:
                kind = type(item)
                if kind is str:
                    if item in known:
                        continue
                    inner, is_whole = _decoded(item) if _JSON.match(item) else (None, False)
                    if not is_whole:
                        texts.add(item)
                    elif depth < _MAX_DEPTH and self.secrets.elsewhere.text(item) is item and not self.is_secret(item):
                        pending.append((inner, depth + 1))
                    else:
                        return False
                elif (kind is dict or kind is list) and depth < _MAX_DEPTH:
                    pending.append((item, depth + 1))
                elif kind not in _SCALARS or (kind is int and item >= _MIN_CARD_NUMBER):
                    return False
        return not texts or self._learn(texts)

    def _learn(self, texts: set[str]) -> bool:
        # A name or a flag is itself harmless, but what stands beside it may not be.
        joined = "\n".join(texts)
        if any(map(_JSON_OR_FLAG.match, texts)) or self.secrets.elsewhere.text(joined) is not joined:
            return False
        for text in texts if self._names or self.patterns else self.finder.suspects(texts):
            if text[-4:].lower() in ("_key", "-key") or self.is_secret(text) or self.spans(text):
                return False
        if len(self._harmless) >= _MAX_LEARNT:
            self._harmless.clear()
        for text in texts:
            if len(text) <= _MAX_LEARNT_CHARS:
                self._harmless.add(text)
        return True

    def _is_secret(self, name: str) -> bool:
        return is_secret_name(name) or plain_name(name) in self._names

    def spans(self, text: str) -> list[Span]:
        spans = self.finder.spans(text)
        for pattern in self.patterns:
            spans += [found.span() for found in pattern.finditer(text) if found[0]]
        return spans

    def text(self, text: str) -> str:
        text = self.scrubber.text(text)
        return _without(text, self.spans(text))


class Redaction(msgspec.Struct):
    """The redaction of one call. What it hides in one place, it also hides wherever that is echoed.

    Only what will be stored is read closely, so the work is bounded by `audit.max_bytes`.
    """

    _redactor: Redactor
    scrubber: Scrubber
    _echoes: dict[str, list[str]] = {}  # Each secret, and the spellings of its start.
    found: bool = False
    lost_track: bool = False  # There were too many secrets to know them all, so an echo might not be recognised.

    def value(self, value: Any, schema: Schema | None = None, *, too_long: bool = False) -> Any:
        redactor = self._redactor
        if too_long:
            value = cut(value, redactor.max_bytes, redactor.margin)
        locations = schema.secret_locations(value) if schema and schema.has_secrets else ()
        if schema and type(value) is dict and (missing := schema.required - {*value}):
            # Fields that stand beside their object are as secret as its name makes them.
            homes = [schema.shape.member(name) for name in missing if redactor.is_secret(name)]
            locations = [*locations, *((key,) for home in homes for key in home.declared if key in value)]
        if not (too_long or locations or self._echoes) and redactor.is_harmless(value):
            return value
        cleaned = self._hide(value) if () in locations else self._clean(value, _marks(locations), 0)
        return self._without_echoes(cleaned) if too_long or self._echoes else cleaned

    def event(self, detail: dict[str, Any]) -> Any:
        """`redact_keys: [id, status]` is about tools' fields. Review could not read an event without its own."""
        if self._redactor.is_harmless(detail):
            return detail
        return self._without_echoes(self._clean(detail, {}, 0, own=True))

    def _without_echoes(self, cleaned: Any) -> Any:
        # Few secrets are echoed at all, and one search of the whole says which.
        whole = "\0".join(_texts(cleaned))
        echoed = [(head, secret) for secret, heads in self._echoes.items() for head in heads if head in whole]
        return _finished(cleaned, sorted(echoed, key=lambda echo: -len(echo[1])))

    def search(self, encoded: bytes) -> None:
        """Learns the named secrets in JSON that is too long to read closely, since what is stored may echo them."""
        folded, left = encoded.translate(_FOLDED), _MAX_MENTIONS * _MENTION_BYTES
        if not self._redactor.is_secret("key"):
            folded = folded.replace(b'"key"', b'"___"')  # Rows often have one each.
        for needle in self._redactor.name_ends:
            position = -1
            while not self.lost_track and (position := folded.find(needle, position + 1)) >= 0:
                for length in (_MENTION_BYTES, _MAX_SECRET_BYTES):
                    left -= length
                    if left >= 0 and self._learn_value(encoded, position, length):
                        break
                else:
                    self.found = self.lost_track = True

    def _learn_value(self, encoded: bytes, position: int, length: int) -> bool:
        """Remembers the value of the name at a position, if it is a secret. False if it is longer than `length`."""
        before = _unescaped(encoded[max(0, position - 60) : position])
        text = before + _unescaped(encoded[position : position + length])
        if span := self._redactor.finder.value_of_name(text, len(before))[1]:
            if span[1] == len(text) and position + length < len(encoded):
                return False
            value = text[slice(*span)]
            if value.startswith(("{", "[")):
                self._hide([member for member, is_key in _MEMBER_TEXT.findall(value) if not is_key])
            elif text.endswith('":"', 0, span[0]):
                self._hide(value)
            self._remember_found(value)
        return True

    def _clean(self, value: Any, marks: Marks, depth: int, program: object = None, *, own: bool = False) -> Any:
        if isinstance(value, str):
            return self._hide(value) if marks else self._clean_text(value, depth)
        if not isinstance(value, dict | list):
            is_card = type(value) is int and _MIN_CARD_NUMBER <= value < 10**16 and is_card_number(str(value))
            return self._hide(value) if is_card else value
        if depth > _MAX_DEPTH:
            return "…"
        if isinstance(value, list):
            return self._clean_list(value, marks, depth, program, own)
        is_secret, program = self._redactor.is_secret, value.get("command")
        pair = any(isinstance(name := value[key], str) and is_secret(name) for key in value.keys() & _PAIR_NAMES)
        cleaned = {}
        for key, item in value.items():
            inner = marks.get(key, {})
            named = is_secret_name(key) if own and key not in _OTHERS_WORDS else is_secret(key)
            named = named or (pair and key in _PAIR_VALUES)
            if inner is None or named or (isinstance(item, str) and is_service_key(key, item)):
                item = self._hide(item)
            elif not (key.endswith(("_id", "Id", "ID")) and isinstance(item, str | int) and str(item).isdigit()):
                # One long id in ten has a card's checksum.
                item = self._clean(item, inner, depth + 1, program, own=own and key in _OWN_PARTS)
            cleaned[self._clean_text(key, _MAX_DEPTH)] = item
        return cleaned

    def _clean_list(self, items: list[Any], marks: Marks, depth: int, program: object, own: bool) -> list[Any]:
        starts = dict(self._redactor.finder.in_words(items, program))
        if len(items) == 2 and isinstance(items[0], str) and " " not in items[0] and self._redactor.is_secret(items[0]):
            starts[1] = 0
        cleaned = []
        for index, item in enumerate(items):
            inner = marks.get(index, {})
            if inner is None or starts.get(index) == 0:
                cleaned.append(self._hide(item))
            elif start := starts.get(index):
                cleaned.append(item[:start] + self._hide(item[start:]))
            else:
                cleaned.append(self._clean(item, inner, depth + 1, own=own))
        return cleaned

    def _clean_text(self, text: str, depth: int) -> str:
        cleaned = self.scrubber.text(text)
        if depth < _MAX_DEPTH and type(text) is str and _JSON.match(cleaned):
            inner, is_whole = _decoded(cleaned)
            with suppress(RecursionError):
                if (redacted := self._clean(inner, {}, depth + 1)) != inner:
                    return msgspec.json.encode(redacted).decode()
                if is_whole:
                    return cleaned
        if spans := self._redactor.spans(cleaned):
            for start, end in spans:
                self._remember_found(cleaned[start:end])
            cleaned = _without(cleaned, spans)
        return Head(cleaned, text.length, text.margin) if isinstance(text, Head) else cleaned

    def _hide(self, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value
        self.found = True
        for text in _texts(value, keys=False):
            self.lost_track |= text.startswith(CUT)
            self._remember(text)
            if " " in text or ":" in text:  # `Token abc` and `ada:abc` may be echoed as `abc`.
                self._remember_found(text.rpartition(" ")[2].rpartition(":")[2])
        return REDACTED

    def _remember_found(self, secret: str) -> None:
        self.found = True
        if len(secret) >= _MIN_FOUND_ECHO_CHARS:
            self._remember(secret)

    def _remember(self, secret: str) -> None:
        if len(secret) < _MIN_ECHO_CHARS or secret in self._echoes or REDACTED in secret or secret.startswith(CUT):
            return
        if len(self._echoes) < _MAX_ECHOES:
            self._echoes[secret] = spellings(secret[:_ECHO_HEAD_CHARS])
        else:
            self.lost_track = True


class ForApprover:
    """Hides secret fields and tokens, and no other text: `password='…'` in a command could hide what it does.

    It reads everything, in linear time and in short steps, and changes nothing shared, so it can run in a thread.
    """

    def __init__(self, redactor: Redactor) -> None:
        self._is_secret = redactor.is_secret
        self._scrubber = redactor.secrets.for_reply(None, failed=False)
        self._patterns = (TOKENS, *redactor.patterns)
        self._names: dict[str, tuple[str, bool]] = {}  # Rows repeat their keys: each as shown, and whether secret.

    def value(self, value: Any, schema: Schema | None = None) -> Any:
        locations = schema.secret_locations(value) if schema else ()
        return self._clean(value, None if () in locations else _marks(locations))

    def _clean(self, value: Any, marks: Marks | None) -> Any:
        if marks is None or (marks and isinstance(value, str)):
            return value if value is None or isinstance(value, bool) else REDACTED
        if isinstance(value, list):
            return [self._clean(item, marks.get(index, {})) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return self._text(value) if isinstance(value, str) else value
        cleaned: dict[str, Any] = {}
        for key, item in value.items():
            if key not in self._names:
                self._names[key] = self._text(key), self._is_secret(key)
            shown, secret = self._names[key]
            if shown != key and (shown in cleaned or shown in value):  # No member may replace another.
                shown += f" ({len(cleaned) + 1})"
            cleaned[shown] = self._clean(item, None if secret else marks.get(key, {}))
        return cleaned

    def _text(self, text: str) -> str:
        text, spans = self._scrubber.text(text), []
        for step in range(0, len(text), _STEP_CHARS):
            for pattern in self._patterns:
                for found in pattern.finditer(text, step, step + _STEP_CHARS + _MAX_TOKEN_CHARS):
                    if found.start() < step + _STEP_CHARS and _ONE_WORD.fullmatch(found[0]):
                        spans.append(found.span())
        return _without(text, spans) if spans else text


def without_texts(value: Any) -> Any:
    """Its shape and numbers, for when any text might be an echo."""
    if isinstance(value, dict):
        return {key: without_texts(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_texts(item) for item in value]
    may_echo = isinstance(value, str) and len(value) >= _MIN_ECHO_CHARS and not value.startswith(CUT)
    return REDACTED if may_echo else value


def _decoded(text: str) -> tuple[Any, bool]:
    """The JSON in a string, as in MCP results, and whether that is all of it: a repeated key drops a member."""
    try:
        inner = msgspec.json.decode(text)
        return inner, msgspec.json.encode(inner).count(b":") == text.count(":")
    except (ValueError, RecursionError):
        return None, False


def _marks(locations: Iterable[Location]) -> Marks:
    root: Marks = {}
    for *steps, last in locations:
        node: Marks | None = root
        for step in steps:
            node = None if node is None else node.setdefault(step, {})
        if node is not None:
            node[last] = None
    return root


def _without(text: str, spans: list[Span]) -> str:
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _unescaped(encoded: bytes) -> str:
    return encoded.decode(errors="ignore").replace("\\n", "\n").replace('\\"', '"')


def _texts(value: Any, *, keys: bool = True) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            pending += [*item.values(), *(item if keys else ())]
        elif isinstance(item, list):
            pending += item
        elif item is not None and not isinstance(item, bool):
            yield str(item)


def _finished(value: Any, echoes: list[tuple[str, str]]) -> Any:
    """Without the echoes, each given as a spelling of a secret's start and the secret, and without margins."""
    if isinstance(value, dict):
        return {_finished(key, echoes): _finished(item, echoes) for key, item in value.items()}
    if isinstance(value, list):
        return [_finished(item, echoes) for item in value]
    if not isinstance(value, str):
        spelt = str(value)
        return REDACTED if type(value) is not bool and (spelt, spelt) in echoes else value
    text, spans = str(value), []
    for head, secret in echoes:
        start = text.find(head)
        while start >= 0:
            end = start + len(head)
            if text.startswith(secret, start):
                end = start + len(secret)
            elif len(secret) > _ECHO_HEAD_CHARS:  # The rest may be cut or escaped, so all that could be it goes.
                end += len(text[end : end + 2 * len(secret)].partition('"')[0])
            spans.append((start, end))
            start = text.find(head, end)
    text = _without(text, spans) if spans else text
    return Head(text, value.length, value.margin).finished() if isinstance(value, Head) else text
