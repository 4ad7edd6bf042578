"""A person in the loop.

An approval is stored under a keyed hash of the run, the tool's definition and the exact arguments, in its agent's
scope, so no other call can find it. Using it deletes it, in the transaction that reserves the call's limits.

    none --ask--> pending --approve--> approved --use--> none
                     \\--reject--> rejected <--reject--/
"""

from typing import Any, Literal, NamedTuple

import msgspec

from callgate_gateway.core.clock import Clock, timestamp
from callgate_gateway.core.errors import Code, Error, Refused, conflict, not_found, shorten
from callgate_gateway.store.protocol import FOREVER, GLOBAL, Store, Transaction

MAX_PENDING_PER_AGENT = 100
_POLL_SECONDS = 30

Status = Literal["pending", "approved", "rejected"]
_MAY_BECOME: dict[Status, tuple[Status, ...]] = {
    "pending": ("approved", "rejected"),
    "approved": ("rejected",),
    "rejected": (),
}


class Earlier(msgspec.Struct):
    call_id: str
    outcome: str
    executed: str


class Approval(msgspec.Struct):
    id: str
    binding: str
    agent: str
    run_id: str
    tool: str
    arguments: Any  # Redacted as in the audit log.
    for_approver: Any  # The same with less hidden.
    rule: str | None
    call_id: str
    requested: float
    expires: float
    status: Status = "pending"
    decided_by: str | None = None
    reason: str | None = None
    repeats: Earlier | None = None  # The irreversible call that it would make again.

    def to_json(self) -> dict[str, Any]:
        shown = {
            name: getattr(self, name) for name in self.__struct_fields__ if name not in ("binding", "for_approver")
        }
        times = {"requested": timestamp(self.requested), "expires": timestamp(self.expires)}
        return shown | times | {"repeats": msgspec.to_builtins(self.repeats)}


class _Listed(NamedTuple):
    agent: str
    binding: str
    expires: float
    pending: bool


def load(txn: Transaction, binding: str, now: float) -> Approval | None:
    stored = txn.get(f"approval:{binding}")
    approval = msgspec.json.decode(stored, type=Approval) if stored else None
    return approval if approval and approval.expires > now else None


def save(txn: Transaction, approval: Approval, now: float) -> None:
    """An approval that is given back never undoes a rejection of the same call, made while it was in use."""
    standing = load(txn, approval.binding, now)
    if approval.expires > now and not (standing and standing.status == "rejected"):
        txn.put(f"approval:{approval.binding}", msgspec.json.encode(approval), approval.expires - now)


def remove(txn: Transaction, approval: Approval) -> None:
    txn.delete(f"approval:{approval.binding}")


def refusal(approval: Approval, why: str | None) -> Error:
    if approval.status == "rejected":
        message = f"{approval.tool} was not called: a person rejected this call.{_reason(approval)}"
        return Error(
            Code.DENIED, message, "Do not repeat it. Tell the user.", rule=approval.rule, approval_id=approval.id
        )
    return Error(
        Code.APPROVAL_REQUIRED,
        f"{approval.tool} was not called: a person must first approve request {approval.id}. {why or ''}".strip(),
        "Tell the user, and carry on with other work. Once it is approved, send exactly the same call again.",
        retryable=True,
        retry_after=_POLL_SECONDS,
        rule=approval.rule,
        approval_id=approval.id,
    )


def refusal_of_repeat(approval: Approval, duplicate: Error) -> Error:
    message, advice = duplicate.message, duplicate.next_step
    if approval.status == "rejected":
        message, advice = (
            f"{message} A person rejected a repeat.{_reason(approval)}",
            "Do not repeat it. Tell the user.",
        )
    else:
        advice += f" Or tell the user: once a person approves request {approval.id}, the same call is sent."
    return msgspec.structs.replace(duplicate, message=message, next_step=advice, approval_id=approval.id)


def _reason(approval: Approval) -> str:
    return f" Their reason: {shorten(approval.reason, 500)}" if approval.reason else ""


class Inbox:
    """The operators' side: one list across agents, which points into each agent's scope."""

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def post(self, approval: Approval) -> bool:
        """True if it is new to the list. Asking again posts again, which mends a crash between the two writes."""

        def plan(txn: Transaction) -> bool | None:
            listed = self._listed(txn)
            if approval.id in listed:
                return False
            # The agent did not ask for a repeat to be put to a person, so those must not use up its requests.
            most = MAX_PENDING_PER_AGENT // 2 if approval.repeats else MAX_PENDING_PER_AGENT
            if sum(each.pending and each.agent == approval.agent for each in listed.values()) >= most:
                return None
            self._list(txn, listed, approval)
            return True

        posted, _ = await self._store.transact(GLOBAL, plan, durable=True)
        if posted is None:
            await self._store.transact(approval.agent, lambda txn: remove(txn, approval))
            message = (
                f"{approval.tool} was not called: {MAX_PENDING_PER_AGENT} of your calls already wait for a person."
            )
            raise Refused(
                Error(Code.RATE_LIMITED, message, "Wait until those are decided.", retryable=True, retry_after=60)
            )
        return posted

    async def open(self) -> list[Approval]:
        """Those that are pending, or decided and not yet used or expired. The oldest is first."""
        listed, _ = await self._store.transact(GLOBAL, self._listed)
        found = [await self._find(approval_id, entry) for approval_id, entry in listed.items()]
        return [approval for approval in found if approval]

    async def decide(
        self, approval_id: str, status: Status, operator: str, reason: str | None, valid_for: float
    ) -> Approval:
        entry = (await self._store.transact(GLOBAL, self._listed))[0].get(approval_id)
        now = self._clock.now()

        def plan(txn: Transaction) -> Approval | Refused:
            approval = load(txn, entry.binding, now) if entry else None
            if approval is None or approval.id != approval_id:
                return not_found(f'No approval "{shorten(approval_id)}" is open. It may have expired or been used.')
            if status not in _MAY_BECOME[approval.status]:
                return conflict(f"{approval_id} is already {approval.status}, by {approval.decided_by}.")
            approval.status, approval.decided_by, approval.reason = status, operator, reason
            approval.expires = now + valid_for
            save(txn, approval, now)
            return approval

        decided, _ = await self._store.transact(entry.agent if entry else GLOBAL, plan, durable=True)
        if isinstance(decided, Refused):
            raise decided
        await self._store.transact(GLOBAL, lambda txn: self._list(txn, self._listed(txn), decided))
        return decided

    async def _find(self, approval_id: str, entry: _Listed) -> Approval | None:
        approval, _ = await self._store.transact(entry.agent, lambda txn: load(txn, entry.binding, self._clock.now()))
        return approval if approval and approval.id == approval_id else None

    def _listed(self, txn: Transaction) -> dict[str, _Listed]:
        listed = msgspec.json.decode(txn.get("approvals") or b"{}", type=dict[str, _Listed])
        return {approval_id: entry for approval_id, entry in listed.items() if entry.expires > self._clock.now()}

    def _list(self, txn: Transaction, listed: dict[str, _Listed], approval: Approval) -> None:
        listed[approval.id] = _Listed(approval.agent, approval.binding, approval.expires, approval.status == "pending")
        txn.put("approvals", msgspec.json.encode(listed), FOREVER)
