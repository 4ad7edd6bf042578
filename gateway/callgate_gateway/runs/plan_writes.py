"""The writes made under a plan, so that no step ends on a state that one of its writes may still change."""

import msgspec

from callgate_gateway.core.errors import Code, Error, Executed, Refused
from callgate_gateway.core.run import KEEP_SECONDS
from callgate_gateway.runs.journal import still_running
from callgate_gateway.runs.plans import Standing
from callgate_gateway.store.protocol import Transaction

ANY_TOOL = ""  # For a fallback, whose own tool no step need list.


_MAX_OPEN = 200


class Write(msgspec.Struct, array_like=True):
    call_id: str
    fingerprint: str
    running_until: float  # Zero once it has ended in doubt.


class _Writes(msgspec.Struct, array_like=True):
    begun: int = 0
    open: list[Write] = []  # Running, or in doubt.


_decode = msgspec.json.Decoder(dict[str, _Writes]).decode


def begin(txn: Transaction, run_id: str, tool_name: str, write: Write) -> None:
    by_tool = _load(txn, run_id)
    writes = by_tool.setdefault(tool_name, _Writes())
    writes.begun += 1
    writes.open = [*writes.open, write][-_MAX_OPEN:]
    _save(txn, run_id, by_tool)


def end(txn: Transaction, run_id: str, call_id: str, *, in_doubt: bool, succeeded: bool) -> None:
    """A success also settles the doubt over earlier tries at the same call."""
    by_tool = _load(txn, run_id)
    for writes in by_tool.values():
        if own := next((each for each in writes.open if each.call_id == call_id), None):
            own.running_until = 0
            if succeeded:
                writes.open = [each for each in writes.open if each.fingerprint != own.fingerprint]
            elif not in_doubt:
                writes.open.remove(own)
    _save(txn, run_id, by_tool)


def forget(txn: Transaction, standing: Standing, step_id: str) -> None:
    """The step has passed, so the doubts over its writes are no concern of a later one."""
    by_tool = _load(txn, standing.run.id)
    if names := [name for name in _own_tools(standing, step_id) if name in by_tool and by_tool[name].open]:
        _save(txn, standing.run.id, by_tool | {name: _Writes(by_tool[name].begun) for name in names})


def require_ended(
    txn: Transaction, standing: Standing, step_id: str, *, shared: bool, since: dict[str, int] | None = None
) -> dict[str, int]:
    """Refuses while a write of the step runs, is in doubt with no check to tell, or has begun `since` this answered."""
    by_tool = _load(txn, standing.run.id)
    for name in by_tool.keys() & _own_tools(standing, step_id):
        writes = by_tool[name]
        if any(still_running(each, txn.now, shared=shared) for each in writes.open):
            raise _not_yet(step_id, f"a call of {name or 'a fallback'} is still running")
        if writes.open and standing.plan.steps[step_id].check is None:
            raise _in_doubt(step_id, writes.open[-1])
        if since is not None and writes.begun != since.get(name, 0):
            raise _not_yet(step_id, f"{name or 'a fallback'} was called while it was being checked")
    return {name: writes.begun for name, writes in by_tool.items()}


def _own_tools(standing: Standing, step_id: str) -> set[str]:
    closed = standing.tools_closed_by(step_id)
    return closed | {ANY_TOOL} if closed else closed


def _in_doubt(step_id: str, write: Write) -> Refused:
    message = (
        f'The step "{step_id}" is not finished, which uses no attempt: '
        f"its call {write.call_id} may not have taken effect, and it has no check that could tell."
    )
    advice = "Send a plan that gives the step a check, or repeat that call if its answer allowed it, or tell the user."
    return Refused(Error(Code.INVALID_OUTPUT, message, advice, Executed.NO))


def _not_yet(step_id: str, why: str) -> Refused:
    message = f'The step "{step_id}" is not finished yet, which uses no attempt: {why}.'
    advice = "Wait for that call's answer, then finish the step again."
    return Refused(Error(Code.IN_PROGRESS, message, advice, retryable=True, retry_after=1))


def _load(txn: Transaction, run_id: str) -> dict[str, _Writes]:
    return _decode(txn.get(f"plan_writes:{run_id}") or b"{}")


def _save(txn: Transaction, run_id: str, by_tool: dict[str, _Writes]) -> None:
    txn.put(f"plan_writes:{run_id}", msgspec.json.encode(by_tool), KEEP_SECONDS)
