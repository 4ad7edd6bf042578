"""Calls that stay open at a legacy server while a modern client fetches the answers to its questions.

The server asks in the middle of a call, but a modern client can be asked only by ending its request with
`input_required`. So the call runs in a task of its own, and the client's retry rejoins it. It is still one call: sent,
counted and recorded once.
"""

import asyncio
import secrets
from typing import NamedTuple

from mcp_types import LOG_LEVEL_META_KEY

from callgate_gateway.api.mcp.notifications import Notifications
from callgate_gateway.api.mcp.questions import STOPPED, TOO_LATE, Message, OpenQuestions, for_modern_client
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.round_trips import ANSWER_SECONDS
from callgate_gateway.core.call import Call
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.pipeline.gateway import Gateway

MAX_HELD_PER_AGENT = 100
MAX_HELD_BYTES_PER_AGENT = 256 << 20


class HeldCall:
    def __init__(self, held: "HeldCalls", gateway: Gateway, call: Call, notifications: Notifications | None) -> None:
        self.agent, self.caller, self.notifications = call.agent.name, call.caller, notifications
        self.questions = OpenQuestions()
        self._held = held
        self._news = asyncio.Event()
        call.caller.ask = self._ask
        self._task = held.running.spawn(gateway.call(call))
        self._task.add_done_callback(lambda _: self._news.set())

    async def outcome(self) -> Outcome | None:
        """Waits until the call ends, or has questions for its client. None in that case."""
        while not self._task.done():
            if self.questions.unanswered:
                if (refusal := self._held.refusal(self.agent)) is None:
                    return None
                self.questions.stop(refusal)
            self._news.clear()
            await self._news.wait()
        return self._task.result()

    def rejoin(self, responses: Message, meta: Message, reply: Reply) -> None:
        """With a retry. A question that it leaves unanswered is asked again."""
        for key, result in responses.items():
            self.questions.answer(key, {"result": result})
        if self.notifications:
            self.notifications.address(meta.get("progressToken"), meta.get(LOG_LEVEL_META_KEY), reply.notify)

    def leave(self) -> None:
        self.caller.leave()
        self.questions.stop()

    def abandon(self, reason: str) -> None:
        """Its client is not coming back. The server is told so, and is left to finish."""
        self.caller.has_left = True
        self.questions.stop(reason)

    async def _ask(self, method: str, params: Message) -> Message:
        return await self.questions.ask(for_modern_client(method, params), self._announce)

    async def _announce(self, _: str) -> None:
        self._news.set()


class HeldResult(NamedTuple):
    """One that is too large for the stream that its call had begun. The retry gets it as plain JSON."""

    agent: str
    result: Message
    size_bytes: int


class HeldCalls:
    """Those that wait for a retry, each under a token that works once."""

    def __init__(self) -> None:
        self.running = BackgroundTasks()
        self._waiting: dict[str, dict[str, tuple[HeldCall | HeldResult, asyncio.TimerHandle]]] = {}
        self._closed = False

    def refusal(self, agent: str) -> str | None:
        """Why no more of this agent's calls can wait, if so."""
        if len(self._waiting.get(agent, ())) >= MAX_HELD_PER_AGENT:
            return f"{MAX_HELD_PER_AGENT} of your calls were already waiting for answers"
        return STOPPED if self._closed else None

    def has_room(self, result: HeldResult) -> bool:
        held = (each for each, _ in self._waiting.get(result.agent, {}).values() if isinstance(each, HeldResult))
        fits = result.size_bytes + sum(each.size_bytes for each in held) <= MAX_HELD_BYTES_PER_AGENT
        return fits and not self.refusal(result.agent)

    def put(self, call: HeldCall | HeldResult) -> str:
        token = secrets.token_hex(16)
        expiry = asyncio.get_running_loop().call_later(ANSWER_SECONDS, self._abandon, call.agent, token, TOO_LATE)
        self._waiting.setdefault(call.agent, {})[token] = call, expiry
        return token

    def take(self, agent: str, token: str) -> HeldCall | HeldResult | None:
        if token not in self._waiting.get(agent, ()):
            return None
        call, expiry = self._waiting[agent].pop(token)
        expiry.cancel()
        if not self._waiting[agent]:
            del self._waiting[agent]
        return call

    def close(self) -> None:
        self._closed = True
        for agent, token in [(agent, token) for agent, tokens in self._waiting.items() for token in tokens]:
            self._abandon(agent, token, STOPPED)

    def _abandon(self, agent: str, token: str, reason: str) -> None:
        if isinstance(call := self.take(agent, token), HeldCall):
            call.abandon(reason)
