"""examples/orchestrator, with the orchestrator and the gateway as processes that are killed in mid-payment."""

import asyncio
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from aiohttp.test_utils import TestServer

from callgate import AsyncClient
from examples.orchestrator.bank import INVOICES, bank
from tests.support.commands import environment, process, read_until
from tests.support.needs import ROOT

EXAMPLE = ROOT / "examples/orchestrator"
KEY = "key-of-the-orchestrator-0123456789"
EVERY_INVOICE = [invoice for invoices in INVOICES.values() for invoice in invoices]


class Stage:
    """The bank withholds its answer to the fifth payment."""

    def __init__(self, folder, processes):
        self.payments = []
        self.in_flight, self.released = asyncio.Event(), asyncio.Event()
        self.bank = TestServer(bank(self.payments, self._confirm), host="127.0.0.1")
        self._folder, self._processes = folder, processes

    async def _confirm(self):
        if len(self.payments) == 5 and not self.in_flight.is_set():
            self.in_flight.set()
            await self.released.wait()

    async def start_gateway(self):
        env = {"CALLGATE_KEY": KEY, "BANK_URL": str(self.bank.make_url(""))}
        gateway = self._processes.enter_context(process("serve", "--listen", "127.0.0.1:0", env=env, cwd=self._folder))
        self.url = (await asyncio.to_thread(read_until, gateway.stderr, "Serving on")).split()[-1]
        return gateway

    def start_orchestrator(self):
        env = environment(CALLGATE_URL=self.url, CALLGATE_KEY=KEY)
        command = [sys.executable, self._folder / "orchestrator.py"]
        started = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self._processes.enter_context(started)
        self._processes.callback(started.kill)
        return started

    async def orchestrate(self):
        orchestrator = self.start_orchestrator()
        printed, _ = await asyncio.to_thread(orchestrator.communicate)
        return orchestrator.returncode, printed

    async def status(self, run):
        async with AsyncClient(self.url, KEY) as gate:
            return (await gate.get_run(run))["status"]


@pytest.fixture
async def stage(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns(".callgate"))
    with ExitStack() as processes:
        stage = Stage(folder, processes)
        async with stage.bank:
            yield stage


@pytest.fixture
async def crashed(stage):
    gateway = await stage.start_gateway()
    orchestrator = stage.start_orchestrator()
    await asyncio.wait_for(stage.in_flight.wait(), 30)
    for victim in (orchestrator, gateway):
        victim.send_signal(signal.SIGKILL)
        assert victim.wait() == -signal.SIGKILL
    stage.released.set()
    assert stage.payments == EVERY_INVOICE[:5]
    await stage.start_gateway()
    return stage


async def test_the_task_finishes_from_its_checkpoint_with_no_payment_repeated(crashed):
    status, printed = await crashed.orchestrate()

    assert status == 0, printed
    assert crashed.payments == EVERY_INVOICE
    assert await crashed.status("pay-september") == "completed"
    assert f"```text\n{printed}```" in (EXAMPLE / "README.md").read_text()


async def test_a_payment_that_lands_late_is_waited_for_and_not_sent_again(crashed):
    late = crashed.payments.pop()

    status, printed = await crashed.orchestrate()
    assert status == 1 and f"does not show {late} as paid" in printed
    assert await crashed.status("pay-september/birch") == "needs_input"

    crashed.payments.append(late)
    assert (await crashed.orchestrate())[0] == 0
    assert crashed.payments == EVERY_INVOICE


async def test_an_orchestrator_that_died_alone_waits_for_its_payment_and_skips_what_was_paid_before(stage):
    stage.payments.append(EVERY_INVOICE[0])
    await stage.start_gateway()
    first = stage.start_orchestrator()
    await asyncio.wait_for(stage.in_flight.wait(), 30)
    first.kill()

    second = stage.start_orchestrator()
    await asyncio.to_thread(read_until, second.stdout, "waiting for B-2")
    stage.released.set()

    assert await asyncio.to_thread(second.wait) == 0
    assert stage.payments == EVERY_INVOICE
