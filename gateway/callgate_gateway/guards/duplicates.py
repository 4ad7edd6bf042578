"""Keeping a side effect from happening twice.

A call leaves a mark before it is sent, and completes or removes it when it ends. A mark that is never completed, as
after a crash, stands for an unknown outcome.

    IdempotencyRecord    Left by                                A repeat gets
    key     a call with an idempotency key         the first answer
    done    an irreversible call, within its run   duplicate_call, unless it has a new key or a person's approval
    spent   an irreversible call with a key        the same, once the key's own mark has expired
"""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused
from callgate_gateway.core.result import Reply
from callgate_gateway.resilience.failures import CHECK_FIRST
from callgate_gateway.runs.journal import still_running
from callgate_gateway.runs.record import IMPLICIT_SECONDS, Run, add_labels
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

KEY_SECONDS = 86_400
DONE_SECONDS = 90 * 86_400


class IdempotencyRecord(msgspec.Struct, omit_defaults=True):
    call_id: str
    fingerprint: str
    running_until: float  # Zero once it has ended.
    outcome: str = "interrupted"
    executed: Executed = Executed.UNKNOWN
    said: Any = None
    spellings: tuple[str, ...] = ()
    # Of a pending write.
    key_digest: str | None = None
    upstream_key: str | None = None
    key_expires: float = 0  # When the service may have forgotten `upstream_key`.
    ended: str = ""  # An id, since ids sort by time.

    @property
    def happened(self) -> bool:
        return self.executed is Executed.YES and self.outcome != Code.TOOL_ERROR

    @classmethod
    def of(cls, call: Call, said: Any) -> "IdempotencyRecord":
        outcome = call.error.code if call.error else "success"
        return cls(call.id, call.fingerprint, 0, outcome, call.executed, said, call.spellings[1:])


class FirstAnswer(msgspec.Struct):
    call_id: str
    reply: Reply | None
    error: Error | None
    notes: list[str]


class Replay(Exception):
    """Ends a call with the answer that its idempotency key got the first time."""

    def __init__(self, first: FirstAnswer) -> None:
        self.first = first


@dataclass(slots=True)
class Claim:
    kind: Literal["key", "done", "spent"]
    key: str
    keep_seconds: float
    replaces: bytes | None = None


def check(
    txn: Transaction, call: Call, tool: Tool, root: Run, now: float, *, shared: bool
) -> tuple[list[Claim], IdempotencyRecord | None]:
    """The marks that this call must leave, and the irreversible call that it repeats. Raises Refused or Replay."""
    claims, repeated = [], None
    if call.key_digest:
        claims.append(Claim("key", f"key:{call.key_digest}", KEY_SECONDS))
    for fingerprint in () if tool.effect.repeatable else call.spellings:
        run = root.id if root.id == IMPLICIT_RUN else f"{root.id}\t{root.created}"
        done = f"done:{run}\t{fingerprint}"
        # A write has this mark only if its tool was irreversible. That edit settles no call that was in doubt.
        if tool.effect is Effect.WRITE and not _is_in_doubt(txn.get(done)):
            continue
        claims.append(Claim("done", done, IMPLICIT_SECONDS if run == IMPLICIT_RUN else DONE_SECONDS))
        if call.key_digest and run != IMPLICIT_RUN:
            claims.append(Claim("spent", f"{done}\t{call.key_digest}", DONE_SECONDS))
    for claim in claims:
        claim.replaces = txn.get(claim.key)
        if claim.replaces is None or (claim.kind == "done" and call.key_digest):
            continue
        earlier = msgspec.json.decode(claim.replaces, type=IdempotencyRecord)
        if claim.kind == "key" and {earlier.fingerprint, *earlier.spellings}.isdisjoint(call.spellings):
            message = f"{tool.name} was not called: its idempotency key was already used for a different call."
            raise Refused(Error(Code.IDEMPOTENCY_CONFLICT, message, "Use a new key for each new call."))
        if still_running(earlier.call_id, earlier.running_until, now, shared=shared):
            raise Refused(in_progress(tool))
        if claim.kind != "key":
            repeated = repeated or earlier
        elif first := _first_answer(txn, claim, earlier, tool):
            # Keys belong to the agent, so this may be the first that this run sees of the result.
            if tool.labels:
                add_labels(txn, root.id, tool.labels, now)
            raise Replay(first)
    return claims, repeated


