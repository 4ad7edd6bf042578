import gzip

import pytest
from aiohttp import web

from tests.support.gateway import schema, tool


@pytest.mark.parametrize("value", ["..", ".", "", "a/b", "../admin", "a\\b", "..;x", "//other.example", None, ["a"]])
async def test_an_argument_that_would_change_the_route_is_refused(start, api, value):
    gateway = await start(tool("get", path="/files/{name}/raw"))
    error = await gateway.error("get", {"name": value})
    assert (error["code"], error["violations"][0]["path"]) == ("invalid_arguments", "/name")
    assert api.received == []


async def test_arguments_stay_text_in_the_path_and_the_query(start, api):
    gateway = await start(tool("get", path="/files/{name}?v=2"))
    await gateway.call("get", {"name": "a?b#c%2F @é", "q": "x&y=z\r\n", "tag": ["s", "m"], "on": True, "no": None})
    assert api.received[0].target == "/files/a%3Fb%23c%252F%20%40%C3%A9?v=2&q=x%26y%3Dz%0D%0A&tag=s&tag=m&on=true"


async def test_slashes_can_be_allowed_but_never_a_step_up(start, api):
    gateway = await start(tool("get", path="/projects/{id}", encoded_slashes=True))
    assert (await gateway.call("get", {"id": "group/app"}))["result"]["target"] == "/projects/group%2Fapp"
    assert await gateway.outcome("get", {"id": "group/../admin"}) == "invalid_arguments"


@pytest.mark.parametrize("name", ["tenant", "Tenant", "v"])
async def test_an_argument_cannot_compete_with_a_fixed_parameter(start, api, name):
    gateway = await start(tool("get", path="/get?v=2"), upstreams={"api": {"url": f"{api.url}/base/?tenant=a"}})
    assert await gateway.outcome("get", {name: "b"}) == "invalid_arguments"
    assert (await gateway.call("get", {"q": 1}))["result"]["target"] == "/base/get?tenant=a&v=2&q=1"


async def test_credentials_go_up_and_cookies_are_neither_passed_on_nor_kept(start, api):
    url = api.url.replace("127.0.0.1", "localhost")
    gateway = await start(tool("get"), upstreams={"api": {"url": url, "headers": {"Authorization": "Bearer up-token"}}})
    api.next("/get", web.Response(headers={"Set-Cookie": "session=alice"}))
    response = await gateway.post("get", headers={"Cookie": "mine=1", "X-Custom": "1"})
    await gateway.call("get", agent="bob")
    assert "set-cookie" not in response.headers
    for received in api.received:
        assert received.headers["Authorization"] == "Bearer up-token"
        assert "Cookie" not in received.headers
        assert "X-Custom" not in received.headers


async def test_a_redirect_is_not_followed(start, api):
    gateway = await start(tool("get"))
    api.next("/get", web.Response(status=302, headers={"Location": "/elsewhere"}))
    assert await gateway.outcome("get") == "upstream_failed"
    assert len(api.received) == 1


async def test_big_results_arrive_whole_until_the_limit(start, api):
    gateway = await start(tool("get"))
    for size in (200_000, 2_000_000):
        api.next("/get", web.Response(text="x" * size))
        assert (await gateway.call("get"))["result"] == "x" * size
    bomb = web.Response(body=gzip.compress(bytes(17 << 20)), headers={"Content-Encoding": "gzip"})
    for response in (web.Response(text="x" * (17 << 20)), bomb):
        api.next("/get", response)
        error = await gateway.error("get")
        assert (error["code"], error["executed"]) == ("invalid_output", "yes")
    assert await gateway.outcome("get") == "success"


async def test_a_results_numbers_keep_every_digit(start, api):
    gateway = await start(tool("get"))
    api.next("/get", web.Response(text='{"price": 0.10000000000000000001}', content_type="application/json"))
    assert '{"price": 0.10000000000000000001}' in (await gateway.post("get")).text


async def test_results_are_held_to_the_output_schema_and_errors_are_not(start, api):
    gateway = await start(tool("pay", "POST", output_schema=schema(["total"], total={"type": "number"})))
    api.next("/pay", {"total": "many"}, 404)
    error = await gateway.error("pay")
    assert (error["code"], error["executed"], error["violations"][0]["path"]) == ("invalid_output", "yes", "/total")
    assert "do not repeat" in error["next_step"]
    assert await gateway.outcome("pay") == "tool_error"


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        ('Traceback (most recent call last):\n  File "/srv/a.py", line 3, in f\nKeyError: 7', "KeyError: 7"),
        ("TypeError: no id\n    at run (/srv/a.js:3:1)", "TypeError: no id"),
    ],
)
async def test_a_tools_stack_trace_is_left_out(start, api, body, detail):
    gateway = await start(tool("pay", "POST"))
    api.next("/pay", web.Response(status=500, text=body))
    assert (await gateway.error("pay"))["detail"] == detail


async def test_a_filter_cannot_vanish_from_a_delete_nor_a_fixed_parameter_be_contradicted_in_a_body(start, api):
    gateway = await start(tool("drop", "DELETE"), tool("save", "POST", "/save?tenant=a"))
    assert await gateway.outcome("drop", {"ids": []}) == "invalid_arguments"
    assert await gateway.outcome("save", {"Tenant": "b"}) == "invalid_arguments"


@pytest.mark.parametrize(
    ("body", "content_type", "result"),
    [
        (b'\xef\xbb\xbf{"a": 1}', "application/json", {"a": 1}),
        ('{"a": "é"}'.encode("latin-1"), "application/json; charset=iso-8859-1", {"a": "é"}),
        (b"+2AA-", "text/plain; charset=utf-7", {"content_type": "text/plain", "base64": "KzJBQS0="}),
        (b"x", "application/café", {"content_type": "application/octet-stream", "base64": "eA=="}),
    ],
)
async def test_odd_encodings_are_read_or_passed_on_as_bytes(start, api, body, content_type, result):
    gateway = await start(tool("get"))
    api.next("/get", web.Response(body=body, headers={"Content-Type": content_type}))
    assert (await gateway.call("get"))["result"] == result == gateway.audit()[0]["result"]


async def test_a_very_deep_result_still_reaches_an_mcp_client(start, api):
    gateway = await start(tool("get"))
    text = '{"a":' * 300 + "1" + "}" * 300
    api.next("/get", web.Response(text=text, content_type="application/json"))
    async with gateway.mcp() as client:
        assert (await client.call_tool("get")).content[0].text == text


async def test_a_credential_echoed_in_the_content_type_is_taken_out(start, api):
    api.always("/file", lambda _: web.Response(body=b"\xff", headers={"Content-Type": "x/canary-0123456789"}))
    upstream = {"url": api.url, "headers": {"X-Api-Key": "canary-0123456789"}}
    gateway = await start(tool("file"), upstreams={"api": upstream})
    answer = await gateway.post("file")
    assert answer.status_code == 200
    assert b"canary" not in answer.content + gateway.stored_bytes()
