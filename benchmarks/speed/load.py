"""The load generator: each connection sends its next call once it has the last one's answer.

It is a raw asyncio protocol and not wrk, whose scripts are not told which request an answer belongs to.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp
import httptools

from benchmarks.speed.traffic import KEY, MCP_ACCEPT, Call, Dialect

SILENCE_SECONDS = 30


class BenchmarkError(Exception):
    """Nothing could be measured."""


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    """Of the correct answers only, in seconds, from the request's first byte to the answer's last."""
    wrong: int = 0
    first_wrong: str = ""
    seconds: float = 0

    @property
    def correct(self) -> int:
        return len(self.latencies)

    @property
    def rate(self) -> float:
        return self.correct / self.seconds

    def percentile(self, percent: int) -> float:
        return sorted(self.latencies)[math.ceil(self.correct * percent / 100) - 1]


class Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._parser = httptools.HttpResponseParser(self)
        self._parts: list[bytes] = []
        self._loop = asyncio.get_running_loop()
        self._answer: asyncio.Future[tuple[int, bytes, float]] | None = None

    def send(self, request: bytes) -> asyncio.Future[tuple[int, bytes, float]]:
        """Gives the status, the body and the seconds taken."""
        if self._transport.is_closing():
            raise BenchmarkError("the server closed a connection")
        self._answer = self._loop.create_future()
        self._sent = perf_counter()
        self._transport.write(request)
        return self._answer

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        seconds = perf_counter() - self._sent
        if self._answer and not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), b"".join(self._parts), seconds))
        self._parts.clear()

    def connection_lost(self, _: Exception | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(BenchmarkError("the server closed a connection without an answer"))


@asynccontextmanager
async def connect(port: int) -> AsyncIterator[Connection]:
    transport, connection = await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port)
    try:
        yield connection
    finally:
        transport.close()


async def open_session(port: int, dialect: Dialect) -> Dialect:
    """Makes a legacy MCP client's handshake. Other clients have none."""
    if not dialect.initialize:
        return dialect
    url, headers = f"http://127.0.0.1:{port}/mcp", {"authorization": f"Bearer {KEY}", "accept": MCP_ACCEPT}
    message = {"jsonrpc": "2.0", "id": "hello", "method": "initialize", "params": dialect.initialize}
    async with aiohttp.request("POST", url, json=message, headers=headers) as reply:
        text, session_id = await reply.text(), reply.headers.get("mcp-session-id")
    if not session_id:
        raise BenchmarkError(f"initialize opened no session: {reply.status} {text[:600]}")
    headers |= {"mcp-session-id": session_id, "mcp-protocol-version": dialect.initialize["protocolVersion"]}
    message = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    async with aiohttp.request("POST", url, json=message, headers=headers, raise_for_status=True):
        return dialect.in_session(session_id)


def for_seconds(calls: Iterator[Call], seconds: float) -> Iterator[Call]:
    """At least one call. The time runs from the first, so opening connections takes none of it."""
    end = perf_counter() + seconds
    for call in calls:
        yield call
        if perf_counter() >= end:
            return


async def drive(port: int, dialect: Dialect, calls: Iterator[Call], connections: int = 1) -> Tally:
    """Sends all the calls. Raises BenchmarkError unless at least one is answered correctly."""
    tally = Tally()
    async with AsyncExitStack() as stack:
        opened = [await stack.enter_async_context(connect(port)) for _ in range(connections)]
        began = perf_counter()
        senders = asyncio.gather(*(_send_all(each, dialect, calls, tally) for each in opened))
        stack.callback(senders.cancel)
        answered = 0
        while not (await asyncio.wait([senders], timeout=SILENCE_SECONDS))[0]:
            if answered == (answered := tally.correct + tally.wrong):
                raise BenchmarkError(f"no answer for {SILENCE_SECONDS} seconds")
        senders.result()
        tally.seconds = perf_counter() - began
    if not tally.correct:
        raise BenchmarkError(f"none of {tally.wrong} answers was correct. The first: {tally.first_wrong}")
    return tally


async def _send_all(connection: Connection, dialect: Dialect, calls: Iterator[Call], tally: Tally) -> None:
    for call in calls:
        status, body, seconds = await connection.send(dialect.request(call))
        if dialect.is_correct(call, status, body):
            tally.latencies.append(seconds)
        else:
            tally.wrong += 1
            tally.first_wrong = tally.first_wrong or f"{status} {body[:600]!r}"
