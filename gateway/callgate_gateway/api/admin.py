"""The operators' API: /admin."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from callgate_gateway.analysis.review import event_words
from callgate_gateway.analysis.review.origins import trace
from callgate_gateway.analysis.review.runs import RunPage
from callgate_gateway.api import requests
from callgate_gateway.api.admin_runs import RUN_FILTERS, RunReviewApi
from callgate_gateway.api.approval_origins import origins_of
from callgate_gateway.api.approval_review import InboxFilter, Rejections, history_of, past_of, standing_of
from callgate_gateway.api.monitoring import status
from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.operations import Operations
from callgate_gateway.api.replicas import fleet
from callgate_gateway.api.responses import error_response, json_response, turn_away
from callgate_gateway.api.routing import ApiRoute
from callgate_gateway.audit.event_search import EventQuery, EventSearch
from callgate_gateway.audit.filters import EFFECT_GROUPS, EFFECTS, OUTCOME_GROUPS, OUTCOMES, read_filter
from callgate_gateway.audit.search import search
from callgate_gateway.audit.summary import Summary, read_period, read_summary
from callgate_gateway.auth.identity import Operator
from callgate_gateway.config.jwt import Role
from callgate_gateway.core.errors import Refused, Unavailable, not_found, shorten, unavailable
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs.approvals import Approval, Status, unknown
from callgate_gateway.runs.halts import HaltAnswer, Scope
from callgate_gateway.runs.undo_report import Report, RollbackRequest

Handler = Callable[..., Awaitable[Any]]  # Takes the request, what its operator can do, and any body.
_MAX_WAITERS_LISTED = 1000
_CHANGE_QUERY = {"name": str, "whole": bool}
_Text = Annotated[str, msgspec.Meta(max_length=2000)]
_EVENT_FILTERS = {each.name: each.type for each in msgspec.structs.fields(EventQuery)}


class Acceptance(msgspec.Struct, forbid_unknown_fields=True):
    tools: list[str] | None = None


class ApprovalQuery(InboxFilter, forbid_unknown_fields=True):
    status: Literal["pending", "all"] = "pending"
    cursor: str = ""
    limit: Annotated[int, msgspec.Meta(ge=1)] | None = None


class ManyRejections(msgspec.Struct, forbid_unknown_fields=True):
    ids: Annotated[list[_Text], msgspec.Meta(max_length=10_000)]
    reason: str | None = None


class ApprovalDecision(msgspec.Struct, forbid_unknown_fields=True):
    reason: str | None = None
    shown: _Text | None = None  # The request's `state` as it was read.


ApprovalDecision.__name__ = "Verdict"  # Its name in /openapi.json, and so in generated clients.


class NewHalt(msgspec.Struct, forbid_unknown_fields=True):
    scope: Scope
    name: _Text | None = None
    agent: _Text | None = None
    reason: _Text | None = None


class AgentRun(msgspec.Struct, forbid_unknown_fields=True):
    agent: _Text
    run: _Text


class Resumption(AgentRun):
    renew: bool = False


class RunRollback(RollbackRequest, kw_only=True):
    agent: _Text
    run: _Text


class Revocation(msgspec.Struct, forbid_unknown_fields=True):
    upstream: _Text | None = None
    user: _Text | None = None


class CallQuery(msgspec.Struct, forbid_unknown_fields=True):
    agent: str | None = None
    run: str | None = None
    tool: str | None = None
    outcome: Annotated[str, msgspec.Meta(extra_json_schema={"enum": [*OUTCOMES, *OUTCOME_GROUPS]})] | None = None
    since: Annotated[str, msgspec.Meta(description="A duration ago, such as 30m, or an ISO time.")] | None = None
    until: Annotated[str, msgspec.Meta(description="As since. A call at this very time is left out.")] | None = None
    effect: Annotated[str, msgspec.Meta(extra_json_schema={"enum": [*EFFECTS, *EFFECT_GROUPS]})] | None = None
    rule: str | None = None
    retried: bool = False
    search: Annotated[str, msgspec.Meta(description="Literal text in arguments or results, in any case.")] | None = None
    cursor: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{1,64}$")] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100


class SummaryQuery(msgspec.Struct, forbid_unknown_fields=True):
    since: Annotated[str, msgspec.Meta(description="A duration ago or an ISO time; 24h by default.")] | None = None
    until: Annotated[str, msgspec.Meta(description="As since, and exclusive; now by default.")] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000, description="How many tools to list.")] = 100


class AdminApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        route, call_filters = self._route, {each.name: each.type for each in msgspec.structs.fields(CallQuery)}
        inbox_filters = {each.name: each.type for each in msgspec.structs.fields(ApprovalQuery)}
        summary_query = {each.name: each.type for each in msgspec.structs.fields(SummaryQuery)}
        self.routes = [
            route("GET /status", self.get_status, "auditor", shapes.STATUS),
            route("GET /replicas", self.list_replicas, "auditor", shapes.REPLICAS),
            route("GET /calls", self.list_calls, "auditor", shapes.CALLS, query=call_filters),
            route("GET /summary", self.get_summary, "auditor", Summary, query=summary_query),
            route("GET /calls/{id}/origins", self.trace_call, "auditor", shapes.TRACE),
            route("GET /approvals", self.list_approvals, "auditor", shapes.APPROVALS, query=inbox_filters),
            route("GET /approvals/{id}", self.get_approval, "auditor", shapes.APPROVAL_IN_FULL),
            route("POST /approvals/reject", self.reject_many, "approver", Rejections, ManyRejections),
            route("POST /approvals/{id}/approve", self.approve, "approver", shapes.APPROVAL, ApprovalDecision),
            route("POST /approvals/{id}/reject", self.reject, "approver", shapes.APPROVAL, ApprovalDecision),
            route("GET /waiting", self.list_waiting, "auditor", shapes.WAITING, query={"agent": str}),
            route("GET /events", self.list_events, "auditor", shapes.EVENTS, query=_EVENT_FILTERS),
            route("GET /halts", self.list_halts, "auditor", shapes.HALTS),
            route("POST /halts", self.halt, "admin", HaltAnswer, NewHalt),
            route("DELETE /halts/{id}", self.lift_halt, "admin", HaltAnswer),
            route("GET /runs", RunReviewApi(gateway).list_runs, "auditor", RunPage, query=RUN_FILTERS),
            route("POST /runs/resume", self.resume_run, "admin", shapes.RESUMED, Resumption),
            route("POST /runs/clear", self.clear_run, "approver", shapes.CLEARED, AgentRun),
            route("POST /runs/rollback", self.rollback_run, "admin", Report, RunRollback),
            route("GET /runs/owners", self.list_run_owners, "auditor", shapes.OWNERS, query={"run": str}),
            route("GET /tools/changes", self.list_tool_changes, "auditor", shapes.CHANGES, query=_CHANGE_QUERY),
            route("POST /tools/accept", self.accept_tools, "admin", shapes.ACCEPTED, Acceptance),
            route("GET /tokens", self.list_tokens, "auditor", shapes.TOKENS, query={"upstream": str, "user": str}),
            route("POST /tokens/revoke", self.revoke_tokens, "admin", shapes.REVOKED, Revocation),
        ]

    def _route(self, route: str, handler: Handler, role: Role, answer: Any, body: Any = None, **more: Any) -> ApiRoute:
        @wraps(handler)
        async def endpoint(request: Request) -> Response:
            operator = await requests.identify(request, self._gateway)
            if not isinstance(operator, Operator):
                return await turn_away(request, self._gateway, "admin")
            try:
                form = [await requests.read_form(request, body)] if body else []
                return json_response(await handler(request, Operations(self._gateway, operator), *form))
            except Refused as refusal:
                return error_response(refusal.error)
            except Unavailable as cause:
                return error_response(unavailable(str(cause)))

        return ApiRoute(route.replace(" ", " /admin"), endpoint, role, answer, body=body, **more)

    async def get_status(self, _: Request, __: Operations) -> Any:
        """The state of this process."""
        return await status(self._gateway)

    async def list_replicas(self, _: Request, __: Operations) -> Any:
        """The state of every replica that shares the store, this one first."""
        return {"replicas": await fleet(self._gateway)}

    async def list_calls(self, request: Request, _: Operations) -> Any:
        """A page of the audit log, newest first.

        `total` counts all pages, and is null while the index catches up. `cut` counts the shortened records that a
        text search passed over. `pruned_before` is set if the period reaches back past a prune.
        """
        try:
            query = msgspec.convert(dict(request.query_params), CallQuery, strict=False)
            where = read_filter(request.query_params, self._gateway.clock.now(), query.cursor)
        except ValueError as error:
            raise _bad_query(error) from None
        found = await self._gateway.read_audit(lambda log: search(log, where, query.limit))
        calls = [call.to_json() for call in found.calls]
        return {"calls": calls, "next_cursor": found.older, **found.coverage()}

    async def get_summary(self, request: Request, _: Operations) -> Any:
        """A period's calls in figures, and the tools that are failing."""
        try:
            query = msgspec.convert(dict(request.query_params), SummaryQuery, strict=False)
            period = read_period(query.since, query.until, self._gateway.clock.now())
        except ValueError as error:
            raise _bad_query(error) from None
        return await self._gateway.read_audit(lambda log: read_summary(log, *period, query.limit))

    async def trace_call(self, request: Request, _: Operations) -> Any:
        """Which earlier step supplied each id in a call."""
        call_id = request.path_params["id"]
        traced = await self._gateway.read_audit(lambda log: (call := log.call(call_id)) and trace(log, call))
        if traced is None:
            raise not_found(f'The log has no call "{shorten(call_id)}". It may have been pruned.')
        return traced

    async def list_approvals(self, request: Request, operations: Operations) -> Any:
        """Calls that wait for a person, oldest first."""
        try:
            query = msgspec.convert(dict(request.query_params), ApprovalQuery, strict=False)
        except msgspec.ValidationError as error:
            raise requests.malformed(f"{error}.", "Correct the query. The status is pending or all.") from None
        inbox = self._gateway.inbox
        listed = [each for each in await inbox.open() if query.status in ("all", each.status) and query.admits(each)]
        rest = [each for each in listed if each.call_id > query.cursor]
        page = rest[: query.limit]
        return {
            "approvals": await self._shown(await inbox.in_full(page), operations),
            "total": len(listed),
            "next_cursor": page[-1].call_id if len(page) < len(rest) else None,
        }

    async def get_approval(self, request: Request, operations: Operations) -> Any:
        """A request while it is open, and its history for as long as the log has it."""
        approval_id, gateway = request.path_params["id"], self._gateway
        approval = await gateway.inbox.get(approval_id)
        if approval is None:
            if (history := await history_of(gateway, approval_id)) is None:
                raise unknown(approval_id)
            return {"approval": None, "history": history, "same_calls": None}
        history, same = await past_of(gateway, approval)
        return {"approval": (await self._shown([approval], operations))[0], "history": history, "same_calls": same}

    async def approve(self, request: Request, operations: Operations, form: ApprovalDecision) -> Any:
        """Let the agent make that call, once. Send its `state` as `shown` to get 409 if it has changed since."""
        return await self._decide(request, operations, form, "approved")

    async def reject(self, request: Request, operations: Operations, form: ApprovalDecision) -> Any:
        """Refuse it, or take back an unused approval."""
        return await self._decide(request, operations, form, "rejected")

    async def reject_many(self, _: Request, operations: Operations, form: ManyRejections) -> Any:
        """Refuse those of these requests that are still pending."""
        return await operations.reject_many(form.ids, form.reason)

    async def _decide(self, request: Request, operations: Operations, form: ApprovalDecision, status: Status) -> Any:
        approval, warnings = await operations.decide(request.path_params["id"], status, form.reason, form.shown)
        return approval.to_json() | {"warnings": warnings}

    async def _shown(self, approvals: list[Approval], operations: Operations) -> list[dict[str, Any]]:
        origins, standings = await origins_of(self._gateway, approvals), await standing_of(self._gateway, approvals)
        return [
            each.to_json() | {"arguments": operations.arguments_of(each), "origins": own} | msgspec.structs.asdict(now)
            for each, own, now in zip(approvals, origins, standings, strict=True)
        ]

    async def list_waiting(self, request: Request, _: Operations) -> Any:
        """The requests that this process holds open, oldest first."""
        agent = request.query_params.get("agent")
        waiters = [each for each in self._gateway.waiting.waiters if agent in (None, each.call.agent.name)]
        return {"waiting": [each.to_json() for each in waiters[:_MAX_WAITERS_LISTED]], "total": len(waiters)}

    async def list_events(self, request: Request, _: Operations) -> Any:
        """Who did what, and what each version of the files changed, newest first."""
        try:
            query = msgspec.convert(dict(request.query_params), EventQuery, strict=False)
            search = EventSearch(query, self._gateway.clock.now())
        except ValueError as error:
            raise requests.malformed(f"{error}".rstrip(".") + ".", "Correct the query and send it again.") from None
        return event_words.as_json(await self._gateway.read_audit(search.page))

    async def list_halts(self, _: Request, __: Operations) -> Any:
        """The halts in force."""
        await self._gateway.halts.refresh()
        return {"halts": self._gateway.halts.active}

    async def halt(self, _: Request, operations: Operations, form: NewHalt) -> Any:
        """Halt calls. Each scope but all needs a name; run needs agent too."""
        return await operations.halt(form.scope, form.name, form.agent, form.reason)

    async def lift_halt(self, request: Request, operations: Operations) -> Any:
        """Lift a halt."""
        return await operations.lift(request.path_params["id"])

    async def resume_run(self, _: Request, operations: Operations, form: Resumption) -> Any:
        """Lift a run's pause; renew restarts its budget."""
        return await operations.resume_run(form.agent, form.run, renew=form.renew)

    async def clear_run(self, _: Request, operations: Operations, form: AgentRun) -> Any:
        """Let a run repeat its writes of unknown outcome."""
        return await operations.clear_run(form.agent, form.run)

    async def rollback_run(self, _: Request, operations: Operations, form: RunRollback) -> Any:
        """Undo an agent's run, newest write first."""
        return await operations.rollback_run(form.agent, form.run, to=form.to, dry_run=form.dry_run, skip=form.skip)

    async def list_run_owners(self, request: Request, _: Operations) -> Any:
        """The agents that have used a run id."""
        return {"agents": await self._gateway.read_audit(lambda log: log.owners(request.query_params.get("run", "")))}

    async def list_tool_changes(self, request: Request, operations: Operations) -> Any:
        """Definitions that are held back. `unchecked` has the upstreams that have listed no tools yet."""
        await self._gateway.snapshots.first_listings()
        query = request.query_params
        if (whole := query.get("whole", "false")) not in ("true", "false"):
            raise requests.malformed(f'"{shorten(whole)}" is not a value for whole.', "Use true or false.")
        named = await asyncio.to_thread(operations.held_back_as, query.get("name"))
        reviews = (operations.review(change, whole=whole == "true") for change in named)
        changes = await asyncio.to_thread(list, reviews)
        return {"changes": changes, "unchecked": await operations.unchecked_upstreams()}

    async def accept_tools(self, _: Request, operations: Operations, form: Acceptance) -> Any:
        """Accept tools, upstreams or digests, or else all."""
        return {"accepted": await operations.accept_tools(form.tools)}

    async def list_tokens(self, request: Request, operations: Operations) -> Any:
        """Whose tokens are stored for upstreams."""
        query = request.query_params
        return {"tokens": await operations.stored_tokens(query.get("upstream"), query.get("user"))}

    async def revoke_tokens(self, _: Request, operations: Operations, form: Revocation) -> Any:
        """Revoke the tokens of an upstream, a user, or both."""
        return {"revoked": await operations.revoke_tokens(form.upstream, form.user)}


def _bad_query(error: ValueError) -> Refused:
    text = str(error)
    return requests.malformed(text if text.endswith((".", "?")) else f"{text}.", "Correct the query and send it again.")
