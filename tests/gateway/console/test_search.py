import csv
import io
import json
import re
from types import SimpleNamespace

from callgate_gateway.audit import index
from callgate_gateway.audit.filters import parse_time
from callgate_gateway.cli import audit
from callgate_gateway.console.browser import link
from callgate_gateway.console.pages import calls
from callgate_gateway.pipeline import gateway as pipeline
from tests.support.gateway import tool


async def test_the_page_its_downloads_the_api_and_the_commands_agree(start, api, visitor, callgate, monkeypatch):
    monkeypatch.setattr(calls, "_EXPORTED_AT_ONCE", 2)
    gateway = await start(tool("read"), tool("send", "POST"))
    api.next("/send", *[{"said": "Ünïcode 100%"}] * 4, {"said": "long " * 4000 + "Ünïcode 100%"})
    ids = [(await gateway.call("send", {"n": n, "to": "\u202e"}, run=f"r{n}"))["call_id"] for n in range(5)][:4]
    await gateway.call("read", {"text": "Ünïcode 100%"})
    await gateway.call("=cmd", {"text": "formula"})
    query = {"search": "üNÏCODE 100%", "effect": "not_read", "until": "2999-01-01 00:00:00 UTC"}
    web = await visitor(gateway, "admin")

    page = (await web.get(link("/calls", **query))).text
    assert re.findall(r"/console/calls/(\w+)", page) == ids[::-1]
    assert "<b>4 calls</b>" in page
    assert "1 other call was too long to store whole" in page

    async def saved(saved_as, **query):
        return (await web.get(link("/calls", format=saved_as, **query))).content.decode("utf-8-sig")

    assert [row["call_id"] for row in csv.DictReader(io.StringIO(await saved("csv", **query)))] == ids[::-1]
    assert [row["tool"] for row in csv.DictReader(io.StringIO(await saved("csv", search="formula")))] == ["'=cmd"]
    assert "\u202e" not in await saved("jsonl", **query)
    lines = [json.loads(line) for line in (await saved("jsonl", **query)).splitlines()]

    answer = (await gateway.admin("GET", "/calls", params=query)).json()
    assert answer == {"calls": lines, "next_cursor": None, "total": 4, "cut": 1, "pruned_before": None}

    options = ["-c", gateway.config, *(f"--{name}={value}" for name, value in query.items())]
    assert (await callgate("audit", "list", "--json", *options)).json == {
        "calls": lines[::-1],
        "total": 4,
        "cut": 1,
        "pruned_before": None,
    }
    assert "The latest 1 of 4 calls" in (await callgate("audit", "list", "--limit=1", *options)).err
    exported = await callgate("audit", "export", *options)
    assert [json.loads(line) for line in exported.out.splitlines()] == lines[::-1]
    assert "1 other call was too long" in exported.err


async def test_while_the_index_is_behind_calls_are_listed_and_no_partial_answer_is_given(start, visitor, monkeypatch):
    monkeypatch.setattr(pipeline, "_INDEX_WAIT_SECONDS", 0)
    monkeypatch.setattr(calls, "PAGE_CALLS", 1)
    monkeypatch.setattr(index, "_next_span", lambda _: None)
    gateway = await start(tool("read"))
    await gateway.call("read")
    call_id = (await gateway.call("read", {"text": "wanted"}))["call_id"]
    web = await visitor(gateway, "admin")
    listed, searched = await web.get(link("/calls")), await web.get(link("/calls", search="wanted"))
    assert call_id in listed.text
    assert "no count yet" in listed.text
    assert (searched.status_code, "is being indexed" in searched.text) == (503, True)
    assert (await web.get(link("/calls", search="wanted", format="csv"))).status_code == 503


async def test_spaces_round_the_text_are_searched_for(start, visitor):
    gateway = await start(tool("read"))
    wanted = (await gateway.call("read", {"text": "a cat sat"}))["call_id"]
    await gateway.call("read", {"text": "concatenate"})
    page = (await (await visitor(gateway, "admin")).get(link("/calls", search=" cat "))).text
    assert re.findall(r"/console/calls/(\w+)", page) == [wanted]


async def test_every_answer_says_when_its_period_was_partly_pruned(start, visitor, callgate, monkeypatch):
    gateway = await start(tool("read"))
    await gateway.call("read")
    web = await visitor(gateway, "admin")
    assert "were pruned" not in (await web.get(link())).text
    cutoff = (await gateway.admin("GET", "/summary")).json()["until"]
    monkeypatch.setattr(audit, "time", SimpleNamespace(time=lambda: parse_time(cutoff, 0)))
    pruned = await callgate("audit", "prune", f"--before={cutoff}", "-c", gateway.config)
    assert not pruned.err
    for page in (link(), link("/calls")):
        assert "were pruned" in (await web.get(page)).text
    for path in ("/summary", "/calls"):
        assert (await gateway.admin("GET", path)).json()["pruned_before"]
        assert (await gateway.admin("GET", path, params={"since": cutoff})).json()["pruned_before"] is None
    assert "were pruned" in (await callgate("audit", "summary", "-c", gateway.config)).out
    for command in ("list", "export"):
        assert "were pruned" in (await callgate("audit", command, "-c", gateway.config)).err


async def test_a_run_whose_only_call_was_refused_can_be_reported_failed(start):
    gateway = await start(tool("read"))
    await gateway.call("no_such_tool", run="refused")
    assert (await gateway.runs("PATCH", "/misspelt", {"status": "failed"})).status_code == 404
    assert (await gateway.runs("PATCH", "/refused", {"status": "failed"})).json()["status"] == "failed"
    [run] = (await gateway.admin("GET", "/runs")).json()["runs"]
    assert (run["status"], run["diagnosis"]["cause"]) == ("failed", "unknown tool")


async def test_a_run_of_one_read_shows_its_time(start, visitor):
    gateway = await start(tool("read"))
    await gateway.call("read", run="r")
    [call] = (await gateway.admin("GET", "/calls")).json()["calls"]
    page = (await (await visitor(gateway, "admin")).get(link("/run", agent=call["agent"], run="r"))).text
    assert f'<time datetime="{call["time"]}">' in page
    assert "Step 1, starting" in page
