"""Tools from an MCP server's listing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import msgspec

from callgate_registry.definition import Effect
from callgate_registry.routes import McpRoute
from callgate_registry.schemas import Schema, SchemaError
from callgate_registry.tool import DESTRUCTIVE, Tool

_NOT_PASSED_ON = ("name", "description", "inputSchema", "execution")  # The gateway has tasks of its own.


@dataclass
class Imported:
    """An upstream's tools under their own names, and the reason for each that was set aside."""

    tools: list[Tool] = field(default_factory=list)
    set_aside: dict[str, str] = field(default_factory=dict)
    paths: list[str] = field(default_factory=list)  # All that an HTTP service has, whether they became tools or not.


@dataclass(frozen=True, eq=False)
class McpTool(Tool):
    presumed_destructive: bool = False  # Only because its server does not say.
    pinned: bytes | None = None  # The digest of its definition, if no other may be run.
    offers_tasks: bool = False  # Its server does, which shows that it may be slow.


def task_support(entry: dict[str, Any]) -> object:
    execution = entry.get("execution")
    return execution.get("taskSupport") if isinstance(execution, dict) else None


def canonical(entry: dict[str, Any]) -> bytes:
    # Servers stamp _meta with things that change by themselves. Agents are shown the pinned one.
    return msgspec.json.encode({key: value for key, value in entry.items() if key != "_meta"}, order="sorted")


def definition_digest(entry: dict[str, Any]) -> bytes:
    return sha256(canonical(entry)).digest()


def import_mcp(
    upstream: str, listing: Iterable[dict[str, Any]], *, trust_hints: bool = True, pinned: bool = False
) -> Imported:
    imported = Imported()
    by_name: dict[str, dict[str, Any]] = {}
    for entry in listing:
        by_name.setdefault(entry["name"], entry)
    for name, entry in by_name.items():
        try:
            imported.tools.append(_tool(upstream, entry, trust_hints, definition_digest(entry) if pinned else None))
        except SchemaError as error:
            imported.set_aside[name] = f"its input schema is invalid: {error.faults[0][1]}"
    return imported


def _tool(upstream: str, entry: dict[str, Any], trust_hints: bool, pinned: bytes | None) -> McpTool:
    # This hint only restricts, so distrusting a server must not lift it.
    open_world = (entry.get("annotations") or {}).get("openWorldHint") is True
    if not trust_hints:
        entry = {**entry, "annotations": {"destructiveHint": True}}
    hints = entry.get("annotations") or {}
    read_only = hints.get("readOnlyHint") is True
    presumed_destructive = not read_only and hints.get("destructiveHint") is None
    return McpTool(
        name=entry["name"],
        upstream=upstream,
        route=McpRoute(entry["name"]),
        effect=Effect.READ if read_only else Effect.IDEMPOTENT if hints.get("idempotentHint") is True else Effect.WRITE,
        schema=Schema.imported(entry.get("inputSchema") or {"type": "object"}),
        description=entry.get("description") or "",
        labels=frozenset([DESTRUCTIVE] if presumed_destructive or hints.get("destructiveHint") else []),
        mcp_fields={key: value for key, value in entry.items() if key not in _NOT_PASSED_ON and value is not None},
        untrusted=open_world,
        open_world=open_world,
        presumed_destructive=presumed_destructive,
        pinned=pinned,
        offers_tasks=task_support(entry) in ("optional", "required"),
    )
