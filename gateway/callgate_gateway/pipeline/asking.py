"""A legacy MCP server's questions in the middle of a call, on their way to the caller, and the answers on theirs."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from mcp_types import INTERNAL_ERROR, METHOD_NOT_FOUND

from callgate_gateway.core.call import Call, Unanswered
from callgate_gateway.core.errors import Code, Error, Refused, Unavailable, shorten
from callgate_gateway.core.offload import offload
from callgate_gateway.core.secrets import Scrubber
from callgate_gateway.resilience.error_messages import CHECK_FIRST
from callgate_gateway.upstreams.delivery import Attempt
from callgate_gateway.upstreams.mcp.capabilities import CAPABILITY_FOR, declares, needed_for

MAX_QUESTIONS = 100

_MAX_ERROR_CHARS = 1000

Message = dict[str, Any]


class Countdown:
    """An attempt's timeout, which stands still while any question waits."""

    def __init__(self, seconds: float, expire: Callable[[], None]) -> None:
        self.paused_seconds = 0.0
        self._loop = asyncio.get_running_loop()
        self._seconds, self.expire = seconds, expire
        self._since = self._loop.time()
        self._timer = self._loop.call_later(seconds, expire)
        self._pauses = 0
        self._is_over = False

    def __enter__(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._timer.cancel()
            self._seconds -= self._lap()

    def __exit__(self, *_: object) -> None:
        self._pauses -= 1
        if self._pauses == 0 and not self._is_over:
            self.paused_seconds += self._lap()
            self._timer = self._loop.call_later(self._seconds, self.expire)

    def cancel(self) -> None:
        self._is_over = True
        self._timer.cancel()
        if self._pauses:
            self.paused_seconds += self._lap()

    def _lap(self) -> float:
        since, self._since = self._since, self._loop.time()
        return self._since - since


class Asking:
    """Serves one attempt."""

    def __init__(
        self,
        call: Call,
        attempt: Attempt,
        scrubber: Scrubber,
        countdown: Countdown,
        check_halts: Callable[[], Awaitable[None]],
    ) -> None:
        self.countdown = countdown
        self.kinds: list[str] = []  # For the audit record.
        self.unanswered: str | None = None  # For the agent: why the latest such question got no answer.
        self.was_halted = False
        self.is_dropped = False  # The attempt was ended before anything was sent.
        self._call = call
        self._attempt = attempt
        self._scrubber = scrubber
        self._check_halts = check_halts

    async def ask(self, method: str, params: Message) -> Message:
        """The `result` or the `error` of the response that the server is to get."""
        if method not in CAPABILITY_FOR:
            return {"error": {"code": METHOD_NOT_FOUND, "message": "Method not found"}}
        needed = needed_for(method, params)
        kind = ".".join(filter(None, needed))
        try:
            self._admit(kind, needed)
            return {"result": await self._answer(method, params)}
        except Unanswered as reason:
            self.unanswered = f"{self._call.tool_name} asked for input ({kind}), but {reason}."
            if self.unanswered not in self._attempt.notes:
                self._attempt.notes.append(self.unanswered)
            # Roots are asked for before the call is sent, and by now it may not be wanted.
            if not self._attempt.sent and (self.was_halted or self._call.caller.has_left):
                self.is_dropped = True
                self.countdown.expire()
            match reason.error:
                case {"code": int(code), "message": str(words)} if abs(code) < 2**31:
                    return {"error": {"code": code, "message": shorten(words, _MAX_ERROR_CHARS)}}
            return {"error": {"code": INTERNAL_ERROR, "message": f"No answer came from the client: {reason}."}}

    def explain(self, error: Error) -> None:
        """A tool that fails for want of an answer is not put right by other arguments."""
        if self.unanswered and error.code is Code.TOOL_ERROR:
            self._attempt.notes.remove(self.unanswered)
            error.message += f" {self.unanswered}"
            if error.next_step != CHECK_FIRST:
                error.next_step = "Tell the user, or continue without it."

    def _admit(self, kind: str, needed: tuple[str, str | None]) -> None:
        if len(self.kinds) >= MAX_QUESTIONS:
            raise Unanswered(f"one call may ask only {MAX_QUESTIONS} questions")
        self.kinds.append(kind)
        caller = self._call.caller
        if not (caller.ask and caller.round_trip and declares(caller.round_trip.capabilities, *needed)):
            error = {"code": METHOD_NOT_FOUND, "message": f"This client does not support {kind}."}
            raise Unanswered(f"that needs an MCP client that supports {kind}, which this caller is not", error)

    async def _answer(self, method: str, params: Message) -> Message:
        assert self._call.caller.ask
        with self.countdown:
            params = await offload(len(msgspec.json.encode(params)), self._scrubber.value, params)
            answer = await self._call.caller.ask(method, params)
        try:
            await self._check_halts()  # An answer may be the word that a tool waits for to act.
        except Refused:
            self.was_halted = True
            raise Unanswered("an operator halted the call meanwhile") from None
        except Unavailable:
            raise Unanswered("the gateway could not check for halts") from None
        return answer
