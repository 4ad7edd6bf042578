"""The ways in which a document lets a request body be written, and which of them differ."""

from dataclasses import dataclass, field
from typing import Any

from callgate_registry.incoming import is_json, media_type
from callgate_registry.openapi import bodies
from callgate_registry.openapi.dialect import ANNOTATIONS, Converter
from callgate_registry.openapi.document import Encoding, Media, Payload, Unsupported

_JSON_PATCH_SCHEMA = {  # RFC 6902
    "type": "array",
    "items": {
        "type": "object",
        "properties": {
            "op": {"type": "string", "enum": ["add", "remove", "replace", "move", "copy", "test"]},
            "path": {"type": "string"},
            "from": {"type": "string"},
            "value": {},
        },
        "required": ["op", "path"],
    },
}
_FLAT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "allOf", "$ref"}
_DEEPEST_UNION = 4


@dataclass
class Fields:
    """A schema that says no more than what fields an object has."""

    properties: dict[str, Any] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    others: Any = True


@dataclass
class Offer:
    kind: str
    content_type: str
    schema: Any  # Converted, and such that JSON arguments can meet it.
    encoding: dict[str, Encoding]
    files: dict[str, str] = field(default_factory=dict)  # Fields that hold files, with a default content type.
    also_read: set[str] = field(default_factory=set)  # The kinds of the offers that this one stands for.

    @property
    def is_raw(self) -> bool:
        return self.kind in (bodies.TEXT, bodies.BINARY)

    @property
    def is_range(self) -> bool:
        return "*" in self.content_type


