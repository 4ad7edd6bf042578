"""Scripted agents. Every request goes to a random replica, by a random protocol."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

import aiohttp

from benchmarks.faults.client import PROTOCOLS, Client, Work
from benchmarks.faults.deployment import AGENTS, DENIED_TOOL, LARGEST_PAYMENT, NEEDS_APPROVAL
from benchmarks.faults.evidence import NO_ANSWER, SUCCESS, Answer
from benchmarks.faults.fleet import Fleet
from tests.support.gateway import bearer

_TRIES = 6
_BACK_OFF_SECONDS = 0.3  # Without it, an outage would use up the run's calls on quick refusals.
_GATEWAY_IS_OUT = (NO_ANSWER, "gateway_unavailable", "circuit_open")


class Agent:
    def __init__(self, number: int, seed: int, fleet: Fleet, client: Client) -> None:
        self._number = number
        self._name = AGENTS[number % len(AGENTS)]
        self._random = random.Random(f"{seed} agent {number}")
        self._fleet = fleet
        self._client = client
        self._refs = count()
        self._run = ""

    async def work_until(self, done: Callable[[], bool]) -> None:
        tasks = {
            self._read: 8,
            self._write_once: 3,
            self._try_what_is_forbidden: 3,
            self._pay_with_a_key: 3,
            self._pay_again_without_a_key: 2,
            self._seek_approval: 1,
            self._overspend_a_run: 1,
            self._spend_the_agents_limits: 3,
        }
        while not done():
            self._run = f"run-{self._number}-{next(self._refs)}"
            await self._random.choices(list(tasks), list(tasks.values()))[0]()

    async def _read(self) -> None:
        await self._send(self._work("look_up"))

    async def _write_once(self) -> None:
        """With no key, so only the gateway could repeat it."""
        await self._send(self._work("note"))

    async def _try_what_is_forbidden(self) -> None:
        too_much = LARGEST_PAYMENT + self._random.choice((0.01, 1, 10_000))
        await self._send(self._random.choice([self._work(DENIED_TOOL), self._work("pay", too_much, keyed=True)]))

    async def _pay_with_a_key(self) -> None:
        """It is sent again after any failure, even one that says not to. A plain write has only its key to guard it."""
        work = self._work(self._random.choice(("pay", "note")), self._random.randint(1, LARGEST_PAYMENT), keyed=True)
        await self._race([work] * self._random.randint(1, 3))
        await self._insist(work, until=SUCCESS)

    async def _pay_again_without_a_key(self) -> None:
        work = self._work("pay", self._random.randint(1, LARGEST_PAYMENT))
        await self._race([work] * self._random.randint(1, 3))
        await self._insist(work, until="duplicate_call")

    async def _seek_approval(self) -> None:
        """A plain write with no key, so that only the using up of the approval keeps it to one execution."""
        work = self._work(NEEDS_APPROVAL)
        if not (approval_id := (await self._insist(work, until="approval_required")).approval_id):
            return
        verdict = self._random.choice(("approve", "approve", "reject"))
        if verdict == "approve":
            self._fleet.evidence.approved[work.arguments["ref"]] = time.monotonic()
        await self._decide(approval_id, verdict)
        # A loser of the race asks anew. Rejecting that keeps the agent's inbox from filling.
        for asked in sorted({answer.approval_id for answer in await self._race([work] * 3)} - {None, approval_id}):
            await self._decide(asked, "reject")

    async def _overspend_a_run(self) -> None:
        tool = self._random.choice(("text", "refund"))
        for _ in range(3):
            await self._race([self._work(tool, self._random.randint(1, 4)) for _ in range(3)])

    async def _spend_the_agents_limits(self) -> None:
        await self._race([self._work(tool, self._random.randint(1, 4)) for tool in ("mail", "credit")])

    def _work(self, tool: str, amount: float = 0, *, keyed: bool = False) -> Work:
        ref = f"{self._number}-{next(self._refs)}"
        return Work(tool, {"ref": ref, "agent": self._name, "run": self._run, "amount": amount}, ref if keyed else None)

    async def _race(self, works: list[Work]) -> list[Answer]:
        return await asyncio.gather(*map(self._send, works))

    async def _insist(self, work: Work, until: str) -> Answer:
        for _ in range(_TRIES):
            if (answer := await self._send(work)).code == until:
                break
        return answer

    async def _send(self, work: Work) -> Answer:
        answer = await self._client.call(self._any_url(), self._random.choices(PROTOCOLS, (8, 1, 1))[0], work)
        if answer.code in _GATEWAY_IS_OUT:
            await asyncio.sleep(_BACK_OFF_SECONDS)
        return answer

    async def _decide(self, approval_id: str, verdict: str) -> None:
        for _ in range(_TRIES):
            url = f"{self._any_url()}/admin/approvals/{approval_id}/{verdict}"
            with suppress(aiohttp.ClientError):
                async with self._client.session.post(url, json={}, headers=bearer("approver")) as response:
                    if response.status != 503:
                        return
            await asyncio.sleep(_BACK_OFF_SECONDS)

    def _any_url(self) -> str:
        return self._random.choice(self._fleet.running()).url
