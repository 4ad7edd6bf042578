"""A tool's entry in `tools/list`. Clients check the list as a whole, so each entry must suit them all."""

import logging
from functools import cache, partial
from typing import Any

from mcp_types.methods import serialize_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from gateway.doors.listing import Listing
from gateway.results import deeper_than
from tool_registry.definition import Effect
from tool_registry.exports.inlining import NEVER, inline
from tool_registry.exports.output import output_view
from tool_registry.routes import McpRoute
from tool_registry.schemas import SchemaError
from tool_registry.tool import DESTRUCTIVE, Tool

log = logging.getLogger(__name__)

EMPTY_LIST: dict[str, Any] = {"tools": [], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}

_MAX_DEPTH = 60  # Parsers of JSON give up at some depth: the Python SDK's at 200 levels, and .NET's at 64.


@cache
def listing_in(revision: str) -> Listing:
    return Listing(partial(_describe, revision=revision))


def _describe(tool: Tool, revision: str) -> dict[str, Any]:
    entry = {**tool.mcp_fields, "name": tool.name, "description": tool.full_description}
    # The effect in force, which an operator may have corrected, and not what the upstream claimed.
    hints = {"readOnlyHint": tool.effect is Effect.READ, "idempotentHint": tool.effect.repeatable}
    if DESTRUCTIVE in tool.labels or tool.effect is Effect.IRREVERSIBLE:
        hints["destructiveHint"] = True
    elif isinstance(tool.route, McpRoute) and tool.effect is not Effect.READ:
        hints["destructiveHint"] = False  # Clients take an absent hint as true.
    entry["annotations"] = {**entry.get("annotations", {}), **hints}
    entry["outputSchema"] = _output_schema(tool, revision)
    entry = {key: value for key, value in entry.items() if not _too_deep(value)} | {"inputSchema": _input_schema(tool)}
    listed = serialize_server_result("tools/list", revision, EMPTY_LIST | {"tools": [entry]})
    return dict(listed["tools"][0])


def _input_schema(tool: Tool) -> dict[str, Any]:
    schema = tool.published_schema
    if _too_deep(schema):
        schema = {key: value for key, value in inline(tool.schema).schema.items() if not _too_deep(value)}
    if "properties" not in schema:
        return schema
    # The TypeScript SDK takes only objects here.
    properties = {
        name: {} if each is True else NEVER if each is False else each for name, each in schema["properties"].items()
    }
    return schema | {"properties": properties}


def _output_schema(tool: Tool, revision: str) -> dict[str, Any] | None:
    if tool.fallback or tool.settings.inline_limit:
        return None  # Clients would reject a preview, or another tool's answer.
    written = tool.output_schema and tool.output_schema.document
    # Of an HTTP tool's results, only an object is sent as `structuredContent`.
    if isinstance(written, dict) and (view := output_view(written)).get("type") == "object":
        return view
    if (imported := tool.mcp_fields.get("outputSchema")) is None:
        return None
    try:
        view = output_view(imported)
    except (SchemaError, RecursionError) as error:
        log.warning("%s is listed without its output schema. %s", tool.name, error)
        return None
    # Before 2026-07-28 a structured result could only be an object.
    return view if view.get("type") == "object" or revision in MODERN_PROTOCOL_VERSIONS else None


def _too_deep(value: Any) -> bool:
    return isinstance(value, dict | list) and deeper_than(value, _MAX_DEPTH)
