"""A compiled schema, and the order in which arguments are checked."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import islice
from typing import Any

import msgspec

from callgate_registry.nearest import nearest
from callgate_registry.schemas import annotations, repairs, wording
from callgate_registry.schemas.abridging import Abridged
from callgate_registry.schemas.allowance import Size, allowance, is_light, size_of
from callgate_registry.schemas.compiling import SchemaError, compile_schema
from callgate_registry.schemas.dialects import without_old_forms
from callgate_registry.schemas.examples import arguments_like
from callgate_registry.schemas.faults import MAX_VIOLATIONS, Fault, find_faults
from callgate_registry.schemas.keywords import backtracking_key_patterns, objects_in
from callgate_registry.schemas.nodes import Document, Node
from callgate_registry.schemas.patterns import LINEAR, pattern_test
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.sharing import SharedDefinitions
from callgate_registry.schemas.survey import Survey
from callgate_registry.schemas.values import DROP, Location, cut, pointer, replaced, value_at

_LONGEST_KEY = 200
_LARGEST_ECHOED = Size(members=200, bytes=32_000)
_MOST_SUGGESTED = 30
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
    """Whole arguments that pass the schema, secrets included. They are only likely, and must not be sent."""
    repaired: bool = False


class OverLimit(ValueError):
    """A value cannot be checked within its allowance. The text says why."""


class Schema:
    """A JSON Schema, from draft-04 to 2020-12, for any number of threads. Raises SchemaError if it is unusable."""

    def __init__(
        self, document: dict[str, Any] | bool, *, lenient: bool = False, shared: SharedDefinitions | None = None
    ) -> None:
        """A `lenient` one takes the formats that servers take. With `shared`, every reference is to one of `$defs`."""
        self.document = document
        self._shared = shared
        linked = shared.link(document) if shared and isinstance(document, dict) else None
        self._graph = linked or compile_schema(document, lenient=lenient)

    @classmethod
    def imported(cls, document: dict[str, Any]) -> "Schema":
        """For a server's schema, which no operator can correct."""
        try:
            return cls(document, lenient=True)
        except SchemaError as error:
            with suppress(SchemaError, RecursionError):
                return cls(without_old_forms(document), lenient=True)
            raise error

    def check(
        self,
        arguments: dict[str, Any],
        *,
        repair: bool = True,
        keeps_null: Callable[[str], bool] = lambda _: False,
        movable: Callable[[str], bool] = lambda _: True,
    ) -> Checked:
        """Validate arguments, and repair what can be repaired without loss. The input is never changed.

        `keeps_null` tells the arguments in which a null has a meaning, and so is never left out.
        Only `movable` ones are moved into an object, or have others moved into them.
        """
        try:
            if self._accepts_light and is_light(arguments) and self._accepts_light(arguments):
                survey = Survey().visit(self.shape, arguments)
                if not (survey.collisions or survey.undeclared or survey.whole_floats):
                    return Checked(arguments, [], [])
            with _allowing(arguments):
                return self._check_closely(arguments, repair, keeps_null, movable)
        except (ValueError, RecursionError) as error:
            return Checked(arguments, [], [_unreadable(error)])

    def violations(self, value: Any) -> list[Violation]:
        """How a value fails the schema, as it stands."""
        try:
            if self._accepts_light and is_light(value) and self._accepts_light(value):
                return []
            with _allowing(value):
                return self._violations(self._faults(value))
        except (ValueError, RecursionError) as error:
            return [_unreadable(error)]

    def example(self, given: dict[str, Any] | None = None, refused: Collection[str] = ()) -> dict[str, Any] | None:
        """Arguments that pass the schema, if any could be made: what is valid of `given`, and the rest made up.

        If `given` meets the schema, the arguments that were `refused` all the same are not kept.
        """
        with suppress(ValueError, RecursionError), _allowing(None):
            kept = _short_enough_to_echo(given or {})
            root = self._root_for(kept)
            if root.accepts(kept):
                kept = {name: value for name, value in kept.items() if name not in refused}
            for made in arguments_like(root, kept) if kept else ():
                if self._passes(made):
                    return made
        return deepcopy(self._example)

    def with_defaults(self, arguments: dict[str, Any], only: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The arguments with each omitted one's `default`; the same object if there is none to add.

        `only` names the members to go into, each with an `only` of its own, or None for all of it.
        """
        if not self.has_defaults:
            return arguments
        # Only the choice of a branch, or of a key's pattern, needs a verdict.
        if not self._graph.bounded and (not self.shape.holds_branches or is_light(arguments)):
            return annotations.with_defaults([self._graph.root], self.shape, arguments, only)
        with _allowing(arguments):
            return annotations.with_defaults([self._root_for(arguments)], self.shape, arguments, only)

    @cached_property
    def has_defaults(self) -> bool:
        return self.shape.holds_default

    @cached_property
    def has_secrets(self) -> bool:
        return self.shape.holds_secret

    def secret_locations(self, value: Any) -> list[Location]:
        """Where the value, valid or not, holds something marked `writeOnly` or `format: password`."""
        if not self.has_secrets:
            return []
        try:
            with _allowing(value) if self._key_patterns else nullcontext():
                return list(annotations.secret_locations(self.shape, value))
        except OverLimit:
            return [()]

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

    def plainly_declares(self, names: Iterable[str]) -> bool:
        """Whether the root itself does. Unlike `properties`, this builds no graph."""
        root = self.document if isinstance(self.document, dict) else {}
        return "$ref" not in root and all(name in root.get("properties", ()) for name in names)

    @cached_property
    def required(self) -> frozenset[str]:
        """The arguments that every valid call has."""
        root = self._graph.root
        unions = [union for node in root.always for union in node.unions.values()]
        shared = [set.intersection(*(set(branch.required) for branch in union)) for union in unions]
        return frozenset(root.required).union(*shared)

    @cached_property
    def abridged(self) -> Abridged:
        """What to publish. Only shared definitions are cut, since nobody chose how many a schema reaches."""
        document = self.document if isinstance(self.document, dict) else {}
        return self._shared.abridger.abridge(document) if self._shared else Abridged(document)

    def published_root(self) -> Node:
        """Of a new graph of the abridged schema, which is the caller's to use up."""
        return (Document(self.abridged.document, draft7=False) if self._shared else replace(self._graph)).root

    @cached_property
    def shape(self) -> Shape:
        return Shape([self._graph.root], {})

    @cached_property
    def _accepts_light(self) -> Callable[[Any], bool] | None:
        if self._graph.bounded:
            return None
        if self._graph.shared:
            accepts = self._graph.root.accepts
            return lambda value: accepts(value) and not allowance.exceeded
        return self._graph.validator(self._graph.contents, pattern_options=LINEAR).is_valid

    @cached_property
    def _example(self) -> dict[str, Any] | None:
        with suppress(OverLimit), _allowing(None):
            return next(filter(self._passes, arguments_like(self._graph.root, {})), None)
        return None

    @cached_property
    def _bounded(self) -> dict[bool, Document]:
        """By whether the value has unusual numbers."""
        bounded = self._graph if self._graph.bounded else replace(self._graph, bounded=True)
        return {False: bounded, True: replace(bounded, unusual_numbers=True)}

    @cached_property
    def _key_patterns(self) -> list[Callable[[str], bool]]:
        return list(map(pattern_test, backtracking_key_patterns(self._graph.contents))) if self._graph.bounded else []

    def _root_for(self, value: Any) -> Node:
        """The root whose verdicts on this value take bounded time. Raises OverLimit."""
        for matches in self._key_patterns:
            for key in (key for each in objects_in(value) for key in each):
                matches(key)
        if allowance.exceeded:
            raise OverLimit(allowance.exceeded)
        return self._graph.root if is_light(value) else self._bounded[size_of(value).unusual_numbers].root

    def _check_closely(
        self, given: dict[str, Any], repair: bool, keeps_null: Callable[[str], bool], movable: Callable[[str], bool]
    ) -> Checked:
        arguments, faults = given, self._faults(given, keeps_null)
        done: list[tuple[Location, Any, Any]] = []
        nested = repairs.nest(given, self.shape, self.required, movable) if faults and repair else {}
        if nested:
            arguments = replaced(given, nested)
            faults = self._faults(arguments, keeps_null)
        for _ in range(_ROUNDS if repair else 0):
            changes = _changes(faults, repairs.repair)
            if not changes:
                break
            done += [(location, value_at(arguments, location), after) for location, after in changes.items()]
            arguments = replaced(arguments, changes)
            faults = self._faults(arguments, keeps_null)
        survey = Survey().visit(self.shape, arguments)
        if repair:
            done += [(location, number, int(number)) for location, number in survey.whole_floats.items()]
            arguments = replaced(arguments, {at: int(number) for at, number in survey.whole_floats.items()})
        faults = _with_collisions(faults, survey)
        notes = [wording.nesting_note(at, moved) for at, moved in nested.items() if moved is not DROP]
        notes += self._notes(done, survey, {fault.location for fault in faults})
        suggestion = (
            self._suggest(arguments, faults, keeps_null, movable) if 0 < len(faults) <= _MOST_SUGGESTED else None
        )
        return Checked(arguments, notes, self._violations(faults), suggestion, repaired=bool(done or nested))

    def _suggest(
        self,
        arguments: dict[str, Any],
        faults: list[Fault],
        keeps_null: Callable[[str], bool],
        movable: Callable[[str], bool],
    ) -> dict[str, Any] | None:
        for _ in range(_ROUNDS):
            nested = repairs.nest(arguments, self.shape, self.required, movable)
            changes = nested or _changes(faults, partial(repairs.suggest, arguments=arguments))
            if not changes:
                return None
            arguments = dict(replaced(arguments, changes))
            faults = _with_collisions(self._faults(arguments, keeps_null), Survey().visit(self.shape, arguments))
            if not faults or len(faults) > _MOST_SUGGESTED:
                return None if faults else arguments
        return None

    def _passes(self, arguments: dict[str, Any]) -> bool:
        return self._root_for(arguments).accepts(arguments) and not Survey().visit(self.shape, arguments).collisions

    def _faults(self, value: Any, keeps_null: Callable[[str], bool] = lambda _: False) -> list[Fault]:
        root = self._root_for(value)
        return [] if root.accepts(value) or allowance.exceeded else find_faults(root, value, keeps_null)

    def _violations(self, faults: list[Fault]) -> list[Violation]:
        found = [fault for fault in faults if fault.rule != "unfinished"]
        shown = list(dict.fromkeys(map(self._violation, found[:MAX_VIOLATIONS])))
        more = len(found) - MAX_VIOLATIONS
        if len(found) < len(faults):
            count = f"At least {more} more, not shown." if more > 0 else "There may be more."
            limit = f"{allowance.fault_limit:,} wrong values, or fewer in unions or deep down"
            shown.append(Violation("", f"{count} Checking and repair stop at the limit of {limit}."))
        elif more > 0:
            shown.append(Violation("", f"And {more} more, not shown."))
        return shown

    def _violation(self, fault: Fault) -> Violation:
        parent = reduce(Shape.member, fault.location[:-1], self.shape)
        secret = annotations.is_secret(self.shape, fault.location, fault.value)
        path = pointer(tuple(cut(str(step), _LONGEST_KEY) for step in fault.location))
        return Violation(path, wording.explain(fault, parent, secret=secret))

    def _notes(self, done: list[tuple[Location, Any, Any]], survey: Survey, refused: set[Location]) -> list[str]:
        notes = [
            wording.repair_note(at, before, after, secret=annotations.is_secret(self.shape, at, before))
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


@contextmanager
def _allowing(value: Any) -> Iterator[None]:
    """Whatever was concluded inside stands only if the allowance for this value was enough. Raises OverLimit."""
    allowance.renew(size_of(value))
    try:
        yield
        if allowance.exceeded:
            raise OverLimit(allowance.exceeded)
    finally:
        allowance.renew(Size(0, 0))


def _short_enough_to_echo(arguments: dict[str, Any]) -> dict[str, Any]:
    kept, members, room = {}, _LARGEST_ECHOED.members, _LARGEST_ECHOED.bytes
    for name, value in islice(arguments.items(), members):
        size = size_of({name: value})
        if size.members <= members and size.bytes <= room:
            kept[name], members, room = value, members - size.members, room - size.bytes
    return kept


def _changes(faults: list[Fault], fix: Callable[[Fault], repairs.Changes]) -> repairs.Changes:
    if faults and faults[-1].rule == "unfinished":
        return {}
    return {location: change for fault in faults for location, change in fix(fault).items()}


def _with_collisions(faults: list[Fault], survey: Survey) -> list[Fault]:
    colliding = {fault.location for fault in survey.collisions}
    return survey.collisions + [fault for fault in faults if fault.location not in colliding]


def _unreadable(error: Exception) -> Violation:
    causes = {OverLimit: str(error), RecursionError: "it is nested too deeply"}
    cause = causes.get(type(error), "it is not plain JSON")
    return Violation("", f"The value cannot be checked: {cause}.")
