"""A run's recent steps, one short line each. The store sends them all with every admission.

    6b49d200,3f9a1c07be,5d20e8a4,S read_file
    time     call       result   kind, tool, and for a failure the sketch of its arguments

A step is marked as new when it is written, so that most questions are answered by searching the bytes.
"""

from enum import StrEnum

import msgspec

from callgate_gateway.store.protocol import Append, Transaction

LOG_PREFIX = "loops:"  # With a run's id, the key of its history.
_STEPS = 64  # Three turns of a cycle of twenty calls, or twenty turns of a cycle of three.
_IDLE_SECONDS = 1800
OUTAGE = "?"  # Starts the result of a call that the tool never answered, or answered with a 5xx.


class Kind(StrEnum):
    NEW_SUCCESS = "S"
    SUCCESS = "s"
    NEW_FAILURE = "F"
    FAILURE = "f"
    REJECTED = "r"  # Invalid or denied, so the tool never saw it.
    TOLD_TO_WAIT = "w"


NEW_KINDS = Kind.NEW_SUCCESS, Kind.NEW_FAILURE


class Entry(msgspec.Struct):
    time: int
    call: str
    result: str
    kind: str
    tool: str
    sketch: str = ""

    def encode(self, after: bytes | None = None) -> bytes:
        """Given the history that it comes `after`, it is first marked if it is new.

        Success with other arguments is work done, whatever it answers. A failure must say something new.
        """
        if after is not None:
            if self.kind is Kind.SUCCESS and f",{self.call},{self.result},".encode() not in after:
                self.kind = Kind.NEW_SUCCESS
            elif self.kind is Kind.FAILURE and f",{self.result},".encode() not in after:
                self.kind = Kind.NEW_FAILURE
        return f"{self.time:x},{self.call},{self.result},{self.kind} {self.tool} {self.sketch}".encode()

    @classmethod
    def decode(cls, line: bytes) -> "Entry":
        head, tool, sketch = line.decode().split(" ")
        time, call, result, kind = head.split(",")
        return cls(int(time, 16), call, result, kind, tool, sketch)

    @property
    def is_new(self) -> bool:
        return self.kind in NEW_KINDS

    @property
    def met_outage(self) -> bool:
        return self.result.startswith(OUTAGE)

    def repeats(self, other: "Entry") -> bool:
        return self.call == other.call and self.result == other.result


NEW_SUCCESS = f",{Kind.NEW_SUCCESS} ".encode()


def decode(history: bytes) -> list[Entry]:
    return [Entry.decode(line) for line in history.splitlines()]


def append(txn: Transaction, run_id: str, line: bytes) -> None:
    txn.appends.append(Append(LOG_PREFIX + run_id, line, _STEPS, _IDLE_SECONDS))


def note_rollback(txn: Transaction, run_id: str) -> None:
    """A new step, so that doing the undone work again continues no loop."""
    append(txn, run_id, Entry(int(txn.now), "-", "-", Kind.NEW_SUCCESS, "gate_rollback").encode())
