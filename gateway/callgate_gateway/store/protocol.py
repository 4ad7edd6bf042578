"""What a store does: run a function as one atomic transaction.

The function does no I/O. It reads and writes through a `Transaction`, and either all that it wrote happens, against
exactly the values that it read, or none of it does. A store may run it more than once. If it raises, nothing is
written, and that too is decided on values that were current.

Entries are for what changes rarely. What every call changes goes in a counter or a log, whose updates never conflict.

A transaction reaches past its scope only to the counters in `shared`, which a store may change in a step of their own:
before a `begin`, and after anything else. They are never overspent. A crash between the steps leaves them too high.
"""

from collections.abc import Awaitable, Callable
from typing import NewType, Protocol, TypeVar

from msgspec import Struct

T = TypeVar("T")

GLOBAL = ""  # The scope of what belongs to no agent. A transaction stays inside one scope.
FOREVER = 0.0

Puts = dict[str, tuple[bytes | None, float]]  # A value, or None to delete, and its time to live.
Ticket = NewType("Ticket", str)  # Shows that a call's reservations and intent are stored, and names their scope.


class Append(Struct, frozen=True, gc=False):
    """Adds to a log. A crash may lose a log's last lines."""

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

    def reversed(self) -> "Spend":
        return Spend(self.key, self.bucket, -self.amount, 0)


class Bucket(Struct, frozen=True, gc=False, array_like=True, order=True):
    number: int
    amount: int
    expires: float


class Transaction(Struct):
    now: float
    puts: Puts
    get: Callable[[str], bytes | None]  # It sees `puts`.
    appends: list[Append] = []
    spends: dict[str, Spend] = {}  # By key.
    shared: dict[str, Spend] = {}  # Likewise, on the counters of GLOBAL. Only in a `begin` may one have a `most`.
    urgent: bool = False  # It has an entry that a crash must not lose.
    dry_run: bool = False  # Bring back the counters and logs, and write nothing.
    undo: Callable[["Transaction"], None] | None = None  # For a `begin` that was written, and then gave no ticket.
    # Filled in by the store, with things as they were before this transaction. To ask for a log, add its key.
    logs: dict[str, bytes] = {}
    counters: dict[str, list[Bucket]] = {}
    overspent: bool = False

    def put(self, key: str, value: bytes | None, ttl_seconds: float, *, lazy: bool = False) -> None:
        """A `lazy` entry is worth no commit of its own: it goes with the next one."""
        self.puts[key] = value, ttl_seconds
        self.urgent = self.urgent or not lazy

    def delete(self, key: str) -> None:
        self.put(key, None, 0)


Body = Callable[[Transaction], T]
RecordIntent = Callable[[], Awaitable[None]]
Confirm = Callable[[Transaction, T], RecordIntent]


class Store(Protocol):
    """Each method raises Unavailable. With `sync`, what was written survives a loss of power, as far as it can say."""

    shared: bool  # Whether other processes may be using it.

    async def begin(self, scope: str, admit: Body[T], confirm: Confirm[T], *, sync: bool) -> Ticket:
        """`confirm` sees what `admit` brought back, and returns what records the intent. A failure holds nothing."""

    async def finish(self, ticket: Ticket, settle: Body[None], /) -> object:
        """A store that is away keeps trying, even after it has raised."""

    async def transact(self, scope: str, body: Body[T], *, sync: bool = False) -> T: ...

    async def problem(self) -> str | None:
        """Why the store cannot be used now, if it cannot."""

    async def partial_outage(self) -> str | None:
        """Why some scopes cannot be used now, though `problem` finds none."""

    async def close(self) -> None: ...
