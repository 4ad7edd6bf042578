"""The writes made under a plan, so that no step ends on a state that one of its writes may still change."""

import msgspec

from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.core.run import KEEP_SECONDS
from callgate_gateway.runs.journal import still_running
from callgate_gateway.runs.plans import Standing
from callgate_gateway.runs.undo_log import Running
from callgate_gateway.store.protocol import Transaction

ANY_TOOL = ""  # For a fallback, whose own tool no step need list.


class _Writes(msgspec.Struct, array_like=True):
    begun: int = 0
    running: list[Running] = []


_decode = msgspec.json.Decoder(dict[str, _Writes]).decode


def begin(txn: Transaction, run_id: str, tool_name: str, write: Running) -> None:
    by_tool = _load(txn, run_id)
    writes = by_tool.setdefault(tool_name, _Writes())
    writes.begun += 1
    writes.running = [*(each for each in writes.running if txn.now < each.running_until), write]
    _save(txn, run_id, by_tool)


def end(txn: Transaction, run_id: str, call_id: str) -> None:
    by_tool = _load(txn, run_id)
    for writes in by_tool.values():
        writes.running = [each for each in writes.running if each.call_id != call_id]
    _save(txn, run_id, by_tool)


def require_ended(
    txn: Transaction, standing: Standing, step_id: str, *, shared: bool, since: dict[str, int] | None = None
) -> dict[str, int]:
    """Refuses while a write of the step runs, or if one has begun `since` this last answered."""
    by_tool, closed = _load(txn, standing.run.id), standing.tools_closed_by(step_id)
    for name in by_tool.keys() & ({*closed, ANY_TOOL} if closed else ()):
        writes = by_tool[name]
        if any(still_running(each, txn.now, shared=shared) for each in writes.running):
            raise _not_yet(step_id, f"a call of {name or 'a fallback'} is still running")
        if since is not None and writes.begun != since.get(name, 0):
            raise _not_yet(step_id, f"{name or 'a fallback'} was called while it was being checked")
    return {name: writes.begun for name, writes in by_tool.items()}


def _not_yet(step_id: str, why: str) -> Refused:
    message = f'The step "{step_id}" is not finished yet, which uses no attempt: {why}.'
    advice = "Wait for that call's answer, then finish the step again."
    return Refused(Error(Code.IN_PROGRESS, message, advice, retryable=True, retry_after=1))


def _load(txn: Transaction, run_id: str) -> dict[str, _Writes]:
    return _decode(txn.get(f"plan_writes:{run_id}") or b"{}")


def _save(txn: Transaction, run_id: str, by_tool: dict[str, _Writes]) -> None:
    txn.put(f"plan_writes:{run_id}", msgspec.json.encode(by_tool), KEEP_SECONDS)
