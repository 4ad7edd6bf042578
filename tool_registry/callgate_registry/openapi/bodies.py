"""A request body: from one value to bytes, and back."""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec

from callgate_registry import incoming
from callgate_registry.incoming import Incoming, Unreadable
from callgate_registry.openapi import multipart, styles
from callgate_registry.openapi.multipart import Part
from callgate_registry.openapi.styles import Slot
from callgate_registry.routes import CANNOT_BE_SET, WOULD_BE_LOST, FieldWriter, Unsendable, as_text, overrides_method
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import quote

# The kinds of body, from the most preferred.
JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
TEXT = "text/plain"
BINARY = "application/octet-stream"
YAML = "application/yaml"  # Written as JSON, which is YAML too.
SEQUENCE = "application/jsonl"
KINDS = (JSON, FORM, MULTIPART, TEXT, BINARY, YAML, SEQUENCE)
JSON_PATCH = "application/json-patch+json"
# Sequences of JSON values, with what comes before each value.
SEQUENCES = dict.fromkeys(
    (SEQUENCE, "application/x-ndjson", "application/ndjson", "application/jsonlines", "application/x-jsonlines"), b""
) | dict.fromkeys(("application/json-seq", "application/geo+json-seq"), b"\x1e")

_NOT_IN_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")  # Refused, or read as a line break.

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
    part_headers: Mapping[str, Sequence[Slot]] = field(default_factory=dict)  # By the part's name.

    def encode(self, value: Any, argument: str, writer: FieldWriter, arguments: dict[str, Any]) -> tuple[str, bytes]:
        """The content type and the bytes. `argument` is empty if each field is one of its own. Raises Unsendable."""
        if self.kind == JSON:
            return self.content_type, msgspec.json.encode(value)
        if self.kind == YAML:
            text = _NOT_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", as_text([value])[1:-1])
            return self.content_type, text.encode()
        if self.kind == SEQUENCE:
            if not isinstance(value, list):
                raise Unsendable(argument, "Must be an array.")
            prefix = SEQUENCES[incoming.media_type(self.content_type)]
            return self.content_type, b"".join(prefix + msgspec.json.encode(item) + b"\n" for item in value)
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
            fields.sort(key=lambda pair: self._positions.get(pair[0].name, self._positions[""]))
            parts = []
            for slot, member in fields:
                if made := self._parts(slot, member, writer):
                    headers = self._headers(slot.name, arguments)
                    parts += [replace(part, headers=headers) for part in made] if headers else made
            return multipart.encode(parts)
        pairs = [pair for slot, member in fields for pair in styles.to_pairs(slot, member, self.taken, writer)]
        return self.content_type, styles.encode_pairs(pairs).encode()

    def decode(self, request: Incoming, shape_of: Callable[[str], Shape]) -> Any:
        """`shape_of` takes the name of a field. Raises Unreadable."""
        content_type, data = request.content_type, request.body
        name = incoming.media_type(content_type)
        sent = _kind_of(name) or self.kind
        try:
            if self.kind in (TEXT, BINARY):
                return data.decode() if self.kind == TEXT else b64encode(data).decode()
            if not self.reads(name):
                raise Unreadable(f"The body is {quote(name)}, but this route takes {self.content_type}.")
            if sent == YAML and not data.lstrip().startswith((b"{", b"[")):
                raise Unreadable(
                    "Write the body as JSON, which is YAML too. Services differ in how they read the rest."
                )
            if sent in (JSON, YAML):
                return incoming.read_json(data)
            if sent == SEQUENCE:
                lines = data.split(SEQUENCES.get(name or incoming.media_type(self.content_type)) or b"\n")
                return [incoming.read_json(line) for line in lines if line.strip()]
            if sent == FORM:
                return styles.read_form(self.slots, incoming.read_pairs(data), shape_of)
            return self._read_parts(multipart.decode(content_type, data), shape_of)
        except UnicodeError:
            raise Unreadable("The body has text that is not UTF-8.") from None

    def reads(self, name: str) -> bool:
        """Whether a body of this media type means the same when it is sent on as this one."""
        if is_patch(name) and is_patch(self.content_type):
            return name == incoming.media_type(self.content_type)
        return not name or _kind_of(name) in (self.kind, *self.also_read)

    def read_headers(self, request: Incoming, shape: Shape, arguments: dict[str, Any]) -> None:
        """Those of a multipart body's parts."""
        if not self.part_headers or incoming.media_type(request.content_type) != MULTIPART:
            return
        parts = multipart.decode(request.content_type, request.body)
        for name, slots in self.part_headers.items():
            for slot in slots:
                texts = {part.headers.get(slot.name.lower()) for part in parts if part.name == name}
                if len(texts) > 1:
                    raise Unreadable(f"The parts named {quote(name)} differ in their {slot.name}.")
                if texts and (text := texts.pop()) is not None:
                    incoming.put(arguments, slot.argument, styles.split(slot, text, shape.member(slot.argument)))

    def without_headers(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not self.part_headers:
            return arguments
        names = {slot.argument for slots in self.part_headers.values() for slot in slots}
        return {name: value for name, value in arguments.items() if name not in names}

    @cached_property
    def _positions(self) -> dict[str, float]:
        """Parts go in the schema's order. Others, under "", go before its last files, where some services stop."""
        positions: dict[str, float] = {name: at for at, name in enumerate(self.slots)}
        return positions | {"": max((positions[name] for name in positions.keys() - self.files), default=-1) + 0.5}

    def _headers(self, name: str, arguments: dict[str, Any]) -> dict[str, str]:
        headers = {}
        for slot in self.part_headers.get(name, ()):
            value = slot.default if arguments.get(slot.argument) is None else arguments[slot.argument]
            if value is not None:
                headers[slot.name] = styles.header_text(slot, value)
            elif slot.required:
                raise Unsendable(slot.argument, f"Required with {quote(name)}.")
        return headers

    @cached_property
    def taken(self) -> frozenset[str]:
        return frozenset(name.casefold() for name in self.slots)

    def _slot(self, name: str, argument: str) -> Slot:
        if name not in self.slots and styles.is_taken(name, self.taken):
            raise Unsendable(argument, _cannot_be_set(name, argument))
        return self.slots.get(name) or Slot(argument, name)

    def _parts(self, slot: Slot, value: Any, writer: FieldWriter) -> list[Part]:
        items = value if isinstance(value, list) else [value]
        if slot.name in self.files and value not in (None, []):
            for _ in items:
                writer.pair(slot.argument, slot.name, "")
            return [self._file(slot, each) for each in items]
        as_json = slot.style == styles.JSON or (
            slot.style == styles.FIELD and any(type(i) in (dict, list) for i in items)
        )
        pairs = styles.to_pairs(slot, value, self.taken, writer, encode=str)
        content_type = JSON if as_json and slot.style != styles.JSON else slot.content_type or None
        return [Part(name, text.encode(), None, content_type) for name, text in pairs]

    def _file(self, slot: Slot, file: Any) -> Part:
        if not isinstance(file, dict):
            raise Unsendable(slot.argument, "A file is an object with base64, and perhaps filename and content_type.")
        content_type = as_text(file.get("content_type") or self.files[slot.name])
        if not (content_type.isascii() and content_type.isprintable()):
            raise Unsendable(slot.argument, "Its content_type is not a media type.")
        content = _from_base64(slot.argument, file.get("base64"))
        return Part(slot.name, content, as_text(file.get("filename", slot.name)), content_type)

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
        values = styles.read_form(self.slots, pairs, shape_of)
        for name, given in files.items():
            for value in [given] if "array" in shape_of(name).types else given:
                incoming.put(values, name, value)
        return values


@dataclass(frozen=True)
class WholeBody:
    """The body is one argument."""

    body: Body
    argument: str
    declared: frozenset[str] = frozenset()  # The fields that its schema names.

    def write(self, arguments: dict[str, Any], writer: FieldWriter) -> tuple[str, bytes] | None:
        for name in self.body.without_headers(arguments):
            if name != self.argument:
                raise Unsendable(name, CANNOT_BE_SET)
        value = arguments.get(self.argument)
        for name in value if isinstance(value, dict) else ():
            if overrides_method(name) and name not in self.declared:
                raise Unsendable(self.argument, _cannot_be_set(name, self.argument))
        return self.body.encode(value, self.argument, writer, arguments) if self.argument in arguments else None

    def read(self, request: Incoming, shape: Shape, arguments: dict[str, Any], parameters: Collection[str]) -> None:
        arguments[self.argument] = self.body.decode(request, shape.member(self.argument).member)
        self.body.read_headers(request, shape, arguments)


@dataclass(frozen=True)
class FlatBody:
    """Each field of the body is an argument."""

    body: Body
    arguments: Mapping[str, str]  # By wire name.
    required: tuple[str, ...]  # Once there is a body at all.
    is_open: bool  # Arguments that nothing declares are fields too.
    sent_when_empty: bool

    @cached_property
    def _names(self) -> dict[str, str]:
        return {argument: name for name, argument in self.arguments.items()}

    def write(self, arguments: dict[str, Any], writer: FieldWriter) -> tuple[str, bytes] | None:
        given = self.body.without_headers(arguments)
        if not given and not self.sent_when_empty:
            return None
        for argument in given:
            if argument not in self._names and (not self.is_open or styles.is_taken(argument, self.body.taken)):
                raise Unsendable(argument, CANNOT_BE_SET)
        fields = {self._names.get(key, key): value for key, value in given.items()}
        content = self.body.encode(fields, "", writer, arguments)
        for argument in self.required:
            if argument not in arguments:
                raise Unsendable(argument, "Required with any other field of the body.")
            if argument in writer.lost:
                raise Unsendable(argument, WOULD_BE_LOST)
        return content

    def read(self, request: Incoming, shape: Shape, arguments: dict[str, Any], parameters: Collection[str]) -> None:
        fields = self.body.decode(request, lambda name: shape.member(self.arguments.get(name, name)))
        if not isinstance(fields, dict):
            raise Unreadable("The body is not an object.")
        for name, value in fields.items():
            # A field that nothing declares keeps its name, and must not pass for the argument of that name.
            if name not in self.arguments and name not in arguments and (name in parameters or name in self._names):
                raise Unreadable(f"This route has no field {quote(name)} in its body.")
            incoming.put(arguments, self.arguments.get(name, name), value)
        self.body.read_headers(request, shape, arguments)


def is_patch(content_type: str) -> bool:
    return "-patch+" in content_type.lower()


def is_yaml(name: str) -> bool:
    return name.endswith(("/yaml", "/x-yaml", "+yaml"))


def first_concrete(content_types: str) -> str:
    """From a list such as "image/*, image/png". Empty if there is none."""
    names = (name.strip() for name in content_types.split(","))
    return next((name for name in names if "*" not in name and name.isascii() and name.isprintable()), "")


def _kind_of(name: str) -> str:
    return JSON if incoming.is_json(name) else YAML if is_yaml(name) else SEQUENCE if name in SEQUENCES else name


def _cannot_be_set(name: str, argument: str) -> str:
    return CANNOT_BE_SET if name == argument else f"Its key {quote(name)} cannot be set. Leave it out."


def _from_base64(argument: str, text: Any) -> bytes:
    try:
        return b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise Unsendable(argument, "The content must be in base64.") from None
