"""Showing the console's page for a held call, in a client that can open links.

The link grants nothing, and neither does the client's answer: whoever opens it must sign in as an approver.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from callgate_gateway.core.call import Ask, Call, Unanswered
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.pipeline.approval_wait import seconds_to_wait
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.upstreams.mcp.capabilities import declares

_METHOD = "elicitation/create"


class ApprovalLink:
    def __init__(self, gateway: Gateway, call: Call) -> None:
        self._gateway = gateway
        self._call = call
        self._asking = BackgroundTasks()
        self.input_requests: dict[str, Any] = {}

    @classmethod
    def if_wanted(cls, gateway: Gateway, call: Call, capabilities: Mapping[str, Any]) -> "ApprovalLink | None":
        may_wait = seconds_to_wait(call, gateway.snapshots.snapshot.deployment.settings.approvals)
        return cls(gateway, call) if may_wait and declares(capabilities, "elicitation", "url") else None

    def put_in_answer(self, approval_id: str) -> bool:
        """A modern client can be asked only by ending its request. Its retry is what waits, on any replica."""
        self.input_requests = {"approval": {"method": _METHOD, "params": self._params(approval_id)}}
        return False

    def put_on_stream(self, ask: Ask, approval_id: str) -> bool:
        """A legacy client is asked while its call waits."""
        self._asking.spawn(self._ask(ask, approval_id))
        return True

    async def withdraw(self) -> None:
        await self._asking.close()

    async def _ask(self, ask: Ask, approval_id: str) -> None:
        with suppress(Unanswered):
            await ask(_METHOD, {**self._params(approval_id), "elicitationId": approval_id})

    def _params(self, approval_id: str) -> dict[str, str]:
        message = f"{shorten(self._call.tool_name)} needs a person's approval. An approver can decide at this link."
        return {"mode": "url", "url": self._gateway.inbox.link_to(approval_id), "message": message}
