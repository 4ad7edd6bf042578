"""Giving an agent the answer of an earlier call, on any replica."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.result import Result, json_result
from callgate_gateway.guards.guard import Services
from callgate_gateway.guards.masks import NOTE
from callgate_gateway.masking.masker import COST, Masker, Unexaminable
from callgate_gateway.masking.results import mask_result
from callgate_gateway.masking.schemas import as_published
from callgate_gateway.pipeline.alternatives import advise
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.files import Mask
from callgate_gateway.resilience.error_messages import CHECK_FIRST
from callgate_gateway.runs import agent_labels, answers, duplicates, record
from callgate_gateway.runs.answers import Answer, KeptCall
from callgate_gateway.runs.provenance import History
from callgate_gateway.store.protocol import Transaction
from callgate_registry.builtin import WAIT
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

_NO_SUCH_CALL = (
    "You have no call with that id whose answer is kept. That of a write or a background call is kept for a day if it "
    "was missed, and otherwise for ten minutes."
)


def has_gate_wait(agent: Agent, snapshot: Snapshot) -> bool:
    return snapshot.offers(agent, snapshot.tools[WAIT])


def pending(call: Call, call_id: str, name: str, run_id: str, snapshot: Snapshot) -> Outcome:
    error = answers.still_open(name, call_id, has_gate_wait=has_gate_wait(call.agent, snapshot))
    return Outcome(call_id, run_id, snapshot.tools.get(name), error=error, executed=Executed.UNKNOWN, pending=True)


def unreadable() -> Error:
    """It says nothing of the call, which may well have run."""
    message, advice = "The answer cannot be read now: the gateway cannot reach its store.", "Ask for it again soon."
    return Error(Code.GATEWAY_UNAVAILABLE, message, advice, Executed.UNKNOWN, retryable=True, retry_after=1)


def look_up(txn: Transaction, asker: Call, call_id: str, services: Services) -> tuple[KeptCall, bool]:
    """The record, and whether its call is still running. Raises Refused."""
    kept = answers.load(txn, call_id) if call_id.isascii() and call_id.isalnum() and len(call_id) <= 64 else None
    if kept is None or kept.user != asker.user:
        raise Refused(Error(Code.NOT_FOUND, _NO_SUCH_CALL, "Check the id. Or find out with a tool that reads."))
    where: dict[str, Any] = {"shared": services.store.shared, "open_here": services.callers}
    return kept, not kept.ended and answers.is_alive(txn, call_id, kept.started, **where)


async def is_running(asker: Call, call_id: str, services: Services) -> bool:
    return await services.store.transact(asker.agent.name, lambda txn: look_up(txn, asker, call_id, services)[1])


async def wait_for_end(asker: Call, call_id: str, seconds: float, services: Services) -> None:
    async def has_ended() -> bool | None:
        return None if await is_running(asker, call_id, services) else True

    if seconds > 0:
        await services.waiting.until(asker, call_id, has_ended, seconds)


async def fetch(
    asker: Call, call_id: str, run_id: str | None, snapshot: Snapshot, services: Services, *, peek: bool = False
) -> Outcome:
    """Its outcome as it stands. `run_id` is the run that is about to read it. Raises Refused or Unavailable.

    A `peek` is the gateway's own look, after which the answer does not count as received.
    """

    def read(txn: Transaction) -> tuple[KeptCall, bool, bytes | None]:
        kept, running = look_up(txn, asker, call_id, services)
        if (tool := snapshot.tools.get(kept.tool)) and not snapshot.policy.could_call(asker.agent, tool):
            message = f"That answer is withheld: you may no longer call {kept.tool}."
            raise Refused(Error(Code.DENIED, message, "Do not repeat the call. Report it to the user."))
        return kept, running, None if running else answers.load_answer(txn, call_id)

    kept, running, stored = await services.store.transact(asker.agent.name, read)
    if running:
        return pending(asker, call_id, kept.tool, kept.run_id, snapshot)
    outcome = Outcome(call_id, kept.run_id, snapshot.tools.get(kept.tool), ended=kept.ended or services.clock.now())
    if stored is None:
        outcome.error, outcome.executed = _died(kept, outcome.tool), Executed.UNKNOWN
        return outcome
    await offload(len(stored) * COST, _restore, outcome, kept, stored, asker.agent, snapshot)

    def hand_over(txn: Transaction) -> None:
        outcome.admission.lineage = record.lineage_of(txn, run_id or kept.run_id)
        for tool in filter(None, (outcome.tool, snapshot.tools.get(outcome.answered_by or ""))):
            _mark_reader(txn, outcome.admission.lineage[-1].id, asker.user, tool)
        if kept.unanswered and outcome.executed is not Executed.UNKNOWN:  # Its caller now knows, and may repeat it.
            duplicates.change_unanswered(txn, kept.unanswered, {call_id}, [], kept.unanswered_seconds)

    if not peek:
        await services.store.transact(asker.agent.name, hand_over)
    if outcome.error and outcome.tool:
        advise(replace(asker, tool_name=kept.tool), outcome, services, snapshot)
    return outcome


def _died(kept: KeptCall, tool: Tool | None) -> Error:
    message = f"{kept.tool} was sent, and the gateway stopped before it answered."
    if tool and tool.effect.repeatable:
        return Error(Code.UPSTREAM_FAILED, message, f"It is safe to call {kept.tool} again.", Executed.UNKNOWN)
    return Error(Code.UPSTREAM_FAILED, message, CHECK_FIRST, Executed.UNKNOWN)


def _mark_reader(txn: Transaction, root_id: str, user: str, tool: Tool) -> None:
    """Read later or from another run, a result would otherwise escape what its tool put on the first."""
    if tool.labels:
        record.add_labels(txn, root_id, tool.labels)
        agent_labels.add(txn, tool.labels)
    if tool.untrusted:
        History(txn, root_id, user).note_untrusted_read()


def _restore(outcome: Outcome, kept: KeptCall, stored: bytes, agent: Agent, snapshot: Snapshot) -> None:
    answer = answers.decode_answer(stored)
    outcome.result = Result.of(answer.reply) if answer.reply else None
    outcome.error, outcome.executed, outcome.notes = answer.error, answer.executed, answer.notes
    outcome.answered_by, outcome.needs_input = answer.answered_by, answer.needs_input
    outcome.preview = None if answer.preview is None else json_result(answer.preview)
    masks = snapshot.masks_on(agent, [kept.tool, *filter(None, [answer.answered_by])])
    if masks and outcome.tool:
        outcome.published = as_published(outcome.tool, masks)
    if added := [mask for mask in masks if mask.digest not in answer.masks]:
        _mask_again(outcome, answer, added)


def _mask_again(outcome: Outcome, answer: Answer, added: Sequence[Mask]) -> None:
    """Previews and quotations are cut, perhaps in the middle of a value, so they go."""
    masker, outcome.preview = Masker(added), None
    try:
        outcome.result = outcome.result and mask_result(masker, outcome.result)
        outcome.notes = masker.value(answer.notes)
        if error := answer.error:
            said = outcome.result.words() if outcome.result and error.detail is not None else None
            outcome.error = replace(error, message=masker.value(error.message), detail=said, violations=None)
    except Unexaminable as reason:
        message = f"That answer is withheld: policy now masks values in it, and it cannot be examined, as {reason}."
        reads = outcome.tool and outcome.tool.effect is Effect.READ
        outcome.result, outcome.notes = None, []
        outcome.error = Error(Code.INVALID_OUTPUT, message, "Call it again." if reads else CHECK_FIRST, answer.executed)
    if masker.used and NOTE not in outcome.notes:
        outcome.notes.insert(0, NOTE)


def is_approval(awaited: str) -> bool:
    return awaited.startswith("ap_")


async def report(call: Call, awaited: str, services: Services) -> dict[str, Any]:
    """What `gate_wait` finds, as the audit log has it."""
    if is_approval(awaited):
        if found := await services.inbox.report(call, awaited, 0):
            return found
        raise Refused(Error(Code.TOOL_ERROR, "You have no approval with that id.", "Check the id."))
    try:
        return {"call_id": awaited, "status": "in_progress" if await is_running(call, awaited, services) else "ended"}
    except Refused as missing:
        raise Refused(replace(missing.error, code=Code.TOOL_ERROR)) from None
