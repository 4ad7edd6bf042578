"""A tool's entry in `tools/list`. Clients check the list as a whole, so each entry must suit them all."""

import logging
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from mcp_types.methods import serialize_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from callgate_gateway.api.listing import Listing
from callgate_gateway.api.mcp.revisions import STRUCTURED_OBJECTS, TASKS
from callgate_gateway.core.result import deeper_than
from callgate_gateway.policy.tool_steps import reads
from callgate_registry.definition import Effect
from callgate_registry.exports.inlining import NEVER, inline
from callgate_registry.exports.output import or_verified, output_view
from callgate_registry.mcp_import import McpTool
from callgate_registry.routes import McpRoute
from callgate_registry.schemas import Schema, SchemaError
from callgate_registry.tool import DESTRUCTIVE, Tool

log = logging.getLogger(__name__)

_EMPTY_LIST: dict[str, Any] = {"tools": [], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}

_CLIENTS_WAIT_SECONDS = 60  # By default, in the TypeScript SDK and many others.
_MAX_DEPTH = 60  # Parsers of JSON give up at some depth: the Python SDK's at 200 levels, and .NET's at 64.

_output_schemas: WeakKeyDictionary[Tool, Schema | None] = WeakKeyDictionary()


@cache
def listing_in(revision: str) -> Listing:
    return Listing(partial(_describe, revision=revision))


def listed_output_schema(tool: Tool, *, modern: bool) -> Schema | None:
    """What a client holds the tool's results to."""
    if tool not in _output_schemas:
        try:
            view = _output_view(tool)
            if view and tool.verify and not reads(tool.verify, "written"):
                view = or_verified(view)
            _output_schemas[tool] = None if view is None or _too_deep(view) else Schema(view)
        except (SchemaError, RecursionError) as error:
            log.warning("%s is listed without its output schema. %s", tool.name, error)
            _output_schemas[tool] = None
    schema = _output_schemas[tool]
    # Before 2026-07-28 a structured result could only be an object.
    return schema if schema and (modern or _is_of_objects(schema.document)) else None


def may_be_slow(tool: Tool) -> bool:
    """Whether it is worth a task."""
    offers_tasks = isinstance(tool, McpTool) and tool.offers_tasks
    return tool.background or offers_tasks or tool.settings.timeout > _CLIENTS_WAIT_SECONDS


def _describe(tool: Tool, revision: str) -> dict[str, Any]:
    entry = {**tool.mcp_fields, "name": tool.name, "description": tool.full_description}
    # The effect in force, which an operator may have corrected, and not what the upstream claimed.
    hints = {"readOnlyHint": tool.effect is Effect.READ, "idempotentHint": tool.effect.repeatable}
    if DESTRUCTIVE in tool.labels or tool.effect is Effect.IRREVERSIBLE:
        hints["destructiveHint"] = True
    elif isinstance(tool.route, McpRoute) and tool.effect is not Effect.READ:
        hints["destructiveHint"] = False  # Clients take an absent hint as true.
    entry["annotations"] = {**entry.get("annotations", {}), **hints}
    if revision == TASKS and may_be_slow(tool):
        entry["execution"] = {"taskSupport": "optional"}  # Never `required`: a plain call always works.
    output = listed_output_schema(tool, modern=revision in MODERN_PROTOCOL_VERSIONS)
    entry["outputSchema"] = output.document if output and revision >= STRUCTURED_OBJECTS else None
    entry = {key: value for key, value in entry.items() if not _too_deep(value)} | {"inputSchema": _input_schema(tool)}
    listed = serialize_server_result("tools/list", revision, _EMPTY_LIST | {"tools": [entry]})["tools"][0]
    for given, kept in ((entry, listed), (entry.get("annotations", {}), listed.get("annotations", {}))):
        kept |= {key: value for key, value in given.items() if key not in kept and value is not None}  # Unknown ones.
    return dict(listed)


def _input_schema(tool: Tool) -> dict[str, Any]:
    schema = tool.published_schema
    if _too_deep(schema):
        schema = {key: value for key, value in inline(tool.shown).schema.items() if not _too_deep(value)}
    if "properties" not in schema:
        return schema
    # The TypeScript SDK takes only objects here.
    properties = {
        name: {} if each is True else NEVER if each is False else each for name, each in schema["properties"].items()
    }
    return schema | {"properties": properties}


def _output_view(tool: Tool) -> dict[str, Any] | None:
    if tool.fallback or tool.settings.inline_limit:
        return None  # Clients would reject a preview, or another tool's answer.
    written = tool.output_schema and tool.output_schema.document
    # Of an HTTP tool's results, only an object is sent as `structuredContent`.
    if isinstance(written, dict) and _is_of_objects(view := output_view(written)):
        return view
    imported = tool.mcp_fields.get("outputSchema")
    return None if imported is None else output_view(imported)


def _is_of_objects(schema: object) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"


def _too_deep(value: Any) -> bool:
    return isinstance(value, dict | list) and deeper_than(value, _MAX_DEPTH)
