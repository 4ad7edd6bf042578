"""Keeping an irreversible call from being made twice in a run's family, but for a new key or a person's approval."""

from collections.abc import Container
from typing import Self

from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.errors import Code, Refused
from callgate_gateway.core.outcome import Admission, Earlier, Outcome
from callgate_gateway.core.run import IMPLICIT_SECONDS
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.runs import duplicates, journal
from callgate_gateway.runs.duplicates import DONE_SECONDS, IdempotencyRecord
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

_Replaced = dict[str, IdempotencyRecord | None]  # What each entry held before this call.
_ALSO_REFUSED = (Code.BUDGET_EXCEEDED, Code.RATE_LIMITED, Code.DENIED, Code.LOOP_DETECTED)


class IrreversibleCalls(Guard):
    tool: Tool
    shared: bool
    open_here: Container[str]

    @classmethod
    def build(cls, context: Context) -> Self | None:
        # A write too: if its tool was irreversible until an edit, that settles no call that was in doubt.
        tool, services = context.tool, context.services
        return None if tool.effect.repeatable else cls(tool, services.store.shared, services.callers)

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> _Replaced | None:
        root, irreversible = admission.lineage[-1], self.tool.effect is Effect.IRREVERSIBLE
        replaced: _Replaced = {}
        standing = []
        for fingerprint in call.spellings:
            done = duplicates.load(txn, key := f"done:{root.family}\t{fingerprint}")
            if not irreversible and (done is None or done.happened):
                continue
            replaced[key] = done
            if call.key_digest is None:
                standing.append(done)
            elif root.id != IMPLICIT_RUN:
                # A key that has made this call is not a new one, even once its own record has expired.
                spent = replaced[f"{key}\t{call.key_digest}"] = duplicates.load(txn, f"{key}\t{call.key_digest}")
                standing.append(spent)
        earlier = [each for each in standing if each and not each.is_continued_by(call)]
        if irreversible and not earlier:
            writes = duplicates.unanswered(txn, duplicates.unanswered_keys(call, root))
            earlier = [] if duplicates.has_new_key(call, writes) else writes[::-1]
        for each in earlier:
            if journal.still_running(each, txn.now, shared=self.shared, open_here=self.open_here):
                raise Refused(duplicates.in_progress(self.tool, each.call_id))
        if earlier:
            admission.repeats = Earlier(earlier[0].call_id, earlier[0].outcome, earlier[0].executed)
            admission.duplicate = duplicates.duplicate_call(call, self.tool, earlier[0])
        for key in replaced:
            duplicates.save(txn, key, IdempotencyRecord.running(call, self.tool, txn.now), _keep_seconds(call))
        return replaced or None

    def on_result(self, call: Call, outcome: Outcome) -> None:
        # Told of a limit that its own first payment has used up, an agent would take that payment to have failed.
        admission = outcome.admission
        if admission.duplicate and not admission.admitted and outcome.error and outcome.error.code in _ALSO_REFUSED:
            outcome.error = admission.duplicate

    def settle(self, call: Call, replaced: _Replaced, outcome: Outcome, txn: Transaction) -> None:
        for key, before in replaced.items():
            if duplicates.did_nothing(outcome, self.tool) or outcome.rejected:
                duplicates.restore(txn, key, call, before, _keep_seconds(call))
            else:
                duplicates.save(txn, key, IdempotencyRecord.of(call, outcome), _keep_seconds(call))


def _keep_seconds(call: Call) -> float:
    return IMPLICIT_SECONDS if call.run_id == IMPLICIT_RUN else DONE_SECONDS
