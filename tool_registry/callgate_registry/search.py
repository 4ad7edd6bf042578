"""Ranks a catalogue's tools against a few words, or against one another."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import islice

from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

MAX_QUERY_CHARACTERS = 2000
MAX_QUERY_WORDS = 32

_WEIGHTS = {"name": 3.0, "when_to_use": 1.5, "description": 1.0}
_SATURATION = 1.2  # BM25's k1
_LENGTH_PENALTY = 0.75  # BM25's b
# How alike two descriptions must be. Among 269 real tools, the best wrong pair to pass the other checks scored 0.73.
_ALIKE_UNDER_ONE_NAME = 0.6
_ALIKE_UNDER_TWO_NAMES = 0.8

_CASE_CHANGE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so each character is a word.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_ENDING = re.compile(r"(?<=...)(?:ies|ied|ing|es|ed|(?<!s)s|e|y)$")
_FILLER_TEXT = "a an and are as at be by for from i in is it me my of on or that the this to use when with you your"
_FILLER = frozenset(_FILLER_TEXT.split())


class SearchIndex:
    """BM25F over an inverted index. Equal scores keep the catalogue's order."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._tools = list(tools)
        counts: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for field, weight in _WEIGHTS.items():
            texts = [_words(getattr(tool, field)) for tool in self._tools]
            average = sum(map(len, texts)) / max(1, sum(map(bool, texts)))
            for position, words in enumerate(texts):
                for word in words:
                    counts[word][position] += weight / (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * len(words) / average)
        self._postings = {
            word: {position: count / (count + _SATURATION) for position, count in found.items()}
            for word, found in counts.items()
        }

    def rank(self, query: str, among: Callable[[Tool], bool], limit: int) -> list[Tool]:
        """The tools that share a word with the start of the query, best first. A tool's exact name beats all."""
        scores: dict[int, float] = defaultdict(float)
        for word in list(dict.fromkeys(_words(query[:MAX_QUERY_CHARACTERS])))[:MAX_QUERY_WORDS]:
            rarity = self._rarity(word)
            for position, strength in self._postings.get(word, {}).items():
                scores[position] += rarity * strength
        name = query.strip()
        scores.update((position, math.inf) for position, tool in enumerate(self._tools) if tool.name == name)
        return self._best(scores, among, limit)

    def similar(self, tool: Tool, among: Callable[[Tool], bool], limit: int) -> list[Tool]:
        """Tools that could stand in for this one, which for most tools is none.

        Shared words are not enough: `add_sub_issue` and `remove_sub_issue` share nearly all of theirs. So the other
        tool must also do the same thing to the same subject, and need no further argument.
        """
        subject = _subject(tool)
        scores = {}
        for position in self._postings.get(max(subject, key=self._rarity, default=""), ()):
            other = self._tools[position]
            if other.name == tool.name or not _could_replace(other, tool, subject):
                continue
            needed = _ALIKE_UNDER_ONE_NAME if _own_name(other) == _own_name(tool) else _ALIKE_UNDER_TWO_NAMES
            if (likeness := _likeness(tool, other)) >= needed:
                scores[position] = likeness
        return self._best(scores, among, limit)

    def _rarity(self, word: str) -> float:
        holders = len(self._postings.get(word, ()))
        return math.log(1 + (len(self._tools) - holders + 0.5) / (holders + 0.5))

    def _best(self, scores: dict[int, float], among: Callable[[Tool], bool], limit: int) -> list[Tool]:
        """Asks `among`, which may be slow, about no more tools than it takes to fill the list."""
        ranked = sorted(scores, key=lambda position: (-scores[position], position))
        return list(islice(filter(among, (self._tools[position] for position in ranked)), limit))


def _split(text: str) -> list[str]:
    return _WORD.findall(_CASE_CHANGE.sub(" ", text).casefold())


def _words(text: str) -> list[str]:
    return [_ENDING.sub("", word) for word in _split(text) if word not in _FILLER]


def _told(tool: Tool) -> list[str]:
    return _words(f"{tool.description} {tool.when_to_use}")


def _own_name(tool: Tool) -> list[str]:
    upstream = _split(tool.upstream)
    words = _split(tool.name)
    return words[len(upstream) :] if words[: len(upstream)] == upstream else words


def _subject(tool: Tool) -> list[str]:
    """The words of a name that its description bears out. The rest, such as `v2` or `primary`, are only labels."""
    told = set(_told(tool))
    return [word for word in _words(" ".join(_own_name(tool))) if word in told]


def _could_replace(other: Tool, tool: Tool, subject: list[str]) -> bool:
    if tool.effect is other.effect is Effect.READ:
        same_job = set(subject) <= set(_words(other.name)) and tool.shown.required <= other.shown.properties.keys()
    else:  # A wrong guess would change something, so the names must agree to the letter.
        same_job = _own_name(other) == _own_name(tool)
    return same_job and other.shown.required <= tool.shown.properties.keys()


def _likeness(first: Tool, second: Tool) -> float:
    """The cosine of the two descriptions."""
    one, other = Counter(_told(first)), Counter(_told(second))
    lengths = math.hypot(*one.values()) * math.hypot(*other.values())
    return sum(count * other[word] for word, count in one.items()) / lengths if lengths else 0.0
