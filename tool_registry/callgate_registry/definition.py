"""A tool as it is written in a file."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from callgate_registry.files import Problem, Source, has_errors
from callgate_registry.models import AnyCase, FileModel, SecondsOrZero, UpperCase, parse_model
from callgate_registry.paths import foreign_placeholder
from callgate_registry.routes import as_text
from callgate_registry.settings import CallSettings, Marks
from callgate_registry.written_schemas import read_schema

SCHEMA_KEYS = ("input_schema", "inputSchema", "parameters")
VALID_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # What every model provider accepts.


class Effect(StrEnum):
    """What calling a tool does to the world, from the safest to the least safe."""

    READ = "read"
    IDEMPOTENT = "idempotent"
    WRITE = "write"
    IRREVERSIBLE = "irreversible"

    @property
    def repeatable(self) -> bool:
        return self in (Effect.READ, Effect.IDEMPOTENT)


def _tool_name(name: str) -> str:
    if not VALID_NAME.fullmatch(name):
        raise ValueError("should be 1 to 64 letters, digits, _ or -, and start with a letter or _")
    return name


def _path_template(path: str) -> str:
    if found := foreign_placeholder(path):
        raise ValueError(found)
    if not re.fullmatch(r"/(?:[^{}#\s]|\{[^{}/?]+\})*", path) or "{" in path.partition("?")[2]:
        raise ValueError("should start with / and hold no spaces or #; {name} stands for an argument, before any ?")
    return path


def _expression(value: Any) -> Any:
    if isinstance(value, dict | list):
        raise ValueError("should be a CEL expression; put the whole of a list or a map in quotes")
    return as_text(value) if isinstance(value, int | float) else value


Cel = Annotated[str, BeforeValidator(_expression), WithJsonSchema({"type": ["string", "number", "boolean"]})]


class Http(FileModel):
    method: Annotated[Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"], UpperCase] = "POST"
    """The HTTP method."""
    path: Annotated[str, AfterValidator(_path_template)]
    """Added to the upstream's URL. `{name}` takes an argument; the rest go in the query or a JSON body."""


class Alternative(FileModel):
    tool: str
    """The other tool's name. The name alone may stand for the whole entry."""
    when: str = ""
    """When it will do instead. The agent is told this as the reason."""

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, data: Any) -> Any:
        return {"tool": data} if isinstance(data, str) else data


class Step(FileModel):
    tool: str
    """The tool that the gateway calls. The agent needs no grant for it."""
    args: dict[str, Cel] = Field(default={})
    """Its arguments, each a CEL expression on `args` and, after the write, `before` and `written`. Constant text
    needs its own quotes. `args.region` alone leaves the argument out if the write had none."""


class Read(Step):
    not_found: Annotated[str, Field(min_length=1)] | None = None
    """Words, in any case, by which the tool's error says that nothing is there. Like a 404, that reads as null."""


class Verify(Read):
    expect: str
    """A CEL condition that holds once the write has taken effect. `result` is what the checking tool answered."""
    conclusive: bool = False
    """A false check proves that the write did not happen and never will, so it may be sent again. Its share of
    limits, its approval and its idempotency key are then given back."""
    within: SecondsOrZero = 2
    """How long the read may lag behind the write. A false check is made again until then."""


