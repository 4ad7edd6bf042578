"""Delivering events to receivers. A call waits only for its message to be stored, and no receiver waits for another."""

import asyncio
import logging
import random
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
from yarl import URL

from callgate_gateway.audit.records import EventRecord
from callgate_gateway.config.telemetry import WebhookSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.proxies import proxy_from_variables
from callgate_gateway.store.protocol import Store
from callgate_gateway.telemetry.messages import Message, write_message
from callgate_gateway.telemetry.outbox import Outbox
from callgate_gateway.upstreams.delivery import parse_retry_after
from callgate_gateway.upstreams.pool import describe_connect_error

log = logging.getLogger("callgate")

MAX_WAITING = 1000
RETRY_SECONDS = (5, 30, 300, 1800, 7200)
ANSWER_SECONDS = 15
CLOSING_SECONDS = 2
POLL_SECONDS = 1


class _Failure(NamedTuple):
    reason: str  # In our own words: a client's error quotes the URL.
    retry_after: float = 0
    final: bool = False


class Receiver:
    """Gets one request at a time. A message that waits to be tried again does not hold up the next."""

    def __init__(self, name: str, settings: WebhookSettings, outbox: Outbox, clock: Clock) -> None:
        self.settings = settings
        self.results = dict.fromkeys(("delivered", "retried", "failed", "dropped"), 0)
        self.waiting: dict[str, asyncio.Task[None]] = {}  # By message.
        self._name = name
        self._outbox = outbox
        self._clock = clock
        self._turn = asyncio.Lock()
        self._full = False
        self._unstored: set[str] = set()
        self._adopting = asyncio.create_task(self._adopt())

    async def offer(self, message: Message) -> None:
        was_full, self._full = self._full, len(self.waiting) >= MAX_WAITING
        try:
            full = self._full = self._full or not await self._outbox.add(message, MAX_WAITING)
        except Unavailable:  # It is sent all the same, since it may be the news of that outage.
            full = len(self.waiting) >= MAX_WAITING
            if not full:
                self._unstored.add(message.id)
        if not full:
            self._begin(message)
            return
        self.results["dropped"] += 1
        if not was_full:
            log.error("The webhook %s has %d messages waiting, so new ones are dropped", self._name, MAX_WAITING)

    async def close(self) -> None:
        """Gives the messages that are due a moment to leave, and the rest to whichever process takes them."""
        self._adopting.cancel()
        await asyncio.sleep(0)  # So that one offered just now is ahead in the line.
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS), self._turn:
                pass
        if unsent := self.stop():
            await asyncio.gather(*unsent, return_exceptions=True)
            with suppress(Unavailable):
                await self._outbox.release()

    def stop(self) -> list[asyncio.Task[None]]:
        self._adopting.cancel()
        if unsent := [task for task in self.waiting.values() if task.cancel()]:
            log.warning("The webhook %s stopped with undelivered messages: %d", self._name, len(unsent))
        return unsent

    async def _adopt(self) -> None:
        while True:
            with suppress(Unavailable):
                for message in await self._outbox.take(self.waiting):
                    self._begin(message)
            await asyncio.sleep(POLL_SECONDS)

    def _begin(self, message: Message) -> None:
        def forget(_: object) -> None:
            del self.waiting[message.id]
            self._unstored.discard(message.id)

        if message.id not in self.waiting and not self._adopting.cancelled():
            task = self.waiting[message.id] = asyncio.create_task(self._deliver(message))
            task.add_done_callback(forget)

    async def _deliver(self, message: Message) -> None:
        for pause in (*RETRY_SECONDS, None):
            async with self._turn:
                if not await self._hold(message):
                    return
                failure = await self._post(message)
                if failure is None or failure.final or pause is None:
                    with suppress(Unavailable):
                        await self._outbox.remove(message)
                    self.results["failed" if failure else "delivered"] += 1
                    if failure:
                        log.error("The webhook %s never got %s: %s", self._name, message.id, failure.reason)
                    return
                wait = max(pause * random.uniform(0.8, 1.2), failure.retry_after)
                await self._hold(message, wait)
            self.results["retried"] += 1
            log.warning("The webhook %s will be sent %s again: %s", self._name, message.id, failure.reason)
            await self._clock.sleep(wait)

    async def _hold(self, message: Message, wait_seconds: float = 0) -> bool:
        """False if another process has taken it. With the store away, twice is better than never."""
        with suppress(Unavailable):
            if message.id not in self._unstored:
                return await self._outbox.renew(message, wait_seconds)
            if await self._outbox.add(message, MAX_WAITING):
                self._unstored.discard(message.id)
        return True

    async def _post(self, message: Message) -> _Failure | None:
        proxy = None
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                url, headers = self.settings.url, message.headers(self.settings.secret, self._clock.now())
                proxy = proxy_from_variables(URL(url))
                posting = aiohttp.request(
                    "POST", url, data=message.body, headers=headers, allow_redirects=False, proxy=proxy
                )
                async with posting as response:  # Its body is never read.
                    status, retry_after = response.status, response.headers.get("Retry-After")
        except TimeoutError:
            return _Failure(f"it did not answer within {ANSWER_SECONDS} s")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return _Failure(describe_connect_error(error, proxy))
        if 200 <= status < 300:
            return None
        wait = parse_retry_after(retry_after, self._clock.now()) or 0
        return _Failure(f"it answered HTTP {status}", wait, final=status == HTTPStatus.GONE)


class Webhooks:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.receivers: dict[str, Receiver] = {}

    def keep_in(self, store: Store, holder: str) -> None:
        """Comes first. `holder` names this process, and the one that takes its place after a restart."""
        self._outbox = partial(Outbox, store, holder=holder, clock=self._clock)

    def configure(self, settings: Mapping[str, WebhookSettings]) -> None:
        """A receiver keeps its waiting messages through an edit, so fixing its URL or secret lets them through."""
        for name in self.receivers.keys() - settings.keys():
            self.receivers.pop(name).stop()
        for name, each in settings.items():
            if name in self.receivers:
                self.receivers[name].settings = each
            else:
                self.receivers[name] = Receiver(name, each, self._outbox(name), self._clock)

    async def announce(self, event: EventRecord) -> None:
        if receivers := [each for each in self.receivers.values() if event.action in each.settings.events]:
            message = write_message(event)
            await asyncio.gather(*(receiver.offer(message) for receiver in receivers))

    async def close(self) -> None:
        await asyncio.gather(*(receiver.close() for receiver in self.receivers.values()))
