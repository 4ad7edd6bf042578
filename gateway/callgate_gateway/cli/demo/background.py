"""Two more scripted runs, played without narration, so that the console has something to find."""

import asyncio
from typing import Any

import httpx

from callgate_gateway.cli.demo.agent import expect
from callgate_gateway.cli.demo.sales import SalesService

_REFUND_RUN = "refund-order-1077"
_REFUND = {"order_id": 1077, "amount": 60}
_POLL_SECONDS = 1


class BackgroundRuns:
    def __init__(self, agent: httpx.AsyncClient, operator: httpx.AsyncClient, sales: SalesService) -> None:
        self._agent = agent
        self._operator = operator
        self._sales = sales

    async def fail_in_a_loop(self) -> None:
        run, day = "weekly-report", {"date": "2024-09-12", "region": "west"}
        await self._open(run, "Explain why sales in the west changed in the second week of September.")
        self._sales.fail("sales_report", times=2)
        await self._call(run, "sales_report", {"start": "2024-09-08", "end": "2024-09-14"})
        await self._call(run, "query_sales", day | {"region": "western"}, "invalid_arguments")
        for outcome in ("success", "success", "success", "loop_detected"):
            await self._call(run, "query_sales", day, outcome)
            await self._call(run, "sales_cache", day, outcome)
        ended = await self._agent.patch(f"/v1/runs/{run}", json={"status": "failed"})
        expect(ended.is_success, "the run could be reported as failed")

    async def ask_for_a_refund(self) -> str:
        """Returns the id of the approval that it waits for."""
        await self._open(_REFUND_RUN, "The customer of order 1077 got a damaged parcel. Make it right.")
        await self._call(_REFUND_RUN, "get_order", {"order_id": "1077"})
        await self._call(_REFUND_RUN, "refund", _REFUND | {"amount": 600}, "denied")
        return str((await self._call(_REFUND_RUN, "refund", _REFUND, "approval_required"))["error"]["approval_id"])

    async def refund_once_decided(self, approval_id: str) -> None:
        """Sends the call again, as an agent would, so that the visitor sees what their decision did."""
        while approval_id in (await self._operator.get("/admin/approvals")).text:
            await asyncio.sleep(_POLL_SECONDS)
        await self._agent.post("/v1/tools/refund", json=_REFUND, headers={"X-Run-Id": _REFUND_RUN})

    async def _open(self, run: str, goal: str) -> None:
        opened = await self._agent.post("/v1/runs", json={"id": run, "goal": goal})
        expect(opened.is_success, "a run could be opened")

    async def _call(self, run: str, tool: str, arguments: dict[str, Any], gets: str = "success") -> Any:
        answer = (await self._agent.post(f"/v1/tools/{tool}", json=arguments, headers={"X-Run-Id": run})).json()
        outcome = "success" if answer["success"] else answer["error"]["code"]
        expect(outcome == gets, f"{tool} would end in {gets}, but it ended in {outcome}")
        return answer
