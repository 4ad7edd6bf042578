"""A person in the loop.

An approval is stored under a keyed hash of the run, the tool's definition and the exact arguments, in its agent's
scope, so no other call can find it. Using it deletes it, in the transaction that reserves the call's limits.

    none --ask--> pending --approve--> approved --use--> none
                     \\--reject--> rejected <--reject--/
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Literal

import msgspec

from callgate_gateway.audit.records import HeldValue
from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Code, Error, Refused, Unavailable, conflict, not_found, shorten
from callgate_gateway.core.outcome import Earlier
from callgate_gateway.runs import approval_index, approval_states
from callgate_gateway.runs.approval_states import ApprovalState
from callgate_gateway.runs.waiting import Waiting
from callgate_gateway.store.protocol import GLOBAL, Store, Transaction

MAX_PENDING_PER_AGENT = 100
MAX_REASON_CHARS = 2000
NOT_SHOWN = ("binding", "for_approver", "user", "digest")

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
    digest: str | None = None  # Of the tool's definition when it was asked for.
    withdrawn: str | None = None  # Whose approval the rejection took back.

    def to_json(self) -> dict[str, Any]:
        shown = {name: getattr(self, name) for name in self.__struct_fields__ if name not in NOT_SHOWN}
        times = {"requested": timestamp(self.requested), "expires": timestamp(self.expires)}
        return shown | times | {name: msgspec.to_builtins(shown[name]) for name in ("repeats", "untrusted_targets")}


class Listed(msgspec.Struct, gc=False):
    """As much of an approval as it takes to count, order and filter thousands of them."""

    id: str
    binding: str
    agent: str
    run_id: str
    tool: str
    rule: str | None
    call_id: str
    requested: float
    status: Status = "pending"


_decode_listed = msgspec.json.Decoder(Listed).decode


def find(txn: Transaction, bindings: list[str]) -> Approval | None:
    for binding in bindings:
        stored = txn.get(f"approval:{binding}")
        if stored and (approval := msgspec.json.decode(stored, type=Approval)).expires > txn.now:
            return approval
    return None


def load(txn: Transaction, approval_id: str, binding: str) -> Approval | None:
    """None if it is no longer open, though a later request for the same call may be."""
    approval = find(txn, [binding])
    return approval if approval and approval.id == approval_id else None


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
    state.decided_by = approval.decided_by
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

    async def open(self) -> list[Listed]:
        """Those that are pending, or decided and not yet used or expired. The oldest is first."""
        found: list[Listed] = []
        for agent in await self._store.transact(GLOBAL, approval_index.agents):
            found += await self._open_of(agent)
            await asyncio.sleep(0)  # The embedded store answers without letting a call through.
        return sorted(found, key=lambda approval: approval.call_id)

    async def get(self, approval_id: str) -> Approval | None:
        entry = await self._store.transact(GLOBAL, lambda txn: approval_index.find(txn, approval_id))
        return entry and await self._store.transact(entry.agent, lambda txn: load(txn, approval_id, entry.binding))

    async def in_full(self, listed: Sequence[Listed]) -> list[Approval]:
        """Without any that have been used or have expired since they were listed."""

        def body(some: list[Listed], txn: Transaction) -> list[Approval]:
            return [approval for each in some if (approval := load(txn, each.id, each.binding))]

        by_agent: dict[str, list[Listed]] = {}
        for each in listed:
            by_agent.setdefault(each.agent, []).append(each)
        found: dict[str, Approval] = {}
        for agent, some in by_agent.items():
            found |= {each.id: each for each in await self._store.transact(agent, partial(body, some))}
            await asyncio.sleep(0)
        return [found[each.id] for each in listed if each.id in found]

    async def decide(
        self, approval_id: str, status: Status, operator: str, reason: str | None, valid_for: float, seen: str | None
    ) -> Approval:
        """`seen` is the status that the operator was shown, if that is known."""
        entry = await self._store.transact(GLOBAL, lambda txn: approval_index.find(txn, approval_id))

        def body(txn: Transaction) -> Approval | Refused:
            approval = entry and load(txn, approval_id, entry.binding)
            if approval is None:
                if (state := approval_states.load(txn, approval_id)) and state.status == "used":
                    return already_decided(approval_id, "used", state.decided_by)
                return not_open(approval_id)
            is_stale = approval.status != "pending" and seen not in (None, approval.status)
            if is_stale or status not in _MAY_BECOME[approval.status]:
                return already_decided(approval_id, approval.status, approval.decided_by)
            approval.withdrawn = approval.decided_by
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
            async with self.waited_for(call, approval_id, seconds):
                state = await self._waiting.until(call, approval_id, decided, seconds) or state
        return state.to_json()

    @asynccontextmanager
    async def waited_for(self, call: Call, approval_id: str, seconds: float) -> AsyncIterator[None]:
        """Lets approvers on every replica see that a caller is waiting."""
        count = partial(self._store.transact, call.agent.name)
        if seconds > 0:
            await count(lambda txn: approval_states.count_waiter(txn, approval_id, 1, seconds))
        try:
            yield
        finally:
            if seconds > 0:
                with suppress(Unavailable):  # The count expires with the wait.
                    await count(lambda txn: approval_states.count_waiter(txn, approval_id, -1, 0))

    async def _open_of(self, agent: str) -> list[Listed]:
        listed = await self._store.transact(GLOBAL, lambda txn: approval_index.of_agent(txn, agent))

        def body(txn: Transaction) -> list[Listed]:
            stored = ((approval_id, txn.get(f"approval:{entry.binding}")) for approval_id, entry in listed.items())
            return [each for wanted, value in stored if value and (each := _decode_listed(value)).id == wanted]

        return await self._store.transact(agent, body)


def not_open(approval_id: str) -> Refused:
    return not_found(f'No approval "{shorten(approval_id)}" is open. It may have expired or been used.')


def unknown(approval_id: str) -> Refused:
    return not_found(f'The log has no approval "{shorten(approval_id)}". It may have been pruned.')


def already_decided(approval_id: str, status: str, operator: str | None) -> Refused:
    decision, call = ("approved", "has been made") if status == "used" else (status, "has not been made")
    return conflict(f"{approval_id} is already {decision}, by {operator or 'an operator'}. The call {call}.")


def _list(approval: Approval, txn: Transaction) -> None:
    entry = approval_index.Entry(approval.agent, approval.binding, approval.expires, approval.status == "pending")
    approval_index.put(txn, approval.id, entry)
