import pytest
from aiohttp import web

from tests.gateway.api.test_proxy import JSON, send
from tests.support.gateway import schema, tool
from tests.support.openapi import MULTIPART, STRING, body, document, operation, record, start_with

__all__ = ["start_with"]

UPLOAD = document({"/up": {"post": operation(body=body(record(f={**STRING, "format": "binary"}), MULTIPART))}})


async def upload(gateway, disposition, boundary="boundary=b"):
    content = f"--b\r\nContent-Disposition: form-data; {disposition}\r\n\r\nhi\r\n--b--\r\n".encode()
    return await send(gateway, "POST", "/up", {"Content-Type": f"{MULTIPART}; {boundary}"}, content=content)


async def test_a_whole_number_that_no_double_holds_keeps_its_value(start, api):
    gateway = await start(tool("add", "POST"), tool("get", path="/get/{a}", input_schema=schema(a={"type": "number"})))
    await send(gateway, "POST", "/add", JSON, content=b'{"n": [9007199254740993.0, 9.007199254740993e15, 0.1]}')
    await send(gateway, "GET", "/get/9007199254740993.0")
    assert api.received[0].body == b'{"n":[9007199254740993,9007199254740993,0.1]}'
    assert api.received[1].target == "/get/9007199254740993"


async def test_a_malformed_multipart_header_is_refused_and_recorded(start_with, api):
    gateway = await start_with(UPLOAD)
    cases = [
        ("name*=utf-8''f; name*0=f",),
        ("name=f; filename*=a; filename*1=b",),
        ("name=f; filename*=a%00b''c",),
        ("name=f; filename*=utf-8''%FF",),
        ("name=f; filename*=utf-7''+2AA-",),
        ("name*=utf-7''+2AA-",),
        ("name=f", "boundary*=b; boundary*0=b"),
        ("name=f", "boundary*=utf-7''+2AA-"),
        ("name=f", f"boundary*{'1' * 5000}=b"),
    ]
    for case in cases:
        response = await upload(gateway, *case)
        assert (response.status_code, "multipart" in response.text) == (400, True), case
    assert [each["outcome"] for each in gateway.audit()] == ["malformed_request"] * len(cases)
    assert api.received == []
    await upload(gateway, "name=f; filename*=utf-8''%C3%A9.txt")
    assert 'filename="é.txt"'.encode() in api.received[0].body


async def test_a_crash_while_reading_refuses_the_call_and_is_recorded(start, api, internals):
    gateway = await start(tool("get"))
    internals.crash("reading a proxied request")
    assert (await send(gateway, "GET", "/get")).headers["Callgate-Executed"] == "no"
    assert ([each["outcome"] for each in gateway.audit()], api.received) == (["gateway_unavailable"], [])


async def test_until_the_document_is_fetched_a_route_that_it_may_decide_is_unavailable(start, api):
    api.always("/doc", 503)
    upstreams = {"api": {"url": api.url, "openapi": f"{api.url}/doc"}}
    gateway = await start(tool("own"), tool("user", path="/users/{name}"), upstreams=upstreams)
    for target in ("/ping", "/users/export"):
        response = await send(gateway, "GET", target)
        assert (response.status_code, response.json()["error"]["retryable"]) == (503, True)
        assert (response.headers["Retry-After"], response.headers["Callgate-Executed"]) == ("1", "no")
    assert await gateway.outcome("user", {"name": "export"}) == "gateway_unavailable"
    assert (await send(gateway, "GET", "/own")).status_code == 200
    api.always("/doc", document({"/ping": {"get": operation()}, "/users/export": {}}))
    await gateway.until_listed("api_op")
    targets = ("/ping", "/users/ann", "/users/export", "/other")
    assert [(await send(gateway, "GET", target)).status_code for target in targets] == [200, 200, 422, 404]


@pytest.mark.parametrize("status", [200, 401])
async def test_a_credential_in_the_content_type_is_taken_out(start, api, status):
    token = "upstream-token-0123456789"
    gateway = await start(tool("get"), upstreams={"api": {"url": api.url, "headers": {"X-Api-Key": token}}})
    api.next("/get", web.Response(status=status, body=b"x", headers={"Content-Type": f'text/plain; key="{token}"'}))
    assert (await send(gateway, "GET", "/get")).headers["Content-Type"] == 'text/plain; key="[redacted]"'
