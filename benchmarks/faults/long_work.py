"""Work that is under way on a replica when it is killed, and that is then taken up on the others."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from itertools import count
from typing import Any

import aiohttp

from benchmarks.faults.agents import Agent
from benchmarks.faults.client import Client
from benchmarks.faults.deployment import BOOK, CANCEL, NEEDS_APPROVAL, SLOW_WRITE
from benchmarks.faults.evidence import ACCEPTED, SUCCESS, Fetched
from benchmarks.faults.fleet import Fleet
from benchmarks.faults.upstream import Upstream
from tests.support.gateway import bearer
from tests.support.waiting import until

WAIT, BACKGROUND_CALL, ROLLBACK = KINDS = ("wait", "background call", "rollback")
_BOOKINGS = 4
_PAUSE_SECONDS = 0.3
_STAGING_SECONDS = 60


class LongWork:
    def __init__(self, seed: int, fleet: Fleet, client: Client, service: Upstream, group: asyncio.TaskGroup) -> None:
        self.tasks: list[asyncio.Task[None]] = []
        self.wanted = True  # Until then, scripts keep asking for an end to their work.
        self.service = service
        self.client = client
        self._seed = seed
        self._fleet = fleet
        self._group = group
        self._numbers = count(1000)

    async def start_on(self, url: str) -> asyncio.Event:
        """Returns once each kind is under way there. The caller sets the event as it kills that replica."""
        killed = asyncio.Event()

        def start(work: Callable[[_Script], Coroutine[Any, Any, None]]) -> _Script:
            script = _Script(next(self._numbers), self._seed, self._fleet, self, url, killed)
            self.tasks.append(task := self._group.create_task(work(script)))
            task.add_done_callback(lambda _: script.too_late.set())
            return script

        scripts = {work: start(work) for work in (_Script.wait, _Script.call_in_background, _Script.roll_back)}
        async with asyncio.timeout(_STAGING_SECONDS):
            while not all(script.began and not script.too_late.is_set() for script in scripts.values()):
                await asyncio.sleep(_PAUSE_SECONDS / 3)
                # Another fault may end a script's request before the others are under way.
                scripts |= {work: start(work) for work, script in scripts.items() if script.too_late.is_set()}
        return killed


class _Script(Agent):
    def __init__(self, number: int, seed: int, fleet: Fleet, owner: LongWork, url: str, killed: asyncio.Event) -> None:
        super().__init__(number, seed, fleet, owner.client)
        self.began = False
        self.too_late = asyncio.Event()  # For a kill to cut it off.
        self._run = f"long-{number}"
        self._owner = owner
        self._victim = url
        self._killed = killed
        self._evidence = fleet.evidence

    async def wait(self) -> None:
        """Once its replica is dead, three copies wait on the others for the one approval."""
        work = self._work(NEEDS_APPROVAL)
        if not (approval_id := (await self._insist(work, until="approval_required")).approval_id):
            return
        held = asyncio.create_task(self._client.call(self._victim, "HTTP", replace(work, prefer="wait=50")))
        if not await self._cut_off(WAIT, held, self._is_waiting):
            await self._decide(approval_id, "reject")
            return
        copies = asyncio.create_task(self._race([replace(work, prefer="wait=1")] * 3))
        await asyncio.sleep(self._random.random() * _PAUSE_SECONDS)
        self._evidence.approved[work.arguments["ref"]] = time.monotonic()
        await self._decide(approval_id, "approve")
        for asked in sorted({answer.approval_id for answer in await copies} - {None, approval_id}):
            await self._decide(asked, "reject")

    async def call_in_background(self) -> None:
        """It is repeated under its key for as long as its answer is being fetched."""
        work = self._work(SLOW_WRITE, keyed=True)
        arrived = self._owner.service.hold(SLOW_WRITE, work.arguments["ref"], self._killed)
        accepted = await self._client.call(self._victim, "HTTP", replace(work, prefer="respond-async"))
        if accepted.code != ACCEPTED:
            return
        ending = asyncio.create_task(self._ask("GET", f"/v1/calls/{accepted.call_id}?wait=50", self._victim))
        await self._cut_off(BACKGROUND_CALL, ending, arrived.is_set)
        while self._owner.wanted:
            await self._send(work)
            answer = await self._ask("GET", f"/v1/calls/{accepted.call_id}")
            error = answer and (answer.get("error") or {"code": SUCCESS, "executed": "yes"})
            if error and error["code"] not in ("in_progress", "gateway_unavailable"):
                self._evidence.fetched.append(Fetched(work.arguments["ref"], error["code"], error["executed"]))
                return
            await asyncio.sleep(3 * _PAUSE_SECONDS)
        self._evidence.unfinished.append(f"the background call of {self._run}")

    async def roll_back(self) -> None:
        """The replica dies while one of its undoing calls is at the upstream. Then two requests race to resume it."""
        works, path = [self._work(BOOK) for _ in range(_BOOKINGS)], f"/v1/runs/{self._run}/rollback"
        for work in works:
            if (await self._send(work)).code != SUCCESS:
                return
        arrived = self._owner.service.hold(CANCEL, self._random.choice(works).arguments["ref"], self._killed)
        first = asyncio.create_task(self._ask("POST", path, self._victim))
        await self._cut_off(ROLLBACK, first, arrived.is_set)
        arrived.set()
        while self._owner.wanted:
            reports = await asyncio.gather(self._ask("POST", path), self._ask("POST", path))
            if any(report and report.get("complete") for report in reports):
                self._evidence.rolled_back.append(self._run)
                return
            await asyncio.sleep(3 * _PAUSE_SECONDS)
        self._evidence.unfinished.append(f"the rollback of {self._run}")

    async def _cut_off(self, kind: str, request: asyncio.Task[Any], began: Callable[[], Any]) -> bool:
        """Waits for the request to end, and says whether it was still open when its replica was killed."""

        async def watch() -> None:
            self.began = bool(await until(began, timeout=None))

        watching = asyncio.create_task(watch())
        await request
        watching.cancel()
        self.too_late.set()
        if cut_off := self.began and self._killed.is_set():
            self._evidence.cut_off.append(kind)
        return cut_off

    async def _is_waiting(self) -> bool:
        listed = await self._ask("GET", "/admin/waiting", self._victim, who="admin") or {}
        return any(each["run_id"] == self._run for each in listed.get("waiting", ()))

    async def _ask(self, method: str, path: str, url: str = "", who: str = "") -> dict[str, Any] | None:
        """None if there was no answer."""
        target, headers = (url or self._any_url()) + path, bearer(who or self._name)
        try:
            async with self._client.session.request(method, target, headers=headers) as response:
                return await response.json()
        except aiohttp.ClientError:
            return None
