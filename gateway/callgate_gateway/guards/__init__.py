"""The checks on a call, one to a module, in the order in which each hook runs them."""

from callgate_gateway.core.call import Purpose
from callgate_gateway.guards.access import Access
from callgate_gateway.guards.approval import HumanApproval
from callgate_gateway.guards.arguments import Arguments
from callgate_gateway.guards.circuit import OpenCircuit
from callgate_gateway.guards.completions import Completions
from callgate_gateway.guards.contents import Contents
from callgate_gateway.guards.fingerprint import Fingerprint
from callgate_gateway.guards.guard import Guard
from callgate_gateway.guards.halt import KillSwitch
from callgate_gateway.guards.history import RunHistory
from callgate_gateway.guards.idempotency import IdempotencyKey
from callgate_gateway.guards.irreversible import IrreversibleCalls
from callgate_gateway.guards.kept_answers import KeptAnswers
from callgate_gateway.guards.labels import Labels
from callgate_gateway.guards.limits import Limits
from callgate_gateway.guards.links import Links
from callgate_gateway.guards.long_results import LongResults
from callgate_gateway.guards.loops import Loops
from callgate_gateway.guards.masks import Masks
from callgate_gateway.guards.missing import Missing
from callgate_gateway.guards.only_reads import OnlyReads
from callgate_gateway.guards.outputs import OutputChecks
from callgate_gateway.guards.pauses import Pauses
from callgate_gateway.guards.plans import EarlyReview, OpenSteps, PlannedWrites
from callgate_gateway.guards.provenance import Provenance
from callgate_gateway.guards.rules import PolicyRules
from callgate_gateway.guards.run_scope import RunScope
from callgate_gateway.guards.set_arguments import SetArguments
from callgate_gateway.guards.undo_log import UndoLog, UndoValues
from callgate_gateway.guards.unknown_writes import UnknownWrites
from callgate_gateway.guards.write_journal import WriteJournal
from callgate_registry.offering import COMPLETE, GET_PROMPT, READ, SUBSCRIBE

GUARDS: tuple[type[Guard], ...] = (
    KillSwitch,
    Access,  # Before validation, whose messages would teach the schema of a forbidden tool.
    SetArguments,
    Arguments,  # From here on, policy, guards and the upstream all see the same repaired arguments.
    Fingerprint,
    RunScope,
    Provenance,
    PolicyRules,
    IdempotencyKey,  # Before limits and approval: a replay spends nothing and needs nobody.
    OpenSteps,  # After a replay, which is owed its answer although its step has ended.
    IrreversibleCalls,
    UnknownWrites,
    Limits,
    OutputChecks,
    Loops,
    Masks,  # After all that check a result, which see it whole.
    EarlyReview,
    HumanApproval,  # After all that could refuse the call, so that nobody decides for nothing.
    OpenCircuit,  # The last to refuse, since a fallback must not hide any other refusal.
    Labels,
    WriteJournal,
    PlannedWrites,
    UndoLog,
    UndoValues,
    RunHistory,
    Pauses,
    Links,
    LongResults,
    KeptAnswers,  # The last, so that it keeps the answer as it is given.
)

_CHECKED = (KillSwitch, Access, SetArguments, Arguments, Fingerprint)
_SENT = (Limits, OutputChecks, Masks, HumanApproval, OpenCircuit)

# The gateway's own calls are no part of what the agent has read or done, and are not shown to it.
CHILD_GUARDS: dict[Purpose, tuple[type[Guard], ...]] = {
    Purpose.BEFORE: (*_CHECKED, OnlyReads, PolicyRules, *_SENT),
    Purpose.VERIFY: (*_CHECKED, OnlyReads, PolicyRules, *_SENT),
    Purpose.UNDO: (*_CHECKED, PolicyRules, *_SENT),  # The undo log keeps it from being sent twice.
    Purpose.CHECK: (*_CHECKED, OnlyReads, RunScope, Provenance, PolicyRules, *_SENT, Labels),
}

_FIRST = (KillSwitch, Access, Arguments, Fingerprint, RunScope)
_ADMITTING = (Provenance, PolicyRules, Limits, Missing, HumanApproval, OpenCircuit)
_FOR_THE_RUN = (Masks, Labels, RunHistory, Pauses, Links)

# A resource or prompt is a read that a client may repeat at will, and whose answer it cannot page through.
OFFERING_GUARDS: dict[str, tuple[type[Guard], ...]] = {
    READ: (*_FIRST, *_ADMITTING, Contents, *_FOR_THE_RUN),
    GET_PROMPT: (*_FIRST, *_ADMITTING, *_FOR_THE_RUN),
    SUBSCRIBE: (*_FIRST, *_ADMITTING, Masks),
    COMPLETE: (*_FIRST, Completions, Limits, Missing, OpenCircuit, Masks, Labels),
}