def mark(txn: Transaction, claims: list[Claim], call: Call, running_until: float, now: float) -> None:
    for claim in claims:
        running = IdempotencyRecord(call.id, call.fingerprint, running_until, spellings=call.spellings[1:])
        txn.put(claim.key, msgspec.json.encode(running), claim.keep_seconds + running_until - now)


def settle(txn: Transaction, claims: list[Claim], call: Call, tool: Tool, *, unused: bool) -> None:
    for claim in claims:
        if unused or not _stands(claim, call, tool):
            current = txn.get(claim.key)
            if current and msgspec.json.decode(current, type=IdempotencyRecord).call_id != call.id:
                continue
            if claim.replaces and claim.kind != "key":
                txn.put(claim.key, claim.replaces, claim.keep_seconds)
            else:
                txn.delete(claim.key)
            continue
        said = call.result.words() if call.result and claim.kind != "key" else None
        txn.put(claim.key, msgspec.json.encode(IdempotencyRecord.of(call, said)), claim.keep_seconds)
        if claim.kind == "key":
            first = FirstAnswer(call.id, call.result.reply if call.result else None, call.error, call.notes)
            txn.put(f"answer:{claim.key}", msgspec.json.encode(first), claim.keep_seconds)


def _is_in_doubt(stored: bytes | None) -> bool:
    return stored is not None and not msgspec.json.decode(stored, type=IdempotencyRecord).happened


def _stands(claim: Claim, call: Call, tool: Tool) -> bool:
    """Whether a call that was sent should keep a repeat from being sent."""
    if claim.kind == "key":
        return tool.effect is not Effect.READ or call.executed is Executed.YES
    return not call.rejected


def _first_answer(txn: Transaction, claim: Claim, earlier: IdempotencyRecord, tool: Tool) -> FirstAnswer | None:
    if stored := None if earlier.running_until else txn.get(f"answer:{claim.key}"):
        first = msgspec.json.decode(stored, type=FirstAnswer)
        if first.error and first.error.retryable:
            first.error.retryable, first.error.retry_after = False, None
            first.error.next_step = "This key will always get this answer. To try again, use a new one."
        return first
    if tool.effect is Effect.READ:
        return None
    message = f"{tool.name} was sent earlier with this idempotency key, and the gateway stopped before it answered."
    return FirstAnswer(earlier.call_id, None, Error(Code.UPSTREAM_FAILED, message, CHECK_FIRST, Executed.UNKNOWN), [])


def in_progress(tool: Tool) -> Error:
    message = f"{tool.name} was not called again: the same call is still running."
    advice = "Wait, then send it again to learn how it ended."
    return Error(Code.IN_PROGRESS, message, advice, retryable=True, retry_after=1)


def duplicate_call(call: Call, tool: Tool, earlier: IdempotencyRecord, *, pending_write: bool = False) -> Error:
    what = "was already made" if earlier.happened else "was already sent, and its outcome is not known"
    message = f"{tool.name} was not called: an identical call {what}."
    detail = {"call_id": earlier.call_id, "outcome": earlier.outcome, "executed": earlier.executed}
    if call.run_id == IMPLICIT_RUN:
        # Its result is left out: another task's receipt would pass for this one's.
        message += " It named no run, so it may be another task's call and not yours."
        advice = (
            "If you sent it, do not repeat it before you have checked with a tool that reads. If you did not, yours is "
            "not done: send it with a run id of its own, such as X-Run-Id, or with a new idempotency key."
        )
        if pending_write:
            advice += " It also goes after a minute."
        return Error(Code.DUPLICATE_CALL, message, advice, detail=detail)
    advice = "Treat it as done, and use its result." if earlier.happened else CHECK_FIRST
    if pending_write:
        advice += (
            f" Once a tool that reads from {tool.upstream} has answered, or with a new idempotency key, it is sent."
        )
    else:
        advice += " To do it again on purpose takes a new idempotency key."
    return Error(Code.DUPLICATE_CALL, message, advice, detail={**detail, "result": earlier.said})
