"""Where a call's targets came from: what a family of runs has read, and whether a trusted source supplied each.

A word is vouched for if a goal has it, or a trusted result had it before the model wrote it to any tool.
"""

from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from msgspec import Struct

from callgate_gateway.core.call import IMPLICIT_RUN, Aim
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.outcome import Target
from callgate_gateway.core.run import IMPLICIT_SECONDS, KEEP_SECONDS
from callgate_gateway.runs import provenance_words as words
from callgate_gateway.runs.fingerprints import WordHashes
from callgate_gateway.runs.provenance_pages import MAX_WORDS, Pages, Source
from callgate_gateway.runs.provenance_words import WHOLE, has_targets
from callgate_gateway.store.protocol import Puts, Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

__all__ = ["History", "Reading", "Trail", "aim_of", "describe", "has_targets", "own_words", "reading_of"]

MAX_TARGET_WORDS = 1000  # In one call. Further targets count as untrusted.
_UNTRUSTED_WORDS = MAX_WORDS // 4  # Of one result, so that a long page leaves room for the next.
_MAX_DESCRIBED = 3
_RENEW_SECONDS = 10
# A third of any English text, and never worth tracing to a step.
_COMMON = frozenset(words.split(
    "a about an and any are as at be but by can for from has have http https i if in is it me my no not now of on or "
    "our please should so that the them there they this to us was we were will with would you your"
))  # fmt: skip


class Reading(Struct):
    """The hashes of a result's words."""

    trusted: bytes
    untrusted: bytes


def aim_of(tool: Tool, arguments: dict[str, Any], hashes: WordHashes) -> Aim:
    targets: dict[str, tuple[tuple[bytes, ...], bytes | None]] = {}
    room = MAX_TARGET_WORDS
    for value, parts, is_short_id in words.candidates(tool, arguments):
        if value not in targets or is_short_id:
            room -= len(parts) or 1
            whole = hashes[WHOLE + value.lower().encode()] if is_short_id else None
            targets[value] = (tuple(map(hashes.__getitem__, parts)), whole) if room >= 0 else ((), None)
            if len(targets) > 2 * MAX_TARGET_WORDS:
                break
    return Aim(targets, own_words(tool, arguments, hashes))


def reading_of(tool: Tool, content: Any, own: set[bytes] | None, hashes: WordHashes, *, failed: bool) -> Reading:
    """A result never vouches for `own`, the words of its call's arguments, and for nothing if they are not known."""
    trusted, untrusted = words.by_trust(tool, content, failed=failed)
    hash_of = hashes.__getitem__
    vouched: set[bytes] = set()
    if trusted and own is not None:
        vouched.update(map(hash_of, islice(words.words_in(trusted, MAX_WORDS), MAX_WORDS)))
        fields = islice(words.whole_fields(trusted), MAX_WORDS)
        vouched.update([hash_of(field) for field in fields if hash_of(field[len(WHOLE) :]) not in own])
        vouched -= own
    supplied: Iterable[bytes] = (found := words.words_in(untrusted, _UNTRUSTED_WORDS) - _COMMON)
    if len(found) > _UNTRUSTED_WORDS:
        supplied = sorted(found, key=words.is_address, reverse=True)[:_UNTRUSTED_WORDS]
    return Reading(b"".join(vouched), b"".join(map(hash_of, supplied)))


def own_words(tool: Tool, arguments: dict[str, Any], hashes: WordHashes) -> set[bytes] | None:
    """The hashes of what the model wrote. None if they are too many."""
    if tool.supplied:
        arguments = {name: value for name, value in arguments.items() if name not in tool.supplied}
    texts = words.texts_in(arguments)
    found = words.words_in(texts, MAX_WORDS) | words.whole_fields(texts)
    return set(map(hashes.__getitem__, found)) if len(found) <= MAX_WORDS else None


@lru_cache(maxsize=256)
def _words_of_goal(goal: str) -> frozenset[bytes]:
    return frozenset(map(words.plain, words.split(goal)))


