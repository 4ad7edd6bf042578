"""How an evaluation's runs are known in the audit log. This is a stored format."""

import re
from typing import NamedTuple

NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,59}"  # Of an evaluation.
CHECK_PREFIX = "eval-check:"  # Of the runs in which tasks' checks are made. They are no agent's work.
_RUN_ID = re.compile(f"eval:({NAME}):(.+):([0-9]+)")
_VERDICT = re.compile(r"Evaluation: (?:passed|not judged|failed \((.+?)\))\.(?: Task length: ([0-9]{1,9})\.)?")


class Mark(NamedTuple):
    evaluation: str
    task: str
    repeat: int

    @property
    def run_id(self) -> str:
        return f"{run_prefix(self.evaluation)}{self.task}:{self.repeat}"

    @property
    def check_run_id(self) -> str:
        return CHECK_PREFIX + self.run_id.removeprefix("eval:")


def run_prefix(evaluation: str) -> str:
    return f"eval:{evaluation}:"


def read_mark(run_id: str) -> Mark | None:
    return Mark(found[1], found[2], int(found[3])) if (found := _RUN_ID.fullmatch(run_id)) else None


def verdict_note(passed: bool | None, cause: str | None, length: int | None) -> str:
    """A run's last note."""
    verdict = "not judged" if passed is None else "passed" if passed else f"failed ({cause})"
    return f"Evaluation: {verdict}." + (f" Task length: {length}." if length else "")


def read_verdict(note: str) -> tuple[str | None, int | None] | None:
    """The cause of failure and the task's length, if this note is a verdict."""
    found = _VERDICT.match(note)
    return (found[1], int(found[2]) if found[2] else None) if found else None
