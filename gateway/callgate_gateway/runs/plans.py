"""What the store holds of a run's plan, and how it changes. Everything here runs inside a transaction.

A step is open when it is unfinished and all that it needs is finished. A write may run only if an open step lists its
tool, in every plan of the run's lineage, and an open step of the harness's own plan does too.

Each change writes out the open tools and the summary, so that no other call reads the plan, however long it is.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from callgate_gateway.core.call import new_id
from callgate_gateway.core.errors import Code, Error, Refused, shorten, unavailable
from callgate_gateway.core.plan import Author, Check, Step
from callgate_gateway.core.run import ENDED, KEEP_SECONDS, Run
from callgate_gateway.runs import record
from callgate_gateway.store.protocol import Transaction

_OPEN_SHOWN = 10
_IDS_SHOWN = 20
_IN_A_REFUSAL = 5
OTHER_USER = "Another user of this agent made the run's plan."


class Plan(Struct, frozen=True, omit_defaults=True):
    steps: dict[str, Step]
    set_by: Author
    bounds: dict[str, Step] = {}  # The harness's own steps, where a model has changed or added to them.
    user: str = ""  # Whose model wrote it, where several users share the agent's name.
    needs_approval: tuple[str, ...] = ()
    cannot_undo: tuple[str, ...] = ()

    @property
    def harness_steps(self) -> dict[str, Step]:
        return self.bounds or (self.steps if self.set_by == "harness" else {})


class Position(Struct, frozen=True, array_like=True, gc=False):
    """Where in its run a step ended."""

    id: str  # Sorts among the ids of calls, and after that of every step before it.
    writes: int  # The length of the undo log. Unlike an id's time, that does not depend on any replica's clock.


class Progress(Struct, omit_defaults=True):
    finished: dict[str, Position] = {}  # In the order in which they ended.
    failures: dict[str, int] = {}
    revision: int = 0  # Moves with each new plan and rollback, which outdate a check that is under way.

    def finish(self, step_id: str, now: float, writes: int) -> None:
        last = next(reversed(self.finished.values()), None)
        self.finished[step_id] = Position(max(new_id(now), f"{last.id}0" if last else ""), writes)


class OpenStep(Struct, omit_defaults=True, kw_only=True):
    id: str
    goal: str
    input: Any = None
    tools: list[str]
    output_schema: dict[str, Any] | None = None
    check: Check | None = None
    attempts_left: int


class Summary(Struct):
    """Where a plan stands, in a size that does not grow with it."""

    set_by: Author
    steps: int
    unfinished: int
    finished: list[str]
    open: list[OpenStep]
    more_open: int
    needs_approval: list[str]
    cannot_undo: list[str]
    user: str = ""

    def is_hidden_from(self, user: str | None) -> bool:
        return user is not None and self.user not in ("", user)

    def to_json(self, *, ended: bool = False) -> dict[str, Any]:
        shown: dict[str, Any] = msgspec.to_builtins(self)
        del shown["user"]
        if ended:
            return shown | {"next_step": "The run has ended, so no more steps can be done."}
        advice = "Do an open step with its tools, then call gate_finish_step with its id."
        return shown | {"next_step": advice if self.open else "Every step is finished. Tell the user the result."}

    def in_words(self) -> str:
        if not self.open:
            return "Every step of the plan is finished."
        told = [
            f'"{step.id}"{f" ({shorten(step.goal, 200)})" if step.goal else ""}, with '
            + (shorten(", ".join(step.tools), 300) or "reads only")
            for step in self.open[:_IN_A_REFUSAL]
        ]
        more = len(self.open) + self.more_open - len(told)
        return f"Open steps: {'; '.join(told)}{f'; and {more} more' if more else ''}."


class Standing(Struct):
    """A plan in force, and how far its run has got."""

    run: Run
    plan: Plan
    progress: Progress

    def unfinished(self, steps: dict[str, Step]) -> list[Step]:
        finished = self.progress.finished
        return [step for step_id, step in steps.items() if step_id not in finished]

    def open_among(self, steps: dict[str, Step]) -> list[Step]:
        finished = set(self.progress.finished)
        return [step for step_id, step in steps.items() if finished.issuperset(step.needs) and step_id not in finished]

    def tools_closed_by(self, step_id: str) -> set[str]:
        """Those that no other step keeps open once this one ends."""
        steps = self.plan.harness_steps if step_id in self.plan.harness_steps else self.plan.steps
        return set(steps[step_id].tools) - tools_of(step for step in self.open_among(steps) if step.id != step_id)

    def save(self, txn: Transaction) -> Summary:
        """All but the plan itself."""
        plan, progress, opened = self.plan, self.progress, self.open_among(self.plan.steps)
        step_by_tool = {tool: step.id for step in reversed(opened) for tool in step.tools}
        if plan.bounds:
            allowed = tools_of(self.open_among(plan.bounds))
            step_by_tool = {tool: step_id for tool, step_id in step_by_tool.items() if tool in allowed}
        summary = Summary(
            plan.set_by,
            len(plan.steps),
            len(plan.steps) - len(progress.finished),
            list(progress.finished)[-_IDS_SHOWN:],
            [self._shown(step, step_by_tool) for step in opened[:_OPEN_SHOWN]],
            max(0, len(opened) - _OPEN_SHOWN),
            [each for each in plan.needs_approval if each not in progress.finished][:_IDS_SHOWN],
            [each for each in plan.cannot_undo if each not in progress.finished][:_IDS_SHOWN],
            plan.user,
        )
        lines = "".join(f"\n{tool}\t{step_id}" for tool, step_id in step_by_tool.items()) + "\n"
        txn.put(f"plan_tools:{self.run.id}", lines.encode(), KEEP_SECONDS)
        txn.put(f"plan_progress:{self.run.id}", msgspec.json.encode(progress), KEEP_SECONDS)
        txn.put(f"plan_summary:{self.run.id}", msgspec.json.encode(summary), KEEP_SECONDS)
        return summary

    def _shown(self, step: Step, open_tools: dict[str, str]) -> OpenStep:
        return OpenStep(
            id=step.id,
            goal=step.goal,
            input=step.input,
            tools=[tool for tool in step.tools if tool in open_tools],
            output_schema=step.output_schema,
            check=step.check,
            attempts_left=max(1, step.attempts - self.progress.failures.get(step.id, 0)),
        )


_decode_plan = lru_cache(maxsize=16)(msgspec.json.Decoder(Plan).decode)
_decode_progress = msgspec.json.Decoder(Progress).decode
_decode_summary = msgspec.json.Decoder(Summary).decode


def tools_of(steps: Iterable[Step]) -> set[str]:
    return {tool for step in steps for tool in step.tools}


def load(txn: Transaction, run: Run) -> Standing:
    """Of a run that is planned."""
    plan, progress = txn.get(f"plan:{run.id}"), txn.get(f"plan_progress:{run.id}")
    if not (plan and progress):
        raise Refused(unavailable("the store has lost the run's plan"))
    return Standing(run, _decode_plan(plan), _decode_progress(progress))


def start(txn: Transaction, standing: Standing) -> Summary:
    """Puts a new plan in force. The caller saves the run."""
    standing.run.planned = True
    standing.progress.revision += 1
    txn.put(f"plan:{standing.run.id}", msgspec.json.encode(standing.plan), KEEP_SECONDS)
    return standing.save(txn)


def nearest(lineage: list[Run]) -> Run | None:
    """The run whose plan a call works on: its own, or else the closest above it."""
    return next((run for run in lineage if run.planned), None)


def summary_of(txn: Transaction, run: Run | None) -> Summary | None:
    return _decode_summary(stored) if run and (stored := txn.get(f"plan_summary:{run.id}")) else None


def step_for(txn: Transaction, run: Run, tool_name: str) -> str | None:
    """The first open step that lists the tool."""
    lines, key = txn.get(f"plan_tools:{run.id}") or b"", f"\n{tool_name}\t".encode()
    if (at := lines.find(key)) < 0:
        return None
    return lines[at + len(key) : lines.index(b"\n", at + 1)].decode()


def require_running(lineage: list[Run]) -> None:
    for run in lineage:
        if run.status in ENDED:
            raise Refused(Error(Code.HALTED, f"The run is {run.status}.", "Stop. More work needs a new run."))
        if run.paused:
            advice = "Stop and tell the user. Only an operator can resume it."
            raise Refused(Error(Code.HALTED, f"The run is paused, after {run.paused}.", advice, retryable=True))


def require_finished(txn: Transaction, run: Run) -> None:
    """Only the harness's own steps: it may know nothing of a plan that its model made."""
    standing = load(txn, run)
    if left := [step.id for step in standing.unfinished(standing.plan.harness_steps)]:
        message = f"The run cannot be completed: its plan has unfinished steps ({shorten(', '.join(left), 200)})."
        advice = "Finish them, send a plan without them, or end the run as failed or cancelled."
        raise Refused(Error(Code.CONFLICT, message, advice))


