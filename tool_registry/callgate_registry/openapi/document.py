"""A document, the parts of it that calls depend on, and the references between them."""

from codecs import BOM_UTF8
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec

from callgate_registry.json_text import read_json
from callgate_registry.openapi.references import MAX_FILES, MAX_TOTAL_BYTES, Folder, NoFile, objects_of, rebase
from callgate_registry.parsed import Parsed, Unreadable
from callgate_registry.schemas.values import pointer_steps, quote, value_at
from callgate_registry.written_schemas import keep_text
from callgate_registry.yaml_text import read_yaml

MAX_DOCUMENT_BYTES = 32 * 1024 * 1024

T = TypeVar("T")


class BadDocument(Unreadable):
    """Nothing can be imported from it. The text completes "the document ..."."""


class Unsupported(Exception):
    """Why one operation is set aside."""


class Encoding(msgspec.Struct, rename="camel"):
    content_type: str = ""
    style: str | None = None
    explode: bool | None = None
    allow_reserved: bool = False
    headers: dict[str, Any] = {}


class Media(msgspec.Struct, rename="camel"):
    schema: Any = None
    encoding: dict[str, Encoding] = {}
    item_schema: Any = None


class Payload(msgspec.Struct):
    """A request body or a response."""

    content: dict[str, Media | None] = {}
    description: str | None = None
    required: bool = False


class Parameter(msgspec.Struct):
    name: str
    place: str = msgspec.field(name="in")
    description: str | None = None
    required: bool = False
    style: str | None = None
    explode: bool | None = None
    schema: Any = None
    content: dict[str, Media] = {}
    allow_reserved: bool = msgspec.field(default=False, name="allowReserved")


class Heading(msgspec.Struct, rename="camel"):
    """What names and describes an operation."""

    operation_id: str | None = None  # Only checked here: an operation is named before it is read.
    summary: str | None = None
    description: str | None = None
    tags: list[str] = []
    deprecated: bool = False


