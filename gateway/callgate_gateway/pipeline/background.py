"""Calls that go on after their caller has been answered `in_progress`, and the ways to their answers."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from callgate_gateway.core.call import Agent, Api, Ask, Call, Caller, Unanswered
from callgate_gateway.core.errors import Code, Error, Executed, Refused, Unavailable
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.guards.guard import Services
from callgate_gateway.pipeline import fetching
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.users import user_of
from callgate_gateway.runs import answers
from callgate_registry.builtin import WAIT

HEARTBEAT_SECONDS = answers.ALIVE_SECONDS / 4
_FETCH = Api("http")


class _Flight:
    """Stands between a call and its caller. Until the call is admitted, what the caller does reaches it."""

    def __init__(self, outer: Caller, places: set["_Flight"], *, at_once: bool) -> None:
        self.caller = replace(outer, may_detach=True, on_admitted=self._admit, on_leave=None, on_hang_up=None)
        self.caller.on_held = partial(self._hold, outer.on_held)
        self.places = places
        self.call_id: str | None = None
        self.news = asyncio.Event()
        self._at_once = at_once
        self._questions = 0
        outer.on_leave = partial(self._gone, self.caller.leave)
        outer.on_hang_up = partial(self._gone, self.caller.hang_up)
        if outer.ask and not at_once:
            self.caller.ask = partial(self._ask, outer.ask)

    async def detached(self, task: asyncio.Task[Outcome], seconds: float) -> bool:
        """Waits for the call to end, or to outlast its caller's patience. A question to that caller stops the clock."""
        task.add_done_callback(lambda _: self.news.set())
        while not (task.done() or self.caller.is_detached):
            self.news.clear()
            try:
                async with asyncio.timeout(seconds if self._can_detach and not self._questions else None):
                    await self.news.wait()
            except TimeoutError:
                self.caller.is_detached |= self._can_detach and not (task.done() or self._questions)
        return self.caller.is_detached

    @property
    def _can_detach(self) -> bool:
        """Whether it is admitted, and has yet to end."""
        return self.call_id is not None and self.caller.may_detach

    def _hold(self, tell: Callable[[str], bool] | None, approval_id: str) -> bool:
        """Calls that wait for a person have a cap of their own, and one that is approved is not then turned away."""
        if self.caller.is_detached:  # Its answer, which is this refusal, tells the agent to make the call again.
            return False
        self.call_id = None  # If it was admitted, the read before it needs the approval.
        self.places.discard(self)
        return tell is None or tell(approval_id)

    def _admit(self, call_id: str) -> None:
        self.places.add(self)
        self.call_id = call_id
        self.caller.is_detached = self._at_once or self.caller.has_hung_up
        self.news.set()

    def _gone(self, pass_on: Callable[[], None]) -> None:
        if not self._can_detach:
            pass_on()
        else:
            self.caller.is_detached = True
            self.news.set()

    async def _ask(self, ask: Ask, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if self.caller.is_detached:
            raise Unanswered("the call had gone on in the background, where nobody can be asked")
        self._questions += 1
        try:
            return await ask(method, params)
        finally:
            self._questions -= 1
            self.news.set()


class Background:
    def __init__(self, services: Services, snapshot: Callable[[], Snapshot]) -> None:
        self._services = services
        self._snapshot = snapshot
        self.running = BackgroundTasks()
        self._open: WeakValueDictionary[str, set[_Flight]] = WeakValueDictionary()  # By agent, while it has any.

    async def call(self, call: Call, snapshot: Snapshot) -> Outcome:
        """For a call that may be one for the background, or is `gate_wait`."""
        tool = snapshot.tools[call.tool_name]
        if tool.name == WAIT:
            return await self._gate_wait(call, snapshot)
        # The reverse proxy's callers expect the service's own answer.
        if tool.route and not call.api.whole_results:
            if call.prefer and call.prefer.respond_async:
                return await self.start(call)
            can_fetch = call.api.name == _FETCH.name or fetching.has_gate_wait(call.agent, snapshot)
            if tool.background and can_fetch:
                return await self._fly(call, snapshot, at_once=False)
        return await self._services.execute(call, snapshot)

    async def start(self, call: Call) -> Outcome:
        """Returns a pending outcome once the call is admitted, or the real one if it ends before that."""
        snapshot = self._snapshot()
        if (tool := snapshot.tools.get(call.tool_name)) is None or tool.route is None:
            return await self._services.execute(call, snapshot)
        return await self._fly(call, snapshot, at_once=True)

    async def answer(
        self,
        agent: Agent,
        call_id: str,
        seconds: float = 0,
        *,
        run_id: str | None = None,
        caller: Caller | None = None,
        peek: bool = False,
    ) -> Outcome:
        """Waits up to that long for it. Raises Refused or Unavailable."""
        asker = self._asker(agent, caller)
        await fetching.wait_for_end(asker, call_id, seconds, self._services)
        return await self._fetch(asker, call_id, run_id, peek=peek)

    async def cancel(self, agent: Agent, call_id: str) -> None:
        """As if its caller had cancelled it. Raises Refused or Unavailable."""
        services = self._services
        if await fetching.is_running(self._asker(agent), call_id, services):
            if caller := services.callers.get(call_id):
                caller.leave()
            else:
                await services.store.transact(agent.name, lambda txn: answers.ask_to_cancel(txn, call_id))

    async def show_life(self) -> None:
        """Tells other replicas which calls are still at work here. Runs until it is cancelled."""
        callers, seen = self._services.callers, set[str]()
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            slow: dict[str, list[str]] = defaultdict(list)
            for call_id, caller in callers.items():
                if caller.kept and call_id in seen:
                    slow[caller.kept].append(call_id)
            seen = set(callers)
            await asyncio.gather(*(self._show_life(agent, call_ids) for agent, call_ids in slow.items()))

    async def _show_life(self, agent: str, call_ids: list[str]) -> None:
        with suppress(Unavailable):
            for call_id in await self._services.store.transact(agent, lambda txn: answers.show_life(txn, call_ids)):
                if caller := self._services.callers.get(call_id):
                    caller.leave()

    def _asker(self, agent: Agent, caller: Caller | None = None) -> Call:
        return Call(agent, _FETCH, WAIT, caller=caller or Caller(), user=user_of(self._snapshot(), agent))

    async def _fetch(self, asker: Call, call_id: str, run_id: str | None, *, peek: bool = False) -> Outcome:
        if asker.caller.has_hung_up:  # An answer that nobody reads must not count as received.
            return fetching.pending(asker, call_id, "The call", asker.run_id, self._snapshot())
        return await fetching.fetch(asker, call_id, run_id, self._snapshot(), self._services, peek=peek)

    async def _fly(self, call: Call, snapshot: Snapshot, *, at_once: bool) -> Outcome:
        settings, places = snapshot.deployment.settings.background, self._open.setdefault(call.agent.name, set())
        if len(places) >= settings.max_calls:
            message = f"{call.tool_name} was not called: {settings.max_calls} of your background calls are running."
            error = Error(Code.RATE_LIMITED, message, "Wait for one to end.", retryable=True, retry_after=5)
            return await self._services.execute(replace(call, error=call.error or error), snapshot)
        places.add(flight := _Flight(call.caller, places, at_once=at_once))
        task = self.running.spawn(self._run(replace(call, caller=flight.caller), snapshot, flight))
        if not await flight.detached(task, settings.after):
            return task.result()
        assert flight.call_id
        return fetching.pending(call, flight.call_id, call.tool_name, call.run_id, snapshot)

    async def _run(self, call: Call, snapshot: Snapshot, flight: _Flight) -> Outcome:
        try:
            return await self._services.execute(call, snapshot)
        finally:
            flight.places.discard(flight)

    async def _gate_wait(self, call: Call, snapshot: Snapshot) -> Outcome:
        """It waits first, so as to hold no place among the calls in flight. Then it is a call like any other.

        The answer joins it after it is recorded: the log has that already, redacted by its own tool's schema.
        """
        services, tool = self._services, snapshot.tools[WAIT]
        asker = replace(call, user=user_of(snapshot, call.agent))
        awaited = call.arguments.get("id")
        if isinstance(awaited, str) and not call.error and snapshot.offers(call.agent, tool):
            # What needs repair, such as a null, waits as long as the default.
            given = {} if tool.schema.violations(call.arguments) else call.arguments
            seconds = tool.schema.with_defaults(given)["seconds"]
            with suppress(Refused, Unavailable):  # The call itself meets them again, and says so.
                if fetching.is_approval(awaited):
                    await services.inbox.report(asker, awaited, seconds)
                else:
                    await fetching.wait_for_end(asker, awaited, seconds, services)
        outcome = await services.execute(call, self._snapshot())
        if outcome.error or outcome.result is None or "approval_id" in outcome.result.value:
            return outcome
        try:
            first = await self._fetch(asker, outcome.result.value["call_id"], call.run_id)
        except (Refused, Unavailable) as failure:
            error = failure.error if isinstance(failure, Refused) else fetching.unreadable()
            return replace(outcome, result=None, error=error)
        if first.needs_input:
            message = "The tool asked for input after the call had gone on in the background."
            error = Error(Code.TOOL_ERROR, message, "Tell the user, or continue without it.", Executed.UNKNOWN)
            return replace(outcome, result=None, error=error)
        first.replay_of = None if first.pending else first.call_id
        return replace(first, call_id=outcome.call_id, run_id=outcome.run_id, tool=tool, published=None)
