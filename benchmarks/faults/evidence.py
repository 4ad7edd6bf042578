"""What a run leaves. Times are monotonic seconds.

Each request has a trace id of its own, which the gateway passes on and records. That joins the three accounts of it.
A rollback's calls have none, and are joined by their tool and `ref`.
"""

from dataclasses import dataclass, field
from typing import Any

SUCCESS = "success"
ACCEPTED = "accepted"  # To go on in the background.
NO_ANSWER = "no answer"


@dataclass(frozen=True)
class Receipt:
    """A request, as the upstream saw it."""

    trace: str
    tool: str
    arguments: dict[str, Any]
    time: float
    fault: str | None = None
    acted: bool = True  # False only after a 429. After any other fault a tool may have acted, so this one has.


@dataclass(frozen=True)
class Answer:
    """A request, as the agent saw it."""

    trace: str
    tool: str
    protocol: str
    began: float
    ended: float
    code: str
    call_id: str | None = None
    executed: str = "unknown"
    replayed: bool = False
    rule: str | None = None
    approval_id: str | None = None
    replica: str | None = None  # As a balancer names it.


@dataclass(frozen=True)
class Record:
    """A row of the log in PostgreSQL."""

    kind: str
    id: str
    outcome: str
    trace: str | None
    purpose: str | None = None  # Of a call that the gateway made for another.


@dataclass(frozen=True)
class Fetched:
    """How a background call was said to have ended."""

    ref: str
    code: str
    executed: str


@dataclass(frozen=True)
class Outage:
    kind: str
    began: float
    ended: float


@dataclass
class Evidence:
    receipts: list[Receipt] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    approved: dict[str, float] = field(default_factory=dict)  # When an approval was first sent, by the call's `ref`.
    outages: list[Outage] = field(default_factory=list)
    cut_off: list[str] = field(default_factory=list)  # The kind of each long piece of work that a kill ended.
    fetched: list[Fetched] = field(default_factory=list)
    rolled_back: list[str] = field(default_factory=list)  # Runs whose rollback was reported complete.
    unfinished: list[str] = field(default_factory=list)  # Long work that was given time, and never ended.
    log: list[Record] = field(default_factory=list)
    verify_problems: list[str] = field(default_factory=list)
    replica_problems: list[str] = field(default_factory=list)

    def answers_during(self, *kinds: str) -> list[Answer]:
        outages = [outage for outage in self.outages if outage.kind in kinds]
        return [
            answer
            for answer in self.answers
            if any(answer.began < outage.ended and answer.ended > outage.began for outage in outages)
        ]
