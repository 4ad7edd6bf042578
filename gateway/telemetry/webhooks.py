"""Delivering events to receivers. Nothing here is awaited by a call, and no receiver waits for another."""

import asyncio
import logging
import random
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple

import aiohttp

from gateway.audit.records import EventRecord
from gateway.clock import Clock
from gateway.config.telemetry import WebhookSettings
from gateway.telemetry.messages import Message, write_message
from gateway.upstreams.delivery import parse_retry_after

log = logging.getLogger("callgate")

MAX_WAITING = 1000
RETRY_SECONDS = (5, 30, 300, 1800, 7200)
ANSWER_SECONDS = 15
CLOSING_SECONDS = 2


class _Failure(NamedTuple):
    reason: str  # In our own words: a client's error quotes the URL.
    retry_after: float = 0
    final: bool = False


class Receiver:
    """Gets one request at a time. A message that waits to be tried again does not hold up the next."""

    def __init__(self, name: str, settings: WebhookSettings, clock: Clock) -> None:
        self.settings = settings
        self.results = dict.fromkeys(("delivered", "retried", "failed", "dropped"), 0)
        self.waiting: set[asyncio.Task[None]] = set()
        self._name = name
        self._clock = clock
        self._turn = asyncio.Lock()
        self._full = False

    def offer(self, message: Message) -> None:
        was_full, self._full = self._full, len(self.waiting) >= MAX_WAITING
        if not self._full:
            self.waiting.add(task := asyncio.create_task(self._deliver(message)))
            task.add_done_callback(self.waiting.discard)
            return
        self.results["dropped"] += 1
        if not was_full:
            log.error("The webhook %s has %d messages waiting, so new ones are dropped", self._name, MAX_WAITING)

    async def close(self) -> None:
        """Gives the messages that are due a moment to leave."""
        await asyncio.sleep(0)  # So that one offered just now is ahead in the line.
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS), self._turn:
                pass
        await asyncio.gather(*self.stop(), return_exceptions=True)

    def stop(self) -> list[asyncio.Task[None]]:
        if unsent := [task for task in self.waiting if task.cancel()]:
            log.warning("The webhook %s stopped with undelivered messages: %d", self._name, len(unsent))
        return unsent

    async def _deliver(self, message: Message) -> None:
        pauses = iter(RETRY_SECONDS)
        while failure := await self._post(message):
            if failure.final or (pause := next(pauses, None)) is None:
                self.results["failed"] += 1
                log.error("The webhook %s never got %s: %s", self._name, message.id, failure.reason)
                return
            self.results["retried"] += 1
            log.warning("The webhook %s will be sent %s again: %s", self._name, message.id, failure.reason)
            await self._clock.sleep(max(pause * random.uniform(0.8, 1.2), failure.retry_after))
        self.results["delivered"] += 1

    async def _post(self, message: Message) -> _Failure | None:
        try:
            async with self._turn, asyncio.timeout(ANSWER_SECONDS):
                url, headers = self.settings.url, message.headers(self.settings.secret, self._clock.now())
                posting = aiohttp.request("POST", url, data=message.body, headers=headers, allow_redirects=False)
                async with posting as response:  # Its body is never read.
                    status, retry_after = response.status, response.headers.get("Retry-After")
        except TimeoutError:
            return _Failure(f"it did not answer within {ANSWER_SECONDS} s")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return _Failure(f"the request ended in {type(error).__name__}")
        if 200 <= status < 300:
            return None
        wait = parse_retry_after(retry_after, self._clock.now()) or 0
        return _Failure(f"it answered HTTP {status}", wait, final=status == HTTPStatus.GONE)


class Webhooks:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.receivers: dict[str, Receiver] = {}

    def configure(self, settings: Mapping[str, WebhookSettings]) -> None:
        """A receiver keeps its waiting messages through an edit, so mending its URL or secret lets them through."""
        for name in self.receivers.keys() - settings.keys():
            self.receivers.pop(name).stop()
        for name, each in settings.items():
            if name in self.receivers:
                self.receivers[name].settings = each
            else:
                self.receivers[name] = Receiver(name, each, self._clock)

    def announce(self, event: EventRecord) -> None:
        if receivers := [each for each in self.receivers.values() if event.action in each.settings.events]:
            message = write_message(event)
            for receiver in receivers:
                receiver.offer(message)

    async def close(self) -> None:
        await asyncio.gather(*(receiver.close() for receiver in self.receivers.values()))
