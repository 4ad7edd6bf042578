"""The upstream gets the request that policy judged, or none."""

import tracemalloc

import pytest

from tests.support.gateway import bearer, schema, tool
from tests.support.openapi import (
    FORM,
    MULTIPART,
    STRING,
    array,
    body,
    document,
    operation,
    parameter,
    record,
    start_with,
)

__all__ = ["start_with"]

ANY = {}
EMPTY = [[], [None], ["a", None], {}, {"a": None}, {"a": []}, {"a": 1, "b": [None]}]
FILTERS = [parameter("v", schema=ANY), parameter("deep", schema=ANY, style="deepObject")]


async def refusal(gateway, name, arguments):
    [violation] = (await gateway.error(name, arguments))["violations"]
    return violation["path"], violation["message"]


async def test_nothing_vanishes_from_a_call_that_is_not_a_read(start_with, api):
    files = array({**STRING, "format": "binary"})
    paths = {
        "/x": {
            "delete": operation(*FILTERS, id="drop"),
            "post": operation(id="form", body=body(record(v=ANY), FORM)),
            "put": operation(id="parts", body=body(record(v=ANY, files=files), MULTIPART)),
            "patch": operation(id="map", body=body({"type": "object"}, FORM)),
        }
    }
    gateway = await start_with(document(paths), tool("own", "DELETE"), tool("trigger", effect="write"))
    cases = [("drop", name, value) for name in ("v", "deep") for value in EMPTY]
    cases += [(name, "v", value) for name in ("form", "parts", "own", "trigger") for value in EMPTY[:3]]
    cases += [("drop", "deep", {"a": 1, "b": {}}), ("parts", "files", []), ("map", "body", {"a": 1, "b": []})]
    for name, argument, value in cases:
        path, message = await refusal(gateway, name, {argument: value})
        assert (path, "would not see" in message) == (f"/{argument}", True), (name, value)
    assert api.received == []
    await gateway.call("drop", {"v": None, "deep": {"a": 1, "b": None}})
    await gateway.call("form", {"v": {}})
    assert [(each.target, each.body) for each in api.received] == [("/x?deep%5Ba%5D=1", b""), ("/x", b"v=%7B%7D")]


async def test_a_read_may_lose_an_empty_argument_only_if_it_is_optional(start_with, api):
    needed = [parameter("n", schema=ANY, required=True), parameter("h", "header", ANY, required=True)]
    paths = {"/x": {"get": operation(*FILTERS, *needed)}}
    gateway = await start_with(document(paths), tool("own", input_schema=schema(["n"], n=ANY)))
    for value in (None, [], [None]):
        assert (await refusal(gateway, "op", {"n": value, "h": 1}))[0] == "/n"
        assert (await refusal(gateway, "own", {"n": value}))[0] == "/n"
    assert (await refusal(gateway, "op", {"n": 1, "h": None}))[0] == "/h"
    await gateway.call("op", {"n": 1, "h": 1, "v": [], "deep": {}})
    assert [each.target for each in api.received] == ["/x?n=1"]


async def test_written_and_imported_routes_of_one_upstream_guard_each_other(start_with, api):
    paths = {"/pets/{name}": {"get": operation(id="pet")}, "/users/all": {"get": operation(id="filtered")}}
    written = [tool("user", path="/users/{name}"), tool("a", path="/users/export"), tool("b", path="/pets/Secret")]
    gateway = await start_with(document(paths), *written, upstream={"operations": ["pet"]})
    long_s = "\N{LATIN SMALL LETTER LONG S}"
    for name, value in [("user", each) for each in ("export", "Export", "export;x", "ALL")] + [
        ("pet", "secret"),
        ("pet", f"{long_s}ecret"),
    ]:
        assert await refusal(gateway, name, {"name": value}) == (
            "/name",
            "This value would lead to another operation of the service.",
        )
        assert (await gateway.http.get(f"/proxy/api/{name}s/{value}", headers=bearer("bob"))).status_code == (
            200 if value == "export" else 422
        )
    assert [each.target for each in api.received] == ["/users/export"]
    assert [each["tool"] for each in gateway.audit(outcome="success")] == ["a"]
    assert await gateway.outcome("user", {"name": "exports"}) == "success"


async def test_another_upstreams_routes_are_no_siblings(start, api):
    elsewhere = {**tool("export", path="/users/export"), "upstream": "other"}
    gateway = await start(tool("user", path="/users/{name}"), elsewhere, upstreams={"other": {"url": api.url}})
    assert await gateway.outcome("user", {"name": "export"}) == "success"


