"""A body that the service takes in several media types, each with a meaning or a schema of its own."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from callgate_registry import incoming
from callgate_registry.incoming import Incoming, Unreadable, media_type
from callgate_registry.openapi import bodies
from callgate_registry.openapi.bodies import FlatBody, WholeBody
from callgate_registry.routes import FieldWriter, Unsendable
from callgate_registry.schemas import Schema, Violation
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import quote


@dataclass(frozen=True)
class Option:
    payload: WholeBody | FlatBody
    schema: Schema  # Of the body's arguments. The tool's own is looser, since providers reject a union at the top.

    @property
    def content_type(self) -> str:
        return self.payload.body.content_type

    @property
    def arguments(self) -> Collection[str]:
        return (self.payload.argument,) if isinstance(self.payload, WholeBody) else self.payload.arguments.values()


@dataclass(frozen=True)
class BodyChoice:
    argument: str  # The one that names the media type.
    options: Sequence[Option]  # From the most preferred.
    required: bool

    def content_type_for(self, arguments: dict[str, Any]) -> str:
        """The first that the body's arguments fit, or else the nearest."""
        counts = []
        for option in self.options:
            counts.append(len(self._violations(option, arguments)))
            if not counts[-1]:
                break
        return self.options[counts.index(min(counts))].content_type

    def write(self, arguments: dict[str, Any], writer: FieldWriter) -> tuple[str, bytes] | None:
        rest = dict(arguments)
        content_type = rest.pop(self.argument, None) or self.content_type_for(rest)
        option = next((option for option in self.options if option.content_type == content_type), None)
        if option is None:
            raise Unsendable(self.argument, f"Must be {self._names()}.")
        for violation in self._violations(option, rest):
            refusal = Unsendable(self.argument, "")
            refusal.violation = Violation(violation.path, f"As {content_type}: {violation.message}")
            raise refusal
        return option.payload.write(rest, writer)

    def read(self, request: Incoming, shape: Shape, arguments: dict[str, Any], parameters: Collection[str]) -> None:
        option = self._labelled(request.content_type)
        option.payload.read(request, option.schema.shape, arguments, parameters)
        incoming.put(arguments, self.argument, option.content_type)

    def hides(self, content_type: Any, fields: Collection[str]) -> bool:
        """Whether a body of this type could set one of the fields while no argument of that name shows it."""
        first = self.options[0]
        option = next((option for option in self.options if option.content_type == content_type), first)
        if media_type(option.content_type) == bodies.JSON_PATCH:
            return bool(fields)
        if option is not first and option.payload.body.kind in (bodies.TEXT, bodies.BINARY, bodies.SEQUENCE):
            return bool(fields)
        return any(name in first.arguments and name not in option.arguments for name in fields)

    def _labelled(self, content_type: str) -> Option:
        name = media_type(content_type)
        same = [option for option in self.options if media_type(option.content_type) == name]
        exact = [option for option in same if _folded(option.content_type) == _folded(content_type)]
        # A patch's label is its meaning, so it neither stands for another nor is stood for.
        alike = [
            option
            for option in self.options
            if not (bodies.is_patch(name) or bodies.is_patch(option.content_type)) and option.payload.body.reads(name)
        ]
        if found := exact or same or alike:
            return found[0]
        raise Unreadable(f"The body is {quote(name)}, but this route takes {self._names()}.")

    def _violations(self, option: Option, arguments: dict[str, Any]) -> list[Violation]:
        return option.schema.violations(arguments) if arguments or self.required else []

    def _names(self) -> str:
        return " or ".join(option.content_type for option in self.options)


def _folded(content_type: str) -> str:
    return content_type.replace(" ", "").lower()
