"""The harness's API: /v1/runs."""

import os
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Annotated, Any, get_args

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from callgate_gateway.api import requests
from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.responses import error_response, json_response, turn_away
from callgate_gateway.api.routing import ApiRoute
from callgate_gateway.core.call import IMPLICIT_RUN, Agent
from callgate_gateway.core.errors import Code, Refused, Unavailable, shorten, unavailable
from callgate_gateway.core.run import ENDED, Budget, Status
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.pipeline.users import user_of
from callgate_gateway.policy.files import MAX_AMOUNT
from callgate_gateway.runs import store
from callgate_gateway.runs.record import Count, Quantity
from callgate_registry.models import parse_duration
from callgate_registry.plan_schema import PLAN

Handler = Callable[..., Awaitable[str]]  # Takes the request, its agent and any body. Gives the run to describe.
_Glob = Annotated[str, msgspec.Meta(max_length=100)]
_STATUSES: dict[str, Status] = {status: status for status in get_args(Status)}


class NewBudget(msgspec.Struct, forbid_unknown_fields=True):
    calls: Count | None = None
    duration: Quantity | str | None = None
    tokens: Count | None = None
    cost: Quantity | None = None

    def __post_init__(self) -> None:
        if isinstance(self.duration, str):
            self.duration = parse_duration(self.duration)
            if self.duration > MAX_AMOUNT:
                raise ValueError(f"The duration is over {MAX_AMOUNT} seconds")


class Opening(msgspec.Struct, forbid_unknown_fields=True):
    id: str | None = None
    goal: Annotated[str, msgspec.Meta(max_length=10_000)] | None = None
    tools: Annotated[list[_Glob], msgspec.Meta(max_length=500)] | None = None
    parent: str | None = None
    budget: NewBudget | None = None
    constraints: Annotated[list[str], msgspec.Meta(max_length=100)] | str | None = None
    # Checked as `gate_plan` checks a model's.
    plan: Annotated[Any, msgspec.Meta(extra_json_schema={"anyOf": [PLAN, {"type": "null"}]})] = None

    def __post_init__(self) -> None:
        if self.id and self.id != self.id.strip():
            raise ValueError("The id starts or ends with a space, which X-Run-Id drops, so calls would miss this run")


class StatusChange(msgspec.Struct, forbid_unknown_fields=True):
    # Checked by the endpoint, whose message lists the choices.
    status: Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(_STATUSES)})]


class Usage(msgspec.Struct, forbid_unknown_fields=True):
    tokens: Count = 0
    cost: Quantity = 0
    note: Annotated[str, msgspec.Meta(max_length=2000)] | None = None


class StepEnd(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    output: Any = None


class RunsApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.routes = [
            self._route("POST /v1/runs", self.open_run, Opening),
            self._route("POST /v1/runs/{id:anything}/usage", self.report_usage, Usage),
            self._route("POST /v1/runs/{id:anything}/finish_step", self.finish_step, StepEnd),
            self._route("GET /v1/runs/{id:anything}", self.get_run),
            self._route("PATCH /v1/runs/{id:anything}", self.set_run_status, StatusChange),
        ]

    def _route(self, route: str, handler: Handler, body: Any = None) -> ApiRoute:
        @wraps(handler)
        async def endpoint(request: Request) -> Response:
            gateway = self._gateway
            agent = await requests.identify(request, gateway)
            if not isinstance(agent, Agent):
                return await turn_away(request, gateway, "runs")
            try:
                form = [await requests.read_form(request, body)] if body else []
                run_id = await handler(request, agent, *form)
                snapshot = gateway.snapshots.snapshot
                limits, user = snapshot.limits_on(agent), user_of(snapshot, agent)
                return json_response(await gateway.runs.status(agent.name, run_id, limits, user, agent))
            except Refused as refusal:
                return error_response(refusal.error)
            except Unavailable:
                return error_response(unavailable("the gateway cannot reach its store"))

        return ApiRoute(route, endpoint, "agent", shapes.RUN, body=body)

    async def open_run(self, _: Request, agent: Agent, form: Opening) -> str:
        """Open a run."""
        run_id = f"run_{os.urandom(8).hex()}" if form.id is None else requests.read_id("run id", form.id)
        parent = None if form.parent is None else requests.read_id("parent's id", form.parent)
        budget = Budget(**msgspec.structs.asdict(form.budget)) if form.budget else None
        given = [form.constraints] if isinstance(form.constraints, str) else form.constraints or []
        constraints = [text for each in given if (text := each.strip())]
        gateway, opening = self._gateway, store.Opening(run_id, form.goal, constraints, form.tools, parent, budget)
        if form.plan is None:
            await gateway.runs.open(agent.name, opening, gateway.snapshots.snapshot.limits_on(agent))
        else:
            await (await self._gateway.planning(agent, run_id)).set_plan(opening, form.plan)
        if form.goal or parent or constraints:
            opened = {"agent": agent.name, "run_id": run_id, "goal": form.goal, "parent": parent}
            await gateway.events.record("run_opened", None, opened | {"constraints": constraints or None})
        return run_id

    async def finish_step(self, request: Request, agent: Agent, form: StepEnd) -> str:
        """Check a step of the run's plan, and open those that needed it."""
        run_id = await self.get_run(request, agent)
        await (await self._gateway.planning(agent, run_id)).finish_step(form.id, form.output)
        return run_id

    async def get_run(self, request: Request, _: Agent) -> str:
        """A run's state."""
        return requests.read_id("run id", request.path_params["id"])

    async def set_run_status(self, request: Request, agent: Agent, form: StatusChange) -> str:
        """Set a run's status."""
        run_id, asked = await self.get_run(request, agent), form.status
        if (status := _STATUSES.get(asked)) is None:
            raise requests.malformed(f'"{shorten(asked)}" is not a status.', f"Use one of: {', '.join(_STATUSES)}.")
        if await self._set_status(agent, run_id, status) and status in ENDED:
            await self._gateway.events.record(
                "run_ended", None, {"agent": agent.name, "run_id": run_id, "status": status}
            )
        return run_id

    async def _set_status(self, agent: Agent, run_id: str, status: Status) -> bool:
        gateway = self._gateway
        try:
            return await gateway.runs.set_status(agent.name, run_id, status)
        except Refused as refusal:
            # The store never hears of a run whose calls were all refused before they reached it.
            if refusal.error.code != Code.NOT_FOUND or run_id == IMPLICIT_RUN or status not in ENDED:
                raise
            if agent.name not in await gateway.read_audit(lambda log: log.owners(run_id)):
                raise
        opening = store.Opening(run_id, None, [], None, None, None)
        await gateway.runs.open(agent.name, opening, gateway.snapshots.snapshot.limits_on(agent))
        return await gateway.runs.set_status(agent.name, run_id, status)

    async def report_usage(self, request: Request, agent: Agent, usage: Usage) -> str:
        """Add to a run's tokens and cost."""
        run_id = await self.get_run(request, agent)
        applying = self._gateway.snapshots.snapshot.limits_on(agent)
        amounts = {"tokens": usage.tokens, "cost": usage.cost}
        await self._gateway.runs.report_usage(agent, run_id, applying, amounts)
        if usage.note:
            noted = {"agent": agent.name, "run_id": run_id, "note": usage.note, **amounts}
            await self._gateway.events.record("run_note", None, noted)
        return run_id
