"""Find the name that a misspelt word was meant to be."""

from collections.abc import Iterable

from rapidfuzz import fuzz, process
from rapidfuzz.distance import OSA

_LONGEST_WORD = 200
_GOOD_SCORE = 70


def nearest(word: str, candidates: Iterable[str], *, limit: int = 1) -> list[str]:
    """The candidates that are close to `word`, best first, ignoring case."""
    if not 0 < len(word) <= _LONGEST_WORD:
        return []
    names = sorted(candidates)  # so that a tie ends the same way whatever the collection's order
    scores: dict[str, float] = {}
    # The first scorer is kind to missing letters, the second to swapped ones.
    for scorer, full_marks in ((fuzz.ratio, 100), (OSA.normalized_similarity, 1)):
        cutoff = _GOOD_SCORE * full_marks / 100
        for name, score, _ in process.extract(
            word, names, scorer=scorer, processor=str.casefold, score_cutoff=cutoff, limit=None
        ):
            scores[name] = max(scores.get(name, 0), score / full_marks)
    return sorted(scores, key=lambda name: -scores[name])[:limit]


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence to append to a message, with its leading space, or "" when nothing is close."""
    return "".join(f' Did you mean "{name}"?' for name in nearest(word, candidates))
