"""The JSON that the routes answer with, as types for the OpenAPI document.

Errors and records are derived from the structs that hold them. The rest are made as plain dicts, and a test holds real
answers to these types.
"""

from types import GenericAlias
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from callgate_gateway.analysis.review.approval_history import History, MadeCall
from callgate_gateway.analysis.review.origins import Trace
from callgate_gateway.api.approval_review import ApprovalWarning
from callgate_gateway.api.stored_tokens import RevokedToken, StoredToken
from callgate_gateway.audit import records
from callgate_gateway.core import errors
from callgate_gateway.core.diffs import Difference
from callgate_gateway.core.origin import Origin
from callgate_gateway.core.run import Status
from callgate_gateway.runs import approval_states, approvals, journal, plans
from callgate_gateway.runs.halts import Halt
from callgate_registry.definition import Effect
from callgate_registry.exports import FORMATS


def _shown(name: str, struct: type[msgspec.Struct], *hidden: str, sparse: bool = False, **changed: Any) -> Any:
    """A struct as its `to_json` gives it. `sparse` is for one that leaves out its nulls."""
    fields = {
        field.name: NotRequired[field.type] if sparse and field.default is None else field.type
        for field in msgspec.structs.fields(struct)
        if field.name not in hidden
    }
    return _object(name, **fields | changed)


def _object(name: str, /, **fields: Any) -> Any:
    return TypedDict(name, fields)  # type: ignore[operator]


def _list_of(item: Any) -> Any:
    return list[item]


_ERROR = _shown("Error", errors.Error, sparse=True)
APPROVAL = _shown(
    "Approval",
    approvals.Approval,
    *approvals.NOT_SHOWN,
    requested=str,
    expires=str,
    origins=NotRequired[list[Origin]],
    warnings=list[ApprovalWarning],
    state=NotRequired[str],
    caller_waits_until=NotRequired[str | None],
)
_LINKS = {"replay_of": NotRequired[str], "answered_by": NotRequired[str]}
_HTTP = {"status": NotRequired[int], "headers": NotRequired[dict[str, str]]}

SUCCESS = _object(
    "Success", success=Literal[True], result=Any, notes=list[str], call_id=str, run_id=str, **_LINKS, **_HTTP
)
FAILURE = _object(
    "Failure",
    success=Literal[False],
    error=_ERROR,
    notes=NotRequired[list[str]],
    call_id=NotRequired[str | None],
    run_id=NotRequired[str | None],
    **_LINKS,
    **_HTTP,
)

_TOOL = _object(
    "Tool",
    name=str,
    description=str,
    effect=Effect,
    input_schema=dict[str, Any],
    examples=list[dict[str, Any]],
    output_schema=NotRequired[dict[str, Any]],
)
TOOLS = _object("Tools", tools=_list_of(_TOOL))
TOOLS_QUERY = {
    "format": Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(FORMATS)})],
    "q": Annotated[str, msgspec.Meta(description="Only tools that match these words, best first.")],
    "limit": Annotated[int, msgspec.Meta(ge=1, le=999_999_999)],
}
PROVIDER_TOOLS = _object("ProviderTools", tools=list[dict[str, Any]])

_LIMIT = _object(
    "Limit",
    limit=str,
    measure=str,
    max=float,
    left=NotRequired[float],
    by=NotRequired[str],
    per=NotRequired[str],
    window=NotRequired[float],
    **dict.fromkeys(("tools", "effects", "upstreams"), NotRequired[list[str]]),
)
RUN = _object(
    "Run",
    id=str,
    status=Status,
    paused=str | None,
    goal=str | None,
    constraints=list[str],
    plan=_shown("Plan", plans.Summary, "user", next_step=str) | None,
    parent=str | None,
    stopped_by=_object("Ancestor", id=str, status=Status) | None,
    tools=list[list[str]] | None,
    facts=dict[str, Any],
    checkpoint=dict[str, Any] | None,
    recent_steps=_list_of(_shown("Step", journal.RecentStep, "user", time=str, undone=NotRequired[bool])),
    earlier_steps=str | None,
    open_calls=_list_of(_object("OpenCall", call_id=str, tool=str, time=str)),
    approvals=_list_of(
        _shown("ApprovalState", approval_states.ApprovalState, "user", "decided_by", expires=str, next_step=str)
    ),
    unknown_outcomes=_list_of(
        _shown("Doubt", journal.PendingWrite, "running_until", "user", time=str, still_running=bool)
    ),
    usage=dict[str, float],
    budget_left=dict[str, float],
    limits=_list_of(_LIMIT),
)

