"""How a tool's arguments become a request. No argument can change the host or the route."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from urllib.parse import parse_qsl, quote

import msgspec

from callgate_registry import incoming
from callgate_registry.incoming import MAX_FIELDS, Incoming, Pairs, Unreadable
from callgate_registry.interning import interned
from callgate_registry.paths import Template
from callgate_registry.schemas import Violation
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import cut, pointer

CANNOT_BE_SET = "This argument cannot be set. Leave it out."
WOULD_BE_LOST = "Cannot be empty, or hold a null item or an empty list or object: the tool would not see that at all."
MAX_FIELD_BYTES = 4 * 1024 * 1024

_LONGEST_NAME = 200
_NO_SLASHES = "Cannot contain a slash or a backslash. If the service takes %2F, an operator can set encoded_slashes."
# Rails, Laravel and Spring route by a field named _method. PHP drops a name's first spaces, and reads "." as "_".
_METHOD_OVERRIDE = re.compile(r" *[_.]method(\[|$)", re.IGNORECASE)
# Percent-encodes from the first character that needs it. Most texts have none, and finding that out is far quicker.
escape = partial(re.compile(r"[^A-Za-z0-9_.~-].*", re.DOTALL).sub, lambda rest: quote(rest[0], safe=""))


class HttpRequest(msgspec.Struct):
    method: str
    path: str  # Percent-encoded, as is the query.
    query: str = ""
    headers: dict[str, str] = {}
    body: bytes | None = None
    lost: set[str] = set()  # Arguments that are not on the wire, or not all of which is.
    nulls: set[str] = set()  # Arguments with a null member, which was left out.
    response_headers: frozenset[str] = frozenset()  # To pass on besides the usual ones, in lower case.


class Unsendable(Exception):
    """Arguments that meet the schema, but cannot be put on the wire as they are."""

    def __init__(self, argument: str, message: str) -> None:
        self.violation = Violation(pointer((cut(argument, _LONGEST_NAME),)), message)


class FieldWriter(msgspec.Struct):
    """Keeps count of one request's query and form while they are written, since a name is repeated for each item."""

    lost: set[str] = set()
    nulls: set[str] = set()
    fields: int = 0
    size_bytes: int = 0

    def pair(self, argument: str, name: str, text: str) -> tuple[str, str]:
        return self.repeat(argument, name, text)[0]

    def repeat(self, argument: str, name: str, value: Any) -> Pairs:
        """The name once for each item. There is no way to write a null, or a list of nothing."""
        items, pairs = value if isinstance(value, list) else [value], []
        for item in items:
            if item is not None:
                text = item if isinstance(item, str) else as_text(item)
                self.fields += 1
                self.spend(argument, name + text)
                pairs.append((name, text))
        if not items or len(pairs) < len(items):
            self.lost.add(argument)
        return pairs

    def spend(self, argument: str, text: str) -> None:
        self.size_bytes += len(text.encode())
        if self.fields > MAX_FIELDS or self.size_bytes > MAX_FIELD_BYTES:
            limit = f"{MAX_FIELDS:,} fields or {MAX_FIELD_BYTES >> 20} MiB"
            raise Unsendable(argument, f"With its name repeated for each item, the query or form is over {limit}.")


class HttpRoute(Protocol):
    method: str
    path: str
    template: Template
    fixed_query: Pairs

    def argument_for(self, placeholder: str) -> str: ...

    def in_body(self, argument: str) -> bool: ...

    def build(self, arguments: dict[str, Any], *, encoded_slashes: bool) -> HttpRequest:
        """Raises Unsendable."""

    def read(self, request: Incoming, shape: Shape) -> dict[str, Any]:
        """The arguments from which `build` makes the same request. Raises Unreadable."""


@dataclass(frozen=True)
class McpRoute:
    name: str  # As the upstream knows it.


class WrittenRoute:
    """A definition's `http`: the path takes its arguments, and the rest go in the query or a JSON body."""

    def __init__(self, method: str, template: str) -> None:
        self.method = method
        self.path, _, self._query = template.partition("?")
        self.template = Template(self.path)
        self.fixed_query = parse_qsl(self._query, keep_blank_values=True)
        self._fixed = interned(name.casefold() for name, _ in self.fixed_query)
        self._has_body = method not in ("GET", "HEAD", "DELETE")

    def argument_for(self, placeholder: str) -> str:
        return placeholder

    def in_body(self, argument: str) -> bool:
        return self._has_body and argument not in self.template.names

    def build(self, arguments: dict[str, Any], *, encoded_slashes: bool) -> HttpRequest:
        rest, encoded = arguments.copy(), {}
        for name in self.template.names:
            encoded[name] = path_segment(name, encoded_slashes, arguments.get(name))
            rest.pop(name, None)
        path = fill_path(self.template, encoded)
        if self._has_body:
            body = msgspec.json.encode(rest)
            return HttpRequest(self.method, path, self._query, {"Content-Type": "application/json"}, body)
        fields, writer = [self._query] if self._query else [], FieldWriter()
        for name, value in rest.items():
            if name.casefold() in self._fixed:
                raise Unsendable(name, CANNOT_BE_SET)
            for _, text in writer.repeat(name, name, value):
                fields.append(f"{escape(name)}={escape(text)}")
        return HttpRequest(self.method, path, "&".join(fields), lost=writer.lost)

    def read(self, request: Incoming, shape: Shape) -> dict[str, Any]:
        arguments = {
            name: incoming.typed(text, shape.member(name)) for name, text in incoming.path_texts(request).items()
        }
        for name, texts in incoming.grouped(request.query).items():
            incoming.put(arguments, name, incoming.typed_repeats(name, texts, shape.member(name)))
        if request.body:
            fields = incoming.read_json(request.body) if incoming.is_json(request.content_type or "/json") else None
            if not isinstance(fields, dict):
                raise Unreadable("The body is not a JSON object with the content type application/json.")
            for name, value in fields.items():
                incoming.put(arguments, name, value)
            if fields and not self._has_body:
                raise Unreadable("This route takes its arguments in the query, and has no body.")
        if request.query and self._has_body:
            raise Unreadable("This route takes its arguments in a JSON body, and has no query.")
        return arguments


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def overrides_method(name: str) -> bool:
    return _METHOD_OVERRIDE.match(name) is not None


def path_segment(name: str, encoded_slashes: bool, value: Any) -> str:
    """A value, percent-encoded. Escaping is not enough: many servers decode the path before they route it."""
    if value is None or value == "":
        raise Unsendable(name, "Required, and cannot be empty.")
    if isinstance(value, (list, dict)):
        raise Unsendable(name, "Must be a single string or number.")
    text = str(value) if type(value) in (str, int) else as_text(value)
    if text.isalnum():
        return escape(text)
    parts = re.split(r"[/\\]", text)
    if len(parts) > 1 and not encoded_slashes:
        raise Unsendable(name, _NO_SLASHES)
    # Servlet containers read "..;x" as "..".
    if any(part.partition(";")[0] in ("", ".", "..") for part in parts):
        raise Unsendable(name, 'Cannot be "." or "..", or have such a part or an empty one.')
    return escape(text)


def fill_path(template: Template, encoded: dict[str, str]) -> str:
    if template.shared_segments and (name := template.ambiguous(encoded)):
        raise Unsendable(name, "Cannot contain the text that divides it from the argument beside it in the path.")
    return template.pattern.format(*map(encoded.__getitem__, template.names))
