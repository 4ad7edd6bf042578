"""Undoing one write: finding out where it stands, and then sending its `undo` at most once."""

from contextlib import suppress
from enum import Enum, auto
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from callgate_gateway.core.call import Agent, Api, Call, Purpose, new_id
from callgate_gateway.core.errors import Code, Executed, Refused, shorten
from callgate_gateway.core.run import Run
from callgate_gateway.guards.guard import Services
from callgate_gateway.guards.set_arguments import SetArguments
from callgate_gateway.pipeline.children import Answer, call_step
from callgate_gateway.pipeline.read_back import Reading, check
from callgate_gateway.pipeline.rollback_lease import Hold
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.users import user_of
from callgate_gateway.policy.decision import decide
from callgate_gateway.policy.tool_steps import Known, StepFailure, arguments_of, holds, reads
from callgate_gateway.resilience.error_messages import may_have_happened
from callgate_gateway.runs import journal, plans, undo_log
from callgate_gateway.runs.undo_keys import UndoKeys
from callgate_gateway.runs.undo_log import Entry, State, Values
from callgate_gateway.runs.undo_report import Asker, Item
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Step, Verify
from callgate_registry.tool import Tool

_FIRST_LAG_SECONDS = 0.05
_OUTAGE = (Code.UPSTREAM_FAILED, Code.UPSTREAM_TIMEOUT)
_UNDO_IN_DOUBT = "Its undo was sent, and may or may not have taken effect. Check it, and if need be undo it by hand."
_UNDO_LOST = (
    "Its undo may or may not have taken effect. Ask again: that checks, sends it again only if safe, and goes on."
)
_UNDO_FAILED = {
    Code.APPROVAL_REQUIRED: "Its undo needs a person's approval. Ask again once it has that.",
    Code.INVALID_OUTPUT: "Its undo answered with success, but its check shows no effect.",
    Code.DENIED: "Policy denies its undo.",
    Code.HALTED: "A halt stops its undo. An operator must lift that first.",
}


class Stops(Exception):
    """Older writes may rest on this one, so the rollback goes no further."""

    def __init__(self, item: Item, *, again_after: float | None = None) -> None:
        self.item = item
        self.again_after = again_after  # The least wait in seconds, if the cause may soon pass.


class Left(Exception):
    """Asking again would not undo this write, so the rollback lists it and goes on."""

    def __init__(self, item: Item) -> None:
        self.item = item


class _Standing(Enum):
    IN_PLACE = auto()
    GONE = auto()  # It never took effect, or things are as they were before it.


class Undoer:
    """One rollback's way back through its writes. With no `hold` it is a dry run, and only reads."""

    def __init__(self, services: Services, asker: Asker, root: Run, hold: Hold | None) -> None:
        self.services, self.agent, self.caller, self.api = services, asker.agent, asker.caller, asker.api
        self.root, self.hold, self.trace = root, hold, asker.trace
        self.reopened: list[str] = []
        self.touched: set[str] = set()  # The records whose newer writes it has undone, or in a dry run would have.
        self._keys: tuple[Snapshot, UndoKeys] | None = None

    def keys(self, snapshot: Snapshot) -> UndoKeys:
        if self._keys is None or self._keys[0] is not snapshot:
            services = self.services
            keys = UndoKeys(snapshot.deployment, self.agent, services.local_key, shared=services.store.shared)
            self._keys = snapshot, keys
        return self._keys[1]

    async def cancel(self, entry: Entry) -> None:
        """A write that was admitted and never sent. Should its replica only have stalled, it now never will be."""

        def body(txn: Transaction) -> None:
            if (stored := undo_log.load(txn, self.root, entry.number)) and stored.state is not State.ADMITTED:
                raise Stops(Item.of(entry, Code.IN_PROGRESS, "It has just been sent. Ask again.", retryable=True))
            undo_log.save(txn, self.root, replace(entry, state=State.VOID, running_until=0))
            undo_log.forget(txn, self.root, entry)

        if self.hold:
            await self.services.store.transact(self.agent, body)

    async def undo(self, entry: Entry, snapshot: Snapshot) -> Item | None:
        """None if there is nothing to undo. Raises Stops or Left."""
        tool, keys = snapshot.tools.get(entry.tool), self.keys(snapshot)
        if self.caller and entry.user != user_of(snapshot, self.caller):
            raise _of_another_user(entry)
        if tool is None and entry.has_undo:  # Its upstream may only be away.
            raise Stops(Item.of(entry, Code.UNKNOWN_TOOL, "Its tool is not listed now."))
        if not (tool and tool.undo and entry.has_undo):
            if entry.state is not State.DONE:
                raise Left(Item.of(entry, "in_doubt", "It may or may not have taken effect, and has no undo."))
            raise Left(Item.of(entry, "no_undo", "Its tool has no undo." if entry.has_undo else "It had no undo."))

        def load(txn: Transaction) -> Values | None:
            if self.hold:
                self.hold.require(txn)
            return undo_log.load_values(txn, self.root, entry.number, keys)

        values = await self.services.store.transact(self.agent, load)
        if values is None:
            raise Stops(Item.of(entry, "unreadable", "No key of this replica opens its undo: see token_key."))
        if self.caller and tool.supplied and not _supplies_the_same(tool, self.caller, entry, values):
            raise _of_another_user(entry)
        return await _Write(self, entry, values, tool, tool.undo, snapshot).undo()


