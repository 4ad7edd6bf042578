"""What a person should know before deciding a request, and after: for the console, the admin API and the CLI."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Literal

from msgspec import Struct

from callgate_gateway.analysis.review.approval_history import History, MadeCall, read_history, same_calls
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.run import ENDED, Run
from callgate_gateway.core.wording import halt_subject
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs import approval_states, record
from callgate_gateway.runs.approvals import Approval, Listed
from callgate_gateway.runs.halts import Halt
from callgate_gateway.store.protocol import Transaction
from callgate_registry.tool import Tool


class InboxFilter(Struct):
    agent: str | None = None
    tool: str | None = None
    run: str | None = None
    rule: str | None = None

    def admits(self, approval: Listed) -> bool:
        return (
            self.agent in (None, approval.agent)
            and self.tool in (None, approval.tool)
            and self.run in (None, approval.run_id)
            and self.rule in (None, approval.rule)
        )


class ApprovalWarning(Struct):
    """Why the call would not go through now, even if it were approved."""

    code: Literal["halted", "run_ended", "run_paused", "tool_changed", "tool_missing"]
    message: str


class Standing(Struct):
    state: str  # The status and the warnings' codes. A decision sends it back, to show what it was made on.
    warnings: list[ApprovalWarning]
    caller_waits_until: str | None


class NotRejected(Struct):
    id: str
    message: str


class Rejections(Struct):
    rejected: list[str] = []
    left: list[NotRejected] = []  # Those that were no longer pending.


async def standing_of(gateway: Gateway, approvals: Sequence[Approval]) -> list[Standing]:
    """One for each approval."""
    await gateway.halts.refresh()

    def body(own: list[Approval], txn: Transaction) -> dict[str, Standing]:
        return {approval.id: _standing(gateway, approval, txn) for approval in own}

    by_agent: dict[str, list[Approval]] = {}
    for approval in approvals:
        by_agent.setdefault(approval.agent, []).append(approval)
    found: dict[str, Standing] = {}
    for agent, own in by_agent.items():
        found |= await gateway.store.transact(agent, partial(body, own))
        await asyncio.sleep(0)  # The embedded store answers without letting a call through.
    return [found[approval.id] for approval in approvals]


async def history_of(gateway: Gateway, approval_id: str, run_id: str | None = None) -> History | None:
    """Raises Unavailable."""
    return await gateway.review_audit(lambda log: read_history(log, approval_id, gateway.clock.now(), run_id))


async def past_of(gateway: Gateway, approval: Approval) -> tuple[History | None, list[MadeCall] | None]:
    """Its history, and the same calls that have succeeded. People can still decide while the log cannot be read."""
    try:
        same = await gateway.review_audit(lambda log: same_calls(log, approval.tool, approval.arguments))
        return await history_of(gateway, approval.id, approval.run_id), same
    except Unavailable:
        return None, None


def _standing(gateway: Gateway, approval: Approval, txn: Transaction) -> Standing:
    warnings = [] if approval.status == "rejected" else _warnings(gateway, approval, txn)
    until = approval_states.waited_for_until(txn, approval.id) if approval.status == "pending" else None
    state = ",".join([approval.status, *sorted({warning.code for warning in warnings})])
    return Standing(state, warnings, timestamp(until) if until else None)


def _warnings(gateway: Gateway, approval: Approval, txn: Transaction) -> list[ApprovalWarning]:
    tool, lineage = gateway.snapshots.snapshot.tools.get(approval.tool), record.lineage_of(txn, approval.run_id)
    found = []
    for halt in gateway.halts.active:
        if _covers(halt, approval, tool, lineage):
            why = f' ("{halt.reason}")' if halt.reason else ""
            message = f"{halt.operator} has halted {halt_subject(*halt.target)}{why}."
            message += " The call is refused until that is lifted."
            found.append(ApprovalWarning("halted", message))
    for run in () if approval.undoes else lineage:  # A run that has stopped can still be rolled back.
        if run.status in ENDED:
            message = f"The run {run.id} has ended as {run.status}, so the call can no longer be made."
            found.append(ApprovalWarning("run_ended", message))
        elif run.paused is not None:
            message = f"The run {run.id} is paused. The call is refused until an admin resumes it."
            found.append(ApprovalWarning("run_paused", message))
    if tool and approval.digest not in (None, tool.digest):
        message = f"The definition of {tool.name} has changed since this was asked. The agent must ask anew."
        found.append(ApprovalWarning("tool_changed", message))
    elif tool is None and "/" not in approval.tool:  # Resources and prompts are not among the tools.
        message = f"{approval.tool} is not offered now: it was removed, or its new definition is held back."
        found.append(ApprovalWarning("tool_missing", message))
    return found


def _covers(halt: Halt, approval: Approval, tool: Tool | None, lineage: list[Run]) -> bool:
    if halt.scope not in ("tool", "upstream"):
        return halt.covers_caller(approval.agent, approval.run_id, lineage)
    if tool:
        return halt.covers_tool(tool)
    method, _, upstream = approval.tool.partition(":")
    return halt.name in ((approval.tool, method) if halt.scope == "tool" else (upstream,))
