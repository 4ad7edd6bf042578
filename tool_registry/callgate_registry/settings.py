"""How a tool is called. `defaults`, an upstream and a tool may each set these; the nearest wins, key by key."""

from typing import Annotated, Any

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator

from callgate_registry.models import FileModel, Seconds, Section, parse_boolean


class Retry(FileModel):
    attempts: int = Field(default=4, ge=1, le=100)
    """Tries for one call, the first included."""
    backoff: Seconds = 0.25
    """The longest wait before the first retry. It doubles for each later one, up to 30s."""
    statuses: frozenset[Annotated[int, Field(ge=400, le=599)]] = frozenset({408, 429, 500, 502, 503, 504})
    """HTTP statuses that are worth another try, where the tool's effect allows one."""


class Breaker(FileModel):
    failures: int = Field(default=3, ge=1)
    """Failed calls in a row that open the circuit."""
    cooldown: Seconds = 30
    """How long the circuit stays open before one call is let through as a probe."""


class Loop(FileModel):
    repeats: int = Field(default=3, ge=2, le=20)
    """Identical calls and results that earn a note. The next is refused."""


class CallSettings(Section):
    timeout: Seconds = 30
    """The deadline for the whole call, retries included. For a `background` tool the default is 1h."""
    retry: Retry = Retry()
    """When and how often a failed attempt is sent again."""
    breaker: Breaker = Breaker()
    """When calls to a failing tool are refused without being sent."""
    loop: Loop | bool = Loop()
    """Loop detection, or `false` for none."""
    repair: bool = True
    """Whether arguments are repaired where nothing is lost or guessed."""
    encoded_slashes: bool = False
    """Let a path argument hold `/`, sent as %2F. Only for a server that never decodes it before routing."""

    idempotency_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    """A header in which an HTTP tool takes an idempotency key. Its writes can then be retried. For 24 hours, an
    agent's own repeat of a write of unknown outcome is also sent, under the first one's key."""
    response_headers: tuple[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], ...] = ()
    """More headers of an HTTP tool's answer to pass on. Cookies and credentials never are."""
    inline_limit: int | None = Field(default=None, ge=1)
    """A result of more characters is stored whole, and the agent gets a preview and pages through the rest. It is
    kept for a day. An agent that may not call `gate_read_result`, or that uses the reverse proxy, gets all of it.
    Such a tool publishes no output schema over MCP."""

    @field_validator("loop", mode="wrap")
    @classmethod
    def _loop(cls, value: Any, _: ValidatorFunctionWrapHandler) -> Loop | bool:
        # Validated apart from the union, so that a mistake is reported once and by its own name.
        if isinstance(value, dict | Loop):
            return Loop.model_validate(value)
        return parse_boolean(value) and Loop()


class Marks(Section):
    """How far a tool is trusted. An upstream and a tool may each set these; the nearest wins."""

    untrusted: bool | tuple[str, ...] | None = None
    """Result fields, at any depth, that a third party wrote, or `true` for all. By default, from `openWorldHint`."""
    open_world: bool | None = None
    """Whether its arguments choose an outside host, so that a read can leak. By default, from `openWorldHint`."""

    @field_validator("untrusted", mode="plain", json_schema_input_type=bool | list[str] | None)
    @classmethod
    def _untrusted(cls, value: Any) -> bool | tuple[str, ...] | None:
        if isinstance(value, list | tuple) and all(isinstance(name, str) and name for name in value):
            return tuple(value)
        try:
            return None if value is None else parse_boolean(value)
        except ValueError:
            raise ValueError("should be true, false or a list of field names, as in [subject, body]") from None


def for_background(settings: CallSettings, background: bool) -> CallSettings:
    """Nobody is kept waiting by such a tool, so it gets long enough for a long job unless a `timeout` is set."""
    return combine(_BACKGROUND, settings) if background else settings


def combine(*layers: CallSettings) -> CallSettings:
    """The settings in force, from the outermost layer to the nearest."""
    chosen: dict[str, Any] = {}
    for layer in layers:
        for key in layer.model_fields_set & CallSettings.model_fields.keys():
            outer, value = chosen.get(key), getattr(layer, key)
            if isinstance(outer, FileModel) and isinstance(value, FileModel):
                value = outer.model_copy(update={inner: getattr(value, inner) for inner in value.model_fields_set})
            chosen[key] = value
    return _DEFAULTS.model_copy(update=chosen) if chosen else _DEFAULTS


_DEFAULTS = CallSettings()
_BACKGROUND = CallSettings(timeout=3600)