class OfferReader:
    def __init__(self, converter: Converter) -> None:
        self._converter = converter

    def read(self, payload: Payload, method: str) -> list[Offer]:
        """From the most preferred. One that only spells an earlier one in another way is left out."""
        offers = [
            offer
            for content_type, media in payload.content.items()
            if (offer := self._offer(content_type, media or Media(), payload, method))
        ]
        if not offers:
            raise Unsupported(f"its body can only be {' or '.join(payload.content)}, which the gateway cannot write")
        offers.sort(key=lambda offer: (bodies.KINDS.index(offer.kind), not offer.is_raw and not _is_plain(offer)))
        distinct: list[Offer] = []
        for offer in offers:
            if earlier := next((each for each in distinct if _respells(offer, each)), None):
                earlier.also_read.add(offer.kind)
            else:
                distinct.append(offer)
        return distinct

    def fields(self, schema: Any) -> Fields | None:
        """None if spreading its fields among the arguments would lose one of its rules."""
        fields, parts = Fields(), self._converter.parts(schema)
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

    def declared(self, schema: Any, depth: int = 0) -> list[str]:
        """The fields that a schema or its branches name, in order."""
        names = []
        for part in self.parts(schema):
            names += part.get("properties", ())
            for branch in (*part.get("oneOf", ()), *part.get("anyOf", ())) if depth < _DEEPEST_UNION else ():
                names += self.declared(branch, depth + 1)
        return list(dict.fromkeys(names))

    def parts(self, schema: Any) -> list[dict[str, Any]]:
        return [part for part in self._converter.parts(schema) if isinstance(part, dict)]

    def _offer(self, content_type: str, media: Media, payload: Payload, method: str) -> Offer | None:
        name, schema = media_type(content_type), self._converter.convert(media.schema)
        if name in bodies.SEQUENCES and media.item_schema is not None:
            items = {"type": "array", "items": self._converter.convert(media.item_schema)}
            schema = {"allOf": [schema], **items} if schema else items
        if not (kind := self._kind(name, schema)):
            return None
        offer = Offer(kind, content_type, schema, media.encoding)
        is_list = any("array" in part.get("type", ()) or "items" in part for part in self.parts(schema))
        if kind == bodies.BINARY:
            offer.schema = bodies.BASE64
        elif kind == bodies.TEXT:
            offer.schema = schema or {"type": "string"}
        elif kind == bodies.SEQUENCE and not is_list:
            offer.schema = {"type": "array", "items": schema}
        elif kind == bodies.MULTIPART:
            with_files = self._with_files(schema, offer)
            offer.schema = with_files if offer.files else schema
        elif name.endswith("merge-patch+json"):
            offer.schema = self._converter.as_merge_patch(schema)
        elif name == bodies.JSON_PATCH and method == "PATCH" and not is_list:
            # Swagger 2.0 has one schema for all media types. ASP.NET lists this one where it means any JSON.
            beside_merge_patch = any("merge-patch" in other for other in payload.content)
            says_nothing = not any(part.keys() & {"properties", "oneOf", "anyOf"} for part in self.parts(schema))
            if beside_merge_patch or (says_nothing and bodies.JSON not in payload.content):
                offer.schema = _JSON_PATCH_SCHEMA
        return offer

    def _kind(self, name: str, schema: Any) -> str | None:
        if name in (bodies.FORM, bodies.MULTIPART):
            return name
        parts = self.parts(schema)
        structured = any(
            part.get("type", "string") != "string" or part.keys() & {"properties", "oneOf", "anyOf"} for part in parts
        )
        if is_json(name) or (structured and name in ("*/*", "application/*")):
            return bodies.JSON
        if name == bodies.BINARY or self._is_file(schema):
            return bodies.BINARY
        if structured and name in bodies.SEQUENCES:
            return bodies.SEQUENCE
        if structured and bodies.is_yaml(name):
            return bodies.YAML
        if structured or name.startswith("multipart/"):
            return None
        return bodies.TEXT if name.startswith("text/") or any("type" in part for part in parts) else bodies.BINARY

    def _is_file(self, schema: Any) -> bool:
        return any(
            part.get("format") == "binary"
            or part.get("contentEncoding") == "binary"
            or ("contentEncoding" not in part and not is_json(str(part.get("contentMediaType", bodies.JSON))))
            for part in self.parts(schema)
        )

    def _with_files(self, schema: Any, offer: Offer, depth: int = 0) -> Any:
        """Gives each field that holds files a schema that JSON arguments can meet, and notes it in the offer."""
        if not isinstance(schema, dict) or depth > _DEEPEST_UNION:
            return schema
        parts = []
        for part in self.parts(schema):
            own = {key: value for key, value in part.items() if key not in ("$ref", "allOf")}
            if "properties" in own:
                own["properties"] = {name: self._field(name, each, offer) for name, each in own["properties"].items()}
            for key in own.keys() & {"oneOf", "anyOf"}:
                own[key] = [self._with_files(branch, offer, depth + 1) for branch in own[key]]
            parts += [own] if own else []
        return {"allOf": parts} if len(parts) > 1 else next(iter(parts), {})

    def _field(self, name: str, schema: Any, offer: Offer) -> Any:
        parts = self.parts(schema)
        branches = [branch for part in parts for key in ("anyOf", "oneOf") for branch in part.get(key, ())]
        forms = parts + [part for branch in branches for part in self.parts(branch)]
        items = [part for form in forms for part in self.parts(form.get("items"))]
        stated = offer.encoding.get(name, Encoding()).content_type
        is_anything = isinstance(schema, dict) and schema.keys() <= ANNOTATIONS - {"format"}
        # Since 3.1 a file is a field with no type, whose encoding says what it holds.
        is_one = any(map(self._is_file, forms)) or (is_anything and stated and not is_json(stated))
        if not is_one and not any(map(self._is_file, items)):
            return schema
        stated = stated or next(
            (str(each["contentMediaType"]) for each in forms + items if "contentMediaType" in each), ""
        )
        offer.files[name] = bodies.first_concrete(stated) or bodies.BINARY
        replacement: dict[str, Any] = bodies.FILE
        if not is_one:
            replacement = {key: form[key] for form in forms for key in ("minItems", "maxItems") if key in form}
            replacement |= {"type": "array", "items": bodies.FILE}
        return described(replacement, schema.get("description"))


def described(schema: Any, description: str | None) -> Any:
    return schema | {"description": description} if description and isinstance(schema, dict) else schema


def _is_plain(offer: Offer) -> bool:
    return media_type(offer.content_type) == offer.kind


def _respells(offer: Offer, earlier: Offer) -> bool:
    """Whether the service would take the same arguments to mean the same in both."""
    if offer.is_raw or earlier.is_raw or offer.schema != earlier.schema:
        return False
    name = media_type(offer.content_type)
    if bodies.is_patch(name):
        return name == media_type(earlier.content_type) or (name == bodies.JSON_PATCH and _is_plain(earlier))
    return offer.is_range or not name.endswith("+json") or name == media_type(earlier.content_type)
