"""Remembering what a run reads, and finding the targets of a call that no trusted source supplied."""

import dataclasses
from collections.abc import Mapping
from typing import Self
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from callgate_gateway.audit.held_values import held_values
from callgate_gateway.audit.redaction import Redaction, Redactor
from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.errors import Code
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy.decision import Policy
from callgate_gateway.runs import results
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.runs.provenance import History, Reading, aim_of, describe, has_targets, own_words, reading_of
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.offering import Offering
from callgate_registry.tool import Tool


class _Marks(Struct):
    tools: Mapping[str, Tool]
    any: bool
    fallbacks: frozenset[str | None]  # Of the marked tools.


_marks: WeakKeyDictionary[Policy, _Marks] = WeakKeyDictionary()


def _marks_of(context: Context) -> _Marks:
    """Found once for a snapshot, since each of thousands of tools asks."""
    known = _marks.get(context.policies)
    if known is None or known.tools is not context.tools:
        marked = [tool for tool in context.tools.values() if tool.untrusted]
        whole = any(upstream.untrusted for upstream in context.deployment.settings.upstreams.values())
        known = _Marks(context.tools, bool(marked) or whole, frozenset(tool.fallback for tool in marked))
        _marks[context.policies] = known
    return known


class Provenance(Guard):
    tool: Tool
    as_fallback: Tool  # What answers in a marked tool's place is no more to be trusted.
    has_targets: bool
    rules: frozenset[str] | None  # Those that read the targets. None if no expression does.
    fingerprints: Fingerprints
    redactor: Redactor

    @classmethod
    def build(cls, context: Context) -> Self | None:
        tool = context.tool
        if not context.policies.reads_call or tool.route is None or (isinstance(tool, Offering) and tool.is_incidental):
            return None
        marks, policy = _marks_of(context), context.policy
        if not (marks.any or tool.untrusted):
            return None
        stands_in = tool.name in marks.fallbacks and not tool.untrusted
        reading = frozenset(rule.id for rule in policy.rules if rule.when and rule.when.reads("call"))
        return cls(
            tool,
            dataclasses.replace(tool, untrusted=True) if stands_in else tool,
            has_targets(tool),
            reading if policy.reads_call else None,
            context.services.fingerprints,
            context.redactor,
        )

    def on_request(self, call: Call) -> Call:
        if not self.has_targets:
            return call
        return replace(call, aim=aim_of(self.tool, call.arguments, self.fingerprints.words))

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> None:
        history = History(txn, admission.lineage[-1].id, call.user)
        if call.aim:
            if self.rules is not None:
                goals = [run.goal for run in admission.lineage if run.goal and not run.goal_is_late]
                admission.untrusted_targets = history.untrusted_targets(call.aim, goals, self.fingerprints.words)
            if self.tool.effect is not Effect.READ:
                history.note_written(call.aim.words)
        # Now, since progress reaches the agent before the result, and the store may be away by then.
        if (self.as_fallback if call.stands_in_for else self.tool).untrusted:
            history.note_untrusted_read()

    def on_result(self, call: Call, outcome: Outcome) -> Reading | None:
        result, error = outcome.result, outcome.error
        if outcome.admission.untrusted_targets and not outcome.admission.admitted:
            self._explain(call, outcome)
        if result is None and not outcome.replay_of:
            return None
        content = (None if result.kind == "binary" else result.content) if result else error and error.detail
        tool = self.as_fallback if call.stands_in_for else self.tool
        hashes = self.fingerprints.words
        own = call.aim.words if call.aim else own_words(tool, call.arguments, hashes)
        return reading_of(tool, content, own, hashes, failed=error is not None)

    def settle(self, call: Call, reading: Reading, outcome: Outcome, txn: Transaction) -> None:
        history = History(txn, outcome.admission.lineage[-1].id, call.user)
        history.note_reading(call.id, self.tool.name, reading)
        if outcome.replay_of and self.tool.untrusted:  # It was never admitted, and may be new to this run.
            history.note_untrusted_read()
        if reading.untrusted and call.run_id == IMPLICIT_RUN and outcome.result:
            limit = self.tool.settings.inline_limit
            if call.stands_in_for or (limit and len(outcome.result.data) > limit):
                results.note_untrusted(txn, call.stands_in_for or call.id)

    def _explain(self, call: Call, outcome: Outcome) -> None:
        """A target may be a secret, and what is said here is stored."""
        admission, redaction = outcome.admission, Redaction(self.redactor, self.redactor.scrubber)
        redacted = redaction.value(call.arguments, self.tool.schema)
        held = held_values(admission.untrusted_targets, redacted, has_secrets=redaction.found)
        pairs = zip(admission.untrusted_targets, held, strict=False)
        admission.shown_targets = [replace(target, value=shown.value) for target, shown in pairs]
        if outcome.error and outcome.error.code is Code.DENIED and admission.rule in (self.rules or ()):
            outcome.error.message += f" {describe(admission.shown_targets)}"
