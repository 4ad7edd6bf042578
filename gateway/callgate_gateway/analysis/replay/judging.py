"""Whether a step went otherwise than it is recorded, and whether the record is enough to tell."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from callgate_gateway.analysis.policy.dry_run import why_blind
from callgate_gateway.analysis.policy.hidden import hidden_at, holds_hidden, split_rules
from callgate_gateway.analysis.policy.history import was_sent
from callgate_gateway.analysis.policy.spending import needs_usage, refusing_limit
from callgate_gateway.analysis.replay.sandbox import Playback
from callgate_gateway.audit.records import INPUT_REQUIRED, INTERRUPTED, RUNNING, CallRecord
from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import Code
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.masking.masker import MASKED
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.files import RUN_BUDGET
from callgate_registry.offering import method_of
from callgate_registry.schemas import pointer_steps

_OUT_OF_SCOPE = "it is not among the tools of this run."
_UNREAD = "its request could not be read, and is not on record"
_NO_ANSWER = "it has no final answer on record"
_NOT_OF_THE_FILES = {
    Code.MALFORMED_REQUEST: _UNREAD,
    Code.TOO_LARGE: _UNREAD,
    Code.GATEWAY_UNAVAILABLE: "the gateway was unavailable",
    Code.CIRCUIT_OPEN: "its circuit was open, which other runs' calls decide too",
    Code.IN_PROGRESS: "an identical call was still running",
    Code.IDEMPOTENCY_CONFLICT: "idempotency keys are not on record",
    INTERRUPTED: _NO_ANSWER,
    INPUT_REQUIRED: _NO_ANSWER,
    RUNNING: _NO_ANSWER,
}
_BY_LIKENESS = (Code.LOOP_DETECTED, Code.DUPLICATE_CALL)
_BY_ITSELF = (Code.UNKNOWN_TOOL, Code.INVALID_ARGUMENTS, Code.INVALID_OUTPUT)
_SAME_FILES = "these are the files that decided it, so the cause is something that the record lacks"


def why_not_replayable(call: CallRecord, snapshot: Snapshot) -> str | None:
    error, name = call.error or {}, call.tool or ""
    if method_of(name):
        return "only its server knows its resources and prompts"
    if name not in snapshot.tools and snapshot.may_have("tool", name):
        return "its tool is defined by a server that was not asked"
    if call.replay_of:
        return "it repeated an idempotency key, and keys are not on record"
    if name in ("gate_wait", "gate_read_result"):
        return "it fetched something that the gateway had stored"
    if error.get("rule") == RUN_BUDGET or error.get("message", "").endswith(_OUT_OF_SCOPE):
        return "it was refused by the budget or the tools that its run was opened with, which are not on record"
    if not isinstance(call.arguments, dict):
        return "its arguments are not on record"
    return _NOT_OF_THE_FILES.get(call.outcome)


@dataclass(frozen=True)
class Trial:
    """One step, as it was and as it went now."""

    old: CallRecord
    made_for_old: list[CallRecord]
    outcome: Outcome
    playback: Playback
    agent: Agent
    snapshot: Snapshot
    overlapped: bool  # It began while an earlier call was still running.
    after_partial_result: bool

    @property
    def new(self) -> CallRecord:
        return self.playback.records[-1]

    @property
    def has_same_files(self) -> bool:
        return self.old.version == self.new.version

    @property
    def may_hang_on_the_past(self) -> bool:
        """Whether what its run had done could be why it differs."""
        outcomes = self.old.outcome, self.new.outcome
        if self.new.outcome in _BY_ITSELF or (outcomes[0] == outcomes[1] and was_sent(self.old)):
            return False
        rule = next((each for each in self.snapshot.deployment.policy.rules if each.id == _refuser(self.new)), None)
        is_plain = rule and rule.decision == "deny" and not (rule.when and any(map(rule.when.reads, ("run", "call"))))
        return not is_plain

    def differences(self) -> Iterator[str]:
        old, new, tool = self.old, self.new, self.outcome.tool
        made = {(each.tool, each.purpose) for each in self.playback.records[:-1] if each.purpose != "undo"}
        had = {(each.tool, each.purpose) for each in self.made_for_old}
        if was_sent(new) and not was_sent(old):
            yield f"It was refused as {_ending(old)}, and now it would be sent."
            return
        if (new.outcome, _refuser(new)) != (old.outcome, _refuser(old)) and not self.playback.unanswered:
            error = new.error or {}
            faults = (f"{each['path'] or '/'}: {each['message']}" for each in error.get("violations", ()))
            yield " ".join(
                [f"It ended as {_ending(old)}, and would now be {_ending(new)}.", error.get("message", ""), *faults]
            ).strip()
            return
        if old.repaired and tool and not tool.settings.repair:
            yield "Its arguments needed repair, which is now off."
        is_rollback = old.tool == "gate_rollback"  # It names calls, which have other ids in the replay.
        if was_sent(old) and not is_rollback and (names := _changed(old.arguments, new.arguments)):
            yield f"It would be sent with other arguments: {', '.join(names)}."
        if added := sorted(set(new.masks) - set(old.masks)):
            yield f"Values in its answer would be hidden by {', '.join(added)}."
        if self._lifted_masks() and not self._masks():
            yield f"Values in its answer would no longer be hidden by {', '.join(self._lifted_masks())}."
        if not is_rollback:
            yield from (f"The gateway would also call {_own(*each)}." for each in sorted(made - had, key=str))
            yield from (f"The gateway would no longer call {_own(*each)}." for each in sorted(had - made, key=str))
        if new.verified != old.verified and made == had and not self.playback.unanswered:
            yield f"Its verify would be {new.verified}, and was {old.verified}."

    def doubts_of_a_difference(self) -> Iterator[str]:
        """Why what seems to differ may not."""
        old, new = self.old, self.new
        yield from self._blind_rules()
        if self.has_same_files:
            yield _SAME_FILES
        if new.outcome != old.outcome:
            yield from self._doubts_of_the_outcome()
        elif holds_hidden(new.arguments) != holds_hidden(old.arguments):
            yield "its arguments are redacted or cut otherwise than they were"

    def doubts_of_sameness(self) -> Iterator[str]:
        """Why what seems the same may not be."""
        if unanswered := self.playback.unanswered:
            yield f"it would make an attempt at {unanswered[0][0]} whose answer is not on record"
        if self.has_same_files:
            return
        yield from self._blind_rules()
        tool = self.outcome.tool
        if tool and holds_hidden(self.old.arguments) and self.new.verdict != "deny":
            yield "its arguments are redacted or cut in the log, so not all of them could be checked"
        if tool and (tool.output_schema or tool.verify or tool.first_name in self.snapshot.expectations):
            yield from self._partial_answers()
        if self._masks() and any(holds_hidden(each.result) for each in self.playback.used):
            yield "its result is redacted or cut in the log, and a mask may apply to what is missing"
        if lifted := self._lifted_masks():
            yield f"{', '.join(lifted)} no longer applies, and other masks cannot be tried on what it hid"

    def _doubts_of_the_outcome(self) -> Iterator[str]:
        old, new = self.old, self.new
        outcomes, faults = {old.outcome, new.outcome}, (new.error or {}).get("violations", ())
        is_invalid = new.outcome == Code.INVALID_ARGUMENTS
        if is_invalid and all(hidden_at(old.arguments, pointer_steps(each["path"])) for each in faults):
            yield "the arguments that it would be refused for are redacted or cut in the log"
        if not outcomes.isdisjoint(_BY_LIKENESS) and (holds_hidden(old.arguments) or self.after_partial_result):
            yield "calls that look alike in the log may differ where it is redacted or cut"
        if old.outcome == Code.INVALID_ARGUMENTS and holds_hidden(old.arguments):
            yield "its arguments are redacted or cut in the log"
        if Code.INVALID_OUTPUT in outcomes:
            yield from self._partial_answers()
        if new.outcome == Code.GATEWAY_UNAVAILABLE:
            yield "the replay could not check it"
        if new.outcome == Code.CIRCUIT_OPEN:
            yield "other runs' calls also decide whether a circuit opens"
        if old.outcome == Code.HALTED and "paused" not in (old.error or {}).get("message", ""):
            yield "it was halted, which the files do not decide"
        limit = next((each for each in self.snapshot.limits_on(self.agent) if each.id == refusing_limit(old)), None)
        if limit and (limit.per != "run" or needs_usage(limit)):
            yield f"{limit.id} also counts other runs' calls, or tokens and cost, which are not replayed"
        if self.overlapped and self.may_hang_on_the_past:
            yield "it ran beside an earlier call, and the replay makes them in turn"

    def _blind_rules(self) -> Iterator[str]:
        tool, facts, policy = self.outcome.tool, self.outcome.admission.facts, self.snapshot.policy
        if not (tool and facts):
            return
        rules = policy.compile(self.agent, tool).rules
        yield from (why_blind(rule, reads) for rule, reads in split_rules(rules, facts)[1].items())
        if "call" in facts and self.after_partial_result:
            yield "a rule asks where its values came from, and an earlier result is redacted, masked or cut in the log"
        if policy.reads_agent_labels and any(rule.when and rule.when.reads("agent") for rule in rules):
            yield "a rule may read the agent's labels, which its other runs also set"

    def _partial_answers(self) -> Iterator[str]:
        if any(map(is_partial, self.playback.used)):
            yield "a result that would be checked is redacted, masked or cut in the log"

    def _masks(self) -> set[str]:
        names = [self.old.tool or "", *filter(None, [self.old.answered_by])]
        return {mask.id for mask in self.snapshot.masks_on(self.agent, names)}

    def _lifted_masks(self) -> list[str]:
        return sorted(set(self.old.masks) - self._masks()) if self.old.masks else []


def is_partial(call: CallRecord) -> bool:
    """Whether the tool said more than the log has."""
    withheld = call.outcome == Code.INVALID_OUTPUT and call.result is None
    masked = bool(call.masks) and MASKED.encode() in msgspec.json.encode(call.result)
    return withheld or masked or holds_hidden(call.result)


def _refuser(call: CallRecord) -> str | None:
    return (call.error or {}).get("rule")


def _ending(call: CallRecord) -> str:
    return f"{call.outcome} by {rule}" if (rule := _refuser(call)) else call.outcome


def _own(tool: str | None, purpose: str | None) -> str:
    return f"{tool}, as its {purpose or 'fallback'}"


def _changed(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if old.get(name, ...) != new.get(name, ...)]
