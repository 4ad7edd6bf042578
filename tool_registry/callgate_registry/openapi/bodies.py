"""A request body: from one value to bytes, and back."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from callgate_registry import incoming
from callgate_registry.incoming import Unreadable
from callgate_registry.openapi import multipart, styles
from callgate_registry.openapi.multipart import Part
from callgate_registry.openapi.styles import Slot
from callgate_registry.routes import CANNOT_BE_SET, FieldWriter, Unsendable, as_text
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import quote

# The kinds of body, from the most preferred.
JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
TEXT = "text/plain"
BINARY = "application/octet-stream"
KINDS = (JSON, FORM, MULTIPART, TEXT, BINARY)

BASE64 = {"type": "string", "contentEncoding": "base64"}
FILE = {
    "type": "object",
    "properties": {"base64": BASE64, "filename": {"type": "string"}, "content_type": {"type": "string"}},
    "required": ["base64"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Body:
    kind: str
    content_type: str
    also_read: frozenset[str] = frozenset()  # Other kinds that the operation takes, which a client may send.
    slots: Mapping[str, Slot] = field(default_factory=dict)  # A form's fields, by wire name.
    files: Mapping[str, str] = field(default_factory=dict)  # Fields that hold files, with a default content type.

    def encode(self, value: Any, argument: str, writer: FieldWriter) -> tuple[str, bytes]:
        """The content type and the bytes. `argument` is empty if each field is one of its own. Raises Unsendable."""
        if self.kind == JSON:
            return self.content_type, msgspec.json.encode(value)
        if self.kind == TEXT:
            return self.content_type, as_text(value).encode()
        if self.kind == BINARY:
            return self.content_type, _from_base64(argument, value)
        if not isinstance(value, dict):
            raise Unsendable(argument, "Must be an object.")
        if argument and None in value.values():
            writer.nulls.add(argument)
        fields = [
            (self._slot(name, argument or name), member)
            for name, member in value.items()
            if member is not None or not argument
        ]
        if self.kind == MULTIPART:
            return multipart.encode([part for slot, member in fields for part in self._parts(slot, member, writer)])
        pairs = [pair for slot, member in fields for pair in styles.to_pairs(slot, member, self._taken, writer)]
        return self.content_type, styles.encode_pairs(pairs).encode()

    def decode(self, content_type: str, data: bytes, shape_of: Callable[[str], Shape]) -> Any:
        """`shape_of` takes the name of a field. Raises Unreadable."""
        sent = JSON if incoming.is_json(content_type) else incoming.media_type(content_type) or self.kind
        try:
            if self.kind in (TEXT, BINARY):
                return data.decode() if self.kind == TEXT else b64encode(data).decode()
            if sent != self.kind and sent not in self.also_read:
                raise Unreadable(f"The body is {quote(sent)}, but this route takes {self.content_type}.")
            if sent == JSON:
                return incoming.read_json(data)
            if sent == FORM:
                return self._fields(incoming.read_pairs(data), shape_of)
            return self._read_parts(multipart.decode(content_type, data), shape_of)
        except UnicodeError:
            raise Unreadable("The body has text that is not UTF-8.") from None

    @cached_property
    def _taken(self) -> frozenset[str]:
        return frozenset(name.casefold() for name in self.slots)

    def _slot(self, name: str, argument: str) -> Slot:
        if name not in self.slots and styles.is_taken(name, self._taken):
            raise Unsendable(argument, cannot_be_set(name, argument))
        return self.slots.get(name) or Slot(argument, name)

    def _parts(self, slot: Slot, value: Any, writer: FieldWriter) -> list[Part]:
        items = value if isinstance(value, list) else [value]
        if slot.name in self.files and value not in (None, []):
            for _ in items:
                writer.pair(slot.argument, slot.name, "")
            return [self._file(slot, each) for each in items]
        as_json = slot.style == styles.JSON or (slot.style == styles.FIELD and any(type(i) is dict for i in items))
        pairs = styles.to_pairs(slot, value, self._taken, writer, encode=str)
        return [Part(name, text.encode(), None, JSON if as_json else None) for name, text in pairs]

    def _file(self, slot: Slot, file: Any) -> Part:
        if not isinstance(file, dict):
            raise Unsendable(slot.argument, "A file is an object with base64, and perhaps filename and content_type.")
        content_type = as_text(file.get("content_type") or self.files[slot.name])
        if not (content_type.isascii() and content_type.isprintable()):
            raise Unsendable(slot.argument, "Its content_type is not a media type.")
        content = _from_base64(slot.argument, file.get("base64"))
        return Part(slot.name, content, as_text(file.get("filename", slot.name)), content_type)

    def _fields(self, pairs: incoming.Pairs, shape_of: Callable[[str], Shape]) -> dict[str, Any]:
        values, strays = styles.from_pairs(self.slots, pairs, shape_of)
        return values | {name: incoming.typed_repeats(name, texts, shape_of(name)) for name, texts in strays.items()}

    def _read_parts(self, parts: list[Part], shape_of: Callable[[str], Shape]) -> dict[str, Any]:
        pairs: incoming.Pairs = []
        files: dict[str, list[dict[str, str]]] = {}
        for part in parts:
            if part.name in self.files:
                file = {"filename": part.filename, "content_type": part.content_type}
                stated = {key: text for key, text in file.items() if text is not None}
                files.setdefault(part.name, []).append({**stated, "base64": b64encode(part.content).decode()})
            elif part.filename is None:
                pairs.append((part.name, part.content.decode()))
            else:
                raise Unreadable(f"{quote(part.name)} is a file, which this route cannot pass on.")
        values = self._fields(pairs, shape_of)
        for name, given in files.items():
            for value in [given] if "array" in shape_of(name).types else given:
                incoming.put(values, name, value)
        return values


def cannot_be_set(name: str, argument: str) -> str:
    return CANNOT_BE_SET if name == argument else f"Its key {quote(name)} cannot be set. Leave it out."


def _from_base64(argument: str, text: Any) -> bytes:
    try:
        return b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise Unsendable(argument, "The content must be in base64.") from None
