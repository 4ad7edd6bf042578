"""What a task has beyond its call's own record: its status, its questions and their answers, and a wish to cancel."""

import hmac
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from callgate_gateway.core.call import Agent
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.pipeline.users import user_of
from callgate_gateway.runs.answers import KEEP_SECONDS
from callgate_gateway.store.protocol import Transaction

T = TypeVar("T")
Message = dict[str, Any]

MAX_LISTED = 200
MAX_RESULT_BYTES = 32 << 20  # Of all the results that a user's tasks hold themselves.


class Record(Struct, omit_defaults=True):
    call_id: str  # That of its latest round.
    updated: float = 0
    message: str | None = None
    questions: dict[str, Message] = {}
    responses: dict[str, Message] = {}  # Until the replica that runs the call takes them.
    cancelled: bool = False
    result: Message | None = None  # If no call's record has it, as when the call was refused.


class TaskRecords:
    """Those of one user of one agent. Its methods raise Unavailable."""

    def __init__(self, gateway: Gateway, agent: Agent) -> None:
        self.agent = agent
        self._gateway = gateway
        self._user = user_of(gateway.snapshots.snapshot, agent)
        self._list_key = f"tasks:{self._user}"

    def id_for(self, call_id: str) -> str:
        """Call ids can be guessed. This cannot, and is of no use to anyone else."""
        return f"{call_id}.{self._gateway.fingerprints.of('task', self.agent.name, self._user, call_id)}"

    def owns(self, task_id: str) -> bool:
        return task_id.isascii() and hmac.compare_digest(task_id, self.id_for(first_call_id(task_id)))

    async def read(self, task_id: str) -> Record:
        return await self._transact(lambda txn: _read(txn, task_id))

    async def change(self, task_id: str, change: Callable[[Record], T]) -> T:
        """Stores what `change` does to the record, and wakes those who wait on the task. It may be run again."""

        def body(txn: Transaction) -> tuple[T, bool]:
            record = _read(txn, task_id)
            before, value = msgspec.json.encode(record), change(record)
            if is_changed := msgspec.json.encode(record) != before:
                record.updated = txn.now
                txn.put(_key(task_id), data := msgspec.json.encode(record), KEEP_SECONDS)
                if record.result is not None:
                    self._enlist(txn, task_id, len(data))
            return value, is_changed

        value, is_changed = await self._transact(body)
        if is_changed:
            await self._gateway.waiting.wakeups.signal(signal_of(task_id))
        return value

    async def enlist(self, task_id: str) -> None:
        await self._transact(lambda txn: self._enlist(txn, task_id, 0))

    async def newest(self) -> list[str]:
        return sorted(await self._transact(self._listed), reverse=True)

    def _listed(self, txn: Transaction) -> dict[str, int]:
        """Each task, and the bytes of the result that it holds. The oldest is first."""
        return msgspec.json.decode(txn.get(self._list_key) or b"{}", type=dict[str, int])

    def _enlist(self, txn: Transaction, task_id: str, size_bytes: int) -> None:
        listed = self._listed(txn)
        listed[task_id] = size_bytes or listed.get(task_id, 0)
        for other in [each for each in listed if each != task_id]:
            if len(listed) > MAX_LISTED or (listed[other] and sum(listed.values()) > MAX_RESULT_BYTES):
                # No limit counts refused calls, so their results cannot all be kept.
                if listed[other]:
                    txn.delete(_key(other))
                del listed[other]
        txn.put(self._list_key, msgspec.json.encode(listed), KEEP_SECONDS)

    async def _transact(self, body: Callable[[Transaction], T]) -> T:
        return await self._gateway.store.transact(self.agent.name, body)


def first_call_id(task_id: str) -> str:
    return task_id.partition(".")[0]


def signal_of(task_id: str) -> str:
    return f"task of {first_call_id(task_id)}"


def _key(task_id: str) -> str:
    return f"task:{first_call_id(task_id)}"


def _read(txn: Transaction, task_id: str) -> Record:
    data = txn.get(_key(task_id))
    return msgspec.json.decode(data, type=Record) if data else Record(first_call_id(task_id))
