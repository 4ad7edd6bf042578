"""One tool for each operation of a document."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import unquote

import msgspec

from callgate_registry.interning import interned
from callgate_registry.mcp_import import Imported
from callgate_registry.openapi.arguments import Arguments
from callgate_registry.openapi.dialect import Converter
from callgate_registry.openapi.document import Document, Heading, Parameter, Unsupported, parse
from callgate_registry.openapi.operations import Operation, read_operation
from callgate_registry.openapi.outline import Outline
from callgate_registry.openapi.references import Folder
from callgate_registry.openapi.route import PLACES, OperationRoute
from callgate_registry.openapi.styles import Slot
from callgate_registry.paths import PLACEHOLDER, Template
from callgate_registry.schemas import Schema, SchemaError
from callgate_registry.schemas.values import quote
from callgate_registry.tool import Tool, effect_of_method

METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")

_METHOD = re.compile(r"[A-Z][A-Z0-9_-]*")
_NEVER_SENT = {
    "TRACE": "TRACE would echo the gateway's credentials",
    "TRACK": "TRACK would echo the gateway's credentials",
    "CONNECT": "CONNECT would open a tunnel",
}
_PINNED = ("summary", "description", "deprecated", "parameters", "requestBody", "responses", "consumes", "produces")

# Headers that say who is calling, where the request goes, or how it is framed.
_GATEWAY_HEADERS = re.compile(
    r"host|authorization|cookie|accept(-encoding)?|content-(type|length|encoding)|transfer-encoding|connection|te"
    r"|trailer|upgrade|expect|keep-alive|proxy-.*|forwarded|x-forwarded-.*|x-real-ip|x-(original|rewrite)-ur[il]"
    r"|x-(http-)?method(-override)?"
)
_NO_SLOTS: Mapping[str, Slot] = {}  # Most places of most operations have none.
# A schema's keywords are only checked once it is whole, so a wrong type in one can surface as any of these.
_MALFORMED = (AttributeError, TypeError, RecursionError)


@dataclass(frozen=True)
class Options:
    operations: Collection[str] | None = None  # Globs. None chooses all.
    tags: Collection[str] | None = None
    fixed_headers: Collection[str] = ()  # The names that the operator sets.
    fixed_query: Collection[str] = ()
    outline: bool = False  # Only a document that may be pinned needs one.


@dataclass
class ImportedDocument(Imported):
    warnings: list[str] = field(default_factory=list)
    outline: Outline | None = None


@dataclass
class _Entry:
    method: str
    path: str
    item: dict[str, Any]
    written: Any
    fault: str | None = None

    def __post_init__(self) -> None:
        stated = self.written if isinstance(self.written, dict) else {}
        self.name = self.id = str(stated.get("operationId") or "")
        self.tags = list(map(str, tags)) if isinstance(tags := stated.get("tags"), list) else []


def import_openapi(upstream: str, content: bytes, options: Options, folder: Folder | None = None) -> ImportedDocument:
    """Raises BadDocument. A large document takes a second or so, so call this off the event loop."""
    document = Document(parse(content), folder)
    imported = ImportedDocument(paths=list(dict.fromkeys(map(_sent_path, document.paths))))
    entries = list(_entries(document, imported))
    _name(entries)
    compiler = _Compiler(upstream, document, options, entries)
    chosen = _chosen(entries, options, imported.warnings)
    imported.warnings += _own_servers(document, chosen)
    for entry in chosen:
        try:
            imported.tools.append(compiler.tool(entry))
        except Unsupported as reason:
            imported.set_aside[entry.name] = str(reason)
        except SchemaError as error:
            imported.set_aside[entry.name] = f"its schema is invalid: {error.faults[0][1]}"
        except _MALFORMED:
            imported.set_aside[entry.name] = "one of its schemas is malformed or nested too deeply"
    if options.outline:
        imported.outline = Outline.of(compiler.definitions, document.targets)
    return imported


def _entries(document: Document, imported: Imported) -> Iterator[_Entry]:
    for path, written in document.paths.items():
        try:
            item = document.read(written, dict[str, Any], "the path")
            others = document.read(item.get("additionalOperations") or {}, dict[str, Any], "additionalOperations")
        except Unsupported as reason:
            imported.set_aside[path] = str(reason)
            continue
        operations = {method.upper(): item[method] for method in METHODS if method in item}
        operations |= {method: each for method, each in others.items() if method not in operations}
        for method, operation in operations.items():
            try:
                yield _Entry(method, path, item, document.follow(operation))
            except Unsupported as reason:
                yield _Entry(method, path, item, operation, str(reason))


def _sent_path(path: str) -> str:
    """A `#` suffix only lets a document give one method and path several operations."""
    return path.partition("#")[0]


def _name(entries: list[_Entry]) -> None:
    """Policy goes by name, so no name depends on the order of the document or on the filters."""
    ids = Counter(entry.id for entry in entries)
    unnamed = [entry for entry in entries if not entry.id or ids[entry.id] > 1]
    for entry in unnamed:
        words = re.findall(r"[A-Za-z0-9]+", PLACEHOLDER.sub(r" by \1 ", entry.path))
        entry.name = "_".join([entry.method.lower(), *words])
    names = Counter(entry.name for entry in entries)
    for entry in unnamed:
        if names[entry.name] > 1:
            entry.name += "_" + hashlib.sha256(entry.path.encode()).hexdigest()[:8]


def _chosen(entries: list[_Entry], options: Options, warnings: list[str]) -> list[_Entry]:
    chosen = set(range(len(entries)))
    for key, globs, words in (
        ("operations", options.operations, [[entry.name, entry.id or entry.name] for entry in entries]),
        ("tags", options.tags, [entry.tags for entry in entries]),
    ):
        if globs is not None:
            found = {g: {at for at, own in enumerate(words) if any(fnmatchcase(w, g) for w in own)} for g in globs}
            warnings += [f"{key}: {quote(glob)} matches nothing in the document" for glob in globs if not found[glob]]
            chosen &= set().union(*found.values())
    return [entries[at] for at in sorted(chosen)]


def _own_servers(document: Document, entries: list[_Entry]) -> Iterator[str]:
    def urls(holder: Any) -> list[str]:
        servers = holder.get("servers") if isinstance(holder, dict) else None
        listed = [each for each in servers if isinstance(each, dict)] if isinstance(servers, list) else []
        return [str(each.get("url")).rstrip("/") for each in listed]

    usual = set(urls(document.root))
    names: dict[str, list[str]] = {}
    for entry in entries:
        if (own := urls(entry.written) or urls(entry.item)) and usual.isdisjoint(own):
            names.setdefault(own[0], []).append(entry.name)
    for url, (first, *rest) in names.items():
        yield (
            f"servers: the document gives {first}{f' and {len(rest)} more' if rest else ''} the server {quote(url)}, "
            "but every call goes to the upstream's url. If that is wrong, use a second upstream with `operations`"
        )


class _Compiler:
    def __init__(self, upstream: str, document: Document, options: Options, entries: list[_Entry]) -> None:
        self._upstream = upstream
        self._document = document
        self._routes = Counter((entry.method, _sent_path(entry.path)) for entry in entries)
        self._requests = Converter(document, leave_out="readOnly")
        self._responses = Converter(document, leave_out="writeOnly")
        self._outlines = options.outline
        self.definitions: dict[str, Any] = {}  # All of the document that each tool was made from.
        self._answers: dict[bytes, Schema | None] = {}
        fixed = [("header", name) for name in options.fixed_headers] + [("query", name) for name in options.fixed_query]
        self._withheld = {_key(place, name) for place, name in (*document.credentials, *fixed)}

    def tool(self, entry: _Entry) -> Tool:
        if fault := entry.fault or _NEVER_SENT.get(entry.method):
            raise Unsupported(fault)
        if not _METHOD.fullmatch(entry.method):
            raise Unsupported(f"its method {quote(entry.method)} should be one word in capitals")
        heading = self._document.read(entry.written, Heading, "the operation")
        template = _template(_sent_path(entry.path))
        operation = read_operation(self._document, entry.item, entry.written)
        arguments = self._arguments(template, operation, entry)
        in_query = {name for place, name in self._withheld if place == "query"}
        in_query |= {name.casefold() for name in arguments.slots["query"]}
        accept = next(iter(operation.answers), None)
        slots = {place: named or _NO_SLOTS for place, named in arguments.slots.items()}
        route = OperationRoute(entry.method, entry.path, template, slots, interned(in_query), arguments.payload, accept)
        effect, labels = effect_of_method("GET" if entry.method == "QUERY" else entry.method)
        texts = dict.fromkeys(text.strip() for text in (heading.summary, heading.description) if text)
        description = "\n\n".join(texts) or f"{entry.method} {template.text}"
        if self._outlines:
            self.definitions[entry.name] = self._definition(entry, operation)
        return Tool(
            entry.name,
            self._upstream,
            route,
            effect,
            self._requests.compile(arguments.schema()),
            description=f"Deprecated. {description}" if heading.deprecated else description,
            labels=labels,
            response_headers=self._response_headers(entry.written),
            documented_output=self._answer(operation.answers[accept]) if accept else None,
        )

    def _definition(self, entry: _Entry, operation: Operation) -> dict[str, Any]:
        definition = {key: entry.written.get(key) for key in _PINNED} | {
            "route": f"{entry.method} {entry.path}",
            "path parameters": entry.item.get("parameters"),
            "shares its route": self._shares_route(entry),
            "version": self._document.version,
            "credentials": sorted(self._document.credentials),
            # Their order chooses among them, and the order of keys is not otherwise pinned.
            "sends": list(operation.body.content) if operation.body else None,
            "accepts": list(operation.answers),
        }
        return {key: value for key, value in definition.items() if value}

    def _response_headers(self, written: dict[str, Any]) -> frozenset[str]:
        names: set[str] = set()
        with suppress(Unsupported):  # Responses are advice, so a fault in them costs no tool.
            for response in self._document.read(written.get("responses") or {}, dict[str, Any], "responses").values():
                with suppress(Unsupported):
                    headers = self._document.read(response, dict[str, Any], "a response").get("headers") or {}
                    names.update(map(str.lower, self._document.read(headers, dict[str, Any], "headers")))
        return interned(names)

    def _arguments(self, template: Template, operation: Operation, entry: _Entry) -> Arguments:
        for content_type in (*operation.answers, *(operation.body.content if operation.body else ())):
            if not (content_type.isascii() and content_type.isprintable()):
                raise Unsupported(f"{quote(content_type)} is not a media type")
        arguments = Arguments(self._requests, self._document, list(operation.answers))
        in_path = {each.name: each for each in operation.parameters if each.place == "path"}
        for name in dict.fromkeys(template.names):
            arguments.add_parameter(in_path.get(name) or Parameter(name, "path", schema={"type": "string"}))
        for parameter in operation.parameters:
            if parameter.place not in PLACES:
                raise Unsupported(f"the parameter {quote(parameter.name)} is in {quote(parameter.place)}")
            if parameter.place != "path" and not self._is_withheld(parameter):
                arguments.add_parameter(parameter)
        if operation.body:
            arguments.add_body(operation.body, entry.method, closed=self._shares_route(entry))
        return arguments

    def _shares_route(self, entry: _Entry) -> bool:
        """If so it takes no field that it does not declare, or it could send the other operation's past a rule."""
        return self._routes[entry.method, _sent_path(entry.path)] > 1

    def _is_withheld(self, parameter: Parameter) -> bool:
        place, name = key = _key(parameter.place, parameter.name)
        if key == ("header", "accept") and parameter.required:
            return key in self._withheld
        return (
            key in self._withheld
            or (place == "header" and bool(_GATEWAY_HEADERS.fullmatch(name)))
            or (place == "cookie" and ("header", "cookie") in self._withheld)
        )

    def _answer(self, schemas: list[Any]) -> Schema | None:
        """Compiled once for all the operations that share it. One that cannot be used is only advice lost."""
        key = msgspec.json.encode(schemas)
        if key not in self._answers:
            try:
                forms = [self._responses.convert(schema) for schema in schemas]
                whole = forms[0] if all(form == forms[0] for form in forms) else {"anyOf": forms}
                self._answers[key] = self._responses.compile(self._responses.standalone(whole))
            except (Unsupported, SchemaError, *_MALFORMED):
                self._answers[key] = None
        return self._answers[key]


def _key(place: str, name: str) -> tuple[str, str]:
    """CGI and its heirs cannot tell `_` from `-` in a header's name."""
    return place, name.casefold().replace("_", "-") if place == "header" else name.casefold()


def _template(path: str) -> Template:
    leaves_base = any(part.partition(";")[0] in (".", "..") for part in re.split(r"[/\\]", unquote(path)))
    if leaves_base or not re.fullmatch(r"/(?:[^{}?#]|\{[^{}/]+\})*", path):
        raise Unsupported(f"its path {quote(path)} should start with / and hold no ? or dot segment")
    return Template(path)
