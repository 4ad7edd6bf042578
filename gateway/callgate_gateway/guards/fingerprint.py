"""Hashing a call, so that later guards know it when it comes again."""

from typing import Any, Self

from msgspec.structs import replace

from callgate_gateway.core.call import Call
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool


class Fingerprint(Guard):
    """Records are kept and sought under each spelling, so that they still match once a schema's defaults change."""

    tool: Tool
    fingerprints: Fingerprints
    has_defaults: bool

    @classmethod
    def build(cls, context: Context) -> Self:
        return cls(context.tool, context.services.fingerprints, context.tool.schema.has_defaults)

    def on_request(self, call: Call) -> Call:
        tool, arguments, of = self.tool, call.arguments, self.fingerprints.of
        filled = of(tool.first_name, tool.schema.with_defaults(arguments) if self.has_defaults else arguments)
        spellings = approvable = self._without_defaults(filled, arguments) if self.has_defaults else (filled,)
        if tool.effect is Effect.IRREVERSIBLE or (tool.effect is Effect.WRITE and self.has_defaults):
            spellings = tuple(dict.fromkeys((*approvable, *self._equivalents(call))))
        digest = call.idempotency_key and of("key", call.agent.name, call.idempotency_key)
        return replace(call, fingerprint=filled, approvable=approvable, spellings=spellings, key_digest=digest)

    def _without_defaults(self, filled: str, arguments: dict[str, Any]) -> tuple[str, ...]:
        tool, of, bare = self.tool, self.fingerprints.of, _bare(self.tool, arguments)
        found = [filled, of(tool.first_name, arguments)]
        if of(tool.first_name, tool.schema.with_defaults(bare)) == filled:
            found.append(of(tool.first_name, bare))
        return tuple(dict.fromkeys(found))

    def _equivalents(self, call: Call) -> list[str]:
        """Those of other calls that would have the same side effect, though an approver would not see the same."""
        tool, request, found = self.tool, call.request, []
        if self.has_defaults:
            least = _least(tool, call.arguments)
            if _least(tool, least) == least:  # Or an object that was left out has a default of its own.
                found.append(self.fingerprints.of(tool.first_name, least))
        if request and tool.effect is Effect.IRREVERSIBLE:
            found.append(
                self.fingerprints.of(tool.first_name, request.path, request.query, request.headers, request.body)
            )
        return found


def _bare(tool: Tool, arguments: dict[str, Any]) -> Any:
    return _without(arguments, tool.schema.with_defaults(_containers(arguments)))


def _least(tool: Tool, arguments: dict[str, Any]) -> Any:
    """Without defaults, and without the objects that held nothing else."""
    return _pruned(_bare(tool, tool.schema.with_defaults(arguments)))


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := _pruned(item)) != {}}
    return [_pruned(item) for item in value] if isinstance(value, list) else value


def _containers(value: Any) -> Any:
    """Its objects and arrays alone, into which every default can be filled."""
    if isinstance(value, dict):
        return {key: _containers(item) for key, item in value.items() if item and isinstance(item, dict | list)}
    return [_containers(item) for item in value] if isinstance(value, list) else value


def _without(value: Any, defaults: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without, value, defaults))
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if item and isinstance(item, dict | list):
            kept[key] = _without(item, defaults[key])
        elif key not in defaults or item != defaults[key] or isinstance(item, bool) != isinstance(defaults[key], bool):
            kept[key] = item
    return kept
