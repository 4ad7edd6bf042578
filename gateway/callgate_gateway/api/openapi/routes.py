"""What each route takes and gives."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from callgate_gateway.api import admin, runs
from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.requests import MAX_ID_CHARS
from callgate_gateway.guards.halts import Halt
from callgate_registry.exports import FORMATS


@dataclass(frozen=True)
class Operation:
    route: str
    id: str
    key: str | None  # "agent", or the least role of an operator.
    summary: str
    answers: tuple[Any, ...] | str | None = None  # Types of JSON, or a media type. None is another protocol's answer.
    body: Any = None
    query: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, Any] = field(default_factory=dict)


_Id = Annotated[str, msgspec.Meta(max_length=MAX_ID_CHARS)]
_RUN_HEADER = {"X-Run-Id": Annotated[_Id, msgspec.Meta(description="The task that this belongs to.")]}
_CALL_HEADERS = _RUN_HEADER | {
    "Idempotency-Key": Annotated[_Id, msgspec.Meta(description="A repeat with this key gets the first answer.")],
    "traceparent": str,
}
_LISTING = {
    "format": Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(FORMATS)})],
    "q": Annotated[str, msgspec.Meta(description="Only tools that match these words, best first.")],
    "limit": Annotated[int, msgspec.Meta(ge=1, le=999_999_999)],
}
_CALL_FILTERS = {each.name: each.type for each in msgspec.structs.fields(admin.CallQuery)}
_WELL_KNOWN = "GET /.well-known/oauth-protected-resource"
_RUN, _APPROVAL, _RESOURCE = (shapes.RUN,), (shapes.APPROVAL,), (shapes.RESOURCE,)

# fmt: off
OPERATIONS = [
    Operation("POST /v1/tools/{name}", "call_tool", "agent", "Call a tool. The body is its arguments.",
              (shapes.SUCCESS,), dict, headers=_CALL_HEADERS),
    Operation("GET /v1/tools", "list_tools", "agent", "The tools that this agent may call.",
              (shapes.TOOLS, shapes.PROVIDER_TOOLS), query=_LISTING, headers=_RUN_HEADER),
    Operation("POST /v1/runs", "open_run", "agent", "Open a run.", _RUN, runs.Opening),
    Operation("GET /v1/runs/{id}", "get_run", "agent", "A run's state.", _RUN),
    Operation("PATCH /v1/runs/{id}", "set_run_status", "agent", "Set a run's status.", _RUN, runs.StatusChange),
    Operation("POST /v1/runs/{id}/usage", "report_usage", "agent", "Add to a run's tokens and cost.", _RUN, runs.Usage),
    Operation("POST /mcp", "mcp", "agent", "The same tools over MCP Streamable HTTP.",
              body=dict, headers=_CALL_HEADERS),
    Operation("POST /runs/{id}/mcp", "mcp_in_run", "agent", "MCP, with the run's id in the URL.",
              body=dict, headers=_CALL_HEADERS),
    *(
        Operation(f"{method} /proxy/{{upstream}}/{{path}}", f"proxy_{method.lower()}", "agent",
                  "Call a tool by its upstream's own method and path, which may hold slashes.", headers=_CALL_HEADERS)
        for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
    ),
    Operation("GET /admin/status", "get_status", "auditor", "The state of this process.", (shapes.STATUS,)),
    Operation("GET /admin/calls", "list_calls", "auditor", "A page of the audit log, newest first.",
              (shapes.CALLS,), query=_CALL_FILTERS),
    Operation("GET /admin/approvals", "list_approvals", "auditor", "Calls that wait for a person.",
              (shapes.APPROVALS,), query={"status": Literal["pending", "all"]}),
    Operation("POST /admin/approvals/{id}/approve", "approve", "approver", "Let the agent make that call, once.",
              _APPROVAL, admin.Verdict),
    Operation("POST /admin/approvals/{id}/reject", "reject", "approver", "Refuse it, or take back an unused approval.",
              _APPROVAL, admin.Verdict),
    Operation("GET /admin/halts", "list_halts", "auditor", "The halts in force.", (shapes.HALTS,)),
    Operation("POST /admin/halts", "halt", "admin", "Halt calls. Each scope but all needs a name; run needs agent too.",
              (Halt,), admin.NewHalt),
    Operation("DELETE /admin/halts/{id}", "lift_halt", "admin", "Lift a halt.", (Halt,)),
    Operation("POST /admin/runs/resume", "resume_run", "admin", "Lift a run's pause; renew restarts its budget.",
              (shapes.RESUMED,), admin.Resumption),
    Operation("POST /admin/runs/clear", "clear_run", "approver", "Let a run repeat its writes of unknown outcome.",
              (shapes.CLEARED,), admin.AgentRun),
    Operation("GET /admin/runs/owners", "list_run_owners", "auditor", "The agents that have used a run id.",
              (shapes.OWNERS,), query={"run": str}),
    Operation("GET /admin/tools/changes", "list_tool_changes", "auditor", "MCP definitions that are held back.",
              (shapes.CHANGES,)),
    Operation("POST /admin/tools/accept", "accept_tools", "admin", "Accept tools, upstreams or digests, or else all.",
              (shapes.ACCEPTED,), admin.Acceptance),
    Operation("GET /metrics", "get_metrics", "auditor", "Prometheus metrics.", "text/plain"),
    Operation("GET /healthz", "get_health", None, "Whether the process is alive.", (shapes.HEALTH,)),
    Operation("GET /readyz", "get_readiness", None, "Whether it can serve calls.", (shapes.READINESS,)),
    Operation("GET /openapi.json", "get_openapi", None, "This document.", (dict,)),
    Operation(_WELL_KNOWN, "get_resource", None, "Where to get a token, if jwt is set (RFC 9728).", _RESOURCE),
    Operation(f"{_WELL_KNOWN}/mcp", "get_mcp_resource", None, "The same, for /mcp.", _RESOURCE),
]
# fmt: on
