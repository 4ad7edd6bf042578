"""Setting a plan and finishing its steps, for a model's built-in tools and for a harness."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from callgate_gateway.core.call import Call, Purpose
from callgate_gateway.core.errors import Code, Error, Executed, Refused, shorten
from callgate_gateway.core.offload import in_thread
from callgate_gateway.core.plan import Author, Check, Step
from callgate_gateway.core.run import Run
from callgate_gateway.guards.guard import Services
from callgate_gateway.pipeline.children import call_child
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.runs import plan_checks, plan_writes, plans, record, undo_log
from callgate_gateway.runs.inheritance import reminder
from callgate_gateway.runs.planner import Planner
from callgate_gateway.runs.plans import Standing, Summary
from callgate_gateway.runs.store import Opening
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.nearest import did_you_mean
from callgate_registry.schemas import Violation

MAX_OUTPUT_BYTES = 64 * 1024
# The tool answered, and that answer is the verdict: a record that is not found was not made.
_ANSWERED = (Code.TOOL_ERROR, Code.INVALID_OUTPUT)


class _Failure(msgspec.Struct):
    part: Literal["output", "check", "check_not_run"]
    reason: str
    violations: list[Violation] | None = None
    detail: Any = None
    cause: Error | None = None  # Why the check could not run.


@dataclass(frozen=True)
class Planning:
    call: Call  # For a harness it has no id, and only says who asks.
    snapshot: Snapshot
    services: Services

    @property
    def _author(self) -> Author:
        return "model" if self.call.id else "harness"

    async def set_plan(self, opening: Opening, written: Any) -> dict[str, Any]:
        snapshot, agent = self.snapshot, self.call.agent
        known = snapshot.tools, snapshot.policy, snapshot.limits_on(agent)
        planner = Planner(self.services.store, *known, agent, self.call.user, self._author)
        if self._author == "harness":  # A model's was checked with the arguments of its call.
            written = await planner.shaped(opening, {"plan": written})
        standing, summary = await planner.set(opening, written)
        plan, finished = standing.plan, standing.progress.finished
        risks = {
            "needs_approval": [each for each in plan.needs_approval if each not in finished],
            "cannot_undo": [each for each in plan.cannot_undo if each not in finished],
        }
        steps = msgspec.json.decode(msgspec.json.encode(list(plan.steps.values())))
        await self._record("run_planned", standing.run, set_by=plan.set_by, steps=steps, finished=[*finished], **risks)
        return summary.to_json() | risks

    async def finish_step(self, step_id: str, output: Any) -> dict[str, Any]:
        """Raises Refused if the step has not passed."""
        store, agent = self.services.store, self.call.agent.name

        def read(txn: Transaction) -> tuple[Standing, list[Run], Summary | None, dict[str, int]]:
            standing, lineage = self._load(txn)
            summary = self._summary_if_finished(txn, standing, step_id)
            begun = {} if summary else plan_writes.require_ended(txn, standing, step_id, shared=store.shared)
            return standing, lineage, summary, begun

        before, lineage, summary, begun = await store.transact(agent, read)
        if summary:
            return summary.to_json()
        step = before.plan.steps[step_id]
        failure, check_call_id = await _judge_output(step, output), None
        if step.check and not failure:
            failure, check_call_id = await self._run_check(step.check)
        about: dict[str, Any] = {"step": step_id, "check_call_id": check_call_id}
        if failure:
            about |= {"part": failure.part, "reason": failure.reason, "attempts": step.attempts}
        if failure and failure.cause:
            await self._record("step_failed", before.run, **about, attempt=None)
            raise Refused(_not_checked(step, failure.reason, failure.cause))

        def write(txn: Transaction) -> tuple[Summary, int | None]:
            standing, _ = self._load(txn)
            if standing.run.id != before.run.id or standing.progress.revision != before.progress.revision:
                raise plans.changed_meanwhile()
            if summary := self._summary_if_finished(txn, standing, step_id):
                return summary, None
            plan_writes.require_ended(txn, standing, step_id, shared=store.shared, since=begun)
            attempt = _count_attempt(txn, standing, step, passed=failure is None)
            if failure is None:
                plan_writes.forget(txn, standing, step_id)
                standing.progress.finish(step_id, txn.now, undo_log.head_of(txn, lineage[-1]).length)
            return standing.save(txn), attempt

        summary, attempt = await store.transact(agent, write, sync=True)
        if attempt and failure:
            await self._record("step_failed", before.run, **about, attempt=attempt)
            if attempt >= step.attempts:
                paused = {"agent": agent, "run_id": before.run.id, "reason": _why_paused(step, attempt)}
                await self.services.events.record("run_paused", None, paused)
            raise Refused(self._failed(before, step, failure, attempt, lineage))
        if attempt:
            await self._record("step_finished", before.run, **about)
        return summary.to_json()

    def _load(self, txn: Transaction) -> tuple[Standing, list[Run]]:
        lineage = record.lineage_of(txn, self.call.run_id)
        plans.require_running(lineage)
        if (run := plans.nearest(lineage)) is None:
            advice = "Send one with gate_plan first." if self._may_call("gate_plan") else "Carry on without this."
            raise Refused(Error(Code.INVALID_ARGUMENTS, "This run has no plan, so it has no steps.", advice))
        standing = plans.load(txn, run)
        if standing.plan.user not in ("", self.call.user):
            raise Refused(Error(Code.DENIED, plans.OTHER_USER, "Use a run of your own."))
        return standing, lineage

    def _summary_if_finished(self, txn: Transaction, standing: Standing, step_id: str) -> Summary | None:
        """None for an open step. Refuses any other."""
        steps, finished = standing.plan.steps, standing.progress.finished
        waiting_for = [each for each in steps[step_id].needs if each not in finished] if step_id in steps else None
        if waiting_for == [] and step_id not in finished:
            return None
        summary = plans.summary_of(txn, standing.run) or standing.save(txn)
        if step_id in finished:
            return summary
        if waiting_for:
            fault = f'The step "{step_id}" is not open yet: it needs {shorten(", ".join(waiting_for), 200)}.'
        else:
            fault = f'No step has the id "{shorten(step_id)}".{did_you_mean(step_id, steps)}'
        message, advice = f"{fault} {summary.in_words()}", "Do an open step, and finish that."
        raise Refused(Error(Code.INVALID_ARGUMENTS, message, advice, violations=[Violation("/id", fault)]))

    async def _run_check(self, check: Check) -> tuple[_Failure | None, str | None]:
        tool = self.snapshot.tools.get(check.tool)
        if tool and tool.effect is not Effect.READ and self._may_call(tool.name):  # The files have changed since.
            cause = Error(Code.DENIED, f"{tool.name} is no longer a read.", "The step needs another check.")
            return _Failure("check_not_run", cause.message, cause=cause), None
        execute = self.services.execute
        answer = await call_child(execute, self.call, Purpose.CHECK, check.tool, check.args, self.snapshot)
        error, result, call_id = answer.error, answer.outcome.result, answer.outcome.call_id
        if answer.is_absent and "null" in plan_checks.words_of(check.expect):  # As in the check of a deletion.
            error = None
        if error and error.code in _ANSWERED and not error.retryable:
            return _Failure("check", f"Its check failed. {error.message}", detail=error.detail), call_id
        if error or not (tool and result) or answer.outcome.needs_input:
            cause = error or Error(Code.TOOL_ERROR, f"{check.tool} asked for input.", "The step needs another check.")
            return _Failure("check_not_run", cause.message, cause=cause), call_id
        if not check.expect:
            return None, call_id
        try:
            # The value is the one that the agent may see, or a condition could spell out what a mask hides.
            unmet = await in_thread(plan_checks.why_unmet, check.expect, tool.shown, check.args, answer.value)
        except plan_checks.Unusable as fault:
            cause = Error(Code.DENIED, str(fault), "The step needs another check.")
            return _Failure("check_not_run", cause.message, cause=cause), call_id
        if unmet:
            return _Failure("check", f"Its check called {check.tool}, and {unmet}.", detail=result.words()), call_id
        return None, call_id

    def _failed(self, standing: Standing, step: Step, failure: _Failure, attempt: int, lineage: list[Run]) -> Error:
        message = (
            f'The step "{step.id}" is not finished. {failure.reason} That was attempt {attempt} of {step.attempts}.'
        )
        if attempt >= step.attempts:
            advice = "The run is now paused for a person. Stop and tell the user."
        else:
            advice = " Or ".join(self._ways_on(standing, step, failure))
            advice += f" The step's goal: {shorten(step.goal, 500)}" * bool(step.goal) + reminder(lineage)
        fields = {"violations": failure.violations, "detail": failure.detail}
        return Error(Code.INVALID_OUTPUT, message, advice, Executed.NO, **fields)

    def _ways_on(self, standing: Standing, step: Step, failure: _Failure) -> list[str]:
        """Only those that are open to this caller."""
        is_model = self._author == "model"
        fix = "correct the output" if failure.part == "output" else "fix the cause"
        ways = [f"Repair it: {fix}, then {'call gate_finish_step' if is_model else 'finish the step'} again."]
        if not is_model:
            return [*ways, "roll back, with the run's /rollback.", "open the run again with a new plan."]
        if self._may_call("gate_rollback"):
            last = next(reversed(standing.progress.finished), None) if standing.run.id == self.call.run_id else None
            arguments = msgspec.json.encode({"to": last} if last else {}).decode()
            ways.append(f"roll back: call gate_rollback with {arguments}.")
        else:
            ways.append("ask the user to roll back what was done.")
        given = standing.plan.harness_steps.get(step.id)
        if self._may_call("gate_plan"):
            kept = "this step and the finished ones" if given else "the finished steps"
            ways.append(f"send a new plan with gate_plan, which keeps {kept}.")
        if given and given.check and failure.part == "check":
            ways.append("tell the user, if the check is what is wrong: you cannot change it.")
        return ways

    def _may_call(self, name: str) -> bool:
        return name in self.snapshot.tools and self.snapshot.offers(self.call.agent, self.snapshot.tools[name])

    async def _record(self, action: str, run: Run, **detail: Any) -> None:
        about = {"agent": self.call.agent.name, "run_id": run.id, "call_id": self.call.id or None}
        await self.services.events.record(action, None, about | detail)


async def _judge_output(step: Step, output: Any) -> _Failure | None:
    if (document := step.output_schema) is None:
        return None
    if len(msgspec.json.encode(output)) > MAX_OUTPUT_BYTES:
        message = f"The step was not checked: its output may take {MAX_OUTPUT_BYTES >> 10} KiB."
        raise Refused(Error(Code.TOO_LARGE, message, "Send a shorter output."))
    violations = await in_thread(lambda: plan_checks.output_schema(document).violations(output))
    located = [Violation(f"/output{each.path}", each.message) for each in violations]
    return _Failure("output", "Its output does not meet its output_schema.", located) if located else None


def _count_attempt(txn: Transaction, standing: Standing, step: Step, *, passed: bool) -> int:
    progress, run = standing.progress, standing.run
    attempt = progress.failures.pop(step.id, 0) + 1
    if passed:
        return attempt
    if attempt < step.attempts:
        progress.failures[step.id] = attempt
    else:  # Whoever resumes the run gives the step its attempts afresh.
        run.paused, run.status = _why_paused(step, attempt), "needs_input"
        record.save(txn, run)
    return attempt


def _why_paused(step: Step, attempt: int) -> str:
    return f'the step "{step.id}" failed {"once" if attempt == 1 else f"{attempt} times"}'


def _not_checked(step: Step, reason: str, cause: Error) -> Error:
    message = f'The step "{step.id}" is not finished: its check could not run, which uses no attempt. {reason}'
    if cause.approval_id and cause.retryable:
        advice = "Tell the user. Once it is approved, finish the step again."
    elif cause.retryable or cause.code in (Code.UPSTREAM_FAILED, Code.UPSTREAM_TIMEOUT):
        advice = "Do not repeat the step's work. Wait a moment, and finish the step again."
    else:
        advice = "Do not repeat the step's work. Tell the user, or make a new plan with another check."
    kept = {name: getattr(cause, name) for name in ("retryable", "retry_after", "approval_id")}
    return Error(cause.code, message, advice, **kept)
