"""A parameter that is the whole query (OpenAPI 3.2): a form of its fields, or one percent-encoded text."""

from collections.abc import Collection
from typing import Any

from callgate_registry.incoming import Unreadable
from callgate_registry.openapi import styles
from callgate_registry.openapi.styles import Slot
from callgate_registry.routes import FieldWriter, Unsendable, escape
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import quote


def write(slot: Slot, value: Any, taken: Collection[str], writer: FieldWriter) -> str:
    """`taken` has the folded names of credentials, and of what the operator fixed."""
    if slot.style != "form":
        return styles.join(slot, value, escape)
    if not isinstance(value, dict):
        raise Unsendable(slot.argument, "Must be an object.")
    pairs, known = [], {*taken, *map(str.casefold, slot.fields)}
    for key, member in value.items():
        if styles.is_taken(key, taken if key in slot.fields else known):
            raise Unsendable(slot.argument, f"Its key {quote(key)} cannot be set. Leave it out.")
        if member is None:
            writer.nulls.add(slot.argument)
        else:
            pairs += styles.to_pairs(slot.fields.get(key) or Slot(slot.argument, key), member, known, writer)
    return styles.encode_pairs(pairs)


def read(slot: Slot, given: dict[str, list[str]], shape: Shape) -> Any:
    pairs = [(name, text) for name, texts in given.items() for text in texts]
    if slot.style == "form":
        return styles.read_form(slot.fields, pairs, shape.member)
    if len(pairs) > 1 or pairs[0][1]:
        raise Unreadable('The query is one value, so its "&" and "=" must be percent-encoded.')
    return styles.split(slot, pairs[0][0], shape)
