"""A person in the loop.

An approval is stored under a keyed hash of the run, the tool's definition and the exact arguments, in its agent's
scope, so no other call can find it. Using it deletes it, in the transaction that reserves the call's limits.

    none --ask--> pending --approve--> approved --use--> none
                     \\--reject--> rejected <--reject--/
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import msgspec

from callgate_gateway.audit.records import HeldValue
from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Code, Error, Refused, conflict, not_found, shorten
from callgate_gateway.core.outcome import Earlier
from callgate_gateway.runs import approval_index, approval_states
from callgate_gateway.runs.approval_states import ApprovalState
from callgate_gateway.runs.waiting import Waiting
from callgate_gateway.store.protocol import GLOBAL, Store, Transaction

MAX_PENDING_PER_AGENT = 100
NOT_SHOWN = ("binding", "for_approver", "user")

Status = Literal["pending", "approved", "rejected"]
_MAY_BECOME: dict[Status, tuple[Status, ...]] = {
    "pending": ("approved", "rejected"),
    "approved": ("rejected",),
    "rejected": (),
}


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
    untrusted_targets: list[HeldValue] = []
    user: str = ""
    undoes: str | None = None  # The id of the write that a rollback would reverse with it.

    def to_json(self) -> dict[str, Any]:
        shown = {name: getattr(self, name) for name in self.__struct_fields__ if name not in NOT_SHOWN}
        times = {"requested": timestamp(self.requested), "expires": timestamp(self.expires)}
        return shown | times | {name: msgspec.to_builtins(shown[name]) for name in ("repeats", "untrusted_targets")}


def find(txn: Transaction, bindings: list[str]) -> Approval | None:
    for binding in bindings:
        stored = txn.get(f"approval:{binding}")
        if stored and (approval := msgspec.json.decode(stored, type=Approval)).expires > txn.now:
            return approval
    return None


def save(txn: Transaction, approval: Approval) -> None:
    """An approval that is given back never undoes a rejection of the same call, made while it was in use."""
    stored = find(txn, [approval.binding])
    if approval.expires > txn.now and not (stored and stored.status == "rejected"):
        txn.put(f"approval:{approval.binding}", msgspec.json.encode(approval), approval.expires - txn.now)
        _note(txn, approval, approval.status)


def use(txn: Transaction, approval: Approval) -> None:
    txn.delete(f"approval:{approval.binding}")
    _note(txn, approval, "used")


def _withdraw(approval: Approval, txn: Transaction) -> None:
    txn.delete(f"approval:{approval.binding}")
    approval_states.forget(txn, approval.id)


def _note(txn: Transaction, approval: Approval, status: approval_states.Status) -> None:
    state = ApprovalState(approval.id, approval.tool, approval.user, status, approval.reason, approval.expires)
    approval_states.save(txn, state)


class Inbox:
    """The operators' side: all agents' requests, and the decisions on them."""

    def __init__(self, store: Store, waiting: Waiting) -> None:
        self._store = store
        self._waiting = waiting
        self.link_to: Callable[[str], str] = str  # From an id to its page. The console sets it.

    async def ask(self, request: Approval, bindings: list[str]) -> tuple[Approval, bool]:
        """The request that stands for this call, and whether it is new to the list.

        Asking again lists it again, which makes good a crash between the two writes.
        """

        def keep(txn: Transaction) -> Approval:
            standing = find(txn, bindings) or request
            if approval_states.load(txn, standing.id) is None:
                save(txn, standing)
                approval_states.add_to_run(txn, standing.run_id, standing.id)
            return standing

        approval = await self._store.transact(request.agent, keep, sync=True)

        def body(txn: Transaction) -> bool | None:
            listed = approval_index.of_agent(txn, approval.agent)
            if approval.id in listed:
                return False
            # The agent did not ask for a repeat to be put to a person, so those must not use up its requests.
            most = MAX_PENDING_PER_AGENT // 2 if approval.repeats else MAX_PENDING_PER_AGENT
            if sum(each.pending for each in listed.values()) >= most:
                return None
            _list(approval, txn)
            return True

        posted = await self._store.transact(GLOBAL, body, sync=True)
        if posted is None:
            await self._store.transact(approval.agent, partial(_withdraw, approval))
            message = (
                f"{approval.tool} was not called: {MAX_PENDING_PER_AGENT} of your calls already wait for a person."
            )
            raise Refused(
                Error(Code.RATE_LIMITED, message, "Wait until those are decided.", retryable=True, retry_after=60)
            )
        return approval, posted

    async def open(self) -> list[Approval]:
        """Those that are pending, or decided and not yet used or expired. The oldest is first."""
        agents = await self._store.transact(GLOBAL, approval_index.agents)
        found = [approval for agent in agents for approval in await self._open_of(agent)]
        return sorted(found, key=lambda approval: approval.call_id)

    async def decide(
        self, approval_id: str, status: Status, operator: str, reason: str | None, valid_for: float
    ) -> Approval:
        entry = await self._store.transact(GLOBAL, lambda txn: approval_index.find(txn, approval_id))

        def body(txn: Transaction) -> Approval | Refused:
            approval = find(txn, [entry.binding]) if entry else None
            if approval is None or approval.id != approval_id:
                return not_found(f'No approval "{shorten(approval_id)}" is open. It may have expired or been used.')
            if status not in _MAY_BECOME[approval.status]:
                return conflict(f"{approval_id} is already {approval.status}, by {approval.decided_by}.")
            approval.status, approval.decided_by, approval.reason = status, operator, reason
            approval.expires = txn.now + valid_for
            save(txn, approval)
            return approval

        decided = await self._store.transact(entry.agent if entry else GLOBAL, body, sync=True)
        if isinstance(decided, Refused):
            raise decided
        await self._waiting.wakeups.signal(approval_id)
        await self._store.transact(GLOBAL, partial(_list, decided))
        return decided

    async def report(self, call: Call, approval_id: str, seconds: float) -> dict[str, Any] | None:
        """Its state, once it is decided or after `seconds`. None unless it was asked for by this agent and user."""
        read = partial(self._store.transact, call.agent.name, lambda txn: approval_states.load(txn, approval_id))
        state = await read()
        if state is None or state.user != call.user:
            return None

        async def decided() -> ApprovalState | None:
            current = await read()
            return None if current is None or current.status == "pending" else current

        if state.status == "pending":
            state = await self._waiting.until(call, approval_id, decided, seconds) or state
        return state.to_json()

    async def _open_of(self, agent: str) -> list[Approval]:
        listed = await self._store.transact(GLOBAL, lambda txn: approval_index.of_agent(txn, agent))

        def body(txn: Transaction) -> list[Approval]:
            found = ((approval_id, find(txn, [entry.binding])) for approval_id, entry in listed.items())
            return [approval for approval_id, approval in found if approval and approval.id == approval_id]

        return await self._store.transact(agent, body)


def _list(approval: Approval, txn: Transaction) -> None:
    entry = approval_index.Entry(approval.agent, approval.binding, approval.expires, approval.status == "pending")
    approval_index.put(txn, approval.id, entry)
