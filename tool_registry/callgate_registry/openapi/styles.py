"""How one value is spelt in a path, a header, a query or a form, and how it is read back."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from callgate_registry import incoming
from callgate_registry.incoming import Pairs, Unreadable
from callgate_registry.routes import FieldWriter, Unsendable, as_text, escape, overrides_method
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import quote as shown

JSON = "json"  # The whole value as JSON text.
FIELD = "field"  # A form field with no style: repeated for each item, and an object is JSON text.
DELIMITERS = {"spaceDelimited": " ", "tabDelimited": "\t", "pipeDelimited": "|"}

# What allowReserved leaves alone. Never "&", ";", "=", "+", "#" or "%": they would add a parameter or change the value.
_RESERVED = re.compile("|".join(map(escape, ":/?@!$'()*,")))
_HEADER_VALUE = re.compile(r"(?! )[ -~]*(?<! )")
_NOT_ASCII = re.compile(r"[^ -~]+")
_BRACKETS = re.compile(r"(\[[^\[\]]*\])+")


@dataclass(frozen=True, slots=True)
class Slot:
    """Where one argument goes."""

    argument: str
    name: str  # On the wire.
    style: str = FIELD
    explode: bool = True
    allow_reserved: bool = False
    content_type: str = ""  # Of a multipart body's part.
    default: str | None = None  # Sent if the argument is left out.
    required: bool = False  # A header that its part cannot go without.
    fields: Mapping[str, "Slot"] = field(default_factory=dict)  # Of a whole query, or of an object of cookies.

    def affixes(self, *, of_object: bool) -> tuple[str, str]:
        """What comes before the value, and what comes between its items."""
        if self.style == "label":
            return ".", "." if self.explode else ","
        if self.style == "matrix":
            prefix = ";" if of_object and self.explode else f";{self.name}="
            return prefix, prefix if self.explode else ","
        return "", DELIMITERS.get(self.style, ",")


def join(slot: Slot, value: Any, encode: Callable[[str], str]) -> str:
    """The value as one piece of text. `encode` is given each item, and never the style's own punctuation."""
    if slot.style == JSON:
        return encode(as_text([value])[1:-1])
    prefix, delimiter = slot.affixes(of_object=isinstance(value, dict))
    if not isinstance(value, list | dict):
        return prefix + encode(as_text(value))

    def item(member: Any, forbidden: str = delimiter[0]) -> str:
        text = as_text(member)
        # Escaping would not do: most servers decode first and split afterwards.
        if not isinstance(member, list | dict) and any(mark in text for mark in forbidden):
            raise Unsendable(slot.argument, f"An item cannot contain {shown(forbidden)}, which divides the items.")
        return encode(text)

    if isinstance(value, list):
        items = [item(member) for member in value]
    elif slot.explode:
        items = [f"{item(key, delimiter[0] + '=')}={item(member)}" for key, member in value.items()]
    else:
        items = [item(part) for pair in value.items() for part in pair]
    return prefix + (encode(delimiter) if slot.style in DELIMITERS else delimiter).join(items)


def header_text(slot: Slot, value: Any) -> str:
    text = join(slot, value, str)
    if slot.style == JSON:
        text = _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)
    if not _HEADER_VALUE.fullmatch(text):
        raise Unsendable(slot.argument, "Must be printable ASCII on one line, with no space at either end.")
    return text


def split(slot: Slot, text: str, shape: Shape) -> Any:
    if slot.style == JSON:
        return incoming.read_json(text)
    of_object = "object" in shape.types and "array" not in shape.types
    prefix, delimiter = slot.affixes(of_object=of_object)
    if not text.startswith(prefix):
        raise Unreadable(f"{shown(slot.name)} should start with {shown(prefix)}.")
    text = text.removeprefix(prefix)
    may_be_scalar = shape.types - {"array", "object", "null"}
    if not shape.types & {"array", "object"} or (may_be_scalar and delimiter not in text):
        return incoming.typed(text, shape)
    items = text.split(delimiter) if text else []
    if not of_object:
        return [incoming.typed(item, shape.member(index)) for index, item in enumerate(items)]
    if slot.explode:
        items = [part for item in items for part in item.partition("=")[::2]]
    if len(items) % 2:
        raise Unreadable(f"{shown(slot.name)} has a key with no value.")
    members = incoming.grouped(list(zip(items[::2], items[1::2], strict=True)))
    return {key: incoming.typed(incoming.only(key, texts), shape.member(key)) for key, texts in members.items()}


def _escape_all_but_reserved(text: str) -> str:
    return _RESERVED.sub(lambda found: unquote(found[0]), escape(text))


