import asyncio
import logging
import stat
from contextlib import closing

import apsw
import pytest
from aiohttp import web

from callgate_gateway.core.errors import CannotStart
from callgate_gateway.store.sqlite import NewerFormat
from tests.support.faults import audit_log_full
from tests.support.gateway import ALLOW_ALL, KEYS, Running, schema, tool
from tests.support.http_service import HANG
from tests.support.waiting import until


async def test_six_endings_make_six_records_that_tell_them_apart(start, api):
    gateway = await start(
        tool("read", input_schema=schema(n={"type": "integer"})),
        tool("slow", timeout="100ms"),
        tool("secret"),
        rules=[ALLOW_ALL, {"id": "no", "decision": "deny", "tools": ["secret"]}],
    )
    api.next("/read", {}, 404, HANG)
    api.next("/slow", HANG)
    for name, arguments in [("read", {}), ("secret", {}), ("read", {"n": "x"}), ("read", {}), ("slow", {})]:
        await gateway.call(name, arguments)
    leaving = asyncio.create_task(gateway.call("read", {"n": 1}))
    await until(lambda: len(api.received) == 4)
    assert gateway.audit()[-1]["outcome"] == "running"
    leaving.cancel()
    await gateway.drain()
    assert [(record["outcome"], record["executed"]) for record in gateway.audit()] == [
        ("success", "yes"),
        ("denied", "no"),
        ("invalid_arguments", "no"),
        ("tool_error", "yes"),
        ("upstream_timeout", "unknown"),
        ("interrupted", "unknown"),
    ]


async def test_a_write_whose_caller_left_is_seen_through_so_that_its_outcome_is_known(start, api):
    gateway = await start(tool("pay", "POST"), tool("read"))
    api.next("/pay", HANG)
    api.next("/read", HANG)
    leaving = [asyncio.create_task(gateway.call(name)) for name in ("pay", "read")]
    await until(lambda: len(api.received) == 2)
    for call in leaving:
        call.cancel()
    await until(lambda: gateway.audit(tool="read", outcome="interrupted"))
    await gateway.call("read")
    api.release()
    await gateway.drain()
    [record] = gateway.audit(tool="pay")
    assert (record["outcome"], record["executed"], record["result"]["target"]) == ("interrupted", "yes", "/pay")


async def test_no_record_no_call(start, api):
    gateway = await start(tool("pay", "POST"))
    with audit_log_full(gateway):
        error = await gateway.error("pay")
        assert (error["code"], error["executed"], api.received) == ("gateway_unavailable", "no", [])
        assert "no room" in (await gateway.http.get("/readyz")).json()["problems"][0]
    assert await gateway.outcome("pay") == "success"
    assert [record["outcome"] for record in gateway.audit()] == ["gateway_unavailable", "success"]


@pytest.mark.parametrize("check", ["policy", "schema"])
async def test_a_check_that_crashes_refuses_the_call(start, api, internals, check):
    gateway = await start(tool("pay", "POST"))
    internals.crash(check)
    error = await gateway.error("pay")
    assert (error["code"], error["executed"], api.received) == ("gateway_unavailable", "no", [])
    assert "division" not in str(error).lower()
    assert len(gateway.audit()) == 1


async def test_an_upstream_that_echoes_its_secrets_leaks_none(start, api, caplog):
    caplog.set_level(logging.DEBUG, "callgate")
    url = api.url.replace("//", "//user:canary-pass@") + "?api_key=canary%2Fquery"
    gateway = await start(tool("get"), upstreams={"api": {"url": url, "headers": {"X-Token": "Token canary-header"}}})

    def echo(status):
        return lambda seen: web.json_response({"at": api.url + seen.target, "saw": dict(seen.headers)}, status=status)

    api.next("/get", echo(401), echo(200))
    refusal, success = (await gateway.post("get")).text, (await gateway.post("get")).text
    assert "canary-header" in api.received[0].headers["X-Token"]
    login = api.received[0].headers["Authorization"].removeprefix("Basic ")
    for text in (refusal, success, caplog.text, gateway.stored_bytes().decode("latin-1")):
        assert "canary" not in text
        assert login not in text
    assert api.url not in refusal


