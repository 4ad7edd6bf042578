"""One run of one task: the loop between the model and the gateway, and the verdict on it."""

import json
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from callgate_gateway.analysis.evaluation.figures import Attempt, Trial
from callgate_gateway.analysis.evaluation.gateway import Gateway, accepted, running_call
from callgate_gateway.analysis.evaluation.marks import Mark, verdict_note
from callgate_gateway.analysis.evaluation.model import Fatal, GaveUp, Json, Model, Outage, Reply, ToolCall, read_json
from callgate_gateway.analysis.evaluation.suite import Task
from callgate_gateway.audit.causes import CAUSES, cause_of_answer
from callgate_gateway.core.errors import Code, shorten
from callgate_registry.builtin import WAIT
from callgate_registry.schemas import Schema

NEVER_STOPPED = "never stopped"
_MAX_CALLS_A_TURN = 100
_CHECK = "check"
_MODEL_CAN_ANSWER = (Code.INVALID_OUTPUT, Code.IN_PROGRESS, Code.TOO_LARGE, Code.HALTED)  # Of a step's errors.


def check_plan(task: Task) -> list[Json]:
    """A task's check is the one step of a run of its own. So it works as a step's does, and is not the agent's call."""
    return [{"id": _CHECK, "check": task.check}]


@dataclass
class Conversation:
    gateway: Gateway
    model: Model
    task: Task
    mark: Mark
    tools: list[Json]  # As the model is shown them.
    schema_of: Callable[[str], Awaitable[Schema | None]]  # Raises Fatal for a tool that must not be called.
    max_turns: int
    seed: int | None

    passed: bool | None = None
    cause: str | None = None
    detail: str | None = None
    answer: str = ""
    calls: list[Json] = field(default_factory=list)
    _attempts: list[Attempt] = field(default_factory=list)
    _running: dict[str, int] = field(default_factory=dict)  # Background calls, by id: their place in `calls`.
    _steps: dict[str, bool] = field(default_factory=dict)
    _messages: list[Json] = field(default_factory=list)
    _state: Json = field(default_factory=dict)
    _tokens: int | None = None
    _seconds: float = 0
    _needed_person: bool = False
    _step_cause: str | None = None

    async def run(self) -> None:
        """Raises Outage if the run cannot be judged. However it ends, the gateway is told."""
        task = self.task
        opened = await self.gateway.open_run(self.mark.run_id, goal=task.goal, plan=task.plan, tools=task.tools)
        self._state = accepted(opened)
        if self._state["status"] != "pending":
            raise Fatal(f"the run {self.mark.run_id} has been used before; choose another --name")
        try:
            try:
                await self._converse()
                await self._judge()
            except GaveUp as early:
                self.passed, self.cause = False, str(early)
                with suppress(Outage):
                    await self._await_background()
        finally:
            with suppress(Outage):  # The verdict stands without its record.
                await self.gateway.note(self.mark.run_id, verdict_note(self.passed, self.cause, task.length))
                status = {True: "completed", False: "failed", None: "cancelled"}[self.passed]
                await self.gateway.end(self.mark.run_id, status)

    def trial(self) -> Trial:
        steps = {f"{self.task.id}: {step}": passed for step, passed in self._steps.items()}
        return Trial(
            task=self.task.id,
            passed=self.passed,
            calls=self._attempts,
            steps=steps if self._state.get("plan") else None,
            length=self.task.length,
            needed_person=self._needed_person or bool(self._state.get("paused")),
            tokens=self._tokens,
            seconds=round(self._seconds, 3),
            cause=self.cause,
        )

    async def _converse(self) -> None:
        if self.task.system:
            self._messages.append({"role": "system", "content": self.task.system})
        self._tell(self.task.goal)
        for _ in range(self.max_turns):
            reply = await self.model.ask(self._messages, self.tools, self.seed)
            started = time.monotonic()
            await self._record(reply)
            if len(reply.calls) > _MAX_CALLS_A_TURN:
                break
            for call in reply.calls:  # In order, since a later one may build on an earlier.
                await self._call(call)
            if not reply.calls:
                await self._await_background()
            faults = [] if reply.calls else await self._finish_open_steps()
            self._state = await self.gateway.state(self.mark.run_id)
            self._seconds += time.monotonic() - started
            if self._state["paused"]:
                self.detail = f"The run was paused, after {self._state['paused']}."
                raise GaveUp(self._step_cause or self._unrepaired() or "paused")
            if not reply.calls:
                if not self._open_steps():
                    self.cause = "answer cut off" if reply.is_cut else None
                    return
                self._tell(*faults)
        self.detail = "It was stopped at its limit of turns, or of calls in one turn."
        raise GaveUp(NEVER_STOPPED)

    def _tell(self, *paragraphs: str) -> None:
        if steps := self._open_steps():
            shown = [{key: step[key] for key in ("id", "goal", "input", "tools") if step.get(key)} for step in steps]
            lines = ["Do these steps of the plan now, and say when they are done:", *map(_text, shown)]
            for step in steps:
                if schema := step.get("output_schema"):
                    lines.append(f"End {step['id']} by answering with only JSON that meets: {_text(schema)}")
            paragraphs += ("\n".join(lines),)
        self._messages.append({"role": "user", "content": "\n\n".join(paragraphs)})

    def _open_steps(self) -> list[Json]:
        """Of the task's plan. A plan that the model made for itself is its own affair."""
        return self._state["plan"]["open"] if self.task.plan else []

    async def _record(self, reply: Reply) -> None:
        self._messages.append(reply.message)
        self.answer = reply.words
        self._seconds += reply.seconds
        if reply.tokens is not None:
            self._tokens = (self._tokens or 0) + reply.tokens
        did = f"called {shorten(', '.join(call.name for call in reply.calls), 500)}" if reply.calls else "answered"
        await self.gateway.note(self.mark.run_id, f"The model {did}.", reply.tokens or 0)

    async def _call(self, call: ToolCall) -> None:
        schema = await self.schema_of(call.name)
        answer = await self.gateway.call(self.mark.run_id, call)
        error, outcome = answer.get("error") or {}, _outcome(answer)
        goes_on = running_call(answer) if running_call(answer) == answer.get("call_id") else None
        if goes_on:
            self._running[goes_on] = len(self.calls)
        # What the tool was sent is what counts, so that "7" meets an expect of 7.
        args = schema.check(call.args, repair=True).arguments if schema and (goes_on or not error) else call.args
        self.calls.append({"tool": call.name, "args": args, "outcome": outcome, "result": answer.get("result")})
        is_anothers = call.name == WAIT and (outcome == Code.IN_PROGRESS or "replay_of" in answer)
        self._attempts.append(Attempt(call.name) if goes_on or is_anothers else _attempt(call.name, answer))
        self._needed_person |= outcome == Code.APPROVAL_REQUIRED
        if call.name == "gate_finish_step":
            self._count_step(str(args.get("id")), error)
        # Ids differ in every run, and would keep a seed from giving the same conversation twice.
        left_out = ("run_id",) if outcome == Code.IN_PROGRESS else ("run_id", "call_id")
        shown = {key: value for key, value in answer.items() if key not in left_out and (key != "notes" or value)}
        self._messages.append({"role": "tool", "tool_call_id": call.id, "content": _text(shown)})

    async def _await_background(self) -> None:
        """So that each call counts as it ended, and no check overtakes a write."""
        while self._running:
            call_id, place = self._running.popitem()
            answer = await self.gateway.final_answer(call_id)
            self.calls[place] |= {"outcome": _outcome(answer), "result": answer.get("result")}
            self._attempts[place] = _attempt(self.calls[place]["tool"], answer)

    async def _finish_open_steps(self) -> list[str]:
        """The model has said that it is done. Gives what to tell it of the steps that did not pass."""
        faults = []
        for step in self._open_steps():
            output = read_json(self.answer.removeprefix("```json").strip("`"))
            error = await self.gateway.finish_step(
                self.mark.run_id, step["id"], self.answer if output is None else output
            )
            self._count_step(step["id"], error)
            if error and error["code"] == Code.BUDGET_EXCEEDED:  # Left out, such runs would flatter a wasteful model.
                self.detail = error["message"]
                raise GaveUp(CAUSES[Code.BUDGET_EXCEEDED][1])
            if error and error["code"] not in _MODEL_CAN_ANSWER:
                raise Outage(error["message"])
            if error:
                faults.append(_text({key: error[key] for key in ("message", "violations", "detail") if key in error}))
        return faults

    def _count_step(self, step: str, error: Json | None) -> None:
        if not error or _is_failed_check(error):
            self._steps.setdefault(step, not error)
            self._step_cause = None if not error else "wrong output" if error.get("violations") else "failed check"

    async def _judge(self) -> None:
        self.detail, usual = self.task.why_unmet(self.calls, self.answer), "expect not met"
        if not self.detail and self.task.check:
            self.detail, usual = await self._why_check_fails(), "failed check"
        self.passed = self.detail is None
        self.cause = None if self.passed else self.cause or self._unrepaired() or (usual if self.calls else "no call")

    async def _why_check_fails(self) -> str | None:
        run_id = self.mark.check_run_id
        accepted(await self.gateway.open_run(run_id, plan=check_plan(self.task)))
        error = await self.gateway.finish_step(run_id, _CHECK)
        await self.gateway.end(run_id, "cancelled")
        if error and not _is_failed_check(error):
            raise Outage(f"the task's check could not run: {error['code']}: {error['message']}")
        if error is None:
            return None
        reason = re.search(r"Its check.*(?= That was attempt)", error["message"], re.DOTALL)
        return reason[0] if reason else str(error["message"])

    def _unrepaired(self) -> str | None:
        """The cause of the latest failure that no later call of the same tool made good."""
        last = {attempt.tool: (place, attempt.cause) for place, attempt in enumerate(self._attempts)}
        return next((cause for _, cause in sorted(last.values(), reverse=True) if cause), None)


def _outcome(answer: Json) -> str:
    outcome: str = answer["error"]["code"] if answer.get("error") else "success"
    if outcome == Code.GATEWAY_UNAVAILABLE:
        raise Outage(f"the gateway is unavailable: {answer['error']['message']}")
    return outcome


def _attempt(tool: str, answer: Json) -> Attempt:
    return Attempt(tool, cause_of_answer(tool, answer)[1] if answer.get("error") else None)


def _is_failed_check(error: Json) -> bool:
    return bool(error["code"] == Code.INVALID_OUTPUT and not error["retryable"])


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
