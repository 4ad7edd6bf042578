"""The operators' routes that review runs."""

from typing import Annotated, Any

import msgspec
from starlette.requests import Request

from callgate_gateway.analysis.review.runs import STATUSES, check_filter, recent_runs
from callgate_gateway.api.operations import Operations
from callgate_gateway.api.requests import malformed
from callgate_gateway.audit.causes import CAUSE_NAMES
from callgate_gateway.audit.run_index import RunFilter
from callgate_gateway.pipeline.gateway import Gateway

_Text = Annotated[str, msgspec.Meta(max_length=2000)]


class RunQuery(msgspec.Struct, forbid_unknown_fields=True):
    agent: _Text | None = None
    run: Annotated[_Text, msgspec.Meta(description="A run's whole id.")] | None = None
    id: Annotated[_Text, msgspec.Meta(description="Part of a run's id, in any letter case.")] | None = None
    status: Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(STATUSES)})] | None = None
    cause: Annotated[str, msgspec.Meta(extra_json_schema={"enum": list(CAUSE_NAMES)})] | None = None
    parent: _Text | None = None
    cursor: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{1,64}$")] | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 20


RUN_FILTERS = {each.name: each.type for each in msgspec.structs.fields(RunQuery)}


class RunReviewApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def list_runs(self, request: Request, _: Operations) -> Any:
        """A page of runs with their diagnoses, newest first."""
        try:
            query = msgspec.convert(dict(request.query_params), RunQuery, strict=False)
            where = check_filter(
                RunFilter(query.agent, query.id, query.status, query.cause, query.parent, None, query.cursor, query.run)
            )
        except ValueError as error:
            raise malformed(str(error), "Correct the query and send it again.") from None
        return await self._gateway.read_audit(lambda log: recent_runs(log, where, query.limit))
