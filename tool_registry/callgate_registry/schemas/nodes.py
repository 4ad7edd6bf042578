"""A schema document as a graph of subschemas, each able to judge a value. All of it is built on first use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol
from urllib.parse import quote, unquote, urljoin

import jsonschema_rs

from callgate_registry.schemas.formats import LENIENT_FORMATS
from callgate_registry.schemas.keywords import KEYWORDS, REFERENCE, Test, bounded_copy, with_references_as_calls
from callgate_registry.schemas.patterns import pattern_test
from callgate_registry.schemas.values import Location, pointer, pointer_steps, type_of
from callgate_registry.schemas.vocabulary import LISTED_SCHEMAS, NAMED_SCHEMAS, ONE_SCHEMA

_BASE = "https://schema.invalid/root"  # only a name, against which relative references resolve
_KINDS = ("const", "enum", "type")
_HOLD_SCHEMAS = frozenset({*ONE_SCHEMA, *LISTED_SCHEMAS, *NAMED_SCHEMAS})
_AFTER_DRAFT_7 = {
    *("prefixItems", "unevaluatedItems", "unevaluatedProperties", "dependentRequired", "dependentSchemas"),
    *("minContains", "maxContains", "$dynamicRef"),
}


class Definitions(Protocol):
    """Those that a document refers to but does not hold."""

    def resolve(self, reference: str, bounded: bool, unusual_numbers: bool) -> Node | None: ...

    def keyword(self, bounded: bool, unusual_numbers: bool) -> type: ...


@dataclass(eq=False)
class Document:
    contents: dict[str, Any] | bool
    draft7: bool
    bounded: bool = False  # It gives the same verdicts: more slowly for a light value, but slowly for none.
    unusual_numbers: bool = False
    lenient: bool = False  # About formats.
    shared: Definitions | None = None

    @cached_property
    def root(self) -> Node:
        return Node(self, self.contents, (), _BASE)

    def validator(self, schema: Any, **options: Any) -> jsonschema_rs.Validator:
        cls = jsonschema_rs.Draft7Validator if self.draft7 else jsonschema_rs.Draft202012Validator
        if self.shared:
            schema, reference = (
                with_references_as_calls(schema),
                self.shared.keyword(self.bounded, self.unusual_numbers),
            )
            options["keywords"] = (options.get("keywords") or {}) | {REFERENCE: reference}
        if self.lenient:
            options["formats"] = LENIENT_FORMATS
        return cls(schema, offline=True, validate_formats=True, **options)

    def test_at(self, location: Location) -> Test:
        return self.test_for({"$ref": f"{_BASE}#{quote(pointer(location))}"}, self._registry)

    def test_for(self, schema: dict[str, Any] | bool, registry: jsonschema_rs.Registry | None = None) -> Test:
        keywords = KEYWORDS if self.bounded else None
        return self.validator(self._as_run(schema), registry=registry, keywords=keywords).is_valid

    def resolve(self, reference: str, base: str) -> Node | None:
        if self.shared:
            return self.shared.resolve(reference, self.bounded, self.unusual_numbers)
        address, _, fragment = reference.partition("#")
        address, fragment = _join(base, address), unquote(fragment)
        if fragment and not fragment.startswith("/"):
            return self._identified.get(f"{address}#{fragment}")
        resource = self.root if address == self.root.base else self._identified.get(address)
        return resource.follow(pointer_steps(fragment)) if resource else None

    @cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        draft = jsonschema_rs.Draft7 if self.draft7 else jsonschema_rs.Draft202012
        return jsonschema_rs.Registry([(_BASE, self._as_run(self.contents))], draft=draft)

    def _as_run(self, schema: Any) -> Any:
        return bounded_copy(schema, self.draft7, self.unusual_numbers) if self.bounded else schema

    @cached_property
    def _identified(self) -> dict[str, Node]:
        found: dict[str, Node] = {}
        for node in self.root.subtree():
            found.setdefault(node.base, node)
            draft7_anchor = str(node.keywords.get("$id", "")).partition("#")[2]
            for anchor in (node.keywords.get("$anchor"), node.keywords.get("$dynamicAnchor"), draft7_anchor):
                if anchor:
                    found[f"{node.base}#{anchor}"] = node
        return found


class Node:
    """One subschema. There is one node for each location, so nodes compare by identity."""

    def __init__(self, document: Document, contents: dict[str, Any] | bool, location: Location, base: str) -> None:
        self.document = document
        self.contents = contents
        self.location = location
        self.written = contents if isinstance(contents, dict) else {}
        self.keywords = _in_force_in_draft7(self.written) if document.draft7 else self.written
        self.base = _join(base, str(self.keywords.get("$id", "")).partition("#")[0])
        self.description: str | None = None  # What it asks for, in words, once a violation has needed that.
        self._below: dict[Location, Node] = {}
        self._tests: dict[str, Test] = {}

    @cached_property
    def accepts(self) -> Test:
        if self.document.shared:  # Then no reference leads into this document.
            return self.document.test_for(self.contents)
        return self.document.test_at(self.location)

    @cached_property
    def kind_tests(self) -> list[Test]:
        """For its type, and for being one of its options."""
        stated = [{key: node.keywords[key] for key in _KINDS if key in node.keywords} for node in self.always]
        return [self.document.test_for(each) for each in stated if each]

    def meets(self, keyword: str, value: Any) -> bool:
        """Whether the value meets one keyword that holds no subschema."""
        if keyword not in self._tests:
            self._tests[keyword] = self.document.test_for({keyword: self.keywords[keyword]})
        return self._tests[keyword](value)

    # Subschemas, as they are written.

    def one(self, keyword: str) -> Node | None:
        contents = self.keywords.get(keyword)
        return self._child((keyword,), contents) if isinstance(contents, dict | bool) else None

    def listed(self, keyword: str) -> list[Node]:
        contents = self.keywords.get(keyword)
        entries = enumerate(contents) if isinstance(contents, list) else ()
        return [self._child((keyword, index), each) for index, each in entries if isinstance(each, dict | bool)]

    def named(self, keyword: str) -> dict[str, Node]:
        contents = self.keywords.get(keyword)
        entries = contents.items() if isinstance(contents, dict) else ()
        return {name: self._child((keyword, name), each) for name, each in entries if isinstance(each, dict | bool)}

    def subtree(self) -> Iterator[Node]:
        yield self
        if not (stated := _HOLD_SCHEMAS.intersection(self.keywords)):
            return
        children = [child for key in ONE_SCHEMA if key in stated and (child := self.one(key))]
        children += [child for key in (*LISTED_SCHEMAS, "items") if key in stated for child in self.listed(key)]
        children += [child for key in NAMED_SCHEMAS if key in stated for child in self.named(key).values()]
        for child in children:
            yield from child.subtree()

    def dismantle(self) -> None:
        """Frees a graph at once. Its cycles would otherwise wait for the collector, whose pauses hold up every call."""
        nodes = [self]
        for node in nodes:
            nodes += node._below.values()
            vars(node).clear()

    def follow(self, steps: list[str]) -> Node | None:
        """The subschema that the steps of a JSON pointer lead to."""
        contents: Any = self.contents
        taken: list[str | int] = []
        for step in steps:
            try:
                taken.append(int(step) if isinstance(contents, list) else step)
                contents = contents[taken[-1]]
            except (LookupError, TypeError, ValueError):
                return None
            if isinstance(contents, dict | bool) and (len(taken) > 1 or step in ONE_SCHEMA):
                return self._child(tuple(taken), contents).follow(steps[len(taken) :])
        if not isinstance(contents, dict | bool):
            return None
        return self._child(tuple(taken), contents) if taken else self

    def _child(self, steps: Location, contents: dict[str, Any] | bool) -> Node:
        # With setdefault, two threads that make the same node at once get the same one.
        return self._below.get(steps) or self._below.setdefault(
            steps, Node(self.document, contents, self.location + steps, self.base)
        )

    # Subschemas that apply to the same value.

    @property
    def references(self) -> dict[str, str]:
        return {key: text for key in ("$ref", "$dynamicRef") if isinstance(text := self.keywords.get(key), str)}

    @cached_property
    def parts(self) -> list[Node]:
        targets = [self.document.resolve(reference, self.base) for reference in self.references.values()]
        return [target for target in targets if target] + self.listed("allOf")

    @cached_property
    def unions(self) -> dict[str, list[Node]]:
        return {keyword: branches for keyword in ("anyOf", "oneOf") if (branches := self.listed(keyword))}

    @cached_property
    def dependents(self) -> dict[str, Node]:
        return self.named("dependencies") | self.named("dependentSchemas")

    @cached_property
    def always(self) -> list[Node]:
        """This node and those that apply with it, whatever the value."""
        return closure([self], lambda node: node.parts)

    @cached_property
    def possible(self) -> list[Node]:
        """This node and those that apply with it to some value."""
        return closure([self], lambda node: node.parts + node.conditional)

    @cached_property
    def conditional(self) -> list[Node]:
        outcomes = [outcome for keyword in ("then", "else") if (outcome := self.one(keyword))]
        branches = [branch for union in self.unions.values() for branch in union]
        return [*branches, *outcomes, *self.dependents.values()]

    def triggered_by(self, value: Any) -> list[Node]:
        """The subschemas that this value brings in through `if` and dependencies."""
        nodes = [node for name, node in self.dependents.items() if isinstance(value, dict) and name in value]
        if (condition := self.one("if")) and (outcome := self.one("then" if condition.accepts(value) else "else")):
            nodes.append(outcome)
        return nodes

    def applied_to(self, value: Any) -> list[Node]:
        """The subschemas that hold for this value, with the branches that it meets."""
        met = [branch for union in self.unions.values() for branch in union if branch.accepts(value)]
        return self.parts + self.triggered_by(value) + met

    # Subschemas that apply to a value's members.

    @cached_property
    def properties(self) -> dict[str, Node]:
        return self.named("properties")

    @cached_property
    def patterns(self) -> list[tuple[Test, Node]]:
        return [(pattern_test(pattern), node) for pattern, node in self.named("patternProperties").items()]

    @cached_property
    def other_keys(self) -> Node | None:
        return self.one("additionalProperties")

    @cached_property
    def first_items(self) -> list[Node]:
        return self.listed("prefixItems") or self.listed("items")

    @cached_property
    def other_items(self) -> Node | None:
        return self.one("additionalItems" if isinstance(self.keywords.get("items"), list) else "items")

    def member(self, step: str | int) -> list[Node]:
        if isinstance(step, int):
            nodes, other = self.first_items[step : step + 1], self.other_items
        else:
            nodes, other = [node for matches, node in self.patterns if matches(step)], self.other_keys
            if step in self.properties:
                nodes.insert(0, self.properties[step])
        return nodes or ([other] if other else [])

    # What the node asks for, in outline.

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for node in self.always for name in node.keywords.get("required", ())))

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {
            name: part.written["default"]
            for name, declared in self.properties.items()
            for part in reversed(declared.always)  # the nearest comes last, and wins
            if "default" in part.written
        }

    @cached_property
    def own_options(self) -> list[Any]:
        return [self.keywords["const"]] if "const" in self.keywords else list(self.keywords.get("enum", ()))

    @cached_property
    def options(self) -> list[Any]:
        """The values named by `enum` or `const`, in any branch."""
        return [option for node in self.possible for option in node.own_options if self.accepts(option)]

    @cached_property
    def options_by_lower_case(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for option in dict.fromkeys(each for each in self.options if isinstance(each, str)):
            found.setdefault(option.lower(), []).append(option)
        return found

    @cached_property
    def tells_digits_from_numbers(self) -> bool:
        return any(is_int_or_string(node.written) for node in self.possible)

    @cached_property
    def own_types(self) -> frozenset[str]:
        stated = self.keywords.get("type") or [type_of(option) for option in self.own_options]
        return frozenset([stated] if isinstance(stated, str) else stated)

    @cached_property
    def types(self) -> frozenset[str]:
        """The types that are named for the value; empty if none is."""
        stated = next((node.own_types for node in self.always if node.own_types), None)
        return stated or frozenset(name for node in self.possible for name in node.own_types)

    def get(self, keyword: str, default: Any = None) -> Any:
        """A keyword of this node, or of one that always applies with it."""
        return next((node.keywords[keyword] for node in self.always if keyword in node.keywords), default)


def is_int_or_string(schema: dict[str, Any]) -> bool:
    """Kubernetes' marks for a value such as a port, where 8080 is a number and "8080" is a name."""
    return schema.get("format") == "int-or-string" or schema.get("x-kubernetes-int-or-string") is True


def members(nodes: list[Node], step: str | int) -> list[Node]:
    """What these nodes ask of one member of a value."""
    return [each for node in nodes for each in node.member(step)]


def closure(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Every node that can be reached, once each, nearest first."""
    found = list(dict.fromkeys(start))
    seen = set(found)
    for node in found:
        for neighbour in neighbours(node):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def _join(base: str, address: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError:  # not a URI; compiling reports it
        return address


def _in_force_in_draft7(written: dict[str, Any]) -> dict[str, Any]:
    if "$ref" in written:
        return {key: written[key] for key in ("$ref", "definitions", "$defs") if key in written}
    return {key: value for key, value in written.items() if key not in _AFTER_DRAFT_7}
