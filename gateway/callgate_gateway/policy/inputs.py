"""The values that an expression is run on: only what it reads, in a form that CEL can hold, within a call's budget."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from callgate_gateway.policy.functions import NUL_SYMBOL
from callgate_gateway.policy.numbers import INT_RANGE, by_value
from callgate_gateway.policy.steps import MAX_STEPS, Size
from callgate_gateway.policy.syntax import Node, Path
from callgate_registry.schemas import Schema

Use = Literal["presence", "size", "keys", "value"]  # Of a list, the keys are its items.

SMALL = Size(values=200, chars=4000, length=200, inner_length=200, longest=200)
NEGLIGIBLE_STEPS = 300  # So little work is never refused, however many conditions there are.

# As counted in steps.py.
_MEASURED_VALUE, _MEASURED_CHAR, _MEASURED_CONTAINER = 0.1, 0.001, 0.3
_FITTED_VALUE = 0.8
_FILLED_CONTAINER = 6
_HANDED_VALUE, _HANDED_CHAR, _HANDED_KEY = 0.12, 0.0002, 0.2


class OverBudget(ValueError):
    pass


class Measure(Struct):
    size: Size
    containers: int
    is_fit: bool


def measure(value: Any, most: float) -> Measure | None:
    """None, and quickly, if it has more than so many values."""
    values, chars, containers, inner_length, is_fit = [value], 0, 0, 0, True
    for item in values:
        kind = type(item)
        if kind is str:
            chars += len(item)
            if "\0" in item:
                is_fit = False
        elif kind is dict or kind is list:
            length = len(item)
            if len(values) + length > most:
                return None
            values += item
            if kind is dict:
                values += item.values()
            if containers and length > inner_length:
                inner_length = length
            containers += 1
        elif (kind is float and item % 1 == 0) or (kind is int and item not in INT_RANGE):
            is_fit = False
    size = Size(len(values), chars, len(value) if containers else 0, inner_length)
    size.text = value if type(value) is str else None
    return Measure(size, containers, is_fit)


def cel_view(value: Any) -> Any:
    """A JSON value as CEL is to see it.

    The runtime cuts a string at its first NUL, which would let "east\\0west" pass for "east", and one integer past
    64 bits makes every field of its map unreadable.
    """
    if isinstance(value, str):
        return value.replace("\0", NUL_SYMBOL)
    if isinstance(value, dict):
        return {key.replace("\0", NUL_SYMBOL): cel_view(item) for key, item in value.items()}
    if isinstance(value, list):
        return [cel_view(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value) if abs(value) < 2**53 else by_value(Decimal(repr(value)))
    return float(Decimal(value)) if isinstance(value, int) and value not in INT_RANGE else value


@dataclass(slots=True)
class Reads:
    """What is read of a value, and of each of its fields."""

    uses: set[Use] = field(default_factory=set)
    fields: dict[str, "Reads"] = field(default_factory=dict)

    @classmethod
    def of(cls, *roots: Node) -> "Reads":
        reads = cls()
        for path, use in (each for root in roots for each in _uses(root, "value")):
            at = reads
            for name in path:
                at = at.fields.setdefault(name, cls())
            at.uses.add(use)
        return reads

    def __getitem__(self, name: str) -> "Reads":
        return self.fields.get(name) or Reads()

    def may_read(self, name: str) -> bool:
        """By its name, or as a part of the whole."""
        return name in self.fields or bool(self.uses)

    def outline(self) -> dict[str, Any]:
        return {name: reads.outline() for name, reads in self.fields.items()}


def _uses(node: Node, use: Use) -> Iterator[tuple[Path, Use]]:
    if node.path:
        yield node.path, use
    elif node.kind == "has" and node.operands[0].path:
        yield (*node.operands[0].path, node.name), "presence"
    elif node.name == "@in" and node.operands[0].text is not None and node.operands[1].path == ("args",):
        yield ("args", node.operands[0].text), "presence"
    else:
        for index, operand in enumerate(node.operands):
            is_searched = (node.kind, index) == ("macro", 0) or (node.name, index) == ("@in", 1)
            is_sized = (node.kind, node.name) == ("call", "size")
            yield from _uses(operand, "keys" if is_searched else "size" if is_sized else "value")


class Budget(Struct):
    """What the conditions of one call have spent, and what they need not work out again."""

    args: Any  # The arguments that it is for, as they are in the facts.
    is_small: bool = False  # If so they are ready for CEL as they are.
    unfilled: tuple[Schema, dict[str, Any]] | None = None  # Set while defaults inside lists and maps are missing.
    limit: int = MAX_STEPS
    spent: float = 0
    known: dict[Any, Any] = {}

    def spend(self, steps: float) -> None:
        if self.spent + steps > self.limit:
            raise self.refusal()
        self.spent += steps

    def spend_if_much(self, steps: float) -> None:
        if steps > NEGLIGIBLE_STEPS:
            self.spend(steps)
        else:
            self.spent += steps

    def refusal(self) -> OverBudget:
        return OverBudget(f"it would take over the {self.limit:,} steps of work that policy may spend. Send less.")

    def copy(self) -> "Budget":
        return Budget(self.args, self.is_small, self.unfilled, self.limit, self.spent, dict(self.known))


def with_budget(schema: Schema, arguments: dict[str, Any], outline: dict[str, Any]) -> Budget:
    """`outline` has the fields of the arguments that are read. In a large call, the others are left alone."""
    if measured := measure(arguments, SMALL.values):
        args = schema.with_defaults(arguments) if schema.has_defaults else arguments
        if args is not arguments:
            measured = measure(args, SMALL.values)
        if measured and measured.size.chars <= SMALL.chars:
            return Budget(args if measured.is_fit else cel_view(args), is_small=True)
        return Budget(args)
    return Budget(
        schema.with_defaults(arguments, outline), unfilled=(schema, arguments) if schema.has_defaults else None
    )


class Inputs:
    """The part of the facts that one expression reads. The runtime copies all that it is given, at each evaluation."""

    def __init__(self, facts: dict[str, Any], reads: Reads, budget: Budget) -> None:
        self._budget = budget
        self.sizes: dict[Path, Size] = {}
        self.steps = 0.0
        self.data = self._fields(facts, reads, ())

    def _fields(self, value: dict[str, Any], reads: Reads, path: Path) -> dict[str, Any]:
        present = ((name, below) for name, below in reads.fields.items() if name in value)
        return {name: self._part(value[name], below, (*path, name)) for name, below in present}

    def _part(self, value: Any, reads: Reads, path: Path) -> Any:
        if isinstance(value, dict):
            fields = self._fields(value, reads, path)
            if "value" in reads.uses:
                return self._whole(value, path)
            if reads.uses <= {"presence"}:
                return fields
            self.steps += len(value) * _HANDED_KEY
            return dict.fromkeys(self._whole(value, path, only_keys=True)) | fields
        if reads.uses == {"presence"} and not reads.fields:
            return None
        if isinstance(value, list) and reads.uses <= {"presence", "size"} and not reads.fields:
            self.steps += len(value) * _MEASURED_CHAR / 2
            return " " * len(value)  # As good as the list to `size`, and far quicker to copy.
        return self._whole(value, path)

    def _whole(self, value: Any, path: Path, *, only_keys: bool = False) -> Any:
        known = self._budget.known
        if (path, only_keys) not in known:
            known[path, only_keys] = None  # Stays if it proves too large.
            known[path, only_keys] = self._prepare(value, path, only_keys)
        if not known[path, only_keys]:
            raise self._budget.refusal()
        value, size = known[path, only_keys]
        self.sizes[path] = size
        self.steps += size.values * _HANDED_VALUE + size.chars * _HANDED_CHAR
        return value

    def _prepare(self, value: Any, path: Path, only_keys: bool) -> tuple[Any, Size]:
        if only_keys:
            self._budget.spend_if_much(len(value) * _MEASURED_VALUE)
            value = list(value)
        measured = self._measure(value)
        if self._budget.unfilled and path[0] == "args" and measured.containers and not only_keys:
            self._budget.spend_if_much(measured.containers * _FILLED_CONTAINER + measured.size.values * _MEASURED_VALUE)
            value = _filled(*self._budget.unfilled, path[1:])
            measured = self._measure(value)
        if not measured.is_fit:
            self._budget.spend_if_much(measured.size.values * _FITTED_VALUE)
            value = cel_view(value)
        return value, measured.size

    def _measure(self, value: Any) -> Measure:
        left = max(self._budget.limit - self._budget.spent, NEGLIGIBLE_STEPS)
        measured = measure(value, left / (_MEASURED_VALUE + _HANDED_VALUE))
        if measured is None:
            self._budget.spent += left / 2  # For finding that out.
            raise self._budget.refusal()
        size = measured.size
        self._budget.spend_if_much(
            size.values * _MEASURED_VALUE + size.chars * _MEASURED_CHAR + measured.containers * _MEASURED_CONTAINER
        )
        return measured


def _filled(schema: Schema, arguments: dict[str, Any], path: Path) -> Any:
    only: dict[str, Any] | None = None
    for name in reversed(path):
        only = {name: only}
    value = schema.with_defaults(arguments, only)
    for name in path:
        value = value[name]
    return value
