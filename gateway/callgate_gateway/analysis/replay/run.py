"""Making a recorded run again, step by step, until one differs."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from callgate_gateway.analysis.policy.hidden import holds_hidden
from callgate_gateway.analysis.policy.history import was_sent, without
from callgate_gateway.analysis.policy.spending import needs_usage
from callgate_gateway.analysis.replay.judging import Trial, is_partial, why_not_replayable
from callgate_gateway.analysis.replay.recording import Recording, ended, id_of, is_during
from callgate_gateway.analysis.replay.sandbox import Playback, RecordedTime, open_sandbox
from callgate_gateway.audit.records import CallRecord, EventRecord
from callgate_gateway.config.deployment import Deployment, InvalidDeployment
from callgate_gateway.core.call import Agent, Api, Call, Jwt, seconds_of
from callgate_gateway.core.errors import Refused
from callgate_gateway.core.plurals import counted
from callgate_gateway.core.prefer import Prefer
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs.store import Opening
from callgate_gateway.runs.undo_report import Asker, RollbackRequest
from callgate_gateway.upstreams.pins import Entry
from callgate_registry.files import has_errors

_AT_ONCE = Prefer(wait_seconds=0)


@dataclass(frozen=True)
class Finding:
    run_id: str
    step: int | None  # None for what a harness did with the run's plan.
    call_id: str | None
    tool: str | None
    reasons: list[str]
    arguments: Any = None
    recorded: str | None = None  # The outcome.
    replayed: str | None = None


@dataclass
class Replayed:
    agent: str
    run_id: str
    version: str  # Of today's files.
    recorded_versions: list[str]
    steps: int  # The agent's own calls, with those of the runs beneath.
    same: int = 0
    first_difference: Finding | None = None
    unknown: list[Finding] = field(default_factory=list)  # Before that, the steps of which the record cannot tell.
    notes: list[str] = field(default_factory=list)


async def replay_run(
    deployment: Deployment, pinned: dict[str, list[Entry]], agent: str, run_id: str, recording: Recording
) -> Replayed:
    """Raises InvalidDeployment."""
    calls = [each for each in recording.entries if isinstance(each, CallRecord) and each.run_id in recording.judged]
    found = Replayed(agent, run_id, deployment.version, [*dict.fromkeys(each.version for each in calls)], len(calls))
    clock = RecordedTime()
    playback = Playback(clock, recording.others)
    async with open_sandbox(deployment, pinned, clock, playback) as gateway:
        if has_errors(problems := gateway.snapshots.snapshot.problems):
            raise InvalidDeployment(problems)
        player = _Player(gateway, playback, recording, found)
        for entry in recording.entries:
            clock.time = max(clock.time, seconds_of(id_of(entry)))
            await (player.call(entry) if isinstance(entry, CallRecord) else player.event(entry))
            if found.first_difference:
                break
    return found


class _Player:
    def __init__(self, gateway: Gateway, playback: Playback, recording: Recording, found: Replayed) -> None:
        self._gateway, self._playback, self._recording, self._found = gateway, playback, recording, found
        self._snapshot = gateway.snapshots.snapshot
        self._ids: dict[str | None, str] = {}  # What recorded calls and approvals are called here.
        self._latest: CallRecord | None = None
        self._busy_until = 0.0
        self._after_partial_result = False
        self._astray: str | None = None  # Why the run may no longer stand here as it did.
        calls = (each for each in recording.entries if isinstance(each, CallRecord))
        self._harness = self._agent_of(next(calls, None))
        if recording.pruned:
            self._astray = f"{counted(recording.pruned, 'earlier step')} had been pruned"
            found.notes.append(f"The replay begins late: {self._astray}.")
        limits = self._snapshot.limits_on(self._harness)
        if partly := [limit.id for limit in limits if limit.per != "run" or needs_usage(limit)]:
            found.notes.append(f"Other runs' calls, tokens and cost were not counted towards {', '.join(partly)}.")

    def _agent_of(self, call: CallRecord | None) -> Agent:
        if call and call.claims is not None:
            return Agent(self._found.agent, call.roles, msgspec.json.encode(call.claims), Jwt())
        unlisted = Agent(self._found.agent, call.roles if call else ())
        return self._snapshot.deployment.keyring.agents.get(self._found.agent, unlisted)

    async def call(self, old: CallRecord) -> None:
        snapshot, agent = self._snapshot, self._agent_of(old)
        overlapped = seconds_of(old.call_id) + 0.002 < self._busy_until
        self._latest, self._busy_until = old, max(self._busy_until, ended(old))
        if agent.name not in snapshot.deployment.keyring.agents and not snapshot.may_have("agent", agent.name):
            self._judge(old, None, [f"{agent.name} is no longer in the settings."], [])
            return
        if reason := why_not_replayable(old, snapshot):
            self._judge(old, None, [], [reason])
            if was_sent(old) and not (old.tool or "").startswith("gate_"):
                self._astray = self._astray or f"{self._place(old)} could not be replayed"
            return
        made_for = self._recording.made_for.get(old.call_id, [])
        self._playback.begin([old, *made_for])
        outcome = await self._gateway.execute(self._as_call(old, agent), snapshot)
        trial = Trial(old, made_for, outcome, self._playback, agent, snapshot, overlapped, self._after_partial_result)
        self._ids[old.call_id] = outcome.call_id
        if old.approval_id and trial.new.approval_id:
            self._ids[old.approval_id] = trial.new.approval_id
        differences = list(trial.differences())
        doubts = list(trial.doubts_of_a_difference() if differences else trial.doubts_of_sameness())
        if differences and self._astray and trial.may_hang_on_the_past:
            doubts.append(f"it may only follow from the fact that {self._astray}")
        self._judge(old, trial.new.outcome, differences, doubts)
        if trial.new.outcome != old.outcome:
            self._astray = self._astray or f"{self._place(old)} went otherwise in the replay"
        self._after_partial_result |= any(map(is_partial, self._playback.used))

    def _as_call(self, old: CallRecord, agent: Agent) -> Call:
        arguments = without(old.arguments, old.supplied)
        if old.tool == "gate_rollback":
            with suppress(msgspec.ValidationError):
                arguments = arguments | self._renamed(msgspec.convert(arguments, RollbackRequest))
        is_proxied = old.door == "proxy"
        api = Api(old.door, keep_nulls=is_proxied, whole_results=is_proxied)
        return Call(agent, api, old.tool or "", arguments, old.run_id or "", prefer=_AT_ONCE)

    def _renamed(self, request: RollbackRequest) -> dict[str, Any]:
        renamed = {"to": self._ids.get(request.to, request.to), "skip": [self._ids.get(id, id) for id in request.skip]}
        return {name: value for name, value in renamed.items() if value}

    def _place(self, call: CallRecord) -> str:
        step = f"step {self._recording.numbers[call.call_id]}"
        return step if call.run_id == self._found.run_id else f"{step} of the run {call.run_id}"

    def _judge(self, old: CallRecord, outcome: str | None, differences: list[str], doubts: list[str]) -> None:
        if old.run_id not in self._recording.judged:
            return
        reasons = [*differences, *(f"Cannot tell: {doubt}." for doubt in dict.fromkeys(doubts))]
        place = old.run_id, self._recording.numbers[old.call_id], old.call_id, old.tool
        finding = Finding(*place, reasons, old.arguments, old.outcome, outcome)
        if doubts:
            self._found.unknown.append(finding)
        elif differences:
            self._found.first_difference = finding
        else:
            self._found.same += 1

    async def event(self, event: EventRecord) -> None:
        """Does again what a harness or a person did. What a call of the agent's did, that call has done."""
        self._playback.begin([])
        run_id, detail = event.detail.get("run_id", ""), event.detail
        if event.action in ("run_planned", "step_finished", "step_failed"):
            if detail.get("call_id") is None and detail.get("part") != "output":
                await self._plan(event, run_id)
            return
        try:
            await self._act(event, run_id)
        except Refused:
            self._astray = self._astray or f"its {event.action} at {event.time} could not be repeated"

    async def _act(self, event: EventRecord, run_id: str) -> None:
        gateway, agent, detail = self._gateway, self._harness, event.detail
        match event.action:
            case "run_opened":
                opening = Opening(run_id, detail["goal"], detail.get("constraints") or [], parent=detail["parent"])
                await gateway.runs.open(agent.name, opening, self._snapshot.limits_on(agent))
            case "run_ended":
                await gateway.runs.set_status(agent.name, run_id, detail["status"])
            case "resume_run":
                await gateway.runs.resume(agent.name, run_id, renew=bool(detail.get("renewed")))
            case "clear_run":
                await gateway.runs.clear(agent.name, run_id)
            case "approve" | "reject":
                seconds, request = self._snapshot.deployment.settings.approvals.valid_for, detail["id"]
                by = event.operator or "", detail.get("reason")
                await gateway.inbox.decide(self._ids.get(request, request), detail["status"], *by, seconds, None)
            case "rollback_started" if not self._is_the_agents(event):
                asker = Asker(agent.name, Api("http"), None if event.operator else agent, event.operator)
                to = self._ids.get(detail["to"], detail["to"])
                await gateway.rollbacks.roll_back(asker, run_id, RollbackRequest(to=to))
                if self._playback.unanswered:
                    self._astray = self._astray or "its rollback made calls whose answers are not on record"

    def _is_the_agents(self, rollback: EventRecord) -> bool:
        latest = self._latest
        return bool(latest and latest.tool == "gate_rollback" and is_during(rollback.event_id, latest))

    async def _plan(self, event: EventRecord, run_id: str) -> None:
        planning, step = await self._gateway.planning(self._harness, run_id), event.detail.get("step")
        subject = f'The harness\'s finishing of the step "{step}"' if step else "The harness's plan"
        try:
            if step:
                await planning.finish_step(step, None)
            else:
                opening = Opening(run_id, parent=self._parent_of(run_id))
                await planning.set_plan(opening, [self._checkable(run_id, each) for each in event.detail["steps"]])
            difference = f"{subject} would succeed, and failed." if event.action == "step_failed" else None
        except Refused as refused:
            message, violations = refused.error.message, refused.error.violations or ()
            faults = (f"{each.path}: {each.message}" for each in violations if each.message not in message)
            told = " ".join([f"{subject} would be refused.", message, *faults])
            difference = None if event.action == "step_failed" else told
        if difference:
            self._judge_plan(event, run_id, difference)

    def _judge_plan(self, event: EventRecord, run_id: str, difference: str) -> None:
        playback, found = self._playback, self._found
        is_redacted = holds_hidden([event.detail, *self._events("run_planned", run_id)])
        is_partly_known = is_redacted or playback.unanswered or any(map(is_partial, playback.used))
        is_unlisted = self._snapshot.unlisted_prefixes
        if is_partly_known or is_unlisted or self._astray or found.recorded_versions == [found.version]:
            reasons = [difference, "Cannot tell: the record lacks some of what that depends on."]
            found.unknown.append(Finding(run_id, None, None, None, reasons))
            self._astray = self._astray or "its plan went otherwise in the replay"
        else:
            found.first_difference = Finding(run_id, None, None, None, [difference])

    def _events(self, action: str, run_id: str) -> list[dict[str, Any]]:
        events = (each for each in self._recording.entries if isinstance(each, EventRecord) and each.action == action)
        return [each.detail for each in events if each.detail["run_id"] == run_id]

    def _parent_of(self, run_id: str) -> str | None:
        """A run that is opened with a plan records the plan first."""
        return next((each["parent"] for each in self._events("run_opened", run_id)), None)

    def _checkable(self, run_id: str, step: dict[str, Any]) -> dict[str, Any]:
        """The output that a harness gave is not on record, and no file decides whether it fits its schema."""
        endings = self._events("step_finished", run_id) + self._events("step_failed", run_id)
        by_harness = any(each["step"] == step.get("id") and each["call_id"] is None for each in endings)
        return dict(without(step, ["output_schema"] if by_harness else []))
