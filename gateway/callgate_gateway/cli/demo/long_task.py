"""The scenes of a task with several writes: a plan, a write that did nothing, and a rollback."""

from dataclasses import dataclass
from typing import Any

from callgate_gateway.cli.demo.agent import ScriptedAgent, expect, narrate, show_table
from callgate_gateway.cli.demo.sales import SalesService

RUN = "hurry-two-orders"

_ORDERS = (1042, 1043)


def _express(order_id: int) -> dict[str, Any]:
    return {"order_id": order_id, "shipping": "express"}


def _step(order_id: int) -> dict[str, Any]:
    check = {"tool": "get_order", "args": {"order_id": order_id}, "expect": 'result.shipping == "express"'}
    return {"id": f"hurry-{order_id}", "goal": f"Send {order_id} express.", "tools": ["set_shipping"], "check": check}


@dataclass(frozen=True)
class LongTask:
    agent: ScriptedAgent
    sales: SalesService

    async def planned_step(self) -> None:
        narrate("A new task: send two orders express, both or neither. Its plan is checked before any call.")
        plan = [_step(order_id) for order_id in _ORDERS]
        await self.agent.open_run("Send orders 1042 and 1043 express.", constraints=["Both or neither."], plan=plan)
        show_table(["STEP", "MAY CALL", "ENDS WHEN"], ((s["id"], *s["tools"], s["check"]["expect"]) for s in plan))
        await self.agent.call("set_shipping", _express(1042))
        await self.agent.call("gate_finish_step", {"id": "hurry-1042"}, only=("finished", "unfinished"))

    async def failed_check(self) -> None:
        narrate("Now the service answers 200 and changes nothing. The gateway reads each write back.")
        self.sales.loses_changes = True
        await self.agent.call("set_shipping", _express(1043), "invalid_output")
        self.sales.loses_changes = False
        narrate("The agent says that the step is done anyway. Its check says otherwise.")
        await self.agent.call("gate_finish_step", {"id": "hurry-1043"}, "invalid_output", brief=True)

    async def rollback(self) -> None:
        narrate("The gateway kept what each order was before. One call undoes the task's writes, newest first.")
        expect(self.sales.shipping_of(1042) == "express", "the first order would still be express")
        await self.agent.http.post(f"/v1/runs/{RUN}/usage", json={"note": "1043 will not change, so I undo 1042."})
        report = (await self.agent.call("gate_rollback", {}, only=("complete", "failed", "cannot_undo")))["result"]
        expect(report["complete"] and report["undone"], "the rollback would be complete")
        shipping = {order_id: self.sales.shipping_of(order_id) for order_id in _ORDERS}
        show_table(["ORDER", "SHIPPING, IN THE SERVICE'S DATABASE"], shipping.items())
        expect(set(shipping.values()) == {"standard"}, "both orders would be as they were")
        await self.agent.end_run("failed")
