"""A compiled schema, and the order in which arguments are checked."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import msgspec

from tool_registry.nearest import nearest
from tool_registry.schemas import annotations, repairs, wording
from tool_registry.schemas.compiling import compile_schema
from tool_registry.schemas.examples import arguments_like
from tool_registry.schemas.faults import MOST_FAULTS, Fault, find_faults
from tool_registry.schemas.shapes import Shape
from tool_registry.schemas.survey import Survey
from tool_registry.schemas.values import Location, cut, pointer, replaced, value_at

MAX_VIOLATIONS = 20
_LONGEST_KEY = 200
_ROUNDS = 5  # one change can uncover the next, as when JSON text holds a quoted number


class Violation(msgspec.Struct, frozen=True):
    path: str
    """A JSON pointer into the value."""
    message: str


@dataclass(slots=True)
class Checked:
    arguments: dict[str, Any]
    """What to send if there are no violations: the very object that was given, unless it was repaired."""
    notes: list[str]
    violations: list[Violation]
    suggestion: dict[str, Any] | None = None
    """Whole arguments that pass the schema, secrets included. They are a guess, and must not be sent."""
    repaired: bool = False


class Schema:
    """A JSON Schema, in draft 2020-12 or draft-07. Raises SchemaError if it cannot be used."""

    def __init__(self, document: dict[str, Any] | bool) -> None:
        self.document = document
        validator, self._graph = compile_schema(document)
        self._is_valid = validator.is_valid

    def check(
        self, arguments: dict[str, Any], *, repair: bool = True, keeps_null: Callable[[str], bool] = lambda _: False
    ) -> Checked:
        """Validate arguments, and repair what can be repaired without loss. The input is never changed.

        `keeps_null` tells the arguments in which a null has a meaning, and so is never left out.
        """
        try:
            if self._is_valid(arguments):
                survey = Survey(self._shape, arguments)
                if not (survey.collisions or survey.undeclared or survey.whole_floats):
                    return Checked(arguments, [], [])
            return self._check_closely(arguments, repair, keeps_null)
        except (ValueError, RecursionError) as error:
            return Checked(arguments, [], [_unreadable(error)])

    def accepts(self, value: Any) -> bool:
        try:
            return self._is_valid(value)
        except (ValueError, RecursionError):
            return False

    def violations(self, value: Any) -> list[Violation]:
        """How a value fails the schema, as it stands."""
        try:
            return self._violations(self._faults(value))
        except (ValueError, RecursionError) as error:
            return [_unreadable(error)]

    def example(self, given: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """Arguments that pass the schema, if any could be made: what is valid of `given`, and the rest made up."""
        made = arguments_like(self._graph.root, given) if given else []
        return next((each for each in made if self._passes(each)), None) or deepcopy(self._example)

    def with_defaults(self, arguments: dict[str, Any], only: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The arguments with each omitted one's `default`; the same object if there is none to add.

        `only` names the members to go into, each with an `only` of its own, or None for all of it.
        """
        if not self.has_defaults:
            return arguments
        filled: dict[str, Any] = annotations.with_defaults([self._graph.root], self._shape, arguments, only)
        return filled

    @cached_property
    def has_defaults(self) -> bool:
        return self._shape.holds_default

    def secret_locations(self, value: Any) -> list[Location]:
        """Where the value, valid or not, holds something marked `writeOnly` or `format: password`."""
        return list(annotations.secret_locations(self._shape, value)) if self._shape.holds_secret else []

    @cached_property
    def properties(self) -> Mapping[str, dict[str, Any]]:
        """The declared arguments, in any branch, each with the keywords that its `$ref` and `allOf` bring."""
        found: dict[str, dict[str, Any]] = {}
        for node in self._graph.root.possible:
            for name, declared in node.properties.items():
                merged = {key: value for part in reversed(declared.always) for key, value in part.written.items()}
                merged.pop("$ref", None)
                found.setdefault(name, merged)
        return found

    @cached_property
    def required(self) -> frozenset[str]:
        """The arguments that every valid call has."""
        root = self._graph.root
        unions = [union for node in root.always for union in node.unions.values()]
        shared = [set.intersection(*(set(branch.required) for branch in union)) for union in unions]
        return frozenset(root.required).union(*shared)

    @cached_property
    def _shape(self) -> Shape:
        return Shape([self._graph.root], {})

    @cached_property
    def _example(self) -> dict[str, Any] | None:
        made = arguments_like(self._graph.root, {})
        return next((each for each in made if self._passes(each)), None)

    def _check_closely(self, given: dict[str, Any], repair: bool, keeps_null: Callable[[str], bool]) -> Checked:
        arguments, faults = given, self._faults(given, keeps_null)
        done: list[tuple[Location, Any, Any]] = []
        for _ in range(_ROUNDS if repair else 0):
            changes = _changes(faults, repairs.repair)
            if not changes:
                break
            done += [(location, value_at(arguments, location), after) for location, after in changes.items()]
            arguments = replaced(arguments, changes)
            faults = self._faults(arguments, keeps_null)
        survey = Survey(self._shape, arguments)
        if repair:
            done += [(location, number, int(number)) for location, number in survey.whole_floats.items()]
            arguments = replaced(arguments, {at: int(number) for at, number in survey.whole_floats.items()})
        faults = _with_collisions(faults, survey)
        notes = self._notes(done, survey, {fault.location for fault in faults})
        suggestion = self._suggest(arguments, faults, keeps_null) if faults else None
        return Checked(arguments, notes, self._violations(faults), suggestion, repaired=bool(done))

    def _suggest(
        self, arguments: dict[str, Any], faults: list[Fault], keeps_null: Callable[[str], bool]
    ) -> dict[str, Any] | None:
        for _ in range(_ROUNDS):
            changes = _changes(faults, partial(repairs.guess, arguments=arguments))
            if not changes:
                return None
            arguments = dict(replaced(arguments, changes))
            faults = _with_collisions(self._faults(arguments, keeps_null), Survey(self._shape, arguments))
            if not faults:
                return arguments
        return None

    def _passes(self, arguments: dict[str, Any]) -> bool:
        return self._is_valid(arguments) and not Survey(self._shape, arguments).collisions

    def _faults(self, value: Any, keeps_null: Callable[[str], bool] = lambda _: False) -> list[Fault]:
        return [] if self._is_valid(value) else find_faults(self._graph.root, value, keeps_null)

    def _violations(self, faults: list[Fault]) -> list[Violation]:
        shown = list(dict.fromkeys(map(self._violation, faults[:MAX_VIOLATIONS])))
        if (more := len(faults) - MAX_VIOLATIONS) > 0:
            count = f"At least {more}" if len(faults) >= MOST_FAULTS else f"And {more}"
            shown.append(Violation("", f"{count} more, not shown."))
        return shown

    def _violation(self, fault: Fault) -> Violation:
        parent = reduce(Shape.member, fault.location[:-1], self._shape)
        secret = annotations.is_secret(self._shape, fault.location, fault.value)
        path = pointer(tuple(cut(str(step), _LONGEST_KEY) for step in fault.location))
        return Violation(path, wording.explain(fault, parent, secret=secret))

    def _notes(self, done: list[tuple[Location, Any, Any]], survey: Survey, refused: set[Location]) -> list[str]:
        notes = [
            wording.repair_note(at, before, after, secret=annotations.is_secret(self._shape, at, before))
            for at, before, after in done[:MAX_VIOLATIONS]
        ]
        near_misses = [
            wording.near_miss_note(location, meant)
            for location, shape in survey.undeclared
            if location not in refused
            for meant in nearest(str(location[-1]), shape.declared)
        ]
        more = len(done) + len(near_misses) - MAX_VIOLATIONS
        return (notes + near_misses)[:MAX_VIOLATIONS] + ([f"and {more} more, not shown"] if more > 0 else [])


def _changes(faults: list[Fault], mend: Callable[[Fault], repairs.Changes]) -> repairs.Changes:
    if len(faults) >= MOST_FAULTS:  # the search stopped early, so these are not all
        return {}
    return {location: change for fault in faults for location, change in mend(fault).items()}


def _with_collisions(faults: list[Fault], survey: Survey) -> list[Fault]:
    colliding = {fault.location for fault in survey.collisions}
    return survey.collisions + [fault for fault in faults if fault.location not in colliding]


def _unreadable(error: Exception) -> Violation:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else "it is not plain JSON"
    return Violation("", f"The value cannot be checked: {cause}.")