class Document:
    def __init__(self, root: Any, folder: Folder | None = None) -> None:
        version = str(root.get("openapi", root.get("swagger", ""))) if isinstance(root, dict) else ""
        self.version = ".".join(version.split(".")[:2])
        if self.version not in ("2.0", "3.0", "3.1", "3.2"):
            stated = f" (it says {quote(version)})" if version else ""
            raise BadDocument(f"is not Swagger 2.0 or OpenAPI 3.0, 3.1 or 3.2{stated}")
        self.root: dict[str, Any] = root
        self.targets: dict[str, Any] = {}  # What each reference that was followed led to.
        self._folder = folder
        self._files: dict[str, Any] = {"": root}
        self._faults: dict[str, str] = {}
        self._anchors: dict[int, dict[str, list[Any]]] = {}  # By the identity of a file's content.
        self._bytes_read = 0
        try:
            paths = self.read(root.get("paths", {}), dict[str, Any], "paths")
            self.paths = {path: item for path, item in paths.items() if not path.startswith("x-")}
            self.credentials = self._credentials()
        except Unsupported as fault:
            raise BadDocument(f"cannot be used: {fault}") from None

    def target(self, reference: Any) -> Any:
        """Every reference is relative to the document, in whichever file it was written."""
        if not isinstance(reference, str) or not reference.strip("#"):
            raise Unsupported(f"{quote(reference)} is not a reference")
        if reference not in self.targets:
            try:
                self.targets[reference] = self._find(reference)
            except NoFile as fault:
                raise Unsupported(f"{msgspec.json.encode(reference[:300]).decode()} {fault}") from None
        return self.targets[reference]

    def _find(self, reference: str) -> Any:
        address, _, pointer = reference.partition("#")
        value: Any = self._file(address) if address else self.root
        if pointer and not unquote(pointer).startswith("/"):
            return self._anchored(value, unquote(pointer))
        try:
            for step in pointer_steps(unquote(f"#{pointer}")) if pointer else ():
                value = value[int(step) if isinstance(value, list) else step]
        except (LookupError, TypeError, ValueError):
            raise NoFile("is not in the document") from None
        return value

    def _anchored(self, file: Any, anchor: str) -> Any:
        if id(file) not in self._anchors:
            anchors = self._anchors[id(file)] = {}
            for each in objects_of(file):
                if isinstance(each.get("$anchor"), str):
                    anchors.setdefault(each["$anchor"], []).append(each)
        found = self._anchors[id(file)].get(anchor, [])
        if len(found) != 1:
            raise NoFile("names several schemas" if found else "is not a path inside the document, nor an $anchor")
        return found[0]

    def _file(self, address: str) -> Any:
        identity = str(self.root.get("$self") or "")
        if self._folder is None:
            raise NoFile("is not a path inside the document, and nothing else is fetched")
        name = self._folder.name_of(address, identity)
        if name not in self._files and name not in self._faults:
            if len(self._files) + len(self._faults) > MAX_FILES or self._bytes_read > MAX_TOTAL_BYTES:
                raise NoFile(f"is past the limit of {MAX_FILES:,} files or {MAX_TOTAL_BYTES >> 20} MiB in all")
            try:
                content = self._folder.read(name)
                self._bytes_read += len(content)
                self._files[name] = parse(content)
                rebase(self._files[name], name)
            except BadDocument as fault:
                self._faults[name] = f"{fault}{f' (line {fault.line})' if fault.line else ''}"
            except NoFile as fault:
                self._faults[name] = str(fault)
        if name in self._faults:
            raise NoFile(self._faults[name])
        return self._files[name]

    def follow(self, value: Any) -> Any:
        """The value itself, or what it refers to."""
        seen = []
        while isinstance(value, dict) and "$ref" in value:
            if value["$ref"] in seen:
                raise Unsupported(f"{quote(value['$ref'])} refers only to itself")
            seen.append(value["$ref"])
            target = self.target(value["$ref"])
            beside = {key: item for key, item in value.items() if key != "$ref"}
            value = target | beside if isinstance(target, dict) else target
        return value

    def prose(self, value: Any) -> Any:
        """A description changes no request, so one that cannot be read, as in a Markdown file, is only left out."""
        try:
            text = self.follow(value)
        except Unsupported:
            return None
        return text if text is value or isinstance(text, str) else None

    def read(self, value: Any, kind: type[T], what: str) -> T:
        try:
            return msgspec.convert(self._with_parts(self.follow(value), kind), kind, strict=False)
        except msgspec.ValidationError as error:
            raise Unsupported(f"{what} is malformed: {error}") from None

    def _with_parts(self, value: Any, kind: type) -> Any:
        """A description may be a reference, and since OpenAPI 3.2 so may a media type."""
        if kind not in (Heading, Parameter, Payload) or not isinstance(value, dict):
            return value
        parts = {key: self.prose(value[key]) for key in ("summary", "description") if key in value}
        if isinstance(content := value.get("content"), dict):
            parts["content"] = {name: self.follow(media) for name, media in content.items()}
        return value | parts

    def _credentials(self) -> set[tuple[str, str]]:
        """The place and name of each API key."""
        components = self.read(self.root.get("components") or {}, dict[str, Any], "components")
        written = components.get("securitySchemes") or self.root.get("securityDefinitions") or {}
        schemes = self.read(written, dict[str, Any], "the list of security schemes").values()
        read = [self.read(scheme, dict[str, Any], "a security scheme") for scheme in schemes]
        return {(str(each.get("in")), str(each.get("name"))) for each in read if each.get("type") == "apiKey"}


def parse(content: bytes) -> Any:
    """Documents run to megabytes, so no lines are kept for what is sound."""
    if len(content) > MAX_DOCUMENT_BYTES:
        raise BadDocument(f"is over {MAX_DOCUMENT_BYTES >> 20} MiB")
    content = content.removeprefix(BOM_UTF8)
    if content[:100].lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise BadDocument("is not Swagger or OpenAPI but an HTML page; the document is often at /openapi.json")
    try:
        parsed = _read(content)
        for line, message in parsed.errors:
            raise Unreadable(message, line)
    except Unreadable as fault:
        raise BadDocument(f"cannot be read: {fault}", fault.line) from None
    return parsed.value


def _read(content: bytes) -> Parsed:
    try:
        value = msgspec.json.decode(content)
        # A repeated key is dropped, and its quotes with it. Only then is the slower reader needed, to find it.
        lost = content.count(b'"') - msgspec.json.encode(value).count(b'"')
    except (ValueError, RecursionError):
        return _read_yaml(content)
    return read_json(content) if lost and lost + content.count(rb"\u0022") else Parsed(value)


def _read_yaml(content: bytes) -> Parsed:
    parsed, *others = read_yaml(content, hand_written=False) or [Parsed()]
    if others:
        raise Unreadable("it holds more than one YAML document", others[0].lines[()])
    schemas = {at[:-1] for at in parsed.spellings if at[-1:] in (("const",), ("default",))}
    for location in schemas | {at[:-2] for at in parsed.spellings if at[-2:-1] == ("enum",)}:
        with suppress(LookupError):  # What `<<` merged is no longer where it was written.
            keep_text(value_at(parsed.value, location), location, parsed.spellings.get)
    return parsed
