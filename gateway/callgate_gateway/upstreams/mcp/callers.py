"""The calls in flight in one session, and which of their clients the server means when it speaks.

Over stdio, and on a legacy GET stream, a message names no call. It is passed on only if all the calls that it could
belong to are of one conversation.
"""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass, field

from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.upstreams.delivery import Attempt
from callgate_gateway.upstreams.mcp.channel import Message

# For this long, a call that was given up may still be the one that speaks.
ABANDONED_SECONDS = 10.0


@dataclass(eq=False, slots=True)
class InFlight:
    attempt: Attempt
    roots: list[Message] | None = None  # Its client's, once they were asked for.
    asking: set[asyncio.Task[Message]] = field(default_factory=set)

    @property
    def conversation(self) -> Hashable:
        """A call that shows neither a connection nor a run could be from any of the agent's clients."""
        attempt = self.attempt
        if attempt.conversation is None and attempt.run_id in (IMPLICIT_RUN, ""):
            return self
        return attempt.agent, attempt.run_id, attempt.conversation

    async def ask(self, method: str, params: Message) -> Message | None:
        """The body of its client's response. None if it has no client to ask, or ended first."""
        if self.attempt.ask is None:
            return None
        task = asyncio.ensure_future(self.attempt.ask(method, params))
        self.asking.add(task)
        try:
            await asyncio.wait([task])
            return None if task.cancelled() else task.result()
        finally:
            task.cancel()
            self.asking.discard(task)


class Callers:
    def __init__(self) -> None:
        self.calls: dict[int, InFlight] = {}  # By the identity of the attempt, oldest first.
        self._abandoned: dict[Hashable, float] = {}  # Until when each conversation is in doubt.

    def enter(self, call: InFlight) -> None:
        self.calls[id(call.attempt)] = call

    def leave(self, call: InFlight, *, answered: bool) -> None:
        del self.calls[id(call.attempt)]
        for task in call.asking:
            task.cancel()
        if not answered and call.attempt.sent:
            self._forget_old()
            self._abandoned[call.conversation] = time.monotonic() + ABANDONED_SECONDS

    def meant(self, attempt: Attempt | None) -> list[InFlight]:
        """The calls that a message may belong to, given the attempt on whose stream it came."""
        if attempt is None:
            return list(self.calls.values())
        return [self.calls[id(attempt)]] if id(attempt) in self.calls else []

    def is_clear(self, calls: list[InFlight]) -> bool:
        """Whether a message that names no call can only be for these calls' one conversation."""
        self._forget_old()
        return len({call.conversation for call in calls} | self._abandoned.keys()) == 1

    def _forget_old(self) -> None:
        now = time.monotonic()
        self._abandoned = {key: until for key, until in self._abandoned.items() if until > now}
