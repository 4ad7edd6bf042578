"""What an MCP server offers besides tools, as entries that are called the way tools are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from callgate_registry.catalog import Origin, public_name
from callgate_registry.definition import Effect
from callgate_registry.mcp_import import definition_digest
from callgate_registry.routes import McpRoute
from callgate_registry.schemas import Schema
from callgate_registry.settings import combine
from callgate_registry.tool import DESTRUCTIVE, Tool

READ = "resources/read"
SUBSCRIBE = "resources/subscribe"
GET_PROMPT = "prompts/get"
COMPLETE = "completion/complete"
METHODS = (READ, SUBSCRIBE, GET_PROMPT, COMPLETE)

Kind = Literal["resources", "prompts"]  # The key of a rule that grants it.
Entry = dict[str, Any]  # As it is in an MCP listing.

_QUALIFIED = "callgate://"
_MAX_NAME_CHARS = 200
_ANY_OBJECT = Schema({"type": "object"})
_A_URI = Schema({"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]})


@dataclass(frozen=True, eq=False)
class Offering(Tool):
    """One prompt, or all of an upstream's resources that policy treats alike.

    Its name is its method and then its upstream or prompt, as in `resources/read:docs`. No tool can have such a name.
    """

    method: str = READ
    kind: Kind = "resources"
    named_by: frozenset[str] = frozenset()  # The ids of the rules and limits whose patterns match it.
    pinned: bytes | None = None  # The digest of a prompt's definition, if no other may be used.

    @property
    def is_incidental(self) -> bool:
        """Whether a client asks for it by itself, as it does a completion at each keystroke."""
        return self.method in (SUBSCRIBE, COMPLETE)

    @property
    def governed_as(self) -> str:
        """A subscription or completion goes by the name of the read or prompt that it is for."""
        return f"{READ if self.kind == 'resources' else GET_PROMPT}:{self.name.partition(':')[2]}"

    @property
    def own_name(self) -> str:
        """A prompt's, as its upstream knows it."""
        return self.route.name if isinstance(self.route, McpRoute) else ""

    def used_by(self, method: str) -> "Offering":
        schema = _ANY_OBJECT if method == COMPLETE else self.schema
        return replace(self, name=f"{method}:{self.name.partition(':')[2]}", method=method, schema=schema)


# Under these a request is recorded when it is refused before an upstream is chosen.
UNROUTED = {method: Offering(method, "", None, Effect.READ, _ANY_OBJECT, method=method) for method in METHODS}


@dataclass
class Offerings:
    """One upstream's. Its resources are not here: they may be many, and change often."""

    stem: str  # What its prompts' names start with.
    resource: Offering
    any_prompt: Offering  # Stands for a prompt that it does not have.
    prompts: dict[str, Offering] = field(default_factory=dict)  # By the name that agents know.
    templates: Mapping[str, Entry] | None = None  # The accepted ones, by `uriTemplate`. None if any will do.
    instructions: str | None = None
    apps: frozenset[str] = frozenset()  # The URIs of its tools' MCP Apps.

    @classmethod
    def of(cls, origin: Origin, tools: Sequence[Tool]) -> "Offerings":
        """A resource may hold whatever a tool of its server would return, so it has the labels of them all."""
        labels = frozenset(label for tool in tools for label in tool.labels) - {DESTRUCTIVE}
        name, settings = origin.name, combine(origin.settings)
        resource = Offering(f"{READ}:{name}", name, McpRoute(""), Effect.READ, _A_URI, labels=labels, settings=settings)
        # Its fields are not theirs, so all of it is untrusted.
        resource = replace(resource, untrusted=bool(origin.marks.untrusted) or any(tool.untrusted for tool in tools))
        resource = replace(resource, open_world=bool(origin.marks.open_world))
        prompt = replace(resource, name=f"{GET_PROMPT}:", method=GET_PROMPT, kind="prompts", schema=_ANY_OBJECT)
        return cls(origin.stem, resource, prompt, apps=frozenset(filter(None, map(app_of, tools))))

    def add_prompt(self, name: str, entry: Entry, *, pinned: bool, held_back: bool) -> None:
        arguments = entry.get("arguments") or ()
        schema = {
            "type": "object",
            "properties": {each["name"]: {"type": "string"} for each in arguments},
            "required": list(dict.fromkeys(each["name"] for each in arguments if each.get("required"))),
            "additionalProperties": {"type": "string"},
        }
        self.prompts[name] = replace(
            self.any_prompt,
            name=f"{GET_PROMPT}:{name}",
            route=McpRoute(entry["name"]),
            schema=Schema(schema),
            description=entry.get("description") or "",
            mcp_fields=entry | {"name": name},
            pinned=definition_digest(entry) if pinned else None,
            held_back=held_back,
        )


def prompt_name(origin: Origin, name: str, *, contested: bool) -> str:
    """No model provider sees it, so it may have the spaces and dots that a tool's may not."""
    plain = origin.prefixed(name)
    if plain.isprintable() and len(plain) <= _MAX_NAME_CHARS and not contested:
        return plain
    return public_name(origin.name, origin.prefix or "", name, contested=True, repeat=origin.repeat_prefix)


def method_of(name: str) -> str | None:
    """Of an offering's name, as in an audit record. None for a tool's."""
    method = name.partition(":")[0]
    return method if method in METHODS else None


def governed_as(tool: Tool) -> str:
    """The name by which a halt or a run's list of tools means it."""
    return tool.governed_as if isinstance(tool, Offering) else tool.name


def qualified(upstream: str, uri: str) -> str:
    """A URI or template that says whose it is, for one that several upstreams have."""
    return f"{_QUALIFIED}{upstream}/{uri}"


def unqualified(uri: str) -> tuple[str | None, str]:
    upstream, slash, own = uri.removeprefix(_QUALIFIED).partition("/")
    return (upstream, own) if slash and uri.startswith(_QUALIFIED) else (None, uri)


def app_of(tool: Tool) -> str | None:
    return next((place[key] for place, key in app_places(tool.mcp_fields.get("_meta"))), None)


def app_places(meta: Any) -> list[tuple[Entry, str]]:
    """Where a `_meta` names an MCP App's resource: each object, with the key. The flat key is the older spelling."""
    places = [(meta.get("ui"), "resourceUri"), (meta, "ui/resourceUri")] if isinstance(meta, dict) else []
    return [(place, key) for place, key in places if isinstance(place, dict) and isinstance(place.get(key), str)]