CALLS = _object(
    "Calls",
    calls=_list_of(_shown("CallRecord", records.CallRecord, "kind")),
    next_cursor=str | None,
    total=int | None,
    cut=int,
    pruned_before=str | None,
)
TRACE = Trace
APPROVALS = _object("Approvals", approvals=_list_of(APPROVAL), total=int, next_cursor=str | None)
APPROVAL_IN_FULL = _object(
    "ApprovalInFull", approval=APPROVAL | None, history=History | None, same_calls=list[MadeCall] | None
)
_WAITER = _object(
    "WaitingCall", call_id=str | None, **dict.fromkeys(("agent", "run_id", "tool", "waits_for", "since", "until"), str)
)
WAITING = _object("WaitingCalls", waiting=_list_of(_WAITER), total=int)
_EVENT = _shown("Event", records.EventRecord, "kind", summary=str)
EVENTS = _object("Events", events=_list_of(_EVENT), next_cursor=str | None)
HALTS = _object("Halts", halts=list[Halt])
RESUMED = _object("Resumed", agent=str, run_id=str, renewed=bool, warning=NotRequired[str])
CLEARED = _object("Cleared", agent=str, run_id=str)
TOKENS = _object("StoredTokens", tokens=list[StoredToken])
REVOKED = _object("RevokedTokens", revoked=list[RevokedToken])
OWNERS = _object("Owners", agents=list[str])

_CHANGE = {"tool": str, "upstream": str, "change": Literal["new", "changed"], "digest": str, "diff": list[str]}
_WHOLE = {"pinned": NotRequired[dict[str, Any] | None], "offered": NotRequired[dict[str, Any]]}
_REVIEW = _object("ToolReview", **_CHANGE, **_WHOLE, differences=list[Difference])
_UNCHECKED = _object("UncheckedUpstream", upstream=str, problem=str, pinned=list[str])
CHANGES = _object("ToolChanges", changes=_list_of(_REVIEW), unchecked=_list_of(_UNCHECKED))
ACCEPTED = _object("Accepted", accepted=_list_of(_object("ToolChange", **_CHANGE)))


STATUS = _object(
    "GatewayStatus",
    version=str,
    unavailable=list[str],
    audit_database=str | None,
    rejected_edit=list[str],
    warnings=list[str],
    upstreams=GenericAlias(dict, (str, _object("Upstream", state=str, problem=str | None))),
    circuits=dict[str, str],
    held_back=int,
)
_REPLICA = _object(
    "Replica",
    id=str,
    host=str,
    pid=int,
    version=str,
    reported=str,
    calls_in_flight=int,
    problems=list[str],
    upstreams_down=dict[str, str | None],
    circuits=dict[str, str],
    silent=bool,
)
REPLICAS = _object("Replicas", replicas=_list_of(_REPLICA))
HEALTH = _object("Health", status=Literal["alive"])
READINESS = _object(
    "Readiness",
    status=Literal["ready", "degraded", "unavailable"],
    problems=list[str],
    upstreams=dict[str, str],
    files=str,
    audit_database=NotRequired[str],
)
RESOURCE = _object(
    "ProtectedResource",
    resource=str,
    authorization_servers=list[str],
    bearer_methods_supported=list[str],
    scopes_supported=NotRequired[list[str]],
)
