"""A tool as the gateway serves it: compiled, with every default filled in."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from itertools import islice
from typing import Any, Self

import msgspec

from callgate_registry.definition import Alternative, Effect, Step, Verify
from callgate_registry.interning import interned
from callgate_registry.paths import Siblings
from callgate_registry.rivals import Rivals
from callgate_registry.routes import HttpRoute, McpRoute
from callgate_registry.schemas import MAX_VIOLATIONS, Checked, Schema, pointer_steps
from callgate_registry.settings import CallSettings, Marks

DESTRUCTIVE = "destructive"

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_UPDATING = re.compile(
    r"(update|patch|edit|modify|modifie|change|alter|amend|set|put|upsert|replace|overwrite|merge|save|configure"
    r"|assign|reassign|move|write|manage)(s|es)?",
    re.IGNORECASE,
)
_CREATING = {"create", "add", "insert", "new", "send", "post", "submit"}


class _Caching:
    """Gives a class with slots the `__dict__` in which `cached_property` keeps its values."""


@dataclass(frozen=True, eq=False, slots=True)  # In a `__dict__`, this many fields take 1.5 KB.
class Tool(_Caching):
    name: str
    upstream: str
    route: HttpRoute | McpRoute | None  # A built-in tool has none, and no upstream.
    effect: Effect
    schema: Schema
    description: str = ""
    when_to_use: str = ""
    when_not_to_use: str = ""
    labels: frozenset[str] = frozenset()
    output_schema: Schema | None = None  # Only one written by hand is enforced.
    documented_output: Schema | None = None  # From an OpenAPI document. A mismatch is only a note.
    response_headers: frozenset[str] = frozenset()  # Those that its OpenAPI document declares, in lower case.
    examples: tuple[dict[str, Any], ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    settings: CallSettings = field(default_factory=CallSettings)
    siblings: Siblings | None = None  # The routes of its HTTP upstream, once they are all known.
    fallback: str | None = None
    before: Step | None = None
    verify: Verify | None = None
    undo: Step | None = None
    reading_seconds: tuple[float, float] = (0, 0)  # The longest that its reads take, before a write and after it.
    background: bool = False
    polling: bool = False
    untrusted: bool | frozenset[str] = False  # The result fields that a third party wrote. True for all of it.
    open_world: bool = False
    supplied: Mapping[str, str] = field(default_factory=dict)  # By argument, the expression that `set` gives it.
    rivals: Rivals | None = None  # Of the supplied arguments.
    narrowed: Schema | None = None  # Its schema without them.
    originals: tuple[str, ...] = ()  # The tools that it is another name for, the nearest first.
    original_is_update: bool = False  # Its own name and description say nothing about that.
    held_back: bool = False  # Its upstream changed the definition, and no operator has accepted that.
    mcp_fields: Mapping[str, Any] = field(default_factory=dict)  # What else an MCP upstream published, passed on.

    @cached_property
    def names(self) -> tuple[str, ...]:
        """What restricts any of these binds it."""
        return (self.name, *self.originals)

    @cached_property
    def first_name(self) -> str:
        """What all the names of one tool have in common, so that they share what is counted or remembered of it."""
        return self.names[-1]

    @cached_property
    def round_seconds(self) -> float:
        """The longest that it takes to send it and read it back."""
        return self.settings.timeout + self.reading_seconds[1]

    @cached_property
    def longest_seconds(self) -> float:
        """Of a whole call. A conclusive check can start another round, until one round's time has passed."""
        return self.reading_seconds[0] + self.round_seconds * (2 if self.verify and self.verify.conclusive else 1)

    def marked(self, marks: Marks) -> Self:
        if marks.untrusted is None and marks.open_world is None:
            return self
        untrusted = frozenset(marks.untrusted) or False if isinstance(marks.untrusted, tuple) else marks.untrusted
        return replace(
            self,
            untrusted=self.untrusted if untrusted is None else untrusted,
            open_world=self.open_world if marks.open_world is None else marks.open_world,
        )

    @cached_property
    def full_description(self) -> str:
        parts = [self.description.strip()]
        parts += [f"When to use: {self.when_to_use.strip()}"] if self.when_to_use else []
        parts += [f"When not to use: {self.when_not_to_use.strip()}"] if self.when_not_to_use else []
        return "\n\n".join(filter(None, parts))

    @cached_property
    def shown(self) -> Schema:
        """Of what agents send. `schema` is of what its upstream is sent."""
        return self.narrowed or self.schema

    def visible(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Without those that agents neither see nor send."""
        withheld = self.rivals.withheld if self.rivals else ()
        return {name: value for name, value in arguments.items() if name not in withheld}

    def arguments_for(self, fallback: "Tool | None", arguments: dict[str, Any]) -> dict[str, Any]:
        """What this tool supplied goes along, so that its fallback is as narrow, unless that supplies it too."""
        by_both = self.supplied.keys() & fallback.supplied.keys() if fallback else ()
        return {name: value for name, value in arguments.items() if name not in by_both}

    @cached_property
    def published_schema(self) -> dict[str, Any]:
        """Arguments are always an object, and clients insist on being told so."""
        return self.shown.abridged.document | {"type": "object"}

    @cached_property
    def mirrors_arguments(self) -> bool:
        """Whether its schema may ask MCP clients to copy an argument into a header."""
        return b"x-mcp-header" in msgspec.json.encode(self.schema.document)

    @cached_property
    def digest(self) -> str:
        """Changes with anything that an approver relied on."""
        route = (
            self.route
            if self.route is None or isinstance(self.route, McpRoute)
            else (self.route.method, self.route.path)
        )
        meaning = (self.name, self.upstream, route, self.effect, self.description, self.schema.document)
        return sha256(msgspec.json.encode(meaning, order="sorted")).hexdigest()

    @cached_property
    def http(self) -> HttpRoute | None:
        return None if isinstance(self.route, McpRoute) else self.route

    @cached_property
    def is_contested(self) -> bool:
        """Whether a value in its path could lead to another of the service's routes."""
        template = self.http.template if self.http else None
        return bool(template and template.names and self.siblings and self.siblings.contests(template))

    @cached_property
    def idempotency_header(self) -> str | None:
        return self.settings.idempotency_header if self.http else None

    @cached_property
    def is_update(self) -> bool:
        """Whether it changes something which exists. There a null may mean "clear this", not "not given".

        Errs towards yes, which costs a model one refusal. A wrong no reports a change that was never made.
        """
        if self.originals:
            return self.original_is_update
        if self.route is None or self.effect is Effect.READ:
            return False
        if self.http and self.http.method != "POST":
            return self.http.method in ("PUT", "PATCH")
        path = self.http.path if self.http else ""
        creates = not _CREATING.isdisjoint(map(str.lower, _WORD.findall(self.name)))
        # No list has every verb that changes a thing.
        if not creates or self.effect is Effect.IDEMPOTENT or path.rstrip("/").endswith("}"):
            return True
        summary = re.split(r"\.\s|\n", self.description.strip(), maxsplit=1)[0]
        return any(map(_UPDATING.fullmatch, _WORD.findall(f"{self.name} {path} {summary}")))

    @property
    def drops_nulls(self) -> bool:
        """Whether a null stands for any optional argument that is left out, as a provider's strict mode needs."""
        return self.settings.repair and not self.is_update

    def null_may_clear(self, argument: str) -> bool:
        return self.is_update and (self.http is None or self.http.in_body(argument))

    def check(self, arguments: dict[str, Any], *, keep_nulls: bool = False) -> Checked:
        """`keep_nulls` is for a program, which means every null that it sends, and the place of every value."""
        keeps_null = (lambda _: True) if keep_nulls else self.null_may_clear
        movable = (lambda _: False) if keep_nulls else self._is_visible
        checked = self.schema.check(arguments, repair=self.settings.repair, keeps_null=keeps_null, movable=movable)
        if self.rivals:
            self._judge_own(arguments, checked, self.rivals, keeps_null, movable)
        if self._completed and not checked.violations:
            checked.arguments = self._completed(checked.arguments)
        return checked

    def _is_visible(self, argument: str) -> bool:
        return not (self.rivals and argument in self.rivals.withheld)

    def _judge_own(
        self,
        given: dict[str, Any],
        checked: Checked,
        rivals: Rivals,
        keeps_null: Callable[[str], bool],
        movable: Callable[[str], bool],
    ) -> None:
        """Words every verdict by the schema that the agent knows. Only a fault in a supplied value names one."""
        own = {name: value for name, value in (given | checked.arguments).items() if name not in self.supplied}
        if refused := list(islice(rivals.among(own), MAX_VIOLATIONS)):
            checked.violations, checked.suggestion = refused, None
        elif checked.violations or checked.notes:
            seen = self.shown.check(
                self.visible(given), repair=self.settings.repair, keeps_null=keeps_null, movable=movable
            )
            checked.notes, checked.repaired, checked.suggestion = seen.notes, seen.repaired, seen.suggestion
            checked.violations = checked.violations and (seen.violations or checked.violations)

    def supplied_at(self, path: str) -> str | None:
        """The supplied argument that a JSON pointer leads into, if it does."""
        return next((name for name in pointer_steps(path)[:1] if name in self.supplied), None)

    @cached_property
    def why_hidden(self) -> Callable[[dict[str, Any], Collection[str]], str | None] | None:
        """If its body has a choice of media types, what says why a condition cannot see the arguments that it reads."""
        return getattr(self.route, "why_hidden", None) if self._completed else None

    @cached_property
    def _completed(self) -> Callable[[dict[str, Any]], dict[str, Any]] | None:
        """Adds what its route chooses when the caller does not, so that policy sees what will be sent."""
        return getattr(self.route, "completed", None)

    def example(self, given: dict[str, Any] | None = None, refused: Collection[str] = ()) -> dict[str, Any] | None:
        if self.examples:
            return self.examples[0]
        if self.rivals and given:
            rivals = self.rivals
            given = {name: value for name, value in given.items() if not any(rivals.among({name: value}))}
        return self.shown.example(given, refused)


def effect_of_method(method: str) -> tuple[Effect, frozenset[str]]:
    effects = {"GET": Effect.READ, "HEAD": Effect.READ, "PUT": Effect.IDEMPOTENT, "DELETE": Effect.IDEMPOTENT}
    return effects.get(method, Effect.WRITE), interned([DESTRUCTIVE] if method == "DELETE" else [])
