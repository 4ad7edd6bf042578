"""What differs between two definitions: where, in which parameter, and by which words."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import regex
from rapidfuzz.distance import Levenshtein

_CONTEXT_LINES = 3
_CONTEXT_WORDS = 60  # Spaces and punctuation count too.
_MAX_WORK = 500_000_000  # Length times edits. Past it, all between the first change and the last counts as changed.
_ABSENT: Any = msgspec.UNSET
# Scripts that are written without spaces go by the character.
_WORD = regex.compile(r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]+|\X", regex.V1)


class Words(msgspec.Struct):
    text: str
    changed: bool


class Difference(msgspec.Struct):
    path: str
    parameter: str | None
    before: list[Words] | None  # None if it is added.
    after: list[Words] | None  # None if it is removed.


class _Edit(NamedTuple):
    old_start: int
    old_end: int
    new_start: int
    new_end: int


def differences(old: Any, new: Any) -> Iterator[Difference]:
    waiting: list[tuple[tuple[str, ...], Any, Any]] = [((), old, new)]
    while waiting:
        path, before, after = waiting.pop()
        if members := _members(before, after):
            left, right = members
            for name in reversed(right | left):
                waiting.append(((*path, name), left.get(name, _ABSENT), right.get(name, _ABSENT)))
        elif (texts := (_json(before), _json(after)))[0] != texts[1]:  # To Python, True is 1.
            was, now = marked_words(*((before, after) if isinstance(before, str) and isinstance(after, str) else texts))
            sides = None if before is _ABSENT else was, None if after is _ABSENT else now
            yield Difference("/".join(path), _parameter(path), *sides)


def marked_words(before: str, after: str) -> tuple[list[Words], list[Words]]:
    """Both texts, with long stretches that did not change cut short. What changed is never cut."""
    if not (before and after):
        return [Words(before, True)], [Words(after, True)]
    old, new = _WORD.findall(before), _WORD.findall(after)
    edits = _edits(old, new, join_within=1)
    return _mark(old, [edit[:2] for edit in edits]), _mark(new, [edit[2:] for edit in edits])


def unified(old: list[str], new: list[str], old_name: str, new_name: str) -> list[str]:
    """As difflib's, whose time is quadratic in a schema's many equal lines."""
    hunks: list[list[_Edit]] = []
    for edit in _edits(old, new):
        if not hunks or edit.old_start - hunks[-1][-1].old_end > 2 * _CONTEXT_LINES:
            hunks.append([])
        hunks[-1].append(edit)
    lines = [f"--- {old_name}", f"+++ {new_name}"] if hunks else []
    for hunk in hunks:
        lead, trail = min(_CONTEXT_LINES, hunk[0].old_start), min(_CONTEXT_LINES, len(old) - hunk[-1].old_end)
        at, end = hunk[0].old_start - lead, hunk[-1].old_end + trail
        lines.append(f"@@ -{_span(at, end)} +{_span(hunk[0].new_start - lead, hunk[-1].new_end + trail)} @@")
        for edit in hunk:
            lines += (f" {line}" for line in old[at : edit.old_start])
            lines += (f"-{line}" for line in old[edit.old_start : edit.old_end])
            lines += (f"+{line}" for line in new[edit.new_start : edit.new_end])
            at = edit.old_end
        lines += (f" {line}" for line in old[at:end])
    return lines


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _edits(old: Sequence[str], new: Sequence[str], join_within: int = 0) -> list[_Edit]:
    numbers: dict[str, int] = {}  # The library would compare hashes.
    left, right = ([numbers.setdefault(item, len(numbers)) for item in side] for side in (old, new))
    most = _MAX_WORK // max(len(old), len(new), 1)
    if (distance := Levenshtein.distance(left, right, score_cutoff=most)) > most:
        head = _shared(left, right)
        tail = _shared(left[head:][::-1], right[head:][::-1])
        return [_Edit(head, len(old) - tail, head, len(new) - tail)]
    edits: list[_Edit] = []
    for step in Levenshtein.opcodes(left, right, score_hint=distance):
        if step.tag == "equal":
            continue
        edit = _Edit(step.src_start, step.src_end, step.dest_start, step.dest_end)
        if edits and edit.old_start - edits[-1].old_end <= join_within:
            edit = edits.pop()._replace(old_end=edit.old_end, new_end=edit.new_end)
        edits.append(edit)
    return edits


def _shared(left: list[int], right: list[int]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(left), len(right)))


def _mark(words: list[str], spans: list[tuple[int, int]]) -> list[Words]:
    marked, at = [], 0
    for start, end in [*spans, (len(words), len(words))]:
        same = words[at:start]
        if len(same) > 3 * _CONTEXT_WORDS:
            same[_CONTEXT_WORDS:-_CONTEXT_WORDS] = [" […] "]
        marked += [Words("".join(same), False), Words("".join(words[start:end]), True)]
        at = end
    return [each for each in marked if each.text]


def _members(before: Any, after: Any) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Both values by the names of their parts, if they can be compared part by part."""
    if isinstance(before, dict) and isinstance(after, dict):
        return before, after
    if not (isinstance(before, list) and isinstance(after, list)):
        return None
    if not all(isinstance(item, dict) for item in before + after):
        return None
    old, new = ({item["name"]: item for item in side if isinstance(item.get("name"), str)} for side in (before, after))
    in_order = [name for name in old if name in new] == [name for name in new if name in old]
    if in_order and (len(old), len(new)) == (len(before), len(after)):
        return old, new
    old, new = ({str(index): item for index, item in enumerate(side)} for side in (before, after))
    return old, new


def _parameter(path: tuple[str, ...]) -> str | None:
    """As in address.city. An OpenAPI operation names what it refers to by a pointer."""
    if path[0] in ("outputSchema", "responses"):
        return None
    steps, names = iter(path[1].split("/") if path[0] == "refers to" and path[1:] else path), []
    for step in steps:
        if step in ("properties", "parameters", "arguments") and (name := next(steps, None)) is not None:
            names.append(name)
    return ".".join(names) or None


def _json(value: Any) -> str:
    if value is _ABSENT:
        return ""
    return msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=0).decode()