class Definition(Marks, CallSettings):
    name: Annotated[str, AfterValidator(_tool_name)]
    """What agents call it. The name of an imported tool, with no `http`, adds to that tool."""
    from_: str | None = Field(default=None, alias="from")
    """The tool that this is another name for. Whatever restricts that one binds this too. They share counters, a
    circuit and duplicate detection. The new name may have its own description, `when` texts, `examples`,
    `alternatives`, `timeout` and `inline_limit`, and may add to `set`, `labels`, `untrusted` and `open_world`."""
    description: str | None = None
    """What it does, in words for the model."""
    when_to_use: str | None = None
    """When it is the right tool. Agents see this inside the description, and search weighs it."""
    when_not_to_use: str | None = None
    """When it is the wrong tool, and which to use then. Agents see this inside the description."""
    upstream: str | None = None
    """The upstream in callgate.yaml that serves it."""
    http: Http | None = None
    """The request to send. A tool that is not imported needs this and `upstream`."""
    effect: Annotated[Effect, AnyCase] | None = None
    """What it changes, which decides whether it is sent again. By default, from its method or MCP annotations."""
    destructive: bool | None = None
    """Whether it has the label `destructive`. By default, from its method or MCP annotations; a read has not."""
    input_schema: dict[str, Any] | None = None
    """JSON Schema for the arguments; by default, any object. `inputSchema` and `parameters` mean the same."""
    output_schema: dict[str, Any] | None = None
    """JSON Schema that each result must meet."""
    set: dict[str, Cel] = Field(default={})
    """Arguments that the gateway supplies, each a CEL expression. Agents neither see nor send them. Descriptions are
    not rewritten. Tokens that differ in a claim which `set` reads count as different users, who cannot fetch each
    other's answers. Through the reverse proxy, write a supplied path segment as its placeholder, such as `{tenant}`."""
    examples: tuple[dict[str, Any], ...] = ()
    """Correct arguments. The first is shown with each `invalid_arguments`."""
    alternatives: tuple[Alternative, ...] = ()
    """Tools to offer when this one fails or is refused."""
    expect: str | None = None
    """A CEL condition on `result` and `args` that a useful result meets. Any other result is `invalid_output`."""
    fallback: str | None = None
    """Another read tool, which answers when this one is unavailable. It gets the same arguments and its own
    deadline, and policy applies to it. It never hides a refusal or the tool's own error. A tool with a fallback
    publishes no output schema over MCP."""
    before: Read | None = None
    """A read that is made before each write. `verify` and `undo` see its result as `before`."""
    verify: Verify | None = None
    """A read that is made after each write, to check that it took effect."""
    undo: Step | None = None
    """The call that reverses this write in a rollback. It is one call, so a write that may create or update needs a
    tool that reverses either."""
    background: bool = False
    """Answer `in_progress` if it is slow, and carry on."""
    polling: bool = False
    """It is meant to be called again and again until its answer changes, so that is no loop."""
    labels: frozenset[str] = frozenset()
    """Your own words for the tool, which conditions read as `tool.labels` and `run.labels`."""


@dataclass(frozen=True)
class Written:
    definition: Definition
    source: Source
    schema_key: str = SCHEMA_KEYS[0]


def parse_definitions(
    document: Any, source: Source, problems: list[Problem], schemas: list[tuple[dict[str, Any], Source]]
) -> tuple[list[Written], set[str]]:
    """The sound definitions in a document, and the names of the faulty ones. The schemas of both join `schemas`."""
    listed = isinstance(document, list)
    written, faulty = [], set()
    for index, entry in enumerate(document if listed else [document]):
        place = source.at(index) if listed else source
        keys = [key for key in SCHEMA_KEYS if isinstance(entry, dict) and key in entry]
        if len(keys) > 1:
            problems.append(place.at(keys[1]).error(f"{keys[0]} and {keys[1]} mean the same; keep one"))
        in_schemas: list[Problem] = []
        if isinstance(entry, dict):
            read = {
                key: read_schema(entry[key], place.at(key), in_schemas)
                for key in (*keys, "output_schema")
                if isinstance(entry.get(key), dict)
            }
            schemas += [(schema, place.at(key)) for key, schema in read.items()]
            entry = {SCHEMA_KEYS[0] if key in keys else key: value for key, value in (entry | read).items()}
        problems += in_schemas
        if (definition := parse_model(Definition, entry, place, problems)) and not has_errors(in_schemas):
            written.append(Written(definition, place, *keys[:1]))
        elif isinstance(entry, dict):
            faulty.add(str(entry.get("name")))
    return written, faulty