class History(Struct):
    """What the store holds of one family's reads."""

    txn: Transaction
    root_id: str
    user: str = ""  # Those who share an agent's name do not vouch for each other in its implicit run.

    @property
    def has_read_untrusted(self) -> bool:
        return self.txn.get(f"untrusted:{self.root_id}") is not None

    def note_untrusted_read(self) -> None:
        txn, key = self.txn, f"untrusted:{self.root_id}"
        last = txn.get(key)
        if self.root_id != IMPLICIT_RUN:
            if last is None:
                txn.put(key, b"%f" % txn.now, KEEP_SECONDS)
        elif last is None or float(last) <= txn.now - _RENEW_SECONDS:
            txn.put(key, b"%f" % txn.now, IMPLICIT_SECONDS + _RENEW_SECONDS)

    def note_written(self, own: set[bytes] | None) -> None:
        """Before it is sent, since another call could read it back at once."""
        if own != set():
            self._pages("vouched").add(Source("", "", b"".join(own or ())), lazy=False, is_complete=own is not None)

    def note_reading(self, call_id: str, tool_name: str, reading: Reading) -> None:
        if reading.trusted:
            self._pages("vouched").add(Source(call_id, "", reading.trusted), lazy=True)
        if reading.untrusted:
            self._pages("supplied").add(Source(call_id, tool_name, reading.untrusted), lazy=True)

    def untrusted_targets(self, aim: Aim, goals: Iterable[str], hashes: WordHashes) -> list[Target]:
        if not aim.targets or not self.has_read_untrusted:
            return []
        given = {hashes[word] for goal in goals for word in _words_of_goal(goal)}
        doubted = {
            value: ([part for part in parts if part not in given], whole)
            for value, (parts, whole) in aim.targets.items()
            if not (parts and given.issuperset(parts))
        }
        needed = {each for parts, whole in doubted.values() for each in ([whole] if whole else parts)}
        vouched = {each for each, source in self._pages("vouched").first_sources(needed).items() if source.call_id}
        held = {
            value: parts if whole else [part for part in parts if part not in vouched]
            for value, (parts, whole) in doubted.items()
            if not (whole in vouched if whole else parts and vouched.issuperset(parts))
        }
        for value, parts in held.items():
            if len(groups := words.split(value.replace("-", " "))) > 1:  # Models regroup IBANs and phone numbers.
                parts.append(hashes[b"".join(groups)])
        sources = self._pages("supplied").first_sources({part for parts in held.values() for part in parts})
        return [_traced(value, [sources[part] for part in parts if part in sources]) for value, parts in held.items()]

    def _pages(self, kind: str) -> Pages:
        if self.root_id == IMPLICIT_RUN:
            return Pages(self.txn, f"{kind}:{IMPLICIT_RUN}\t{self.user}", True)
        return Pages(self.txn, f"{kind}:{self.root_id}", False)


def _traced(value: str, sources: list[Source]) -> Target:
    """A value of several words was not there until the last of them was. Ids sort by time."""
    source = max(sources, key=lambda each: each.call_id, default=None)
    return Target(value, source.call_id, source.tool) if source else Target(value)


def describe(targets: list[Target]) -> str:
    """For a refusal: which values, and the step that first supplied each."""
    sentences = [
        f'"{shorten(target.value, 100)}" '
        + (
            f"came from the untrusted result of {target.tool} (call {target.call_id})."
            if target.call_id
            else "is in neither the run's goal nor a trusted result."
        )
        for target in targets[:_MAX_DESCRIBED]
    ]
    return " ".join(sentences + ["There are more such values."] * (len(targets) > _MAX_DESCRIBED))


class Trail:
    """The same judgement in memory, for one family of recorded or imagined calls."""

    _hashes = WordHashes(b"")  # Shared, since a replay keeps many trails.

    def __init__(self) -> None:
        puts: Puts = {}
        self._history = History(Transaction(0, puts, partial(_stored, puts)), "")
        self._goals: list[str] = []

    def trust(self, goal: str) -> None:
        self._goals.append(goal)

    @property
    def has_read_untrusted(self) -> bool:
        return self._history.has_read_untrusted

    def note_untrusted_read(self) -> None:
        """One whose result is not known."""
        self._history.note_untrusted_read()

    def read(self, call_id: str, tool: Tool, arguments: dict[str, Any], content: Any, *, failed: bool = False) -> None:
        """A call that ran, and its result."""
        if tool.route is None:
            return
        own = own_words(tool, arguments, self._hashes)
        if tool.effect is not Effect.READ:
            self._history.note_written(own)
        if tool.untrusted:
            self._history.note_untrusted_read()
        reading = reading_of(tool, content, own, self._hashes, failed=failed)
        self._history.note_reading(call_id, tool.name, reading)

    def untrusted_targets(self, tool: Tool, arguments: dict[str, Any], goals: Iterable[str] = ()) -> list[Target]:
        """`goals` are trusted for this call alone."""
        if not has_targets(tool):
            return []
        aim = aim_of(tool, arguments, self._hashes)
        return self._history.untrusted_targets(aim, (*self._goals, *goals), self._hashes)


def _stored(puts: Puts, key: str) -> bytes | None:
    return puts[key][0] if key in puts else None
