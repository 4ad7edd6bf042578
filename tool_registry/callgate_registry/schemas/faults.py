"""Find where and why a value fails its schema.

The validator's own list of errors is built whole, copies the value into each error, and doubles in size with each
level of a recursive `anyOf`. So this walk asks it only for verdicts, enters one branch of each union, and can stop.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from callgate_registry.schemas.allowance import MOST_FAULTS, allowance
from callgate_registry.schemas.nodes import Node, closure, members
from callgate_registry.schemas.values import Location, has_type
from callgate_registry.schemas.vocabulary import LIMITS

MAX_VIOLATIONS = 20

_BRANCHES_FOR_A_FAULT = 2  # Trying this many branches of a union costs about as much as one fault.
_FREE_VISITS, _VISITS_FOR_A_MEMBER = 20_000, 8
_ANY_TYPE = frozenset({"null", "boolean", "number", "string", "array", "object"})


@dataclass(slots=True)
class Fault:
    location: Location
    value: Any
    rule: str
    """The keyword that failed, or one of: kind (the wrong type, or not an option), undeclared, case, false, tag (a key
    that names no branch), choice (no branch's keys were given), other, unfinished (the search stopped here)."""
    node: Node
    optional: bool = False
    """The value is that of a declared key which may be left out."""
    meant: bool = False
    """The value is a null that the caller may have sent on purpose."""
    certain: bool = True
    """No other branch of a union was as close as the one that this fault is in."""
    related: str = ""
    """The key that requires this one, the key that it collides with, or the keys to choose from."""


def find_faults(root: Node, value: Any, keeps_null: Callable[[str], bool]) -> list[Fault]:
    """The faults of a value that is known to be invalid: at least one. If they are not all, the last says so."""
    faults, search = [], _Search()
    for fault in search.faults(root, value, ()):
        faults.append(fault)
        if fault.optional:  # Cheap, and a model in strict mode cannot help sending many.
            fault.meant = keeps_null(str(fault.location[0]))
        else:
            allowance.faults_left -= 1
        if len(faults) >= MOST_FAULTS or (allowance.faults_left < 0 and len(faults) > MAX_VIOLATIONS):
            search.stopped = True
            break
    faults = faults or [Fault((), value, "other", root)]
    return [*faults, Fault((), value, "unfinished", root)] if search.stopped else faults


class _Search:
    def __init__(self) -> None:
        self.stopped = False
        self._visited: set[tuple[Node, Location]] = set()
        self._repeats = 0
        # Each level on the way to a fault has all that is below it judged again.
        self._most_visits = allowance.items_visited + _FREE_VISITS + _VISITS_FOR_A_MEMBER * allowance.size.members

    def faults(self, node: Node, value: Any, location: Location) -> Iterator[Fault]:
        if node.accepts(value):
            return
        if (node, location) in self._visited:
            self._repeats += 1
            return
        self._visited.add((node, location))
        if allowance.items_visited > self._most_visits:
            self.stopped = True
            yield Fault(location, value, "other", node)
            return
        explained, repeats = False, self._repeats
        for fault in self._explain(node, value, location):
            explained = True
            yield fault
        if not explained and repeats == self._repeats:
            yield from _unevaluated(node, value, location) or [Fault(location, value, "other", node)]

    def _explain(self, node: Node, value: Any, location: Location) -> Iterator[Fault]:
        if node.contents is False:
            yield Fault(location, value, "false", node)
            return
        if not _is_of_kind(node, value):
            yield Fault(location, value, "kind", node)
            return
        for keyword in filter(node.keywords.__contains__, LIMITS):
            if not node.meets(keyword, value):
                yield Fault(location, value, keyword, node)
        if isinstance(value, dict):
            yield from self._in_object(node, value, location)
        elif isinstance(value, list):
            yield from self._in_array(node, value, location)
        for part in node.parts + node.triggered_by(value):
            yield from self.faults(part, value, location)
        for keyword, branches in node.unions.items():
            allowance.faults_left -= len(branches) / _BRANCHES_FOR_A_FAULT if value is not None else 0
            met = sum(branch.accepts(value) for branch in branches)
            if not met:
                yield from self._in_union(node, branches, value, location)
            elif met > 1 and keyword == "oneOf":
                yield Fault(location, value, "oneOf", node)
        if (forbidden := node.one("not")) and forbidden.accepts(value):
            yield Fault(location, value, "not", forbidden)

    def _in_object(self, node: Node, value: dict[str, Any], location: Location) -> Iterator[Fault]:
        names = node.one("propertyNames")
        for key, member in value.items():
            at = (*location, key)
            if names and not names.accepts(key):
                yield Fault(at, key, "propertyNames", names)
            for schema in node.member(key):
                if schema is node.other_keys and schema.contents is False:
                    yield Fault(at, member, "undeclared", node)
                elif member is None and key in node.properties and key not in node.required:
                    if not schema.accepts(None):
                        rule = "false" if schema.contents is False else "kind"
                        yield Fault(at, None, rule, schema, optional=True)
                elif type(member) in (dict, list) or not schema.accepts(member):
                    yield from self.faults(schema, member, at)
        demands = [("", node.keywords.get("required"))]
        for keyword in ("dependentRequired", "dependencies"):
            demands += [(key, needed) for key, needed in node.keywords.get(keyword, {}).items() if key in value]
        for cause, needed in demands:
            for name in needed if isinstance(needed, list) else ():
                if name not in value:
                    yield Fault((*location, name), None, "required", node, related=cause)

    def _in_array(self, node: Node, value: list[Any], location: Location) -> Iterator[Fault]:
        for index, (schema, item) in enumerate(zip(node.first_items, value, strict=False)):
            yield from self.faults(schema, item, (*location, index))
        if rest := node.other_items:
            for index in range(len(node.first_items), len(value)):
                if not rest.accepts(value[index]):
                    yield from self.faults(rest, value[index], (*location, index))
        if wanted := node.one("contains"):
            count = sum(map(wanted.accepts, value))
            if not node.keywords.get("minContains", 1) <= count <= node.keywords.get("maxContains", count):
                yield Fault(location, value, "contains", node)

    def _in_union(self, node: Node, branches: list[Node], value: Any, location: Location) -> Iterator[Fault]:
        fitting = [branch for branch in branches if _could_be_of_kind(branch, value)]
        if not fitting:
            yield Fault(location, value, "kind", node)
            return
        distances = [distance(branch, value) for branch in fitting] if len(fitting) > 1 else [(0, 0, 0)]
        least = min(distances)
        closest = [branch for branch, far in zip(fitting, distances, strict=True) if far == least]
        if isinstance(value, dict) and len(closest) > 1 and (fault := _undecided(node, closest, value, location)):
            yield fault
            return
        for fault in self.faults(closest[0], value, location):
            fault.certain &= len(closest) == 1
            yield fault


def _is_of_kind(node: Node, value: Any) -> bool:
    return all(test(value) for test in node.kind_tests)


def _could_be_of_kind(branch: Node, value: Any) -> bool:
    return branch.contents is not False and _is_of_kind(branch, value) and has_type(value, branch.types or _ANY_TYPE)


def distance(branch: Node, value: Any) -> tuple[int, int, int]:
    """How far a value is from a branch: by wrong tags, then by missing or unknown keys, then by wrong members."""
    if isinstance(value, list):
        sample = list(enumerate(value[:20]))
        return 0, 0, sum(not each.accepts(item) for i, item in sample for each in members(branch.always, i))
    if not isinstance(value, dict):
        return 0, 0, 0
    given = [(name, each) for node in branch.always for name, each in node.properties.items() if name in value]
    wrong = [(name, each) for name, each in given if not each.accepts(value[name])]
    tags = sum(_is_other_tag(each, value[name]) for name, each in wrong)
    missing = sum(name not in value for name in branch.required)
    return tags, missing + len(value) - len({name for name, _ in given}), len(wrong)


def _is_other_tag(node: Node, value: Any) -> bool:
    if len(node.options) != 1:
        return False
    return not isinstance(value, str) or value.casefold() != str(node.options[0]).casefold()


def _undecided(node: Node, branches: list[Node], value: dict[str, Any], location: Location) -> Fault | None:
    """When nothing in an object picks a branch, the fault is the choice that was not made."""
    tags = [
        {name for each in branch.always for name, schema in each.properties.items() if len(schema.options) == 1}
        for branch in branches
    ]
    for name in sorted(set.intersection(*tags) & value.keys()):
        if not any(each.accepts(value[name]) for branch in branches for each in members(branch.always, name)):
            return Fault((*location, name), value[name], "tag", node)
    missing = {frozenset(name for name in branch.required if name not in value) for branch in branches}
    if len(missing) > 1 and all(missing):
        choices = sorted(" and ".join(sorted(names)) for names in missing)
        return Fault(location, value, "choice", node, related=", or ".join(choices))
    return None


def _unevaluated(node: Node, value: Any, location: Location) -> list[Fault]:
    rest = node.one("unevaluatedProperties")
    if not rest or not isinstance(value, dict):
        return []
    applying = closure([node], lambda each: each.applied_to(value))
    return [
        Fault((*location, key), member, *(("undeclared", node) if rest.contents is False else ("other", rest)))
        for key, member in value.items()
        if not rest.accepts(member) and not any(each.member(key) for each in applying)
    ]