async def test_a_header_that_is_no_credential_does_not_mangle_results(start, api):
    gateway = await start(tool("get"), upstreams={"api": {"url": api.url, "headers": {"X-Tenant": "acme-holdings"}}})
    api.next("/get", {"owner": "acme-holdings"})
    assert (await gateway.call("get"))["result"] == {"owner": "acme-holdings"}


@pytest.mark.parametrize(
    "arguments",
    [
        {"db": {"Password": "canary-1"}, "accessToken": "canary-2"},
        {"code": "canary-1", "pin_code": "canary-2"},
        {"iban": "canary-1"},
        {"note": '{"client_secret": "canary-1"}'},
        {"api_key": "canary-1", "note": "my key is canary-1"},
        {"pin_code": ["canary-1"], "token": "canary-2", "count": "canary-2"},
    ],
)
async def test_secret_arguments_reach_the_tool_but_never_the_log(start, api, arguments):
    fields = schema(
        code={"writeOnly": True}, pin_code={"type": "string", "format": "password"}, count={"type": "integer"}
    )
    gateway = await start(tool("login", "POST", input_schema=fields), audit={"redact_keys": ["IBAN"]})
    if await gateway.outcome("login", arguments) == "success":
        assert api.received[0].json == arguments
    assert b"canary" not in gateway.stored_bytes()
    assert "[redacted]" in str(gateway.audit()[0]["arguments"])


async def test_ordinary_fields_and_agents_keys(start):
    gateway = await start(tool("save", "POST"))
    ordinary = {"max_tokens": 5, "page_token": "p2", "key": "PROJ-1", "author": "Ada"}
    await gateway.call("save", {**ordinary, "note": KEYS["bob"]})
    assert gateway.audit()[0]["arguments"] == {**ordinary, "note": "[redacted]"}


async def test_the_state_folder_is_for_its_owner_and_one_process(start):
    gateway = await start(tool("get"))
    await gateway.call("get")
    folder = gateway.folder / ".callgate"
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [folder, *folder.iterdir()]} == {0}
    with pytest.raises(CannotStart, match="another gateway"):
        await Running(gateway.config, None).start()


@pytest.mark.parametrize("name", ["audit.db", "state.db"])
async def test_a_later_format_is_left_alone(start, name):
    gateway = await start()
    await gateway.stop()
    with closing(apsw.Connection(str(gateway.folder / ".callgate" / name))) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(NewerFormat, match="format 99"):
        await gateway.start()


@pytest.mark.parametrize("status", [200, 401])
async def test_a_credential_that_json_escapes_is_still_taken_out(start, api, status):
    gateway = await start(tool("get"), upstreams={"api": {"url": api.url, "headers": {"X-Api-Key": "Ab3+x9/canary"}}})
    api.next(
        "/get", web.Response(status=status, text='{"saw": "Ab3\\u002Bx9/canary"}', content_type="application/json")
    )
    assert '"saw":"[redacted]"' in (await gateway.post("get")).text.replace(" ", "")


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        ({"api_key": "canary" + "x" * 160}, None),
        ({}, web.json_response({"password": "canary-1", "padding": "x" * 3000}, status=400)),
        ({}, {"url": "https://example.com/?t=canary-1", "token": "canary-1"}),
        ({"pin": 48291377}, {"echo": 48291377}),
        ({}, web.Response(text='{"password": "canary-1"}\n{"password": "canary 2"}\n')),
        ({"url": "https://example.com/?access_token=canary-1&page=2", "env": "DB_PASSWORD=canary-2"}, {}),
    ],
    ids=["quoted-in-a-violation", "cut-detail", "echo-in-result", "number", "json-lines", "inside-text"],
)
async def test_a_secret_is_found_in_whatever_shape_it_comes_back(start, api, arguments, answer):
    gateway = await start(tool("login", "POST", input_schema=schema(api_key={"maxLength": 5, "pattern": "^k"})))
    api.next("/login", answer)
    await gateway.call("login", arguments)
    assert "[redacted]" in str(gateway.audit())
    assert b"canary" not in gateway.stored_bytes()
    assert b"48291377" not in gateway.stored_bytes()
