"""The walk-through. Each scene checks what it narrates against the answers, the service and the audit log."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

import httpx

from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord
from callgate_gateway.cli.demo.agent import ScriptedAgent, expect, narrate, show_table
from callgate_gateway.cli.demo.long_task import RUN, LongTask
from callgate_gateway.cli.demo.sales import SalesService
from callgate_gateway.cli.terminal import outcome_text, say, styled

_POLL_SECONDS = 1


def _day(number: int, region: str = "east") -> dict[str, str]:
    return {"date": f"2024-09-{number:02}", "region": region}


@dataclass(frozen=True)
class Script:
    agent: ScriptedAgent
    operator: httpx.AsyncClient
    sales: SalesService
    state_folder: Path

    async def play(self) -> None:
        task = LongTask(ScriptedAgent(self.agent.http, RUN), self.sales)
        scenes = {
            "A good call": self._good_call,
            "A repair": self._repair,
            "A refusal, with an example": self._refusal,
            "A denial": self._denial,
            "A person in the loop": self._approval,
            "A retry that saves a call": self._retry,
            "An open circuit, with an alternative": self._open_circuit,
            "A stopped loop": self._loop,
            "The audit trail": self._audit_trail,
            "A plan": task.planned_step,
            "A write that did nothing, and a failed check": task.failed_check,
            "A rollback": task.rollback,
        }
        for number, (title, scene) in enumerate(scenes.items(), 1):
            say()
            say(styled(f"{number}. ", "bold magenta"), styled(title, "bold"))
            await scene()

    async def fail_in_a_loop(self) -> None:
        """Played without narration, like the next, so that the console has something to find."""
        agent, day = ScriptedAgent(self.agent.http, "weekly-report", quiet=True), _day(12, "west")
        await agent.open_run("Explain why sales in the west changed in the second week of September.")
        self.sales.fail("sales_report", times=2)
        await agent.call("sales_report", {"start": "2024-09-08", "end": "2024-09-14"})
        await agent.call("query_sales", _day(12, "western"), "invalid_arguments")
        for outcome in ("success", "success", "success", "loop_detected"):
            await agent.call("query_sales", day, outcome)
            await agent.call("sales_cache", day, outcome)
        await agent.end_run("failed")

    async def ask_for_a_refund(self) -> asyncio.Task[None]:
        """The task sends the call again once it is decided, as an agent would, so the visitor sees what they did."""
        agent = ScriptedAgent(self.agent.http, "refund-order-1077", quiet=True)
        refund = {"order_id": 1077, "amount": 60}
        await agent.open_run("The customer of order 1077 got a damaged parcel. Make it right.")
        await agent.call("get_order", {"order_id": "1077"})
        await agent.call("refund", refund | {"amount": 600}, "denied")
        approval_id = (await agent.call("refund", refund, "approval_required"))["error"]["approval_id"]

        async def repeat_once_decided() -> None:
            while approval_id in (await self.operator.get("/admin/approvals")).text:
                await asyncio.sleep(_POLL_SECONDS)
            await agent.send("refund", refund)

        return asyncio.create_task(repeat_once_decided())

    async def _good_call(self) -> None:
        narrate("The key is known, the arguments fit the schema, and a rule allows it.")
        answer = await self.agent.call("query_sales", _day(1))
        expect(answer["result"]["total"] > 0, "the day would have sales")

    async def _repair(self) -> None:
        narrate("The model puts a number in quotes. Fixing that loses nothing, so the call goes on.")
        answer = await self.agent.call("get_order", {"order_id": "1042"})
        expect(answer["notes"] and self._records()[-1].repaired, "the repair would be noted and recorded")

    async def _refusal(self) -> None:
        narrate("Fixing these would be a guess. The model gets every fault at once.")
        before = self.sales.requests.total()
        error = (await self.agent.call("query_sales", {"region": "est"}, "invalid_arguments"))["error"]
        expect({fault["path"] for fault in error["violations"]} == {"/date", "/region"}, "both faults would be named")
        expect(self.sales.requests.total() == before, "the service would not be called")
        narrate("It follows the example.")
        await self.agent.call("query_sales", error["example"] | {"date": "2024-09-02"})

    async def _denial(self) -> None:
        narrate("This refund is valid, but policy reads the arguments too.")
        await self.agent.call("refund", {"order_id": 1042, "amount": 900}, "denied")
        expect(not self.sales.requests["refund"], "no refund would reach the service")

    async def _approval(self) -> None:
        narrate("A small refund is allowed, but it cannot be undone, so it waits for a person.")
        refund = {"order_id": 1042, "amount": 40}
        error = (await self.agent.call("refund", refund, "approval_required"))["error"]
        expect(not self.sales.requests["refund"], "the refund would wait")
        narrate(f"The script plays the operator too: callgate approvals approve {error['approval_id']}")
        approved = await self.operator.post(f"/admin/approvals/{error['approval_id']}/approve")
        expect(approved.is_success, "the operator could approve it")
        narrate("The agent repeats the call. The approval is good for these arguments, once.")
        await self.agent.call("refund", refund)
        expect(self.sales.requests["refund"] == 1 and self._records()[-1].approved_by, "one approved refund would go")

    async def _retry(self) -> None:
        narrate("The service is made to fail twice. This tool only reads, so it is safe to send again.")
        self.sales.fail("sales_report", times=2)
        await self.agent.call("sales_report", {"start": "2024-09-01", "end": "2024-09-07"})
        tries = [attempt.outcome for attempt in self._records()[-1].tries]
        expect(tries == ["http_503", "http_503", "success"], "the third attempt would succeed")
        narrate(f"The agent saw one answer. The log has each attempt: {', '.join(tries)}.")

    async def _open_circuit(self) -> None:
        narrate("Now query_sales is made to stay down. After three failed calls, the gateway stops sending.")
        self.sales.fail("query_sales")
        for number in (3, 4, 5):
            await self.agent.call("query_sales", _day(number), "upstream_failed", brief=True)
        before = self.sales.requests.total()
        error = (await self.agent.call("query_sales", _day(6), "circuit_open"))["error"]
        expect(self.sales.requests.total() == before, "the service would be left alone")
        expect(error["alternatives"], "an alternative would be offered")
        narrate("The agent takes the alternative.")
        await self.agent.call(error["alternatives"][0]["tool"], _day(6))
        narrate(f"The service is fixed. After {error['retry_after']} s, one good call closes the circuit.")
        self.sales.recover()
        await asyncio.sleep(error["retry_after"] + 0.05)  # Timers may fire a moment early.
        await self.agent.call("query_sales", _day(6))

    async def _loop(self) -> None:
        narrate("The agent is stuck: the same call, the same result. It is warned, then stopped.")
        answers = [await self.agent.call("sales_cache", _day(9, "west")) for _ in range(3)]
        expect([bool(answer["notes"]) for answer in answers] == [False, False, True], "the third would have a note")
        await self.agent.call("sales_cache", _day(9, "west"), "loop_detected")

    async def _audit_trail(self) -> None:
        narrate("Every call is on record, refusals included.")
        calls = self._records()
        rows = ((call.tool, outcome_text(call.outcome), call.executed, call.attempts, call.rule) for call in calls)
        show_table(["TOOL", "OUTCOME", "EXECUTED", "TRIES", "RULE"], rows)
        recorded = {call.call_id: call.outcome for call in calls}
        expect(recorded == self.agent.outcomes, "the log would match what the agent was told")

    def _records(self) -> list[CallRecord]:
        with AuditReader(self.state_folder) as log:
            return list(log.calls())
