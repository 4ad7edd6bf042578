"""One operation's map between arguments and the wire."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote

from callgate_registry import incoming
from callgate_registry.incoming import Incoming, Pairs, Unreadable
from callgate_registry.openapi import querystring, styles
from callgate_registry.openapi.bodies import FlatBody, WholeBody
from callgate_registry.openapi.choice import BodyChoice
from callgate_registry.openapi.styles import Slot
from callgate_registry.paths import Template
from callgate_registry.routes import (
    CANNOT_BE_SET,
    FieldWriter,
    HttpRequest,
    Unsendable,
    as_text,
    escape,
    fill_path,
    path_segment,
)
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import quote

PLACES = ("path", "query", "querystring", "header", "cookie")

_COOKIE_VALUE = re.compile(r'(?:(?![";\\])[!-~])*')
_NOT_A_COOKIE = "Must be printable ASCII, with no space, quote, semicolon or backslash."


@dataclass
class OperationRoute:
    method: str
    path: str
    template: Template
    slots: Mapping[str, Mapping[str, Slot]]  # By place, then by wire name.
    taken_in_query: frozenset[str]  # Folded. Credentials are here too, though they have no slot.
    payload: WholeBody | FlatBody | BodyChoice | None
    accept: str | None
    fixed_query: Pairs = field(default_factory=list)

    def argument_for(self, placeholder: str) -> str:
        return self.slots["path"][placeholder].argument

    def in_body(self, argument: str) -> bool:
        return argument not in self._parameters and argument != self._choosing

    @cached_property
    def wire_names(self) -> dict[str, str]:
        """By argument. They differ where two places have the same name."""
        names = {slot.argument: slot.name for slots in self.slots.values() for slot in slots.values()}
        fields = (each.arguments for each in self._bodies if isinstance(each, FlatBody))
        return names | {argument: name for each in fields for name, argument in each.items()}

    @cached_property
    def spread(self) -> frozenset[str]:
        """The arguments whose members a service may read as parameters of their own."""
        slots = [slot for place in ("query", "cookie") for slot in self.slots[place].values()]
        exploded = [slot for slot in slots if slot.explode and slot.style not in ("deepObject", styles.JSON)]
        whole = [each for each in self._bodies if isinstance(each, WholeBody)]
        return frozenset(
            [slot.argument for slot in (*exploded, *self.slots["querystring"].values())]
            + [body.argument for body in whole]
        )

    @property
    def _bodies(self) -> list[WholeBody | FlatBody]:
        if isinstance(self.payload, BodyChoice):
            return [option.payload for option in self.payload.options]
        return [self.payload] if self.payload else []

    @property
    def completed(self) -> Callable[[dict[str, Any]], dict[str, Any]] | None:
        """If there is a choice of media types, what adds the one that will be sent, so that policy sees it."""
        return partial(self._complete, self.payload) if isinstance(self.payload, BodyChoice) else None

    def why_hidden(self, arguments: dict[str, Any], read: Collection[str]) -> str | None:
        """Why a condition that reads these arguments cannot judge the body. One that reads the media type can."""
        if not isinstance(choice := self.payload, BodyChoice) or choice.argument in read:
            return None
        content_type = self._complete(choice, arguments)[choice.argument]
        if not choice.hides(content_type, [name for name in read if self.in_body(name)]):
            return None
        return f"it reads fields that a body of {content_type} does not show. Send another {choice.argument}."

    def build(self, arguments: dict[str, Any], *, encoded_slashes: bool) -> HttpRequest:
        writer, pairs, texts = FieldWriter(), [], {}
        for slot in self.slots["query"].values():
            if (value := arguments.get(slot.argument)) is not None:
                pairs += styles.to_pairs(slot, value, self.taken_in_query, writer)
        for name, slot in self.slots["path"].items():
            if (value := arguments.get(slot.argument)) in (None, [], {}):
                raise Unsendable(slot.argument, "Required, and cannot be empty.")
            texts[name] = styles.join(slot, value, partial(path_segment, slot.argument, encoded_slashes))
        request = HttpRequest(self.method, fill_path(self.template, texts), styles.encode_pairs(pairs))
        for slot in self.slots["querystring"].values():
            if (value := arguments.get(slot.argument)) is not None:
                whole = querystring.write(slot, value, self.taken_in_query, writer)
                request.query = "&".join(filter(None, [request.query, whole]))
        rest, left_out = {}, set()
        for name, value in arguments.items():
            if name not in self._parameters:
                rest[name] = value
            elif value is None:
                left_out.add(name)
        if rest and not self.payload:
            raise Unsendable(next(iter(rest)), CANNOT_BE_SET)
        if self.payload and (content := self.payload.write(rest, writer)):
            request.headers["Content-Type"], request.body = content
        request.headers |= self._headers(arguments)
        request.lost, request.nulls = writer.lost | left_out, writer.nulls
        return request

    def read(self, request: Incoming, shape: Shape) -> dict[str, Any]:
        query = self.slots["query"]
        values, strays = styles.from_pairs(query, request.query, lambda name: shape.member(query[name].argument))
        arguments = {query[name].argument: value for name, value in values.items()}
        for slot in self.slots["querystring"].values():
            if strays:
                arguments[slot.argument], strays = querystring.read(slot, strays, shape.member(slot.argument)), {}
        for slot, text in self._texts(request, shape):
            incoming.put(arguments, slot.argument, styles.split(slot, text, shape.member(slot.argument)))
        self._read_cookies(request, shape, arguments)
        if request.body:
            if not self.payload:
                raise Unreadable("This route takes no body.")
            self.payload.read(request, shape, arguments, self._parameters)
        for name in strays:
            if name in arguments:
                raise incoming.given_twice(name)
            raise incoming.Undeclared(f"This route has no query parameter {quote(name)} that can be set.")
        return arguments

    @cached_property
    def _parameters(self) -> frozenset[str]:
        return frozenset(slot.argument for slots in self.slots.values() for slot in slots.values())

    @property
    def _choosing(self) -> str | None:
        return self.payload.argument if isinstance(self.payload, BodyChoice) else None

    def _complete(self, choice: BodyChoice, arguments: dict[str, Any]) -> dict[str, Any]:
        if arguments.get(choice.argument):
            return arguments
        body = {name: value for name, value in arguments.items() if self.in_body(name)}
        return arguments | {choice.argument: choice.content_type_for(body)}

    def _headers(self, arguments: dict[str, Any]) -> dict[str, str]:
        headers = {"Accept": self.accept} if self.accept else {}
        for slot in self.slots["header"].values():
            if (value := arguments.get(slot.argument)) is not None or (value := slot.default) is not None:
                headers[slot.name] = styles.header_text(slot, value)
        cookies = []
        for slot in self.slots["cookie"].values():
            if (value := arguments.get(slot.argument)) is not None:
                for name, text in _cookies(slot, value):
                    if not _COOKIE_VALUE.fullmatch(text):
                        raise Unsendable(slot.argument, _NOT_A_COOKIE)
                    cookies.append(f"{name}={text}")
        return headers | ({"Cookie": "; ".join(cookies)} if cookies else {})

    def _texts(self, request: Incoming, shape: Shape) -> list[tuple[Slot, str]]:
        texts = [(self.slots["path"][name], text) for name, text in incoming.path_texts(request).items()]
        for name, slot in self.slots["header"].items():
            for text in request.headers.get(name.lower(), ()):
                # Clients send an Accept of their own, which is no choice among the document's.
                if slot.name != "Accept" or (text != "*/*" and shape.member(slot.argument).nodes[0].accepts(text)):
                    texts.append((slot, text))
        return texts

    def _read_cookies(self, request: Incoming, shape: Shape, arguments: dict[str, Any]) -> None:
        cookies = ";".join(request.headers.get("cookie", ())).split(";")
        given = incoming.grouped([cookie.strip().partition("=")[::2] for cookie in cookies])
        for name, slot in self.slots["cookie"].items():
            member = shape.member(slot.argument)
            value: Any
            if slot.style == "cookie" and slot.explode and (keys := [key for key in slot.fields if key in given]):
                value = {key: incoming.typed(incoming.only(key, given[key]), member.member(key)) for key in keys}
            elif name not in given:
                continue
            elif slot.style == "cookie" and slot.explode:
                value = incoming.typed_repeats(name, given[name], member)
            else:
                text = incoming.only(name, given[name])
                value = styles.split(slot, unquote(text) if slot.style == styles.JSON else text, member)
            incoming.put(arguments, slot.argument, value)


def _cookies(slot: Slot, value: Any) -> Pairs:
    if slot.style == "cookie" and slot.explode and isinstance(value, list):
        return [(slot.name, as_text(item)) for item in value]
    if slot.style == "cookie" and slot.explode and isinstance(value, dict):
        for key in value:
            if key not in slot.fields or not _COOKIE_VALUE.fullmatch(key):
                raise Unsendable(slot.argument, f"Its key {quote(key)} would set another cookie. Leave it out.")
        return [(key, as_text(member)) for key, member in value.items()]
    return [(slot.name, styles.join(slot, value, escape if slot.style == styles.JSON else str))]
