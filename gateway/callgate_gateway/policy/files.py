"""Policy as it is written in a file."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    Field,
    PlainValidator,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from callgate_gateway.config.checks import must
from callgate_gateway.masking.settings import Hidden
from callgate_gateway.policy.conditions import Expression, InvalidExpression
from callgate_gateway.policy.uris import EXPRESSION, fault_in
from callgate_registry.definition import Alternative, Effect
from callgate_registry.files import Problem, Source
from callgate_registry.models import AnyCase, FileModel, Seconds, Section, parse_model
from callgate_registry.offering import unqualified
from callgate_registry.routes import as_text

MEASURES = ("calls", "duration", "sum", "tokens", "cost")
RUN_BUDGET = "run_budget"  # The id under which the budget that a run was opened with is reported.
_SELECTING_KEYS = ("agents", "roles", "tools", "effects", "upstreams", "resources", "prompts")
_BLANK = "is blank; give it a value, or remove the key"
MAX_AMOUNT = 9_000_000_000_000  # Counted in millionths, a total still fits 64 bits.


def _expression(text: Any, *, boolean: bool) -> Expression:
    if not isinstance(text, str | int | float):
        raise ValueError("should be a CEL expression")
    try:
        return Expression(as_text(text), boolean=boolean)
    except InvalidExpression as error:
        raise ValueError(f"bad {'condition' if boolean else 'expression'}: {error}") from None


def _one_name(glob: str) -> str:
    if re.search(r"[\s,;]", glob) or not glob.isprintable():
        raise ValueError(f"no name is like {glob!r}; put a comma between names, inside brackets, as in [a, b]")
    return glob


def _one_uri(pattern: str) -> str:
    if "{" in pattern:
        raise ValueError(f"write * for a template's variables, as in {EXPRESSION.sub('*', pattern)!r}")
    upstream, own = unqualified(pattern)
    if upstream is not None:  # As a deny it would match nothing.
        raise ValueError(f"write the URI as its server does, {own!r}, and name {upstream!r} in upstreams")
    if fault := fault_in(pattern):
        raise ValueError(f"no URI is like {pattern!r}: {fault}")
    return pattern


Verdict = Literal["allow", "deny", "require_approval"]
_AS_TEXT = WithJsonSchema({"type": ["string", "number", "boolean"]})
Condition = Annotated[Expression, PlainValidator(lambda text: _expression(text, boolean=True)), _AS_TEXT]
_GIVES_NUMBER = must(lambda expression: expression.may_be_number, "should give a number, such as args.amount")
Amount = Annotated[Expression, PlainValidator(lambda text: _expression(text, boolean=False)), _GIVES_NUMBER, _AS_TEXT]
Value = Annotated[Expression, PlainValidator(lambda text: _expression(text, boolean=False)), _AS_TEXT]
Glob = Annotated[str, AfterValidator(_one_name)]
Id = Annotated[
    str,
    must(lambda text: text.strip() and text.isprintable() and len(text) <= 100, "should be a short name on one line"),
    must(lambda text: text != RUN_BUDGET, "is taken, by the budget that a run is opened with"),
]


class Audience(FileModel):
    """Who. Every key that is given must match."""

    id: Id
    """Its name in answers and in the audit log, unique across all policy files."""
    agents: tuple[str, ...] | None = None
    """Who: agents' names, as globs."""
    roles: tuple[str, ...] | None = None
    """Who: roles, as globs. One of the agent's roles must match."""

    @field_validator(*_SELECTING_KEYS, "when", "by", mode="before", check_fields=False)
    @classmethod
    def _not_blank(cls, value: Any) -> Any:
        # Left out, a key matches everything; blank, it is as likely to have been meant to match nothing.
        if value is None:
            raise ValueError(_BLANK)
        return value


class Selector(Audience):
    """Who and what."""

    tools: tuple[Glob, ...] | None = None
    """What: tools' names, as globs."""
    effects: tuple[Annotated[Effect, AnyCase], ...] | None = None
    """What: tools' effects."""
    upstreams: tuple[Glob, ...] | None = None
    """What: upstreams' names, as globs."""
    resources: tuple[Annotated[str, AfterValidator(_one_uri)], ...] | None = None
    """What: URIs of MCP resources, in which `*` stands for any text. Only an `allow` that has this grants any."""
    prompts: tuple[Glob, ...] | None = None
    """What: MCP prompts' names, with their prefix, as globs. Only an `allow` that has this grants any."""

    @property
    def names_offerings(self) -> bool:
        return self.resources is not None or self.prompts is not None

    @property
    def grants(self) -> bool:
        return False


