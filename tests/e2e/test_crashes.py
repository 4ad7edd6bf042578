"""What is left after the gateway is killed, or its disk fills."""

import asyncio
import resource
from contextlib import suppress
from itertools import count

import httpx
import pytest
from aiohttp import web

from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.verification import verify
from tests.support.gateway import tool, write_deployment
from tests.support.http_service import HANG
from tests.support.server_process import server_process
from tests.support.waiting import until


def problems(gateway):
    with AuditReader(gateway.folder / ".callgate") as log:
        return verify(log).problems


async def test_after_kill_9_under_load_every_call_that_arrived_is_in_a_log_that_verifies(tmp_path, api):
    tools = [tool("read", "POST", effect="read"), tool("save", "POST"), tool("slow", "POST")]
    api.always("/slow", HANG)
    numbers = count(1)

    async def load(name):
        with suppress(httpx.HTTPError):
            while True:
                await gateway.call(name, {"n": next(numbers)}, run="load")

    async with server_process(write_deployment(tmp_path, tools=tools, upstreams={"api": {"url": api.url}})) as gateway:
        stuck = asyncio.create_task(gateway.call("slow", {"n": 0}, run="r", key="k"))
        workers = [asyncio.create_task(load(name)) for name in ("read", "save") * 8]
        await until(lambda: len(api.received) > 400)
        await gateway.kill()
        await asyncio.gather(stuck, *workers, return_exceptions=True)

        for moment in ("stopped", "restarted"):
            records = {record["arguments"]["n"]: record for record in gateway.audit()}
            assert {received.json["n"] for received in api.received} <= records.keys(), moment
            assert (records[0]["outcome"], records[0]["executed"]) == ("interrupted", "unknown")
            assert problems(gateway) == []
            await gateway.restart()

        sent = len(api.received)
        assert (await gateway.error("slow", {"n": 0}, run="r", key="k"))["executed"] == "unknown"
        [pending] = (await gateway.runs("GET", "/r")).json()["unknown_outcomes"]
        assert (pending["tool"], pending["still_running"], len(api.received)) == ("slow", False, sent)


@pytest.mark.parametrize("effect", ["read", "irreversible"])
async def test_a_call_is_on_record_by_the_time_that_it_arrives(tmp_path, api, effect):
    """Under load, other calls' commits would carry a late intent to disk."""

    def kill(_):
        gateway.process.kill()
        return web.Response()

    api.next("/act", kill)
    config = write_deployment(tmp_path, tools=[tool("act", "POST", effect=effect)], upstreams={"api": {"url": api.url}})
    async with server_process(config) as gateway:
        with pytest.raises(httpx.HTTPError):
            await gateway.call("act")
        await gateway.process.wait()
        assert [(record["outcome"], record["executed"]) for record in gateway.audit()] == [("interrupted", "unknown")]


async def test_a_full_disk_refuses_new_calls_and_service_resumes_when_there_is_room(tmp_path, api):
    config = write_deployment(tmp_path, tools=[tool("save", "POST")], upstreams={"api": {"url": api.url}})
    async with server_process(config) as gateway:
        api.next("/save", HANG)
        in_flight = asyncio.create_task(gateway.outcome("save", {"n": 0}))
        await until(lambda: api.received)
        # No file may grow, which SQLite meets just as it would a full disk.
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        error = await gateway.error("save", {"n": 1})
        assert (error["code"], error["executed"], error["retryable"]) == ("gateway_unavailable", "no", True)
        api.release()
        assert (await in_flight, len(api.received)) == ("success", 1)
        assert "cannot be written" in (await gateway.http.get("/readyz")).text

        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert await gateway.outcome("save", {"n": 2}) == "success"
        assert [record["outcome"] for record in gateway.audit()] == ["success", "gateway_unavailable", "success"]
        assert ((await gateway.http.get("/readyz")).status_code, problems(gateway)) == (200, [])
