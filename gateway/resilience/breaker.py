"""A circuit for each tool: pybreaker's states, behind a gate that suits asyncio.

pybreaker wraps a blocking call. Wrapped round an awaited one it lets every caller probe at once, and lets a late
success close a circuit that has since reopened. So `admit` hands out a permit, the upstream is awaited outside
pybreaker, and `settle` replays the verdict into it, unless the circuit has changed state since.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pybreaker

from gateway.clock import Clock
from tool_registry.settings import Breaker
from tool_registry.tool import Tool

log = logging.getLogger("callgate")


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
        self._probing = False

    @property
    def state(self) -> str:
        return self._breaker.current_state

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
        """`None` is no verdict, as when the caller left before the tool answered."""
        if permit.probe:
            self._probing = False
        if healthy is None or not self.is_current(permit):
            return
        if healthy and not permit.probe and not self._breaker.fail_counter:
            return
        before = self.state
        with suppress(_ToolFailed):
            self._breaker.call(_replay, healthy)
        if self.state != before:
            self._permit = Permit(self._permit.generation + 1)
            self._opened_at = self._clock.monotonic()
            log.warning("The circuit of %s is now %s", self._name, self.state)
            if before == pybreaker.STATE_CLOSED:  # A probe that fails is the same outage, and no news.
                self._on_open()


class Circuits:
    """Outlives a reload, so that editing a file does not close every circuit."""

    def __init__(self, clock: Clock, announce: Callable[[str, dict[str, Any]], None]) -> None:
        self._clock = clock
        self._announce = announce
        self._circuits: dict[str, Circuit] = {}

    def of(self, tool: Tool) -> Circuit:
        circuit = self._circuits.get(tool.name)
        settings = tool.settings.breaker
        if circuit is None or (circuit.settings is not settings and circuit.settings != settings):
            detail = {"tool": tool.name, "upstream": tool.upstream, "failures": settings.failures}
            on_open = partial(self._announce, "circuit_opened", detail)
            circuit = self._circuits[tool.name] = Circuit(tool.name, settings, self._clock, on_open)
        return circuit

    def not_closed(self) -> dict[str, str]:
        return {name: each.state for name, each in self._circuits.items() if each.state != pybreaker.STATE_CLOSED}
