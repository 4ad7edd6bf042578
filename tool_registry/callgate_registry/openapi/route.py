"""One operation's map between arguments and the wire."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from callgate_registry import incoming
from callgate_registry.incoming import Incoming, Pairs, Unreadable
from callgate_registry.openapi import styles
from callgate_registry.openapi.bodies import FlatBody, WholeBody
from callgate_registry.openapi.styles import Slot
from callgate_registry.paths import Template
from callgate_registry.routes import CANNOT_BE_SET, FieldWriter, HttpRequest, Unsendable, fill_path, path_segment
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import quote

PLACES = ("path", "query", "header", "cookie")

_HEADER_VALUE = re.compile(r"(?! )[ -~]*(?<! )")
_COOKIE_VALUE = re.compile(r'(?:(?![";\\])[!-~])*')
_NOT_A_HEADER = "Must be printable ASCII on one line, with no space at either end."
_NOT_A_COOKIE = "Must be printable ASCII, with no space, quote, semicolon or backslash."


@dataclass
class OperationRoute:
    method: str
    path: str
    template: Template
    slots: Mapping[str, Mapping[str, Slot]]  # By place, then by wire name.
    taken_in_query: set[str]  # Folded. Credentials are here too, though they have no slot.
    payload: WholeBody | FlatBody | None
    accept: str | None
    fixed_query: Pairs = field(default_factory=list)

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
            texts[name] = styles.join(slot, value, partial(path_segment, slot.argument, encoded_slashes))
        request = HttpRequest(self.method, fill_path(self.template, texts), styles.encode_pairs(pairs))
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
        for slot, text in self._texts(request):
            incoming.put(arguments, slot.argument, styles.split(slot, text, shape.member(slot.argument)))
        if request.body:
            if not self.payload:
                raise Unreadable("This route takes no body.")
            self.payload.read(request, shape, arguments, self._parameters)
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

    def _texts(self, request: Incoming) -> list[tuple[Slot, str]]:
        texts = [(self.slots["path"][name], text) for name, text in incoming.path_texts(request).items()]
        for name, slot in self.slots["header"].items():
            texts += [(slot, text) for text in request.headers.get(name.lower(), ())]
        for cookie in ";".join(request.headers.get("cookie", ())).split(";"):
            name, _, text = cookie.strip().partition("=")
            if name in self.slots["cookie"]:
                texts.append((self.slots["cookie"][name], text))
        return texts
