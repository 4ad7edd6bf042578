"""A run: one task of one agent.

A named run lasts until thirty days after its last call. The implicit run may be many tasks, so it has no record, and
remembers its labels for a sliding hour.
"""

from typing import Literal

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN

IMPLICIT_SECONDS = 3600
# Rewriting a run at every call would make parallel calls conflict, so it is renewed hourly and kept an hour longer.
RENEW_SECONDS = 3600
KEEP_SECONDS = 30 * 86_400 + RENEW_SECONDS

Status = Literal["pending", "running", "needs_input", "completed", "failed", "cancelled"]
ENDED = ("completed", "failed", "cancelled")


class Budget(msgspec.Struct, omit_defaults=True, frozen=True):
    calls: int | None = None
    duration: float | None = None
    tokens: int | None = None
    cost: float | None = None


class Run(msgspec.Struct, omit_defaults=True):
    id: str
    created: float
    renewed: float
    started: float | None = None  # At its first call.
    status: Status = "pending"
    goal: str | None = None
    goal_is_late: bool = False  # It was given after its family's first untrusted read, so a model may have written it.
    constraints: list[str] = []  # Restated wherever its goal is.
    planned: bool = False
    parent: str | None = None
    scope: list[tuple[str, ...]] = []  # Lists of globs. A tool must match one glob of every list.
    budget: Budget | None = None
    paused: str | None = None  # Why. Only an operator clears it.
    resumed_after: str = ""  # A call id. Earlier steps no longer count towards a pause.
    allowance: int = 0  # How often an operator has started its limits afresh.

    @property
    def stopped(self) -> bool:
        return self.status in ENDED or self.paused is not None

    @property
    def account(self) -> str:
        """What its spending is counted under."""
        return f"{self.id}\t{self.allowance}" if self.allowance else self.id

    @property
    def family(self) -> str:
        """Of a root: what its duplicates are kept under. A later run of the same name is another family."""
        return self.id if self.id == IMPLICIT_RUN else f"{self.id}\t{self.created}"
