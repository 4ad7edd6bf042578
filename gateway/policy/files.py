"""Policy as it is written in a file."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, PlainValidator, WithJsonSchema, field_validator, model_validator

from gateway.policy.conditions import Expression, InvalidExpression
from tool_registry.definition import Alternative, Effect
from tool_registry.files import Problem, Source
from tool_registry.models import AnyCase, FileModel, Section, parse_model


def _condition(text: Any) -> Expression:
    if not isinstance(text, str | bool):
        raise ValueError("should be a CEL expression")
    try:
        return Expression(str(text).lower() if isinstance(text, bool) else text)
    except InvalidExpression as error:
        raise ValueError(f"bad condition: {error}") from None


def _one_line(text: str) -> str:
    if not text.strip() or not text.isprintable() or len(text) > 100:
        raise ValueError("should be a short name on one line")
    return text


Condition = Annotated[Expression, PlainValidator(_condition), WithJsonSchema({"type": "string"})]
Id = Annotated[str, AfterValidator(_one_line)]


class Selector(FileModel):
    """Who and what. Every key that is given must match."""

    id: Id
    """Its name in answers and in the audit log."""
    agents: tuple[str, ...] | None = None
    """Agents' names, as globs."""
    roles: tuple[str, ...] | None = None
    """Roles, as globs. One of the agent's roles must match."""
    tools: tuple[str, ...] | None = None
    """Tools' names, as globs."""
    effects: tuple[Annotated[Effect, AnyCase], ...] | None = None
    """Tools' effects."""
    upstreams: tuple[str, ...] | None = None
    """Upstreams' names, as globs."""

    @field_validator("agents", "roles", "tools", "effects", "upstreams", "when", mode="before", check_fields=False)
    @classmethod
    def _not_blank(cls, value: Any) -> Any:
        # Left out, a key matches everything; blank, it is as likely to have been meant to match nothing.
        if value is None:
            raise ValueError("is blank; give it a value, or remove the key")
        return value


class Rule(Selector):
    decision: Annotated[Literal["allow", "deny"], AnyCase]
    """What a match means."""
    when: Condition | None = None
    """A CEL condition that must also hold."""
    message: str | None = None
    """What the agent is told when this rule stops it, or is the one it came nearest to meeting."""
    alternatives: tuple[Alternative, ...] = ()
    """Tools to offer then."""

    @model_validator(mode="after")
    def _allow_names_both(self) -> Self:
        if self.decision == "allow" and self.agents is None and self.roles is None:
            raise ValueError('an allow must say who, with agents or roles; agents: ["*"] is everyone')
        if self.decision == "allow" and self.tools is None and self.effects is None and self.upstreams is None:
            raise ValueError('an allow must say what, with tools, effects or upstreams; tools: ["*"] is all of them')
        return self


class PolicyFile(Section):
    rules: tuple[Rule, ...] = ()
    """What is allowed and denied."""


class _Outline(Section):
    """A file's sections with their entries unread, so that one faulty entry does not hide the others' faults."""

    rules: tuple[Any, ...] = ()


@dataclass
class PolicyFiles:
    """Every policy file of a deployment, together."""

    rules: list[Rule] = field(default_factory=list)
    sources: dict[str, Source] = field(default_factory=dict)

    def add(self, document: Any, source: Source, problems: list[Problem]) -> None:
        parse_model(_Outline, document, source, problems)
        for place, entry in _entries(document, source, "rules"):
            if (rule := parse_model(Rule, entry, place, problems)) and self._claim_id(rule.id, place, problems):
                self.rules.append(rule)

    def _claim_id(self, name: str, place: Source, problems: list[Problem]) -> bool:
        first = self.sources.setdefault(name, place)
        if first is not place:
            problems.append(place.at("id").error(f'the id "{name}" is already used at {first}'))
        return first is place


def _entries(document: Any, source: Source, section: str) -> list[tuple[Source, Any]]:
    entries = document.get(section) if isinstance(document, dict) else None
    return [(source.at(section, at), entry) for at, entry in enumerate(entries)] if isinstance(entries, list) else []
