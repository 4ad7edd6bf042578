"""Definitions that many schemas have in common, each checked and compiled once.

The validator compiles all that a schema can reach, which in a large API is most of the document, for each operation.
Here each definition is a document of its own, and a reference is a call from one validator to the next.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from callgate_registry.schemas.abridging import Abridger
from callgate_registry.schemas.compiling import SchemaError, compile_schema
from callgate_registry.schemas.keywords import LOCAL, keyword_for, objects_in
from callgate_registry.schemas.nodes import Document, Node, closure


class SharedDefinitions:
    """A name must stand for the same definition in every schema that is given to `link`."""

    def __init__(self) -> None:
        self.abridger = Abridger()
        self._alone: dict[str, Document | None] = {}
        self._variants: dict[tuple[str, bool, bool], Document] = {}
        self._keywords: dict[tuple[bool, bool], type] = {}
        self._written: dict[str, Any] = {}
        self._looping: set[str] = set()

    def link(self, schema: dict[str, Any]) -> Document | None:
        """None if the schema must be compiled whole, which also says what is wrong with it."""
        definitions = schema.get("$defs", {})
        new = [name for name in definitions if name not in self._written]
        for name in new:
            self._alone[name], self._written[name] = self._by_itself(definitions[name]), definitions[name]
        self._looping.update(name for name in new if self._alone[name] and self._loops(name))
        sound = all(self._alone[name] and self._written[name] is each for name, each in definitions.items())
        if not (definitions and sound and self._looping.isdisjoint(definitions)):
            return None
        return self._by_itself({key: value for key, value in schema.items() if key != "$defs"})

    def resolve(self, reference: str, bounded: bool, unusual_numbers: bool) -> Node | None:
        key = reference.removeprefix(LOCAL), bounded, unusual_numbers
        if key not in self._variants:
            if (alone := self._alone.get(key[0])) is None:
                return None
            self._variants.setdefault(key, replace(alone, bounded=bounded, unusual_numbers=unusual_numbers))
        return self._variants[key].root

    def keyword(self, bounded: bool, unusual_numbers: bool) -> type:
        if (key := (bounded, unusual_numbers)) not in self._keywords:
            self._keywords[key] = keyword_for(lambda reference: partial(self._accepts, reference, *key))
        return self._keywords[key]

    def _accepts(self, reference: str, bounded: bool, unusual_numbers: bool, value: Any) -> bool:
        node = self.resolve(reference, bounded, unusual_numbers)
        return node is not None and node.accepts(value)

    def _by_itself(self, schema: Any) -> Document | None:
        # These two ask what a reference has evaluated, and a call tells only its verdict.
        if any("unevaluatedProperties" in each or "unevaluatedItems" in each for each in objects_in(schema)):
            return None
        try:
            document = compile_schema(schema, lenient=True, shared=self)
        except SchemaError:
            return None
        return None if document.bounded else document

    def _loops(self, name: str) -> bool:
        """Whether it applies itself to the same value, as a base does that lists its heirs. Calls would never end."""
        root = self.resolve(name, False, False)
        return root is not None and root in closure(_on_same_value(root), _on_same_value)


def _on_same_value(node: Node) -> list[Node]:
    return node.parts + node.conditional + [each for keyword in ("not", "if") if (each := node.one(keyword))]