def to_pairs(
    slot: Slot, value: Any, taken: Collection[str], writer: FieldWriter, encode: Callable[[str], str] | None = None
) -> Pairs:
    """Plain names with encoded values. `taken` has the folded names that an object's own keys may not take."""
    encode = encode or (_escape_all_but_reserved if slot.allow_reserved else escape)
    if value is None:
        pairs = []
    elif slot.style == "deepObject":
        pairs = list(_deep_pairs(slot, slot.name, value, writer))
    elif slot.style == JSON or not slot.explode:
        writer.pair(slot.argument, slot.name, as_text(value))
        return [(slot.name, join(slot, value, encode))]
    elif isinstance(value, dict) and slot.style != FIELD:
        pairs = []
        for key, member in value.items():
            if is_taken(key, taken) and key != slot.name:
                raise Unsendable(slot.argument, f"Its key {shown(key)} would set another parameter. Leave it out.")
            if member is None:
                writer.nulls.add(slot.argument)
            else:
                pairs += writer.repeat(slot.argument, key, member)
    else:
        pairs = writer.repeat(slot.argument, slot.name, value)
    if not pairs:
        writer.lost.add(slot.argument)
    return [(name, encode(text)) for name, text in pairs]


def is_taken(name: str, taken: Collection[str]) -> bool:
    """Many frameworks read `a[]` and `a[b]` as `a`."""
    folded = name.casefold()
    return overrides_method(name) or folded in taken or folded.partition("[")[0] in taken


def encode_pairs(pairs: Pairs) -> str:
    return "&".join([f"{escape(name)}={encoded}" for name, encoded in pairs])


def from_pairs(
    slots: Mapping[str, Slot], pairs: Pairs, shape_of: Callable[[str], Shape]
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Values by wire name, and the keys that belong to no slot. `shape_of` takes a wire name."""
    values: dict[str, Any] = {}
    strays: dict[str, list[str]] = {}
    deep: dict[str, dict[str, Any]] = {}
    exploded = [slot for slot in slots.values() if slot.explode and slot.style not in (FIELD, JSON, "deepObject")]
    spread = {slot.name: shape for slot in exploded if "object" in (shape := shape_of(slot.name)).types}
    for key, texts in incoming.grouped(pairs).items():
        base = key.partition("[")[0]
        if (slot := slots.get(key)) and key not in spread:
            shape = shape_of(key)
            whole = slot.style == JSON or not (slot.explode or slot.style == "deepObject")
            values[key] = (
                split(slot, incoming.only(key, texts), shape) if whole else incoming.typed_repeats(key, texts, shape)
            )
        elif base in slots and slots[base].style == "deepObject" and _BRACKETS.fullmatch(key, len(base)):
            _plant(deep.setdefault(base, {}), key, key[len(base) + 1 : -1].split("]["), texts)
        elif owner := _owner(key, spread):
            values.setdefault(owner, {})[key] = incoming.typed_repeats(key, texts, spread[owner].member(key))
        else:
            strays[key] = texts
    for name, tree in deep.items():
        incoming.put(values, name, _harvest(name, tree, shape_of(name)))
    return values, strays


def read_form(slots: Mapping[str, Slot], pairs: Pairs, shape_of: Callable[[str], Shape]) -> dict[str, Any]:
    values, strays = from_pairs(slots, pairs, shape_of)
    return values | {name: incoming.typed_repeats(name, texts, shape_of(name)) for name, texts in strays.items()}


def _owner(key: str, spread: Mapping[str, Shape]) -> str | None:
    declaring = (name for name, shape in spread.items() if key in shape.declared)
    free_form = (name for name, shape in spread.items() if not shape.declared)
    return next(declaring, None) or next(free_form, None)


def _deep_pairs(slot: Slot, name: str, value: Any, writer: FieldWriter) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict | list):
        yield writer.pair(slot.argument, name, as_text(value))
        return
    writer.spend(slot.argument, name)
    everything = value.items() if isinstance(value, dict) else enumerate(value)
    members = [(key, member) for key, member in everything if member is not None]
    if not members or (isinstance(value, list) and len(members) < len(value)):
        writer.lost.add(slot.argument)
    elif len(members) < len(value):
        writer.nulls.add(slot.argument)
    for key, member in members:
        if isinstance(key, str) and (not key or "[" in key or "]" in key):
            raise Unsendable(slot.argument, f"Its key {shown(key)} is empty or has a bracket.")
        yield from _deep_pairs(slot, f"{name}[{key}]", member, writer)


def _plant(tree: dict[str, Any], key: str, steps: list[str], texts: list[str]) -> None:
    for step in steps[:-1]:
        tree = tree.setdefault(step, {})
        if not isinstance(tree, dict):
            raise incoming.given_twice(key)
    incoming.put(tree, steps[-1], texts)


def _harvest(name: str, tree: dict[str, Any] | list[str], shape: Shape) -> Any:
    if isinstance(tree, list):
        return incoming.typed_repeats(name, tree, shape)
    if list(tree) == [""] and isinstance(tree[""], list):
        return [incoming.typed(text, shape.member(index)) for index, text in enumerate(tree[""])]
    if "array" in shape.types and tree.keys() == set(map(str, range(len(tree)))):
        return [_harvest(name, tree[str(index)], shape.member(index)) for index in range(len(tree))]
    return {key: _harvest(key, branch, shape.member(key)) for key, branch in tree.items()}
