import json

import pytest
from aiohttp import web

from tests.support.gateway import ALLOW_ALL, bearer, schema, tool
from tests.support.http_service import DROP
from tests.support.openapi import (
    BOOLEAN,
    FORM,
    INTEGER,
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

ID = parameter("id", "path", INTEGER)
FILTERS = [parameter("full", schema=BOOLEAN), parameter("n", schema=array(INTEGER)), parameter("X-Trace", "header")]
PETS = document(
    {
        "/pets/{id}": {
            "get": operation(ID, *FILTERS, id="get"),
            "patch": operation(ID, parameter("note"), id="edit", body=body(record(name=STRING, age=INTEGER))),
        },
        "/pets/mine": {"get": operation(id="mine")},
        "/pets": {"post": operation(id="add", body=body(record(name=STRING), FORM))},
    }
)
JSON = {"Content-Type": "application/json"}


async def send(gateway, method, target, headers=None, agent="alice", **options):
    headers = {**bearer(agent), **(headers or {})}
    return await gateway.http.request(method, f"/proxy/api{target}", headers=headers, **options)


async def test_a_request_is_typed_governed_and_rebuilt(start_with, api):
    upstream = {"repair": False, "url": f"{api.url}/v2?version=7", "headers": {"X-Own": "the-gateways"}}
    gateway = await start_with(PETS, upstream=upstream)
    headers = {"X-Trace": "t", "X-Other": "o", "X-Run-Id": "run-1"}
    response = await send(gateway, "GET", "/pets/5?n=1&version=7&full=True&n=2", headers)
    [received], [record] = api.received, gateway.audit()
    assert received.target == "/v2/pets/5?version=7&full=true&n=1&n=2"
    assert (received.headers["X-Trace"], received.headers["X-Own"]) == ("t", "the-gateways")
    assert not {"authorization", "x-other", "x-run-id"} & {name.lower() for name in received.headers}
    assert record["arguments"] == {"id": 5, "full": True, "n": [1, 2], "X-Trace": "t"}
    assert (record["tool"], record["door"], record["run_id"]) == ("get", "proxy", "run-1")
    assert (response.headers["Callgate-Call-Id"], response.headers["Callgate-Executed"]) == (record["call_id"], "yes")
    assert "Callgate-Notes" not in response.headers


async def test_the_upstreams_own_answers_come_back_without_secrets(start_with, api):
    token = "upstream-token-0123456789"
    upstream = {"headers": {"Authorization": f"Bearer {token}"}, "retry": {"attempts": 1}}
    gateway = await start_with(PETS, upstream=upstream)
    for status, content_type, sent, returned in [
        (201, "image/png", b"\xff\0", b"\xff\0"),
        (200, "application/json", b'{ "n": 1.10 }', b'{ "n": 1.10 }'),
        (401, "text/plain", f"bad {token}".encode(), b"bad [redacted]"),
        (503, "application/problem+json", b"{}", b"{}"),
        (204, None, b"", b""),
    ]:
        api.next(
            "/pets", web.Response(status=status, body=sent, content_type=content_type, headers={"Retry-After": "7"})
        )
        response = await send(gateway, "POST", "/pets", data={"name": str(status)})
        assert (response.status_code, response.content) == (status, returned)
        assert (response.headers.get("Content-Type"), response.headers["Retry-After"]) == (content_type, "7")


async def test_a_lost_answer_is_the_gateways_error_and_says_it_may_have_run(start_with, api):
    gateway = await start_with(PETS)
    api.next("/pets", DROP)
    response = await send(gateway, "POST", "/pets", data={"name": "a"})
    assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_failed")
    assert response.headers["Callgate-Executed"] == "unknown"


async def test_what_cannot_be_passed_on_whole_is_refused_audited_and_never_forwarded(start_with, api):
    gateway = await start_with(PETS)
    twice, unreadable = ("malformed_request", "more than once"), ("malformed_request", "")
    cases = [
        ("GET", "/admin", None, None, ("unknown_tool", "GET /proxy/api/admin")),
        ("DELETE", "/pets/5", None, None, ("unknown_tool", "")),
        ("GET", "/pets/5/", None, None, ("unknown_tool", "")),
        ("GET", "/pets/5%2F..%2Fmine", None, None, ("invalid_arguments", "")),
        ("GET", "/pets/5?id=6", None, None, twice),
        ("GET", "/pets/5?full=true&full=false", None, None, twice),
        ("GET", "/pets/5", [("X-Trace", "a"), ("X-Trace", "b")], None, twice),
        ("PATCH", "/pets/5", JSON, b'{"id": 6}', twice),
        ("PATCH", "/pets/5?note=a", JSON, b'{"note": "b"}', twice),
        ("PATCH", "/pets/5?age=1", JSON, b'{"age": 2}', twice),
        ("PATCH", "/pets/5", JSON, b'{"x": {"a": 1, "\\u0061": 2}}', twice),
        ("POST", "/pets", {"Content-Type": FORM}, b"name=a&name=b", twice),
        ("GET", "/pets/5?other=1", None, None, unreadable),
        ("GET", "/pets/5?n=%FF", None, None, unreadable),
        ("GET", "/pets/%FF", None, None, unreadable),
        ("GET", "/pets/5", JSON, b'{"full": true}', unreadable),
        ("PATCH", "/pets/5", JSON, b'{"note": "not of the body"}', unreadable),
        ("PATCH", "/pets/5", JSON, b"[1]", unreadable),
        ("PATCH", "/pets/5", JSON, b'{"x": NaN}', unreadable),
        ("PATCH", "/pets/5", JSON, b'{"x": 0.12345678901234567890123}', unreadable),
        ("PATCH", "/pets/5", {"Content-Type": "text/xml"}, b"<a/>", unreadable),
        ("PATCH", "/pets/5", {**JSON, "Content-Encoding": "gzip"}, b"{}", unreadable),
        ("PATCH", "/pets/5", JSON, b'{"name": null}', ("invalid_arguments", "")),
        ("PATCH", "/pets/5", JSON, b'{"x":' + b"[" * 70 + b"]" * 70 + b"}", ("too_large", "")),
        ("PATCH", "/pets/5", JSON, b"[" * 100_000, ("too_large", "")),
    ]
    for method, target, headers, content, (code, words) in cases:
        headers = [*bearer("alice").items(), *(headers if isinstance(headers, list) else (headers or {}).items())]
        response = await gateway.http.request(method, f"/proxy/api{target}", headers=headers, content=content)
        error = response.json()["error"]
        assert (error["code"], response.headers["Callgate-Executed"]) == (code, "no"), (target, content)
        assert words in error["message"]
    assert sorted(record["outcome"] for record in gateway.audit()) == sorted(case[-1][0] for case in cases)
    assert api.received == []


async def test_policy_sees_typed_arguments_and_a_forbidden_route_teaches_nothing(start_with, api):
    rules = [{**ALLOW_ALL, "tools": ["get"], "when": "args.id < 10"}]
    gateway = await start_with(PETS, rules=rules)
    targets = ["/pets/5", "/pets/50", "/pets/mine", "/pets/mine?other=1"]
    assert [(await send(gateway, "GET", target)).status_code for target in targets] == [200, 403, 403, 403]
    assert (await send(gateway, "GET", "/pets/5", agent="admin")).status_code == 401
    assert len(api.received) == 1


async def test_a_route_that_was_filtered_out_is_not_reached_through_its_sibling(start_with, api):
    paths = {"/pets/{name}": {"get": operation(id="get")}, "/pets/all": {"get": operation(id="all")}}
    gateway = await start_with(document(paths), upstream={"operations": ["get"]})
    assert (await send(gateway, "GET", "/pets/all")).status_code == 422
    assert api.received == []


async def test_a_repair_is_told_in_a_header(start_with, api):
    gateway = await start_with(PETS)
    response = await send(gateway, "PATCH", "/pets/5", json={"age": "3", "extra": [None]})
    assert api.received[0].json == {"age": 3, "extra": [None]}
    assert "age" in json.loads(response.headers["Callgate-Notes"])[0]


@pytest.fixture
async def written(start):
    return await start(
        tool("sales", path="/sales/{year}", input_schema=schema(year=INTEGER, tags=array(STRING)), repair=False),
        tool("order", "POST", "/orders/{id}"),
        tool("list", path="/rpc?action=list"),
        tool("wipe", path="/rpc?action=wipe"),
    )


async def test_hand_written_tools_are_routed_too(written, api):
    await send(written, "GET", "/sales/2024?tags=a&q=1")
    await send(written, "POST", "/orders/a%20b", json={"n": 12345678901234567890123})
    await send(written, "GET", "/rpc?page=2&action=list")
    assert [(each.target, each.body) for each in api.received] == [
        ("/sales/2024?tags=a&q=1", b""),
        ("/orders/a%20b", b'{"n":12345678901234567890123}'),
        ("/rpc?action=list&page=2", b""),
    ]
    assert {record["tool"]: record["arguments"] for record in written.audit()}["sales"] == {
        "year": 2024,
        "tags": ["a"],
        "q": "1",
    }


async def test_a_hand_written_route_moves_nothing_to_another_place(written, api):
    statuses = [
        (await send(written, "POST", "/orders/1?dry_run=true", json={})).status_code,
        (await send(written, "POST", "/orders/1", json={"id": "2"})).status_code,
        (await send(written, "POST", "/orders/1", data={"n": "2"})).status_code,
        (await send(written, "GET", "/sales/2024", json={"q": "1"})).status_code,
        (await send(written, "GET", "/sales/2024?q=1&q=2")).status_code,
        (await send(written, "GET", "/rpc")).status_code,
        (await send(written, "GET", "/rpc?action=list&action=wipe")).status_code,
    ]
    assert statuses == [400, 400, 400, 400, 400, 404, 422]
    assert api.received == []
