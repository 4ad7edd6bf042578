"""Gathering an operation's parameters and body into one object of arguments."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from callgate_registry.incoming import is_json, media_type
from callgate_registry.interning import interned
from callgate_registry.openapi import bodies, styles
from callgate_registry.openapi.bodies import Body, FlatBody, WholeBody
from callgate_registry.openapi.choice import BodyChoice, Option
from callgate_registry.openapi.dialect import Converter
from callgate_registry.openapi.document import Document, Encoding, Media, Parameter, Payload, Unsupported
from callgate_registry.openapi.offers import Fields, Offer, OfferReader, described
from callgate_registry.openapi.route import PLACES
from callgate_registry.openapi.styles import Slot
from callgate_registry.routes import as_text
from callgate_registry.schemas.values import quote

_STYLES = {  # The first is the default.
    "path": ("simple", "label", "matrix", *styles.DELIMITERS),
    "query": ("form", "deepObject", *styles.DELIMITERS),
    "querystring": ("form",),
    "header": ("simple", *styles.DELIMITERS),
    "cookie": ("form", "cookie"),
}
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_PART_FRAMING = ("content-type", "content-disposition", "content-length", "content-transfer-encoding")


class Arguments:
    def __init__(self, converter: Converter, document: Document, answers: Sequence[str]) -> None:
        """`answers` has the JSON media types of the operation's responses."""
        self.slots: dict[str, dict[str, Slot]] = {place: {} for place in PLACES}
        self.payload: WholeBody | FlatBody | BodyChoice | None = None
        self._converter = converter
        self._document = document
        self._answers = answers
        self._offers = OfferReader(converter)
        self._fields = Fields(others=False)
        self._names: dict[tuple[str, str], str] = {}
        self._taken: set[str] = set()

    def schema(self) -> dict[str, Any]:
        return self._standalone(self._fields)

    def add_parameter(self, parameter: Parameter) -> None:
        name, place, schema = parameter.name, parameter.place, parameter.schema
        style = parameter.style or _STYLES[place][0]
        if style not in _STYLES[place]:
            raise Unsupported(f"{quote(name)} has the style {quote(style)}, which a {place} parameter cannot have")
        if place in ("header", "cookie") and not _TOKEN.fullmatch(name):
            raise Unsupported(f"{quote(name)} is not a valid name for a {place}")
        explode = style in ("form", "cookie") if parameter.explode is None else parameter.explode
        # An exploded form would join cookies with "&", which no server divides.
        explode = explode and (place, style) != ("cookie", "form")
        slot = Slot(self._name(name, place), name, style, explode, parameter.allow_reserved)
        for content_type, media in parameter.content.items():
            schema, slot = media.schema, self._with_content(slot, place, content_type, media)
        schema = described(self._converter.convert(schema), parameter.description)
        if style == "cookie":
            slot = replace(slot, fields={key: Slot(slot.argument, key) for key in self._offers.declared(schema)})
        if (place, name.lower()) == ("header", "accept"):
            slot = replace(slot, name="Accept", default=self._accept(schema))
            schema = schema | {"default": slot.default}
        elif parameter.required or place == "path":
            self._fields.required.append(slot.argument)
        self._fields.properties[slot.argument] = schema
        self.slots[place][name] = slot

    def add_body(self, payload: Payload, method: str, *, closed: bool = False) -> None:
        """`closed` allows no field but those that the document names."""
        first, *others = offers = self._offers.read(payload, method)
        alike = [offer for offer in offers if offer.kind == first.kind]
        # Bytes under a label of the caller's choosing, or XML, could carry the same fields past policy.
        others = [each for each in others if not (each.is_raw and (each.is_range or "xml" in each.content_type))]
        if first.is_raw and (all(each.kind == first.kind for each in others) or any(each.is_range for each in alike)):
            self._add_raw_body(alike, payload)
            return
        made = [self._payload(offer, payload, method, closed=closed) for offer in (first, *others)]
        self.payload = made[0][0]
        self._add_fields([fields for _, fields in made], required=payload.required)
        if others:
            self._add_choice(made, required=payload.required)

    def _name(self, name: str, place: str) -> str:
        """One that model providers accept, and that no other argument has in any case."""
        if (place, name) not in self._names:
            argument = name.replace("<", "_lt").replace(">", "_gt")
            argument = re.sub(r"[^A-Za-z0-9_.-]+", "_", re.sub(r"^[^\w.-]+|[^\w.-]+$", "", argument))[:64] or place
            if argument.casefold() in self._taken:
                argument = f"{place}_{argument}"[:60]
            stem, count = argument[:56], 0
            while argument.casefold() in self._taken:
                count += 1
                argument = argument + "_" if len(argument) < 64 else f"{stem}_{count}".ljust(64, "_")
            self._taken.add(argument.casefold())
            self._names[place, name] = argument
        return self._names[place, name]

    def _standalone(self, fields: Fields) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": "object", "properties": fields.properties}
        schema |= {"required": fields.required} if fields.required else {}
        schema |= {} if fields.others is True else {"additionalProperties": fields.others}
        return self._converter.standalone(schema)

    def _with_content(self, slot: Slot, place: str, content_type: str, media: Media) -> Slot:
        if is_json(content_type):
            return replace(slot, style=styles.JSON)
        if place != "querystring":
            return slot
        if media_type(content_type) != bodies.FORM:
            return replace(slot, style="simple")
        names = [*self._offers.declared(self._converter.convert(media.schema)), *media.encoding]
        fields = {name: _field_slot(slot.argument, name, media.encoding.get(name)) for name in names}
        return replace(slot, fields=fields)

    def _accept(self, schema: Any) -> str:
        allowed = self._stated(schema, "const", "enum")
        answers = [each for each in self._answers if each in allowed or not allowed]
        return (self._stated(schema, "default") or answers or allowed or self._stated(schema, "examples") or ["*/*"])[0]

    def _stated(self, schema: Any, *keywords: str) -> list[str]:
        values = [part[key] for part in self._offers.parts(schema) for key in keywords if key in part]
        return [as_text(each) for value in values for each in (value if isinstance(value, list) else [value])]

    def _add_fields(self, ways: list[Fields], *, required: bool) -> None:
        """Allows what any of the ways to write the body does."""
        for name in dict.fromkeys(name for fields in ways for name in fields.properties):
            self._fields.properties[name] = _either([each.properties[name] for each in ways if name in each.properties])
        self._fields.others = _either([fields.others for fields in ways])
        if required:
            self._fields.required += [name for name in ways[0].required if all(name in each.required for each in ways)]

    def _add_choice(self, made: list[tuple[WholeBody | FlatBody, Fields]], *, required: bool) -> None:
        foreign = {name: False for _, fields in made for name in fields.properties}
        options, lines = [], []
        for payload, fields in made:
            own = replace(fields, properties=foreign | fields.properties)
            options.append(Option(payload, self._converter.compile(self._standalone(own))))
            if fields.properties.keys() != foreign.keys():
                lines.append(f"{payload.body.content_type} takes {', '.join(fields.properties)}.")
        argument = self._name("content_type", "header")
        self._fields.properties[argument] = {
            "type": "string",
            "enum": list(dict.fromkeys(option.content_type for option in options)),
            "description": " ".join(["The body's media type. If left out, the first that the body fits.", *lines]),
        }
        self.payload = BodyChoice(argument, options, required)

    def _add_raw_body(self, offers: list[Offer], payload: Payload) -> None:
        first = next((offer for offer in offers if not offer.is_range), offers[0])
        self.payload, fields = self._payload(first, payload, "", closed=False)
        self._add_fields([fields], required=payload.required)
        if len(offers) > 1 or first.is_range:
            types = [media_type(offer.content_type) for offer in offers]
            choices = "|".join(re.sub(r"[^\w/*-]", r"\\\g<0>", name).replace("*", r"[^/;,\s]+") for name in types)
            choice = {"type": "string", "pattern": f"^({choices})(;[^,]*)?$", "description": " or ".join(types)}
            argument, default = self._name("content_type", "header"), self.payload.body.content_type
            if re.fullmatch(choice["pattern"], default):
                choice["default"] = default
            elif first.is_range and payload.required:
                self._fields.required.append(argument)
            self._fields.properties[argument] = choice
            self.slots["header"]["Content-Type"] = Slot(argument, "Content-Type", "simple")

    def _payload(
        self, offer: Offer, payload: Payload, method: str, *, closed: bool
    ) -> tuple[WholeBody | FlatBody, Fields]:
        """How one offer is written, and the arguments that it takes."""
        fields = None if offer.is_raw else self._offers.fields(offer.schema)
        if fields is None:
            argument = self._name("body", "request")
            declared = self._offers.declared(offer.schema)
            own = Fields({argument: described(offer.schema, payload.description)}, [argument], False)
            body = self._body(offer, dict.fromkeys([*declared, *offer.encoding], argument), own)
            return WholeBody(body, argument, frozenset(declared)), own
        names = {name: self._name(name, "body") for name in fields.properties}
        others = False if closed and fields.others is True else fields.others
        own = Fields({}, [names[name] for name in fields.properties if name in fields.required], others)
        for name, schema in fields.properties.items():
            if name in fields.required and not payload.required and isinstance(schema, dict):
                said = f"{schema.get('description', '')} Required with any other field of the body."
                schema = described(schema, said.strip())
            own.properties[names[name]] = schema
        always = payload.required or (not fields.required and method in ("POST", "PUT", "PATCH"))
        return FlatBody(self._body(offer, names, own), names, tuple(own.required), others is not False, always), own

    def _body(self, offer: Offer, names: dict[str, str], own: Fields) -> Body:
        slots, headers = {}, {}
        for name, argument in names.items():
            encoding = offer.encoding.get(name)
            if encoding and offer.kind == bodies.MULTIPART:
                if encoding.content_type and self._document.version == "3.0":  # There a part has no style.
                    encoding = Encoding(encoding.content_type, headers=encoding.headers)
                if found := self._part_headers(name, encoding, own):
                    headers[name] = found
            slots[name] = _field_slot(argument, name, encoding)
        content_type = offer.kind if offer.is_range else offer.content_type
        return Body(offer.kind, content_type, interned(offer.also_read), slots, offer.files, headers)

    def _part_headers(self, part: str, encoding: Encoding, own: Fields) -> list[Slot]:
        slots = []
        for name, written in encoding.headers.items():
            if name.lower() in _PART_FRAMING or not _TOKEN.fullmatch(name):
                continue
            stated = self._document.read(written, dict[str, Any], "a part's header")
            header = self._document.read(stated | {"name": name, "in": "header"}, Parameter, "a part's header")
            schema = described(self._converter.convert(header.schema), header.description)
            allowed = self._stated(schema, "const", "enum")
            known = self._stated(schema, "default") or (allowed if len(allowed) == 1 else [])
            slot = Slot(self._name(f"{part}_{name}", "part"), name, "simple", bool(header.explode))
            slots.append(replace(slot, default=next(iter(known), None), required=True) if header.required else slot)
            own.properties[slot.argument] = schema
        return slots


def _either(schemas: list[Any]) -> Any:
    distinct = [each for at, each in enumerate(schemas) if each is not False and each not in schemas[:at]]
    if True in distinct or len(distinct) < 2:
        return True in distinct or next(iter(distinct), False)
    return {key: distinct[0][key] for key in ("description", "default") if key in distinct[0]} | {"anyOf": distinct}


def _field_slot(argument: str, name: str, encoding: Encoding | None) -> Slot:
    if encoding is None:
        return Slot(argument, name)
    if encoding.style is None and encoding.explode is None and not encoding.allow_reserved:
        content_type = bodies.first_concrete(encoding.content_type)
        return Slot(argument, name, styles.JSON if is_json(content_type) else styles.FIELD, content_type=content_type)
    style = encoding.style or "form"
    if style not in _STYLES["query"]:
        raise Unsupported(f"{quote(name)} has the style {quote(style)}, which a form field cannot have")
    explode = style == "form" if encoding.explode is None else encoding.explode
    return Slot(argument, name, style, explode, encoding.allow_reserved)
