import asyncio

import pytest

from tests.support.faults import audit_log_full, store_full
from tests.support.gateway import bearer, schema, tool, write_deployment
from tests.support.http_service import HANG
from tests.support.telemetry import scrape
from tests.support.waiting import until


async def test_only_an_operator_may_scrape(start):
    gateway = await start()
    for headers in ({}, bearer("alice"), bearer("a-wrong-key")):
        assert (await gateway.http.get("/metrics", headers=headers)).status_code == 401
    assert (await scrape(gateway))("unauthenticated_total") == 3


async def test_calls_are_counted_with_their_time_retries_and_repairs(start, api, clock):
    gateway = await start(tool("read", input_schema=schema(n={"type": "integer"})))
    api.next("/read", lambda _: clock.advance(0.1) or {}, 503, 503, {})
    outcomes = [await gateway.outcome("read", {"n": n}) for n in (1, "2", "many")]
    assert outcomes == ["success", "success", "invalid_arguments"]
    metric = await scrape(gateway)
    assert metric("calls_total", tool="read", outcome="success") == 2
    assert metric("calls_total", tool="read", outcome="invalid_arguments") == 1
    assert (metric("retries_total", tool="read"), metric("repairs_total", tool="read")) == (2, 1)
    durations = [record["duration_ms"] / 1000 for record in gateway.audit()]
    for bound in ("0.05", "0.1", "+Inf"):
        assert metric("call_duration_seconds_bucket", le=bound) == sum(each <= float(bound) for each in durations)
    assert abs(metric("call_duration_seconds_sum") - sum(durations)) < 1e-6
    assert metric("call_duration_seconds_count") == 3


async def test_nothing_that_a_caller_chooses_becomes_a_label(start):
    gateway = await start(tool("read"))

    async def series_after(word):
        await gateway.call(f"invented_{word}", run=f"invented-{word}")
        await gateway.call("read", {"q": f"invented {word}"}, run=f"invented-{word}")
        await gateway.http.get(f"/proxy/api/invented/{word}", headers=bearer("alice"))
        return await scrape(gateway)

    first, second = await series_after("one"), await series_after("two")
    assert [(each.name, each.labels) for each in first.samples] == [(each.name, each.labels) for each in second.samples]
    assert second("calls_total", tool="(unknown)", outcome="unknown_tool") == 4
    assert "invented" not in second.text and "alice" not in second.text


async def test_a_fallback_counts_under_its_own_tool(start, api):
    gateway = await start(tool("read", fallback="cache", retry={"attempts": 1}), tool("cache"))
    api.always("/read", 500)
    assert await gateway.outcome("read") == "success"
    assert (await scrape(gateway))("calls_total", tool="cache", outcome="success") == 1


async def test_circuits_upstreams_and_calls_in_flight(start, api, clock):
    gateway = await start(tool("read", retry={"attempts": 1}, breaker={"failures": 1}), tool("slow"))
    api.always("/read", 500)
    api.always("/slow", HANG)
    await gateway.call("read", {"q": 1})
    clock.advance(31)
    await gateway.call("read", {"q": 2})  # A probe, which fails.
    slow = asyncio.create_task(gateway.call("slow"))
    await until(lambda: len(api.received) == 3)
    metric = await scrape(gateway)
    assert [metric("circuit_state", tool="read", state=state) for state in ("closed", "open")] == [0, 1]
    assert metric("circuits_opened_total") == 1
    assert [metric("upstream_state", upstream="api", state=state) for state in ("up", "down")] == [1, 0]
    assert metric("calls_in_flight") == 1
    api.release()
    await slow
    assert (await scrape(gateway))("calls_in_flight") == 0


async def test_reloads_are_counted_and_a_removed_tool_loses_its_series(start, api):
    gateway = await start(tool("old"))
    await gateway.call("old")
    write_deployment(gateway.folder, tools=[tool("new")], upstreams={"api": {"url": api.url}})
    await gateway.reload()
    assert (await scrape(gateway))("files_in_force") == 1
    write_deployment(gateway.folder, telemetry={"log_format": "json"})
    assert "a change to telemetry needs a restart" in await gateway.reload()
    metric = await scrape(gateway)
    assert (metric("reloads_total", result="applied"), metric("files_in_force")) == (1, 0)
    assert metric("reloads_total", result="failed") >= 1  # The watcher may have tried the same files.
    assert 'tool="old"' not in metric.text


@pytest.mark.parametrize(("fault", "usable"), [(store_full, (0, 1)), (audit_log_full, (1, 0))])
async def test_a_store_or_log_that_cannot_be_used_shows(start, fault, usable):
    gateway = await start(tool("pay", "POST"))
    metric = await scrape(gateway)
    assert (metric("store_usable"), metric("audit_log_usable")) == (1, 1)
    with fault(gateway):
        assert await gateway.outcome("pay", key="once") == "gateway_unavailable"
        metric = await scrape(gateway)
    assert (metric("store_usable"), metric("audit_log_usable")) == usable


async def test_the_worker_label_outlasts_a_restart(start):
    gateway = await start()
    (worker,) = {sample.labels["worker"] for sample in (await scrape(gateway)).samples}
    await gateway.restart()
    assert {sample.labels["worker"] for sample in (await scrape(gateway)).samples} == {worker}