class _Write:
    def __init__(
        self, undoer: Undoer, entry: Entry, values: Values, tool: Tool, step: Step, snapshot: Snapshot
    ) -> None:
        self._undoer, self._services, self._snapshot = undoer, undoer.services, snapshot
        self._entry, self._values, self._tool, self._step = entry, values, tool, step
        self._known = Known(values.args, values.before, values.written)
        # An operator acts as the agent that wrote, though without its token.
        agent = undoer.caller or Agent(undoer.agent, values.roles, values.claims_json)
        self._parent = Call(agent, undoer.api, entry.tool, run_id=entry.runs[0], trace=undoer.trace, id=entry.call_id)
        self._undoing = snapshot.tools.get(step.tool)
        self._record = self._reading(tool.verify)
        self._was_sent = False

    async def undo(self) -> Item | None:
        entry, undoer = self._entry, self._undoer
        if entry.state is State.UNDOING:
            standing = await self._after_lost_undo()
        elif entry.state is State.SENT or entry.verified == "failed":
            if await self._of_doubtful_write() is _Standing.GONE:
                await self._change(State.VOID)
                return None
            standing = _Standing.IN_PLACE
        else:
            standing = await self._of_done_write()
        if standing is _Standing.GONE:
            await self._change(State.UNDONE)
            return self._item(message="Things were already as before it, so nothing more was sent.")
        arguments = self._arguments()
        item = await self._send() if undoer.hold else self._foresee(arguments)
        undoer.touched |= {self._record} - {""}
        return item

    async def _of_done_write(self) -> _Standing:
        verify = self._tool.verify
        if verify is None or self._is_out_of_sight or self._lacks_result(verify):
            return _Standing.IN_PLACE
        reading = await self._check(verify, self._known)
        if reading.held is False:
            reading = await self._check_patiently(verify, await self._as_restored(verify) or self._known)
        if reading.held:
            return _Standing.IN_PLACE
        # An undo that is not idempotent, such as a refund, is still owed if the balance only happens to be the old one.
        if self._undoing and self._undoing.effect.repeatable and await self._is_as_before():
            return _Standing.GONE
        if reading.held is None:
            message = f"Whether it has been changed since could not be checked: {reading.why}."
            again_after = 0 if reading.why in _OUTAGE else None
            raise Stops(self._item("unchecked", message, retryable=True), again_after=again_after)
        raise Stops(self._item("conflict", "What it wrote has been changed since, and its undo would overwrite that."))

    async def _of_doubtful_write(self) -> _Standing:
        entry, verify = self._entry, self._tool.verify
        in_doubt = Left(self._item("in_doubt", "It may or may not have taken effect, so its undo was not sent."))
        if verify is None or self._lacks_result(verify) or self._is_out_of_sight:
            raise in_doubt
        # Unless it was checked in vain when it was made, the read may still lag behind it.
        read = self._check if entry.verified == "failed" else self._check_patiently
        reading = await read(verify, self._known)
        if reading.held and self._record in self._undoer.touched:  # It may be a repeat's effect, not yet seen to go.
            reading = await self._check_patiently(verify, self._known, wanted=False)
        if reading.held is None:
            raise in_doubt
        if reading.held:
            if not (entry.held_before or await self._is_as_before()):
                return _Standing.IN_PLACE
            raise in_doubt  # The check would hold even if it had done nothing.
        # One that was answered has ended. One that was not may still arrive, unless its check is conclusive.
        if verify.conclusive or (entry.state is State.DONE and await self._is_as_before() is not False):
            return _Standing.GONE
        message = "Its check shows no effect now, but it may yet arrive, or have been overwritten. No undo was sent."
        raise Left(self._item("in_doubt", message))

    async def _after_lost_undo(self) -> _Standing:
        """It is sent again only where that cannot undo twice."""
        services, undoing = self._services, self._undoing
        # Asked first, since only a read that follows the undo's end can show that it did nothing.
        is_running = journal.still_running(self._entry.undo_call, services.clock.now(), shared=services.store.shared)
        if took_effect := await self._undo_took_effect():
            return _Standing.GONE
        if is_running:
            raise Stops(self._item("in_doubt", "Its undo may still be running. Ask again shortly.", retryable=True))
        if undoing and _may_follow_lost(undoing):
            return await self._of_done_write()
        if undoing and undoing.verify and undoing.verify.conclusive and took_effect is False:
            return await self._of_done_write()
        raise Left(self._item("in_doubt", _UNDO_IN_DOUBT))

    def _foresee(self, arguments: dict[str, Any]) -> Item:
        """For a dry run. A rule that needs the run's state is taken not to apply."""
        if (undoing := self._undoing) is None:
            raise Stops(self._item(Code.UNKNOWN_TOOL, "The tool that undoes it is not listed now."))
        policy = self._snapshot.policy.compile(self._parent.agent, undoing, granted=True)
        facts = policy.facts_for(undoing, arguments, self._services.clock.now())
        verdict = decide(policy.rules, facts, partial=True).verdict
        if verdict == "deny":
            raise Stops(self._item(Code.DENIED, _UNDO_FAILED[Code.DENIED]))
        caveats = ["Its undo needs a person's approval."] if verdict == "require_approval" else []
        if self._is_out_of_sight:
            caveats.append("It can be checked for a conflict only once the newer writes to its record are undone.")
        return self._item(message=" ".join(caveats) or None)

    async def _send(self) -> Item:
        entry, before, undoing = self._entry, self._entry.state, self._undoing or self._tool
        if before is not State.UNDOING and not self._is_harmless_twice:
            entry.undo_held_before = bool(await self._is_as_before())
        now = self._services.clock.now()
        # A service that takes keys knows a second try at a lost undo, and does not answer a new one with a refusal.
        key = entry.undo_key if before is State.UNDOING else new_id(now)
        entry.undo_key, entry.undo_call = key, undo_log.Running(new_id(now), journal.deadline(undoing, now))
        await self._change(State.UNDOING)
        self._was_sent = True
        answer = await self._call(self._step, key)
        outcome, error = answer.outcome, answer.error
        entry.undo_call.running_until = 0
        unchecked = outcome.executed is Executed.YES and outcome.verified != "failed"
        if error is None or (error.code in (Code.INVALID_OUTPUT, Code.TOO_LARGE) and unchecked):
            await self._change(State.UNDONE, answer.value)
            return self._item(undo_call_id=outcome.call_id)
        about: dict[str, Any] = {"undo_call_id": outcome.call_id, "approval_id": error.approval_id}
        again_after = (error.retry_after or 0) if error.code in (Code.INVALID_OUTPUT, *_OUTAGE) else None
        # One that was answered and shows no effect is tried again only where a late effect cannot be doubled.
        is_unproven = outcome.executed is Executed.YES and outcome.verified == "failed"
        if not (may_have_happened(outcome, error) or (is_unproven and not self._is_harmless_twice)):
            await self._change(before)
            message = _UNDO_FAILED.get(error.code, f"Its undo failed with {error.code}, and did not take effect.")
            item = self._item(error.code, message, retryable=error.retryable or outcome.verified == "failed", **about)
            raise Stops(item, again_after=again_after if item.retryable else None)
        await self._change(State.UNDOING)
        if await self._undo_took_effect():
            await self._change(State.UNDONE)
            return self._item(undo_call_id=outcome.call_id)
        item = self._item("in_doubt", _UNDO_LOST, retryable=True, **about)
        raise Stops(item, again_after=again_after if _may_follow_lost(undoing) else None)

    async def _change(self, state: State, restored: Any = UNSET) -> None:
        undoer, changed = self._undoer, replace(self._entry, state=state)
        if (hold := undoer.hold) is None:
            return
        root, keys = undoer.root, undoer.keys(self._snapshot)

        def body(txn: Transaction) -> list[str]:
            stored = undo_log.load(txn, root, changed.number)
            # What came of its own undo is worth recording even if it has lost the lease meanwhile.
            if not (self._was_sent and stored and stored.undo_call.call_id == changed.undo_call.call_id):
                hold.require(txn)
            if stored is None or stored.state is not self._entry.state:  # The write has ended, past its deadline.
                raise Stops(self._item(Code.IN_PROGRESS, "Its outcome has just arrived. Ask again.", retryable=True))
            undo_log.save(txn, root, changed)
            if state not in (State.UNDONE, State.VOID):
                return []
            undo_log.forget(txn, root, changed)
            if state is State.UNDONE:
                journal.mark_undone(txn, changed.runs[0], changed.call_id)
            # An undo gives the record a new stamp, such as a version, which an older write's check may compare.
            if restored is not UNSET and reads(self._tool.verify, "written") and self._snapshot_is_of_record:
                left = replace(self._values, args={}, written=restored)
                undo_log.save_restored(txn, root, self._record, left, keys)
            return plans.reopen_built_on(txn, changed.runs[0], changed.number) if state is State.UNDONE else []

        # Only the entry that precedes a request must outlast a loss of power.
        undoer.reopened += await self._services.store.transact(undoer.agent, body, sync=state is State.UNDOING)
        self._entry = changed

    async def _undo_took_effect(self) -> bool | None:
        """Failing better evidence: the write's check held when its undo was sent, and holds no longer."""
        verify = self._tool.verify
        if self._entry.undo_held_before:
            return None
        as_before = await self._is_as_before(patiently=True)
        if as_before is None and verify and not self._lacks_result(verify):
            return (await self._check(verify, self._known)).held is False or None
        return as_before

    async def _is_as_before(self, *, patiently: bool = False) -> bool | None:
        """By the undo's own check, or else by taking the snapshot again. None if neither can tell."""
        undoing, before = self._undoing, self._tool.before
        with suppress(StepFailure):
            if undoing and (verify := undoing.verify) and not (reads(verify, "before") or reads(verify, "written")):
                known = Known(undoing.schema.with_defaults(arguments_of(self._step, self._known)))
                return (await (self._check_patiently if patiently else self._check)(verify, known)).held
            if before and self._values.before is not UNSET and self._snapshot_is_of_record:
                answer = await self._call(before)
                return None if answer.error else bool(answer.value == self._values.before)
        return None

    @property
    def _is_harmless_twice(self) -> bool:
        """Its undo is idempotent, or sets the snapshot's value just as the write set its own, by the same check."""
        undoing, verify = self._undoing, self._tool.verify
        if undoing is None or undoing.effect.repeatable:
            return True
        is_alike = verify and undoing.verify and verify.expect == undoing.verify.expect
        return bool(is_alike) and reads(self._step, "before") and not reads(verify, "before")

    @property
    def _snapshot_is_of_record(self) -> bool:
        """A `before` may also read something that the write does not change."""
        return self._reading(self._tool.before) == self._record != ""

    @property
    def _is_out_of_sight(self) -> bool:
        """A dry run cannot read a record as the undoing of newer writes would leave it."""
        return self._undoer.hold is None and self._record in self._undoer.touched

    async def _as_restored(self, verify: Verify) -> Known | None:
        """What to expect of a record that a newer write found as this one left it, and that its undo put back."""
        undoer, keys = self._undoer, self._undoer.keys(self._snapshot)
        if not reads(verify, "written"):
            return None
        newer = await self._services.store.transact(
            undoer.agent, lambda txn: undo_log.load_restored(txn, undoer.root, self._record, keys)
        )
        with suppress(StepFailure):
            if newer and holds(verify, self._known, newer.before):
                return replace(self._known, written=newer.written)
        return None

    async def _check_patiently(self, verify: Verify, known: Known, *, wanted: bool = True) -> Reading:
        """A read may lag behind the undo of a newer write."""
        waited, wait = 0.0, _FIRST_LAG_SECONDS
        while (reading := await self._check(verify, known)).held is (not wanted) and waited < verify.within:
            await self._services.clock.sleep(wait := min(wait * 2, verify.within - waited))
            waited += wait
        return reading

    async def _check(self, verify: Verify, known: Known) -> Reading:
        reading = await check(self._services.execute, self._parent, verify, known, self._snapshot, Purpose.UNDO)
        if reading.why == Code.HALTED and not self._was_sent:
            raise Stops(self._item(Code.HALTED, _UNDO_FAILED[Code.HALTED], retryable=True))
        return reading

    async def _call(self, step: Step, key: str | None = None) -> Answer:
        execute = self._services.execute
        return await call_step(execute, self._parent, Purpose.UNDO, step, self._known, self._snapshot, key)

    def _arguments(self) -> dict[str, Any]:
        if self._lacks_result(self._step):
            raise Left(self._item("no_result", "It took effect, but its answer was lost, and its undo needs that."))
        try:
            return arguments_of(self._step, self._known)
        except StepFailure as failure:
            text = shorten(failure.expression.text, 200)  # The failure's own text may quote a value.
            if self._values.before is None and failure.expression.reads("before"):
                message = f"It created its record, so `before` is null, and its undo cannot work out {text}."
                raise Left(self._item("no_undo", message)) from None
            raise Stops(self._item(Code.INVALID_ARGUMENTS, f"Its undo cannot work out {text}.")) from None

    def _lacks_result(self, step: Step) -> bool:
        return self._values.written is UNSET and reads(step, "written")

    def _reading(self, step: Step | None) -> str:
        """Names the record that a step reads."""
        with suppress(StepFailure):
            if step:
                return self._services.fingerprints.of(step.tool, arguments_of(step, self._known))
        return ""

    def _item(self, reason: str | None = None, message: str | None = None, **more: Any) -> Item:
        return Item.of(self._entry, reason, message, undo_tool=self._step.tool, **more)


def _may_follow_lost(undoing: Tool) -> bool:
    """Whether it can be sent again with nothing known of the last time."""
    return undoing.effect.repeatable or bool(undoing.idempotency_header)


def _supplies_the_same(tool: Tool, caller: Agent, entry: Entry, values: Values) -> bool:
    """Tokens of one agent may belong to different tenants, whom only the tool's `set` tells apart."""
    call = Call(caller, Api("runs"), tool.name, tool.visible(values.args), entry.runs[0])
    with suppress(Refused):
        return (guard := SetArguments.of(tool)) is None or guard.on_request(call).arguments == values.args
    return False


def _of_another_user(entry: Entry) -> Left:
    return Left(Item.of(entry, "other_user", "Another user of this agent made it. They or an admin can undo it."))
