"""One operation's map between arguments and the wire."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from callgate_registry import incoming
from callgate_registry.incoming import Incoming, Pairs, Unreadable
from callgate_registry.openapi import styles
from callgate_registry.openapi.bodies import Body, cannot_be_set
from callgate_registry.openapi.styles import Slot
from callgate_registry.paths import Template
from callgate_registry.routes import (
    CANNOT_BE_SET,
    WOULD_BE_LOST,
    FieldWriter,
    HttpRequest,
    Unsendable,
    escape,
    fill_path,
    overrides_method,
    path_text,
)
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import quote

PLACES = ("path", "query", "header", "cookie")

_HEADER_VALUE = re.compile(r"(?! )[ -~]*(?<! )")
_COOKIE_VALUE = re.compile(r'(?:(?![";\\])[!-~])*')
_NOT_A_HEADER = "Must be printable ASCII on one line, with no space at either end."
_NOT_A_COOKIE = "Must be printable ASCII, with no space, quote, semicolon or backslash."


@dataclass(frozen=True)
class WholeBody:
    """The body is one argument."""

    body: Body
    argument: str
    declared: frozenset[str] = frozenset()  # The fields that its schema names.


@dataclass(frozen=True)
class FlatBody:
    """Each field of the body is an argument."""

    body: Body
    arguments: Mapping[str, str]  # By wire name.
    required: tuple[str, ...]  # Once there is a body at all.
    is_open: bool  # Arguments that nothing declares are fields too.
    sent_when_empty: bool

    @cached_property
    def names(self) -> dict[str, str]:
        return {argument: name for name, argument in self.arguments.items()}

    @cached_property
    def taken(self) -> frozenset[str]:
        return frozenset(name.casefold() for name in self.arguments)


@dataclass(frozen=True)
class OperationRoute:
    method: str
    template: Template
    slots: Mapping[str, Mapping[str, Slot]]  # By place, then by wire name.
    taken_in_query: frozenset[str]  # Folded. Credentials are here too, though they have no slot.
    payload: WholeBody | FlatBody | None
    accept: str | None
    fixed_query: Pairs = field(default_factory=list)

    @property
    def path(self) -> str:
        return self.template.text

    def argument_for(self, placeholder: str) -> str:
        return self.slots["path"][placeholder].argument

    def in_body(self, argument: str) -> bool:
        return argument not in self._parameters

    def build(self, arguments: dict[str, Any], *, encoded_slashes: bool) -> HttpRequest:
        writer, pairs, texts = FieldWriter(), [], {}
        for slot in self.slots["query"].values():
            if (value := arguments.get(slot.argument)) is not None:
                pairs += styles.to_pairs(slot, value, self.taken_in_query, writer)
        for name, slot in self.slots["path"].items():
            if (value := arguments.get(slot.argument)) in (None, [], {}):
                raise Unsendable(slot.argument, "Required, and cannot be empty.")
            texts[name] = styles.join(slot, value, partial(_in_path, slot.argument, encoded_slashes))
        request = HttpRequest(self.method, fill_path(self.template, texts), styles.encode_pairs(pairs))
        rest, left_out = {}, set()
        for name, value in arguments.items():
            if name not in self._parameters:
                rest[name] = value
            elif value is None:
                left_out.add(name)
        if (rest or self.payload) and (content := self._content(rest, writer)):
            request.headers["Content-Type"], request.body = content
        request.headers |= self._headers(arguments)
        request.lost, request.nulls = writer.lost | left_out, writer.nulls
        return request

    def read(self, request: Incoming, shape: Shape) -> dict[str, Any]:
        query = self.slots["query"]
        values, strays = styles.from_pairs(query, request.query, lambda name: shape.member(query[name].argument))
        arguments = {query[name].argument: value for name, value in values.items()}
        for slot, text in self._texts(request):
            incoming.put(arguments, slot.argument, styles.split(slot, text, shape.member(slot.argument)))
        if request.body:
            self._read_body(request, shape, arguments)
        for name in strays:
            if name in arguments:
                raise incoming.given_twice(name)
            raise Unreadable(f"This route has no query parameter {quote(name)} that can be set.")
        return arguments

    @cached_property
    def _parameters(self) -> frozenset[str]:
        return frozenset(slot.argument for slots in self.slots.values() for slot in slots.values())

    def _headers(self, arguments: dict[str, Any]) -> dict[str, str]:
        headers = {"Accept": self.accept} if self.accept else {}
        for slot in self.slots["header"].values():
            if (value := arguments.get(slot.argument)) is not None:
                headers[slot.name] = styles.join(slot, value, str)
                if not _HEADER_VALUE.fullmatch(headers[slot.name]):
                    raise Unsendable(slot.argument, _NOT_A_HEADER)
        cookies = []
        for slot in self.slots["cookie"].values():
            if (value := arguments.get(slot.argument)) is not None:
                if not _COOKIE_VALUE.fullmatch(text := styles.join(slot, value, str)):
                    raise Unsendable(slot.argument, _NOT_A_COOKIE)
                cookies.append(f"{slot.name}={text}")
        return headers | ({"Cookie": "; ".join(cookies)} if cookies else {})

    def _content(self, rest: dict[str, Any], writer: FieldWriter) -> tuple[str, bytes] | None:
        payload = self.payload
        if isinstance(payload, FlatBody):
            return _flat_content(payload, rest, writer)
        for name in rest:
            if payload is None or name != payload.argument:
                raise Unsendable(name, CANNOT_BE_SET)
        return _whole_content(payload, rest[payload.argument], writer) if payload and rest else None

    def _texts(self, request: Incoming) -> list[tuple[Slot, str]]:
        texts = [(self.slots["path"][name], text) for name, text in incoming.path_texts(request).items()]
        for name, slot in self.slots["header"].items():
            texts += [(slot, text) for text in request.headers.get(name.lower(), ())]
        for cookie in ";".join(request.headers.get("cookie", ())).split(";"):
            name, _, text = cookie.strip().partition("=")
            if name in self.slots["cookie"]:
                texts.append((self.slots["cookie"][name], text))
        return texts

    def _read_body(self, request: Incoming, shape: Shape, arguments: dict[str, Any]) -> None:
        payload = self.payload
        if payload is None:
            raise Unreadable("This route takes no body.")
        if isinstance(payload, WholeBody):
            inner = shape.member(payload.argument)
            arguments[payload.argument] = payload.body.decode(request.content_type, request.body, inner.member)
            return
        renamed = payload.arguments
        fields = payload.body.decode(
            request.content_type, request.body, lambda key: shape.member(renamed.get(key, key))
        )
        if not isinstance(fields, dict):
            raise Unreadable("The body is not an object.")
        for name, value in fields.items():
            # A field that nothing declares keeps its name, and must not pass for the argument of that name.
            if name not in renamed and name not in arguments and (name in self._parameters or name in payload.names):
                raise Unreadable(f"This route has no field {quote(name)} in its body.")
            incoming.put(arguments, renamed.get(name, name), value)


def _in_path(argument: str, encoded_slashes: bool, text: str) -> str:
    return escape(path_text(argument, text, encoded_slashes))


def _whole_content(payload: WholeBody, value: Any, writer: FieldWriter) -> tuple[str, bytes]:
    for name in value if isinstance(value, dict) else ():
        if overrides_method(name) and name not in payload.declared:
            raise Unsendable(payload.argument, cannot_be_set(name, payload.argument))
    return payload.body.encode(value, payload.argument, writer)


def _flat_content(payload: FlatBody, rest: dict[str, Any], writer: FieldWriter) -> tuple[str, bytes] | None:
    if not rest and not payload.sent_when_empty:
        return None
    for argument in rest:
        if argument not in payload.names and (not payload.is_open or styles.is_taken(argument, payload.taken)):
            raise Unsendable(argument, CANNOT_BE_SET)
    content = payload.body.encode({payload.names.get(name, name): value for name, value in rest.items()}, "", writer)
    for argument in payload.required:
        if argument not in rest:
            raise Unsendable(argument, "Required with any other field of the body.")
        if argument in writer.lost:
            raise Unsendable(argument, WOULD_BE_LOST)
    return content