def changed_meanwhile() -> Refused:
    message = "Nothing was changed: the run's plan moved on while this was being checked."
    return Refused(Error(Code.IN_PROGRESS, message, "Send the same call again.", retryable=True, retry_after=1))


def position_of(txn: Transaction, run_id: str, step_id: str) -> Position | None:
    """None unless that step of the run is finished."""
    run = record.load(txn, run_id)
    return load(txn, run).progress.finished.get(step_id) if run and run.planned else None


def reopen_after(txn: Transaction, run_id: str, after: str) -> list[str]:
    """At the end of a rollback: reopens the run's own steps that ended after that id, and names them."""
    run = record.load(txn, run_id)
    return _reopen(txn, run, lambda ended: ended.id > after) if run and run.planned else []


def reopen_built_on(txn: Transaction, run_id: str, write: int) -> list[str]:
    """When the write with that number is undone: reopens the steps that ended after it, in its run and those above."""
    planned = [run for run in record.lineage_of(txn, run_id) if run.planned]
    return [step_id for run in planned for step_id in _reopen(txn, run, lambda ended: ended.writes >= write)]


def _reopen(txn: Transaction, run: Run, is_undone: Callable[[Position], bool]) -> list[str]:
    standing = load(txn, run)
    reopened = [step_id for step_id, ended in standing.progress.finished.items() if is_undone(ended)]
    for step_id in reopened:
        del standing.progress.finished[step_id]
    standing.progress.revision += 1
    standing.save(txn)
    return reopened
