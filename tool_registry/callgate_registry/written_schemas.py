"""Reading a hand-written JSON Schema as it was meant. A validator passes over whatever it does not know."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from jsonschema_rs import ReferencingError

from callgate_registry.files import Location, Problem, Source
from callgate_registry.models import BOOLEANS
from callgate_registry.nearest import did_you_mean, nearest
from callgate_registry.schemas import vocabulary
from callgate_registry.schemas.compiling import is_draft7
from callgate_registry.schemas.dialects import dialect_of
from callgate_registry.schemas.examples import FORMATS
from callgate_registry.schemas.nodes import Document, Node
from callgate_registry.schemas.values import has_type, quote, types_of

_BOUNDS = {
    "string": ("minLength", "maxLength", "pattern"),
    "number": vocabulary.NUMBER_LIMITS,
    "array": vocabulary.ARRAY_LIMITS,
    "object": vocabulary.OBJECT_LIMITS,
}
_TYPES = {*_BOUNDS, "boolean", "null"}
_NOT_CHECKS = {
    *("$schema", "$id", "$anchor", "$dynamicAnchor", "$vocabulary", "$comment", "$defs", "definitions"),
    *(*vocabulary.ANNOTATIONS, "readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"),
}
_KEYWORDS = _NOT_CHECKS.union(
    (*vocabulary.ONE_SCHEMA, *vocabulary.LISTED_SCHEMAS, *vocabulary.NAMED_SCHEMAS, *vocabulary.LIMITS),
    ("type", "enum", "const", "required", "dependentRequired", "minContains", "maxContains", "$ref", "$dynamicRef"),
)
# Those of OpenAPI, editors and model providers.
_OTHER_ANNOTATIONS = {
    *("example", "discriminator", "externalDocs", "xml", "nullable", "id", "propertyOrdering", "errorMessage"),
    *("markdownDescription", "enumDescriptions", "markdownEnumDescriptions", "enumNames", "deprecationMessage"),
}
# What other validators call them.
_SYNONYMS = {
    **dict.fromkeys(("min", "ge", "gte", "minvalue"), "minimum"),
    **dict.fromkeys(("max", "le", "lte", "maxvalue"), "maximum"),
    **dict.fromkeys(("choices", "options", "values", "allowed", "allowedvalues"), "enum"),
    **dict.fromkeys(("regex", "regexp", "match", "matches"), "pattern"),
    "gt": "exclusiveMinimum",
    "lt": "exclusiveMaximum",
    "unique": "uniqueItems",
    "optional": "required",
    "length": "maxLength",
    "fields": "properties",
    "props": "properties",
    "desc": "description",
}
_FORMATS = (*FORMATS, "password")
_BOOLEANS = (
    *("additionalProperties", "unevaluatedProperties", "unevaluatedItems", "additionalItems", "uniqueItems"),
    *("readOnly", "writeOnly", "deprecated"),
)
_LISTS = ("required", "enum", "examples", *vocabulary.LISTED_SCHEMAS)


def read_schema(written: dict[str, Any], source: Source, problems: list[Problem]) -> dict[str, Any]:
    """In standard form, and a copy if that differs. What makes it no schema at all is left for compiling to report."""
    root = Document(schema := _copied(written), draft7=False).root
    places = []
    for node in root.subtree():
        _standardise(node.written, place := source.at(*node.location))
        places.append((node, place))
    if is_draft7(schema):
        root = Document(schema, draft7=True).root
        places = [(node, source.at(*node.location)) for node in root.subtree()]
    for node, place in places:
        for check in (_unknown_keywords, _idle_keywords, _values):
            problems += check(node, place)
    root.dismantle()
    return written if schema == written else schema


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(member) for key, member in value.items()}
    return [*map(_copied, value)] if isinstance(value, list) else value


def keep_text(schema: dict[str, Any], location: Location, spelling: Callable[[Location], str | None]) -> None:
    """Where only text will do, 01234 and 1.10 are the text that was typed."""
    if set(types_of(schema)) - {"null"} != {"string"}:
        return
    for keyword in schema.keys() & {"const", "default", "enum", "examples"}:
        if isinstance(values := schema[keyword], list):
            schema[keyword] = [spelling((*location, keyword, at)) or value for at, value in enumerate(values)]
        else:
            schema[keyword] = spelling((*location, keyword)) or values


def _standardise(schema: dict[str, Any], source: Source) -> None:
    keep_text(schema, source.location, source.spellings.get)
    takes_boolean = set(types_of(schema)) - {"null"} == {"boolean"}
    for keyword, value in schema.items():
        if isinstance(value, str) and (keyword in _BOOLEANS or (takes_boolean and keyword in ("default", "const"))):
            schema[keyword] = BOOLEANS.get(value.lower(), value)
        elif keyword in _LISTS and _is_one_item(keyword, value):
            schema[keyword] = [value]


def _is_one_item(keyword: str, value: Any) -> bool:
    """`required: yes` and `enum: a, b` are other mistakes."""
    if keyword == "required" and str(value).lower() in BOOLEANS:
        return False
    if isinstance(value, str):
        return keyword == "examples" or not re.search(r"^-|[\s,|]", value)
    return keyword != "required" and value is not None and not isinstance(value, list)


def _unknown_keywords(node: Node, source: Source) -> Iterator[Problem]:
    own = dialect.own if (dialect := dialect_of(node.document.contents)) else ()
    for key, value in node.written.items():
        if key in _KEYWORDS or key in own or key in _OTHER_ANNOTATIONS or key.lower().startswith("x-"):
            continue
        unknown, place = f'bad schema: unknown keyword "{key}".', source.at(key)
        meant = _SYNONYMS.get(key.lower().replace("_", "")) or next(iter(nearest(key, _KEYWORDS)), None)
        if isinstance(value, dict) and isinstance(value.get("type"), str) and meant not in ("items", "contains", "not"):
            hint = f', or did you mean "{meant}"?' if meant else "."
            yield place.error(f"{unknown} An argument goes under properties{hint}")
        elif meant:
            yield place.error(f'{unknown} Did you mean "{meant}"? A key of your own starts with x-.')
        else:
            yield place.warning(f'the schema keyword "{key}" is unknown, so it checks nothing; start your own with x-')


def _idle_keywords(node: Node, source: Source) -> Iterator[Problem]:
    """Real keywords that check nothing where they stand."""
    schema = node.written
    types = {"number" if name == "integer" else name for name in types_of(schema)}
    for kind, keywords in _BOUNDS.items() if types and types <= _TYPES else ():
        if kind not in types:
            for keyword in schema.keys() & keywords:
                others = [each for name in sorted(types) for each in _BOUNDS.get(name, ())]
                advice = f" This type has {', '.join(others)}." if others else ""
                yield source.at(keyword).error(f"bad schema: {keyword} is only for {kind}s.{advice}")
    if dialect := dialect_of(node.document.contents):
        in_force = node.keywords.keys() - dialect.lacks
        for keyword in (schema.keys() - in_force - _NOT_CHECKS) & _KEYWORDS:
            advice = "remove $schema to use 2020-12"
            yield source.at(keyword).warning(f"{keyword} checks nothing here in {dialect.name}; {advice}")
    if schema.get("nullable") is True and types and "null" not in types:
        yield source.at("nullable").warning('nullable is not JSON Schema, so null is refused; add "null" to the type')
    if isinstance(name := schema.get("format"), str) and name not in _FORMATS and not name[-1:].isdigit():
        for meant in nearest(name, _FORMATS):
            if abs(len(meant) - len(name)) <= 1:
                yield source.at("format").error(f'bad schema: unknown format "{name}". Did you mean "{meant}"?')
    if isinstance(required := schema.get("required"), list):
        spare = [name for name in node.properties if name not in required]
        for name in required:
            if isinstance(name, str) and name not in node.properties and (hint := did_you_mean(name, spare)):
                yield source.at("required").warning(f'required: "{name}" is not in properties.{hint}')


def _values(node: Node, source: Source) -> Iterator[Problem]:
    schema, types = node.written, set(types_of(node.written))
    if "\b" in str(schema.get("pattern")):
        yield source.at("pattern").error(r"bad schema: in double quotes \b is a backspace; write \\b")
    for keyword in schema.keys() & {"enum", "const", "default"}:
        value, place = schema[keyword], source.at(keyword)
        if not types or types - {"integer", "number", "null"}:
            yield from place.check_leading_zeros(value)
        if types and keyword != "default":
            for each in value if keyword == "enum" and isinstance(value, list) else [value]:
                if each is not None and not has_type(each, types):
                    yield place.error(f"{keyword}: {quote(each)} can never be of type {' or '.join(sorted(types))}")
    with suppress(ValueError, ReferencingError):
        if schema.get("default") is not None and not node.accepts(schema["default"]):
            yield source.at("default").warning("the default does not meet its own schema")
