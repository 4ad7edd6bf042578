"""How much work an expression can be, worked out before it runs, since the runtime cannot be interrupted.

Work is counted in steps and not timed, so that a call gets the same decision on any machine and in a replay. A step is
about a microsecond, and the rates below are those of each operation's slowest input.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from callgate_gateway.policy.syntax import Node, Path

MAX_STEPS = 30_000
MAX_ITERATIONS = 10_000  # The runtime's own limit, over all the macros of an expression.

_NODE = 0.05
_COPIED_ITEM = 0.016
_PATTERN_CHAR = 0.5
# Steps for the call, and for each value and each character of its operands.
_RATES = {
    "size": (0, 0, 0.001),
    "lowerAscii": (0.1, 0, 0.001),
    "upperAscii": (0.1, 0, 0.001),
    "contains": (0, 0, 0.005),
    "@in": (0, 0.005, 0.0002),
    "_+_": (0.1, 0.02, 0.0005),
    "@_+_": (5, 0.5, 0.003),
    **dict.fromkeys(("@_-_", "@_*_", "@_/_"), (5, 0, 0)),
    **dict.fromkeys(("@matches", "sqlTables", "sqlReadOnly"), (5, 0.5, 0.003)),  # They count the rest as they run.
    "pathWithin": (6, 0, 0.05),
    "urlHost": (12, 0, 0.1),
    **dict.fromkeys(("_&&_", "_||_", "!_", "_?_:_", "_[_]", "dyn", "type", "matches"), (0, 0, 0)),
}
_OTHER_RATE = (0.1, 0.2, 0.008)
_COMPARISONS = ("_==_", "_!=_", "_<_", "_<=_", "_>_", "_>=_", "startsWith", "endsWith")
_SEARCHES = ("contains", "indexOf", "lastIndexOf", "split", "replace")
_SCALARS = ("bool", "int", "uint", "double")
_PATTERN_PART = re.compile(
    r"\{(?P<least>\d{1,4})(?:,(?P<most>\d{0,4}))?\}|\\[pP]\{\^?\w+\}|\[(?:\\.|[^]\\[])+\]|\\?.", re.S
)


class Size(Struct):
    """Of a value. In a macro it may be a mean over the items, and the largest is at most `spread` times that."""

    values: float = 1
    chars: float = 0
    length: float = 0  # Of a list or a map.
    inner_length: float = 0  # Of the longest list or map inside it.
    longest: float = 0  # The most that `length` can be, if it is a mean.
    spread: float = 1
    text: str | None = None  # A string, if it is known.

    def member(self, share: float = 1) -> "Size":
        values, inner = self.values / share, self.inner_length
        return Size(values, self.chars / share, min(values, inner), inner, inner, self.spread * share)

    def largest(self) -> "Size":
        length = max(self.length, self.longest)
        return Size(self.values * self.spread, self.chars * self.spread, length, self.inner_length, text=self.text)


def pattern_cost(pattern: str) -> tuple[float, float]:
    """Steps to compile a regular expression, which the runtime does at each use, and to scan one character with it."""
    total = last = 0.0
    groups, most_repeats = [], 0
    for part in _PATTERN_PART.finditer(pattern):
        if part["least"]:
            repeats = int(part["most"] or part["least"])
            total, last = total + last * max(repeats - 1, 0), last * repeats
            most_repeats = max(most_repeats, repeats)
        elif part[0] == "(":
            groups.append(total)
        elif part[0] == ")" and groups:
            last = total - groups.pop()
        else:
            is_wide = part[0].startswith((".", "[^", r"\S", r"\W", r"\D"))
            last = 1000 * part[0].lower().count(r"\p") or (3 if is_wide else 1 if len(part[0]) > 1 else 0.3)
            total += last
    # A long repeat that can start anywhere has more states than RE2 will keep, and it falls back on a slower search.
    each_char = 0.008 * most_repeats if most_repeats > 10 and not pattern.startswith("^") else 0.003
    return 6 + len(pattern) * _PATTERN_CHAR + total, each_char


_constant_pattern_cost = lru_cache(maxsize=1024)(pattern_cost)


def estimate(root: Node, sizes: Mapping[Path, Size]) -> float:
    estimator = _Estimator(sizes)
    estimator.visit(root, {}, 1)
    return estimator.steps


class _Estimator:
    def __init__(self, sizes: Mapping[Path, Size]) -> None:
        self._sizes = sizes
        self.steps = 0.0

    def visit(self, node: Node, items: dict[str, Size], times: float) -> Size:
        """Adds the steps of evaluating the node so many times, and gives the size of its value."""
        self.steps += times * _NODE
        if node.path:
            return self._sizes.get(node.path) or Size()
        if node.kind == "item":
            return items[node.name]
        if node.kind == "macro":
            return self._macro(node, items, times)
        if not node.operands:
            return Size(chars=len(node.text or ""), text=node.text)
        operands = [self.visit(operand, items, times) for operand in node.operands]
        if node.kind in ("select", "has") or node.name == "_[_]":
            return operands[0].member()
        size = _together(operands)
        if node.kind != "call":
            return Size(
                size.values + 1, size.chars, len(operands), max(size.longest, size.inner_length), 0, size.spread
            )
        size = self._call(node, operands, size, times)
        return Size(chars=24) if node.type in _SCALARS else size

    def _macro(self, node: Node, items: dict[str, Size], times: float) -> Size:
        range_ = self.visit(node.operands[0], items, times)
        count = max(range_.length, 1)
        inside = {name: size.largest() for name, size in items.items()} | {node.name: range_.member(count)}
        step = self.visit(node.operands[1], inside, times * count)
        if node.type in _SCALARS:
            return Size()
        # `map` and `filter` copy what they have so far at each item.
        self.steps += min(times * count, MAX_ITERATIONS) * range_.largest().length * _COPIED_ITEM
        return replace(range_, values=step.values * count, chars=step.chars * count, inner_length=step.inner_length)

    def _call(self, node: Node, operands: list[Size], size: Size, times: float) -> Size:
        name, first, last = node.name, operands[0], operands[-1]
        if name in _COMPARISONS:
            self.steps += times * (min(first.values, last.values) * 0.05 + min(first.chars, last.chars) * 0.0002)
            return size
        each_call, each_value, each_char = _RATES.get(name, _OTHER_RATE)
        if name == "size" and first.length and first.longest == 0:
            each_char = 0  # It is surely not a string.
        steps = each_call + size.values * each_value + size.chars * each_char
        if name in _SEARCHES:
            steps += first.chars * operands[1].largest().chars * 0.00005
        if name == "matches":
            to_compile, each_char = _constant_pattern_cost(last.text or "")
            # Compiling it once is a cost of the policy, and not of this call.
            steps += to_compile * (times - 1) / times + first.chars * each_char
        elif name == "split":
            parts = _occurrences(first, operands[1]) + 1
            steps += parts * 0.16
            size = Size(parts + 1, first.chars, parts, 0, parts * first.spread, first.spread)
        elif name == "replace":
            found = _occurrences(first, operands[1])
            size = Size(chars=first.chars + found * operands[2].largest().chars, spread=first.spread)
            steps += found * 0.02 + size.chars * 0.001
        elif name == "join" and len(operands) > 1:
            size = Size(chars=first.chars + first.length * last.largest().chars, spread=first.spread)
            steps += size.chars * 0.001
        elif name == "sqlTables":
            tables = min(first.chars / 2, 50)
            size = Size(tables + 1, first.chars, tables, spread=first.spread)
        elif name in ("lowerAscii", "upperAscii", "trim", "substring", "dyn"):
            size = first
        self.steps += times * steps
        return size


def _together(sizes: list[Size]) -> Size:
    total = Size(values=0)
    for size in sizes:
        total.values += size.values
        total.chars += size.chars
        total.length += size.length
        total.longest += max(size.length, size.longest)
        total.inner_length = max(total.inner_length, size.inner_length)
        total.spread = max(total.spread, size.spread)
    return total


def _occurrences(within: Size, sought: Size) -> float:
    """At most. A letter is not counted, since the case of the text may have been changed."""
    if within.text is None or not sought.text or sought.text.lower() != sought.text.upper():
        return within.chars + 1
    return within.text.count(sought.text)