class Rule(Selector):
    decision: Annotated[Verdict, AnyCase]
    """What happens to a call that matches. An `allow` must name both who and what."""
    when: Condition | None = None
    """A CEL condition that must also hold."""
    message: str | None = None
    """What the agent is told when this rule stops it, or is the `allow` that it missed."""
    alternatives: tuple[Alternative, ...] = ()
    """Tools to offer with that message."""
    shadow: bool = False
    """Decide nothing, and only record what the rule would have done."""

    @property
    def grants(self) -> bool:
        return self.decision == "allow"

    @model_validator(mode="after")
    def _allow_names_both(self) -> Self:
        if self.grants and self.agents is None and self.roles is None:
            raise ValueError('an allow must say who, with agents or roles; agents: ["*"] is everyone')
        if self.grants and (self.tools, self.effects, self.upstreams) == (None,) * 3 and not self.names_offerings:
            raise ValueError('an allow must say what, with tools, effects or upstreams; tools: ["*"] is all of them')
        return self


class Sum(FileModel):
    of: Amount
    """A CEL expression that gives each call's amount. A negative or non-numeric amount is `denied`."""
    max: float = Field(ge=0, le=MAX_AMOUNT)
    """The most that the amounts may add up to."""


class Limit(Selector):
    per: Annotated[Literal["run", "agent", "all"], AnyCase]
    """What is counted together: a run, an agent, or all agents. Clients choose run ids, so use `agent` to cap one.
    On Redis, `all` adds two round trips to a call, and a replica that dies between them leaves the call's share
    spent."""
    by: Value | None = None
    """A CEL expression, such as `args.customer`. Each of its values has a count of its own. A list counts each
    combination. Case matters, so use `lowerAscii()` if the tool ignores it. If it fails, the call is `denied`. With
    `tokens` or `cost`, it may read only who the agent is."""
    calls: int | None = Field(default=None, ge=0, le=MAX_AMOUNT)
    """The most calls."""
    duration: Seconds | None = None
    """By run, the longest time since its first call. Otherwise, or with a window, the most time spent in calls."""
    sum: Sum | None = None
    """The most that something in the arguments may add up to."""
    tokens: int | None = Field(default=None, ge=0, le=MAX_AMOUNT)
    """The most tokens that the harness may report as usage."""
    cost: float | None = Field(default=None, ge=0, le=MAX_AMOUNT)
    """The most cost that the harness may report as usage, in a unit of your choice."""
    window: Seconds | None = None
    """Count only this far back. With none, a run's count lasts as long as the run, and any other for good. A window
    can be a sixtieth too strict, and is never too lax."""
    message: str | None = None
    """Added to what the agent is told at the limit."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if all(getattr(self, measure) is None for measure in MEASURES):
            raise ValueError(f"a limit needs one of {', '.join(MEASURES)}")
        if self.by and not self.by_identity and (self.tokens is not None or self.cost is not None):
            raise ValueError("tokens and cost belong to no call, so by may read only agent.name, .roles and .claims")
        if self.by and self.duration is not None and self.limits_age:
            raise ValueError("by cannot divide a run's age; add a window, to count the time spent in calls")
        return self

    @property
    def limits_age(self) -> bool:
        """Whether its `duration` is that of a run, and not the time spent in calls."""
        return self.per == "run" and self.window is None

    @property
    def by_identity(self) -> bool:
        return self.by is not None and self.by.reads_only_identity

    @property
    def expressions(self) -> list[Expression]:
        return [each for each in (self.sum.of if self.sum else None, self.by) if each]


class Mask(Hidden, Selector):
    """Who and what, and what is hidden from them."""

    id: Id
    """Its name in the audit log, unique across all policy files."""


class Pause(Audience):
    failures: int | None = Field(default=None, ge=1, le=40)
    """Pause after this many failed calls in a row. Waiting for an approval or a rate limit is not a failure."""
    loops: int | None = Field(default=None, ge=1, le=20)
    """Pause after this many of the last fifty calls were refused as loops."""
    overrun: bool = False
    """Pause at any `budget_exceeded`."""

    @model_validator(mode="after")
    def _has_a_cause(self) -> Self:
        if not (self.failures or self.loops or self.overrun):
            raise ValueError("a pause needs failures, loops or overrun")
        return self


class EarlierCall(FileModel):
    tool: str
    """The tool that was called."""
    args: dict[str, Any] = Field(default={})
    """Its arguments, for which its result does not vouch."""
    result: Any
    """What it returned."""


class CallSoFar(FileModel):
    untrusted_targets: tuple[str, ...]
    """The values that no trusted source supplied."""


class RunSoFar(FileModel):
    id: str = "test"
    """The run's id; `implicit` for a call that names none."""
    succeeded: tuple[str, ...] = ()
    """Tools that have worked in it."""
    labels: tuple[str, ...] = ()
    """Labels of the tools that it has been let call."""
    planned: bool = False
    """Whether it has a plan."""
    goal: str | None = None
    """The goal that the harness gave it."""
    results: tuple[EarlierCall, ...] = ()
    """Calls that have worked in it, in order. They add to `succeeded` and `labels`."""


