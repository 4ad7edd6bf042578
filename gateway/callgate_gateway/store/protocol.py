"""What a store does: run a plan as one atomic transaction.

A plan is a plain function with no I/O. It reads and writes through a `Transaction`, and either all that it wrote
happens, against exactly the values that it read, or none of it does. A store may run a plan more than once.
A plan that raises `Refused` writes nothing, and that too is decided on values that were current.

Entries are for what changes rarely. What every call changes goes in a counter or a log, whose updates never conflict.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, TypeVar

from msgspec import Struct

T = TypeVar("T")

GLOBAL = ""  # The scope of what belongs to no agent. A transaction stays inside one scope.
FOREVER = 0.0


class Put(NamedTuple):
    value: bytes | None  # None deletes.
    ttl_seconds: float


class Append(Struct, frozen=True, gc=False):
    key: str
    line: bytes  # Holds no line break.
    keep_lines: int
    ttl_seconds: float


class Spend(Struct, frozen=True, gc=False):
    """Adds to one bucket of a counter. A counter's total is that of its buckets that have not expired."""

    key: str
    bucket: int
    amount: int  # A negative one gives back.
    expires: float  # Moves the bucket's expiry, but never to an earlier time.
    most: int | None = None  # If the total would pass this, the whole transaction does nothing.


class Bucket(Struct, frozen=True, gc=False, array_like=True, order=True):
    number: int
    amount: int
    expires: float


class Transaction:
    __slots__ = ("_read", "appends", "counters", "logs", "overspent", "puts", "spends", "storing")

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = read
        self.puts: dict[str, Put] = {}
        self.appends: list[Append] = []
        self.spends: dict[str, Spend] = {}  # By key.
        # Filled in by the store, with things as they were before this transaction.
        self.logs: dict[str, bytes] = {}
        self.counters: dict[str, list[Bucket]] = {}
        self.overspent = False
        self.storing: Awaitable[None] | None = None

    def get(self, key: str) -> bytes | None:
        return self.puts[key].value if key in self.puts else self._read(key)

    def put(self, key: str, value: bytes, ttl_seconds: float) -> None:
        self.puts[key] = Put(value, ttl_seconds)

    def delete(self, key: str) -> None:
        self.puts[key] = Put(None, 0)

    def append(self, key: str, line: bytes, keep_lines: int, ttl_seconds: float) -> None:
        self.appends.append(Append(key, line, keep_lines, ttl_seconds))

    def fetch_log(self, key: str) -> None:
        self.logs[key] = b""


class Store(Protocol):
    shared: bool  # Whether other processes may be using it.

    async def transact(
        self,
        scope: str,
        plan: Callable[[Transaction], T],
        *,
        durable: bool = False,
        wait: bool = True,
        insist: bool = False,
        undo: Callable[[Transaction, T], None] | None = None,
    ) -> tuple[T, Transaction]:
        """Raises Unavailable. With `durable`, what was written survives a loss of power, as far as the store can say.

        Without `wait`, it may return while it is still `storing`. Nothing may rely on the write until that is awaited.

        A store across a network may raise before it knows what happened. It then keeps trying a plan that has `insist`,
        and runs `undo` if the plan turns out to have been committed. So does a store that commits and cannot sync.
        """

    async def problem(self) -> str | None:
        """Why the store cannot be used now, if it cannot."""

    async def close(self) -> None: ...
