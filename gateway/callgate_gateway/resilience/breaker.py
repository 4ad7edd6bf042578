"""Circuits for each tool: pybreaker's states, behind a gate that suits asyncio.

pybreaker wraps a blocking call. Wrapped round an awaited one it lets every caller probe at once, and lets a late
success close a circuit that has since reopened. So `admit` hands out a permit, the upstream is awaited outside
pybreaker, and `settle` replays the outcome into it, unless the circuit has changed state since.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.imports import without
from callgate_gateway.resilience.retry import Classification
from callgate_registry.settings import Breaker
from callgate_registry.tool import Tool

with without("redis"):  # Only for a storage that is not used here, and it takes 10 MiB.
    import pybreaker

log = logging.getLogger("callgate")

_FORGET_SECONDS = 600
_CALLS_KEPT = 16  # Each may cost a tool that is down one more probe in a cooldown.


@dataclass(frozen=True, slots=True)
class Permit:
    generation: int
    probe: bool = False


class _ToolFailed(Exception):
    pass


def _replay(healthy: bool) -> None:
    if not healthy:
        raise _ToolFailed


class Circuit:
    def __init__(self, name: str, settings: Breaker, clock: Clock, on_open: Callable[[], None]) -> None:
        self.settings = settings
        self._name = name
        self._on_open = on_open
        self._clock = clock
        self._breaker = pybreaker.CircuitBreaker(fail_max=settings.failures, throw_new_error_on_trip=False)
        self._permit = Permit(0)
        self._opened_at = 0.0
        self._failed_at = clock.monotonic()
        self._probing = False

    @property
    def state(self) -> str:
        return self._breaker.current_state

    @property
    def is_healthy(self) -> bool:
        return self.state == pybreaker.STATE_CLOSED and not self._breaker.fail_counter

    def is_stale(self) -> bool:
        return (
            not self._probing and self._clock.monotonic() > self._failed_at + self.settings.cooldown + _FORGET_SECONDS
        )

    def trip(self) -> None:
        if (before := self.state) == pybreaker.STATE_CLOSED:
            self._breaker.open()
            self._changed(before)

    def wait_seconds(self) -> float:
        """Zero if a call would be let through now."""
        if self.state == pybreaker.STATE_CLOSED:
            return 0
        return 1 if self._probing else max(0, self._opened_at + self.settings.cooldown - self._clock.monotonic())

    def admit(self) -> Permit | None:
        if self.state == pybreaker.STATE_CLOSED:
            return self._permit
        if self.wait_seconds():
            return None
        self._breaker.half_open()
        self._probing = True
        return Permit(self._permit.generation, probe=True)

    def is_current(self, permit: Permit) -> bool:
        return permit.generation == self._permit.generation

    def settle(self, permit: Permit, healthy: bool | None) -> None:
        """`None` says nothing, as when the caller left before the tool answered."""
        if permit.probe:
            self._probing = False
        if healthy is None or not self.is_current(permit):
            return
        if healthy and not permit.probe and not self._breaker.fail_counter:
            return
        if not healthy:
            self._failed_at = self._clock.monotonic()
        before = self.state
        with suppress(_ToolFailed):
            self._breaker.call(_replay, healthy)
        if self.state != before:
            self._changed(before)

    def _changed(self, before: str) -> None:
        self._permit = Permit(self._permit.generation + 1)
        self._opened_at = self._clock.monotonic()
        log.warning("The circuit of %s is now %s", self._name, self.state)
        if before == pybreaker.STATE_CLOSED:  # A probe that fails is the same outage, and no news.
            self._on_open()


class AgentCircuit(Circuit):
    """One bad record fails however often it is asked for, so only different calls show that the whole tool is down."""

    def __init__(self, name: str, settings: Breaker, clock: Clock, on_open: Callable[[], None]) -> None:
        super().__init__(name, settings, clock, on_open)
        self._failed: dict[int, float] = {}  # By the hash of a call's arguments, when it may next be a probe.

    @property
    def covers_tool(self) -> bool:
        return len(self._failed) >= self.settings.failures

    def covers(self, call: Call | None) -> bool:
        """Whether it has a say in that call. An open one stops only the calls that failed, until enough others have."""
        return call is None or self.state == pybreaker.STATE_CLOSED or self.covers_tool or _hash(call) in self._failed

    def wait_seconds_of(self, call: Call | None) -> float:
        until = self._failed.get(_hash(call)) if call else None
        return max(self.wait_seconds(), until - self._clock.monotonic() if until else 0)

    def fail(self, call: Call, permit: Permit | None) -> None:
        """A probe that had failed before says nothing new, so it alone waits again, and another call may probe."""
        key, now = _hash(call), self._clock.monotonic()
        is_old_news = bool(permit and permit.probe) and self.covers_tool and key in self._failed
        self._failed[key], self._failed_at = now + self.settings.cooldown if is_old_news else 0, now
        if len(self._failed) > max(_CALLS_KEPT, self.settings.failures):
            del self._failed[next(iter(self._failed))]
        if permit:
            self.settle(permit, None if is_old_news else False)


def _hash(call: Call) -> int:
    return hash(msgspec.json.encode(call.arguments, order="sorted"))


@dataclass(slots=True)
class Permits:
    shared: tuple[Circuit, Permit]
    own: tuple[AgentCircuit, Permit] | None

    @property
    def probe(self) -> bool:
        return self.shared[1].probe or (self.own is not None and self.own[1].probe)

    @property
    def is_current(self) -> bool:
        return all(circuit.is_current(permit) for circuit, permit in filter(None, (self.shared, self.own)))


class ToolCircuits:
    """One circuit for everyone, and one for each agent whose calls are failing.

    A 5xx or a timeout may be the doing of one agent's arguments, so it counts against that agent. Everyone's circuit
    opens when connections fail, or when several agents fail with no success among them.
    """

    def __init__(self, tool: Tool, clock: Clock, announce: Callable[[str, dict[str, Any]], None]) -> None:
        self.settings = tool.settings.breaker
        self._tool = tool
        self._clock = clock
        self._announce = announce
        self._shared = Circuit(tool.first_name, self.settings, clock, self._announcer(None))
        self._own: dict[str, AgentCircuit] = {}
        self._failing: set[str] = set()  # Since anyone's last success.
        self.all_healthy = True  # So that the usual call need ask nothing more.
        self._usual = Permits((self._shared, Permit(0)), None)

    @property
    def state(self) -> str:
        """That of everyone's circuit, or else of any agent's that is not closed."""
        states = [self._shared.state, *(each.state for each in self._own.values() if not each.is_stale())]
        return next((state for state in states if state != pybreaker.STATE_CLOSED), pybreaker.STATE_CLOSED)

    def wait_seconds(self, agent: str, call: Call | None = None) -> float:
        """With no call, the longest that any of that agent's would wait."""
        own = self._own_for(agent, call)
        return max(self._shared.wait_seconds(), own.wait_seconds_of(call) if own else 0)

    def admit(self, call: Call) -> Permits | None:
        if self.all_healthy:
            return self._usual
        own = self._own_for(call.agent.name, call)
        if (own and own.wait_seconds_of(call)) or (shared := self._shared.admit()) is None:
            return None
        return Permits((self._shared, shared), (own, permit) if own and (permit := own.admit()) else None)

    def settle(self, call: Call, permits: Permits, ended: Classification | None) -> None:
        agent = call.agent.name
        healthy = None if ended is None or ended.label == "cancelled" else not ended.unhealthy
        permit, connected = permits.shared[1], ended is None or ended.connected
        own_fault = healthy is False and connected
        # An agent that was failing already says nothing new as a probe, and must not keep the circuit open for others.
        for_all = None if own_fault and (permits.own or not permit.probe) else healthy
        self._shared.settle(permit, for_all)
        if permits.own and own_fault:
            permits.own[0].fail(call, permits.own[1])
        elif permits.own:
            permits.own[0].settle(permits.own[1], healthy if connected else None)
        elif own_fault:
            own = self._circuit_of(agent)
            own.fail(call, own.admit() if own.state == pybreaker.STATE_CLOSED else None)
        if own_fault:
            self._count_failure(agent)
        elif healthy and self._own:
            self._failing.clear()
            if agent in self._own and not self._is_cut_off(agent):
                del self._own[agent]
        self.all_healthy = not self._own and self._shared.is_healthy
        if self.all_healthy and (usual := self._shared.admit()):
            self._usual = Permits((self._shared, usual), None)

    def _own_for(self, agent: str, call: Call | None) -> AgentCircuit | None:
        own = self._own.get(agent)
        return own if own and own.covers(call) else None

    def _is_cut_off(self, agent: str) -> bool:
        return self._own[agent].state != pybreaker.STATE_CLOSED and self._own[agent].covers_tool

    def _circuit_of(self, agent: str) -> AgentCircuit:
        if agent not in self._own:
            self._own = {name: each for name, each in self._own.items() if not each.is_stale()}
            name = f"{self._tool.first_name} for {agent}"
            self._own[agent] = AgentCircuit(name, self.settings, self._clock, self._announcer(agent))
        return self._own[agent]

    def _count_failure(self, agent: str) -> None:
        self._failing = (self._failing | {agent}) & self._own.keys()
        opened = sum(map(self._is_cut_off, self._failing))
        if opened >= 2 or len(self._failing) >= max(2, self.settings.failures):
            self._shared.trip()

    def _announcer(self, agent: str | None) -> Callable[[], None]:
        tool = self._tool
        detail = {
            "tool": tool.first_name,
            "upstream": tool.upstream,
            "failures": self.settings.failures,
            "agent": agent,
        }
        return partial(self._announce, "circuit_opened", detail)


class Circuits:
    """Outlives a reload, so that editing a file does not close every circuit."""

    def __init__(self, clock: Clock, announce: Callable[[str, dict[str, Any]], None]) -> None:
        self._clock = clock
        self._announce = announce
        self._circuits: dict[str, ToolCircuits] = {}

    def of(self, tool: Tool) -> ToolCircuits:
        circuits = self._circuits.get(tool.first_name)
        settings = tool.settings.breaker
        if circuits is None or (circuits.settings is not settings and circuits.settings != settings):
            circuits = self._circuits[tool.first_name] = ToolCircuits(tool, self._clock, self._announce)
        return circuits

    def not_closed(self) -> dict[str, str]:
        return {name: each.state for name, each in self._circuits.items() if each.state != pybreaker.STATE_CLOSED}
