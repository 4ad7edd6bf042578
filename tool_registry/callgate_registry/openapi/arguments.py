"""Gathering an operation's parameters and body into one object of arguments."""

import re
from dataclasses import dataclass, field
from typing import Any

from callgate_registry.incoming import is_json, media_type
from callgate_registry.openapi import bodies, styles
from callgate_registry.openapi.bodies import Body, FlatBody, WholeBody
from callgate_registry.openapi.dialect import ANNOTATIONS, Converter
from callgate_registry.openapi.document import Encoding, Media, Parameter, Payload, Unsupported
from callgate_registry.openapi.route import PLACES
from callgate_registry.openapi.styles import Slot
from callgate_registry.schemas.values import quote

_STYLES = {  # The first is the default.
    "path": ("simple", "label", "matrix", *styles.DELIMITERS),
    "query": ("form", "deepObject", *styles.DELIMITERS),
    "header": ("simple", *styles.DELIMITERS),
    "cookie": ("form",),
}
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_FLAT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "allOf", "$ref"}


@dataclass
class _Fields:
    """A schema that says no more than what fields an object has."""

    properties: dict[str, Any] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    others: Any = True


class Arguments:
    def __init__(self, converter: Converter) -> None:
        self.slots: dict[str, dict[str, Slot]] = {place: {} for place in PLACES}
        self.payload: WholeBody | FlatBody | None = None
        self._converter = converter
        self._properties: dict[str, Any] = {}
        self._required: list[str] = []
        self._others: Any = False

    def schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": "object", "properties": self._properties}
        schema |= {"required": self._required} if self._required else {}
        schema |= {} if self._others is True else {"additionalProperties": self._others}
        return self._converter.standalone(schema)

    def add_parameter(self, parameter: Parameter) -> None:
        name, place, schema = parameter.name, parameter.place, parameter.schema
        style = parameter.style or _STYLES[place][0]
        if style not in _STYLES[place]:
            raise Unsupported(f"{quote(name)} has the style {quote(style)}, which a {place} parameter cannot have")
        if place in ("header", "cookie") and not _TOKEN.fullmatch(name):
            raise Unsupported(f"{quote(name)} is not a valid name for a {place}")
        for content_type, media in parameter.content.items():
            schema, style = media.schema, styles.JSON if is_json(content_type) else style
        explode = style == "form" if parameter.explode is None else parameter.explode
        described = _described(self._converter.convert(schema), parameter.description)
        argument = self._add(name, place, described, required=parameter.required or place == "path")
        self.slots[place][name] = Slot(argument, name, style, explode and place != "cookie")

    def add_body(self, payload: Payload, method: str) -> None:
        offers: dict[str, list[tuple[str, Media]]] = {}
        for content_type, media in payload.content.items():
            if kind := self._kind(content_type, media or Media()):
                offers.setdefault(kind, []).append((content_type, media or Media()))
        if not offers:
            raise Unsupported(f"its body can only be {' or '.join(payload.content)}, which the gateway cannot write")
        kind = min(offers, key=bodies.KINDS.index)
        if kind in (bodies.TEXT, bodies.BINARY):
            self._add_raw_body(kind, offers[kind], payload)
            return
        content_type, media = min(offers[kind], key=lambda offer: media_type(offer[0]) != kind)
        schema = self._converter.convert(media.schema)
        if media_type(content_type).endswith("merge-patch+json"):
            schema = self._converter.as_merge_patch(schema)
        fields = self._fields(schema)
        files = self._take_files(fields, media) if fields and kind == bodies.MULTIPART else {}
        if fields is None:
            argument = self._add("body", "request", _described(schema, payload.description), required=payload.required)
            names = dict.fromkeys(media.encoding, argument)
        else:
            names = self._add_fields(fields, required=payload.required)
        slots = {name: _field_slot(names[name], name, media.encoding.get(name)) for name in names}
        body = Body(kind, kind if "*" in content_type else content_type, frozenset(offers), slots, files)
        if fields is None:
            parts = [part for part in self._converter.parts(schema) if isinstance(part, dict)]
            declared = frozenset(name for part in parts for name in part.get("properties", ()))
            self.payload = WholeBody(body, argument, declared)
        else:
            always = payload.required or (not fields.required and method in ("POST", "PUT", "PATCH"))
            required = tuple(names[name] for name in fields.required)
            self.payload = FlatBody(body, names, required, fields.others is not False, always)

    def _add(self, name: str, place: str, schema: Any, *, required: bool) -> str:
        """Gives it a name that model providers accept, and that no other argument has in any case."""
        argument = name.replace("<", "_lt").replace(">", "_gt")
        argument = re.sub(r"[^A-Za-z0-9_.-]+", "_", re.sub(r"^[^\w.-]+|[^\w.-]+$", "", argument))[:64] or place
        taken = {other.casefold() for other in self._properties}
        if argument.casefold() in taken:
            argument = f"{place}_{argument}"[:60]
        while argument.casefold() in taken:
            argument += "_"
        self._properties[argument] = schema
        self._required += [argument] if required else []
        return argument

    def _add_fields(self, fields: _Fields, *, required: bool) -> dict[str, str]:
        names = {}
        self._others = fields.others
        for name, schema in fields.properties.items():
            if name in fields.required and not required and isinstance(schema, dict):
                said = f"{schema.get('description', '')} Required with any other field of the body."
                schema = _described(schema, said.strip())
            names[name] = self._add(name, "body", schema, required=required and name in fields.required)
        return names

    def _add_raw_body(self, kind: str, offers: list[tuple[str, Media]], payload: Payload) -> None:
        content_type, media = offers[0]
        schema = self._converter.convert(media.schema or {"type": "string"}) if kind == bodies.TEXT else bodies.BASE64
        argument = self._add("body", "request", _described(schema, payload.description), required=payload.required)
        self.payload = WholeBody(Body(kind, kind if "*" in content_type else content_type), argument)
        if len(offers) > 1 or "*" in content_type:
            types = [media_type(name) for name, _ in offers]
            choices = "|".join(re.sub(r"[^\w/*-]", r"\\\g<0>", name).replace("*", r"[^/;,\s]+") for name in types)
            choice = {"type": "string", "pattern": f"^({choices})(;[^,]*)?$", "description": " or ".join(types)}
            argument = self._add("content_type", "header", choice, required=False)
            self.slots["header"]["Content-Type"] = Slot(argument, "Content-Type", "simple")

    def _kind(self, content_type: str, media: Media) -> str | None:
        name, schema = media_type(content_type), self._converter.convert(media.schema)
        if name in (bodies.FORM, bodies.MULTIPART):
            return name
        parts = [part for part in self._converter.parts(schema) if isinstance(part, dict)]
        structured = any(
            part.get("type", "string") != "string" or part.keys() & {"properties", "oneOf", "anyOf"} for part in parts
        )
        if is_json(name) or (structured and name in ("*/*", "application/*")):
            return bodies.JSON
        if name == bodies.BINARY or self._is_file(schema):
            return bodies.BINARY
        if structured or name.startswith("multipart/"):
            return None
        return bodies.TEXT if name.startswith("text/") or any("type" in part for part in parts) else bodies.BINARY

    def _is_file(self, schema: Any) -> bool:
        return any(
            part.get("format") == "binary"
            or part.get("contentEncoding") == "binary"
            or ("contentEncoding" not in part and not is_json(str(part.get("contentMediaType", bodies.JSON))))
            for part in self._converter.parts(schema)
            if isinstance(part, dict)
        )

    def _take_files(self, fields: _Fields, media: Media) -> dict[str, str]:
        """Gives each field that holds files a schema that JSON arguments can meet."""
        files = {}
        for name, schema in fields.properties.items():
            if not isinstance(schema, dict):
                continue
            forms = [schema, *(each for each in schema.get("anyOf", ()) if isinstance(each, dict))]
            if any(map(self._is_file, forms)):
                replacement: dict[str, Any] = bodies.FILE
            elif any(self._is_file(form.get("items")) for form in forms):
                replacement = {key: schema[key] for key in ("minItems", "maxItems") if key in schema}
                replacement |= {"type": "array", "items": bodies.FILE}
            else:
                continue
            fields.properties[name] = _described(replacement, schema.get("description"))
            stated = media.encoding.get(name, Encoding()).content_type.partition(",")[0]
            files[name] = stated if stated and "*" not in stated else bodies.BINARY
        return files

    def _fields(self, schema: Any) -> _Fields | None:
        """None if spreading its fields among the arguments would lose one of its rules."""
        fields, parts = _Fields(), self._converter.parts(schema)
        for part in parts:
            if not isinstance(part, dict) or part.keys() - _FLAT_KEYWORDS or "object" not in part.get("type", "object"):
                return None
            for name, each in part.get("properties", {}).items():
                earlier = fields.properties.get(name, each)
                fields.properties[name] = each if earlier == each else {"allOf": [earlier, each]}
            fields.required += [name for name in part.get("required", ()) if name not in fields.required]
        for part in parts:
            if (others := part.get("additionalProperties", True)) not in (True, {}):
                if fields.others is not True or part.get("properties", {}).keys() != fields.properties.keys():
                    return None
                fields.others = others
        if not fields.properties:
            return None
        fields.properties |= {name: fields.others for name in fields.required if name not in fields.properties}
        return fields


def _described(schema: Any, description: str | None) -> Any:
    return schema | {"description": description} if description and isinstance(schema, dict) else schema


def _field_slot(argument: str, name: str, encoding: Encoding | None) -> Slot:
    if encoding is None or (encoding.style is None and encoding.explode is None):
        return Slot(argument, name, styles.JSON if encoding and is_json(encoding.content_type) else styles.FIELD)
    style = encoding.style or "form"
    if style not in _STYLES["query"]:
        raise Unsupported(f"{quote(name)} has the style {quote(style)}, which a form field cannot have")
    return Slot(argument, name, style, style == "form" if encoding.explode is None else encoding.explode)
