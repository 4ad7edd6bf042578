"""The operators' door: /admin."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from callgate_gateway.api import requests
from callgate_gateway.api.operations import Operations
from callgate_gateway.api.responses import error_response, json_response, turn_away
from callgate_gateway.api.status import status
from callgate_gateway.audit.filters import OUTCOMES, Filter, check_outcome, parse_since
from callgate_gateway.auth.identity import Operator
from callgate_gateway.core.errors import Refused, Unavailable, shorten, unavailable
from callgate_gateway.guards.approvals import Status
from callgate_gateway.guards.halts import Scope
from callgate_gateway.pipeline.gateway import Gateway

Handler = Callable[[Request, Operations], Awaitable[Any]]
_Text = Annotated[str, msgspec.Meta(max_length=2000)]


class Acceptance(msgspec.Struct, forbid_unknown_fields=True):
    tools: list[str] | None = None


class Verdict(msgspec.Struct, forbid_unknown_fields=True):
    reason: _Text | None = None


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


class CallQuery(msgspec.Struct, forbid_unknown_fields=True):
    agent: str | None = None
    run: str | None = None
    tool: str | None = None
    outcome: Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(OUTCOMES)})] | None = None
    since: Annotated[str, msgspec.Meta(description="A duration ago, such as 30m, or an ISO time.")] | None = None
    cursor: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{1,64}$")] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 100


class AdminApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.routes = [
            self._route("GET", "/admin/status", self._status),
            self._route("GET", "/admin/calls", self._calls),
            self._route("GET", "/admin/approvals", self._approvals),
            self._route("POST", "/admin/approvals/{id}/approve", partial(self._decide, "approved")),
            self._route("POST", "/admin/approvals/{id}/reject", partial(self._decide, "rejected")),
            self._route("GET", "/admin/halts", self._halts),
            self._route("POST", "/admin/halts", self._halt),
            self._route("DELETE", "/admin/halts/{id}", self._lift),
            self._route("POST", "/admin/runs/resume", self._resume_run),
            self._route("POST", "/admin/runs/clear", self._clear_run),
            self._route("GET", "/admin/runs/owners", self._owners),
            self._route("GET", "/admin/tools/changes", self._changes),
            self._route("POST", "/admin/tools/accept", self._accept),
        ]

    def _route(self, method: str, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            operator = await requests.identify(request, self._gateway)
            if not isinstance(operator, Operator):
                return await turn_away(request, self._gateway, "admin")
            try:
                return json_response(await handler(request, Operations(self._gateway, operator)))
            except Refused as refusal:
                return error_response(refusal.error)
            except Unavailable as cause:
                return error_response(unavailable(str(cause)))

        return Route(path, endpoint, methods=[method])

    async def _status(self, _: Request, __: Operations) -> Any:
        return await status(self._gateway)

    async def _calls(self, request: Request, _: Operations) -> Any:
        try:
            query = msgspec.convert(dict(request.query_params), CallQuery, strict=False)
            since = parse_since(query.since, self._gateway.clock.now()) if query.since else None
            where = Filter(query.agent, query.run, query.tool, check_outcome(query.outcome), since, query.cursor)
        except ValueError as error:
            raise requests.malformed(
                f"{error}".removesuffix(".") + ".", "Correct the query and send it again."
            ) from None
        calls = await self._gateway.read_audit(
            lambda log: list(islice(log.calls(where, newest_first=True), query.limit + 1))
        )
        page = calls[: query.limit]
        return {
            "calls": [call.to_json() for call in page],
            "next_cursor": page[-1].call_id if calls[query.limit :] else None,
        }

    async def _approvals(self, request: Request, operations: Operations) -> Any:
        wanted = request.query_params.get("status", "pending")
        if wanted not in ("pending", "all"):
            raise requests.malformed(f'"{shorten(wanted)}" is not a status to list by.', "Use pending or all.")
        return {"approvals": [each for each in await operations.approvals() if wanted in ("all", each["status"])]}

    async def _decide(self, verdict: Status, request: Request, operations: Operations) -> Any:
        reason = (await requests.read_form(request, Verdict)).reason
        return (await operations.decide(request.path_params["id"], verdict, reason)).to_json()

    async def _halts(self, _: Request, __: Operations) -> Any:
        await self._gateway.halts.refresh()
        return {"halts": self._gateway.halts.active}

    async def _halt(self, request: Request, operations: Operations) -> Any:
        form = await requests.read_form(request, NewHalt)
        return await operations.halt(form.scope, form.name, form.agent, form.reason)

    async def _lift(self, request: Request, operations: Operations) -> Any:
        return await operations.lift(request.path_params["id"])

    async def _resume_run(self, request: Request, operations: Operations) -> Any:
        form = await requests.read_form(request, Resumption)
        return await operations.resume_run(form.agent, form.run, renew=form.renew)

    async def _clear_run(self, request: Request, operations: Operations) -> Any:
        form = await requests.read_form(request, AgentRun)
        return await operations.clear_run(form.agent, form.run)

    async def _owners(self, request: Request, _: Operations) -> Any:
        return {"agents": await self._gateway.read_audit(lambda log: log.owners(request.query_params.get("run", "")))}

    async def _changes(self, _: Request, operations: Operations) -> Any:
        await self._gateway.snapshots.first_listings()
        return {"changes": operations.held_back()}

    async def _accept(self, request: Request, operations: Operations) -> Any:
        return {"accepted": await operations.accept_tools((await requests.read_form(request, Acceptance)).tools)}