class PolicyTest(Section):
    name: str | None = None
    """Shown when the test fails."""
    agent: str
    """An agent in callgate.yaml, or any name if `roles` or `claims` is given."""
    roles: tuple[str, ...] | None = None
    """The roles of an agent that signs in with a token."""
    claims: dict[str, Any] | None = None
    """Its token's claims."""
    tool: str | None = None
    """The tool that it calls. A test has one of `tool`, `resource` and `prompt`."""
    resource: str | None = None
    """The URI that it reads."""
    prompt: str | None = None
    """The prompt that it gets, with `args`."""
    args: dict[str, Any] = Field(default={})
    """The arguments, which are validated and repaired as in a real call."""
    run: RunSoFar = RunSoFar()
    """What has happened in the run. By default, it is a named run with no past."""
    agent_labels: tuple[str, ...] = ()
    """What `agent.labels` has beside the run's labels."""
    call: CallSoFar | None = None
    """What conditions see as `call`. By default, it is worked out from `run.goal` and `run.results`."""
    now: AwareDatetime | None = None
    """The time of the call, with its zone. By default, the present."""
    expect: Annotated[Literal[Verdict, "invalid_arguments"], AnyCase]
    """The right decision, or `invalid_arguments`, as for an agent's own value for a `set` argument."""
    rule: str | None = None
    """The rule or limit that should decide it."""
    sends: dict[str, Any] = Field(default={})
    """Arguments that the tool should be sent, such as those from `set`."""
    result: Any = None
    """A result of the call, to try the masks on."""
    shows: Any = None
    """What the agent should see of `result`."""

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        if (self.tool, self.resource, self.prompt).count(None) != 2:
            raise ValueError("a test needs one of tool, resource and prompt")
        if self.resource is not None and self.args:
            raise ValueError("a resource takes no args")
        if (self.result is None) != (self.shows is None):
            raise ValueError("result and shows go together")
        return self


class PolicyFile(Section):
    rules: tuple[Rule, ...] = ()
    """What is allowed, denied, or held for a person."""
    limits: tuple[Limit, ...] = ()
    """How much may be used. Each needs at least one of `calls`, `duration`, `sum`, `tokens` and `cost`."""
    masks: tuple[Mask, ...] = ()
    """What is hidden in results. Each needs at least one of `fields`, `kinds` and `patterns`."""
    pauses: tuple[Pause, ...] = ()
    """When a run stops for a person. Each needs at least one of `failures`, `loops` and `overrun`."""
    tests: tuple[PolicyTest, ...] = ()
    """Calls and their right decisions, which `callgate policy test` checks. Limits are tried with nothing spent, so
    only a call that could never fit is denied by one."""


class _Outline(Section):
    """A file's sections with their entries unread, so that one faulty entry does not hide the others' faults."""

    rules: tuple[Any, ...] = ()
    limits: tuple[Any, ...] = ()
    masks: tuple[Any, ...] = ()
    pauses: tuple[Any, ...] = ()
    tests: tuple[Any, ...] = ()


@dataclass
class PolicyFiles:
    """Every policy file of a deployment, together."""

    rules: list[Rule] = field(default_factory=list)
    limits: list[Limit] = field(default_factory=list)
    pauses: list[Pause] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    tests: list[tuple[PolicyTest, Source]] = field(default_factory=list)
    sources: dict[str, Source] = field(default_factory=dict)  # By id.

    def add(self, document: Any, source: Source, problems: list[Problem]) -> None:
        parse_model(_Outline, document, source, problems)
        for place, entry in _entries(document, source, "rules"):
            if (rule := parse_model(Rule, entry, place, problems)) and self._claim_id(rule.id, place, problems):
                self.rules.append(rule)
                if variable := re.search(r"\$\{[A-Z][A-Z0-9_]*\}", str(entry.get("when"))):
                    message = f"{variable[0]} is plain text here; only callgate.yaml reads the environment"
                    problems.append(place.at("when").warning(message))
        for place, entry in _entries(document, source, "limits"):
            if (limit := parse_model(Limit, entry, place, problems)) and self._claim_id(limit.id, place, problems):
                self.limits.append(limit)
                blank = [measure for measure in MEASURES if measure in entry and entry[measure] is None]
                problems += [place.at(measure).error(f"{measure}: {_BLANK}") for measure in blank]
        for place, entry in _entries(document, source, "masks"):
            if (mask := parse_model(Mask, entry, place, problems)) and self._claim_id(mask.id, place, problems):
                self.masks.append(mask)
        for place, entry in _entries(document, source, "pauses"):
            if (pause := parse_model(Pause, entry, place, problems)) and self._claim_id(pause.id, place, problems):
                self.pauses.append(pause)
        for place, entry in _entries(document, source, "tests"):
            if test := parse_model(PolicyTest, entry, place, problems):
                self.tests.append((test, place))
                problems += place.at("args").check_leading_zeros(test.args)
                problems += place.at("claims").check_leading_zeros(test.claims)

    def _claim_id(self, name: str, place: Source, problems: list[Problem]) -> bool:
        first = self.sources.setdefault(name, place)
        if first is not place:
            problems.append(place.at("id").error(f'the id "{name}" is already used at {first}'))
        return first is place


def _entries(document: Any, source: Source, section: str) -> list[tuple[Source, Any]]:
    entries = document.get(section) if isinstance(document, dict) else None
    entries = [entries] if isinstance(entries, dict) else entries
    return [(source.at(section, at), entry) for at, entry in enumerate(entries)] if isinstance(entries, list) else []