async def test_a_path_that_routers_would_disagree_about_is_refused_from_either_side(start, api):
    gateway = await start(tool("user", path="/users/{name}"), tool("repos", path="/{org}/repos"))
    assert (await refusal(gateway, "user", {"name": "repos"}))[0] == "/name"
    assert (await refusal(gateway, "repos", {"org": "users"}))[0] == "/org"
    assert await gateway.outcome("user", {"name": "ann"}) == await gateway.outcome("repos", {"org": "a"}) == "success"


async def test_an_undeclared_argument_cannot_choose_a_siblings_query_or_another_method(start_with, api):
    paths = {
        "/free": {"post": operation(id="free", body=body({"type": "object"}))},
        "/open": {"post": operation(*FILTERS, id="open", body=body(record(a=STRING)))},
    }
    gateway = await start_with(
        document(paths),
        tool("rpc"),
        tool("wipe", path="/rpc?action=wipe"),
        tool("post", "POST"),
        tool("declared", "POST", "/rpc", input_schema=schema(_method=STRING, action=STRING)),
    )
    for key in ("_method", "_METHOD", ".method", "_method[]"):
        for name in ("rpc", "post", "open"):
            assert (await refusal(gateway, name, {key: "DELETE"}))[0] == f"/{key}"
        assert (await refusal(gateway, "free", {"body": {key: "DELETE"}}))[0] == "/body"
        assert (await refusal(gateway, "open", {"v": {key: "DELETE"}}))[0] == "/v"
    for value in ("wipe", ["list", "WIPE"]):
        assert (await refusal(gateway, "rpc", {"Action": value}))[0] == "/Action"
    assert api.received == []
    assert await gateway.outcome("rpc", {"action": "list", "method": "a"}) == "success"
    assert await gateway.outcome("declared", {"_method": "PUT", "action": "wipe"}) == "success"


LONG = {"k" * 20_000: [1] * 5_000}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("own", LONG),
        ("own", {"v": [1] * 10_001}),
        ("get", {"v": LONG}),
        ("get", {"deep": LONG}),
        ("get", {"deep": {"k" * 20_000: [[]] * 5_000}}),
        ("form", {"body": LONG}),
        ("parts", {"body": LONG}),
    ],
    ids=range(7),
)
async def test_a_query_or_form_past_the_limit_is_refused_before_it_is_built(start_with, api, name, arguments):
    operations = {
        "get": operation(*FILTERS, id="get"),
        "post": operation(id="form", body=body({"type": "object"}, FORM)),
        "put": operation(id="parts", body=body({"type": "object"}, MULTIPART)),
    }
    gateway = await start_with(document({"/x": operations}), tool("own"))
    tracemalloc.start()
    try:
        _, message = await refusal(gateway, name, arguments)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "10,000 fields or 4 MiB" in message
    assert peak < 20 << 20  # Built whole, LONG is 100 MB.
    assert api.received == []


async def test_a_form_at_the_limit_is_sent(start_with, api):
    gateway = await start_with(document({"/x": {"post": operation(body=body(record(v=ANY), FORM))}}))
    assert await gateway.outcome("op", {"v": [1] * 10_000}) == "success"
    assert api.received[0].body.count(b"v=1") == 10_000


async def test_a_long_key_with_many_brackets_is_not_copied_at_each_level(start_with):
    form = body(record(v=ANY), FORM, encoding={"v": {"style": "deepObject"}})
    gateway = await start_with(document({"/x": {"post": operation(body=form)}}))
    content = b"v[" + b"k" * 200_000 + b"]" + b"[a]" * 300 + b"=1"
    tracemalloc.start()
    try:
        response = await gateway.http.post("/proxy/api/x", content=content, headers=bearer("alice"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (response.status_code, peak < 20 << 20) == (413, True)


@pytest.mark.parametrize("nothing", [None, []])
async def test_an_argument_that_is_not_sent_satisfies_no_rule(start, api, nothing):
    rule = {"id": "filtered", "decision": "allow", "agents": ["*"], "tools": ["find"], "when": "has(args.owner)"}
    gateway = await start(tool("find", input_schema=schema(owner={})), rules=[rule])
    assert await gateway.outcome("find", {"owner": nothing}) == "denied"
    assert await gateway.outcome("find", {"owner": "me"}) == "success"
    assert [request.target for request in api.received] == ["/find?owner=me"]
