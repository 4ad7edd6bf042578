"""HTTP as services speak it: headers, statuses, media types and encodings, by every route in."""

import asyncio
import gzip
import json
import zlib

import pytest
from aiohttp import web
from yarl import URL

from callgate import AsyncClient
from callgate_gateway.api.proxy_urls import through_gateway
from callgate_gateway.core.result import HttpReply, Result
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, KEYS, bearer, schema, tool

SECRET = "sk9Xq2Lm7Rt4Vb8Nc1Zp"
CREATED = {"location": "/things/7", "etag": '"v1"'}


def answering(status=200, headers=None, **body):
    return lambda _: web.Response(status=status, headers=headers, **body)


def documented(tmp_path, api, operations):
    (path := tmp_path / "things.json").write_text(json.dumps({"openapi": "3.0.3", "paths": {"/things": operations}}))
    return {"api": {"url": api.url, "openapi": str(path)}}


async def test_a_bodiless_201_says_where_the_thing_is_on_every_route(start, api, callgate, monkeypatch):
    api.always("/things", answering(201, CREATED))
    gateway = await start(tool("create", "POST", "/things", loop=False))
    async with AsyncClient(gateway.url, KEYS["alice"]) as client:
        answer = await client.call("create")
    assert (answer["result"], answer["status"], answer["headers"]) == (None, 201, CREATED)
    proxied = await gateway.http.post("/proxy/api/things", headers=bearer("alice"))
    assert (proxied.status_code, proxied.headers["location"]) == (201, f"{gateway.url}/proxy/api/things/7")
    monkeypatch.setenv("CALLGATE_URL", gateway.url)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["alice"])
    assert "location: /things/7" in (await callgate("tools", "call", "create")).out


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_model_sees_the_headers_whichever_part_its_client_shows(start, api, mode):
    api.always("/create", answering(201, CREATED))
    api.always("/get", lambda _: web.json_response({"id": 7}, headers={"Link": '</get?page=2>; rel="next"'}))
    closed = schema(["id"], id={"type": "integer"}) | {"additionalProperties": False}
    gateway = await start(tool("create", "POST"), tool("get", output_schema=closed))
    async with gateway.mcp(mode=mode) as client:
        await client.list_tools()  # The client now holds results to the output schema.
        created, got = await client.call_tool("create", {}), await client.call_tool("get", {})
    assert "201 Created" in created.content[-1].text and "/things/7" in created.content[-1].text
    assert created.meta["dev.callgate/http"] == {"status": 201, "headers": CREATED}
    assert got.structured_content["id"] == 7 and "/get?page=2" in got.structured_content["callgate_notes"][0]


async def test_a_replay_and_a_preview_have_the_headers(start, api):
    api.always("/create", answering(201, CREATED, text="x" * 500))
    gateway = await start(tool("create", "POST", inline_limit=100), rules=[ALLOW_ALL, ALLOW_BUILTIN])
    first, again = [await gateway.call("create", key="once") for _ in range(2)]
    assert "preview" in first["result"] and again["replay_of"] == first["call_id"]
    assert first["headers"] == again["headers"] == CREATED


async def test_new_things_with_no_body_are_no_loop(start, api):
    api.next("/create", *(answering(201, {"Location": f"/things/{number}"}) for number in range(8)))
    gateway = await start(tool("create", "POST"))
    assert [await gateway.outcome("create", run="r") for _ in range(8)] == ["success"] * 8


async def test_useful_and_named_headers_pass_and_private_ones_never_do(start, api):
    useful = ["Content-Location", "Last-Modified", "Operation-Location", "X-Total-Count", "X-WP-TotalPages", "X-Shard"]
    useful += ["X-Next-Cursor", "X-Next-Page-Token", "x-ms-continuation", "Content-Disposition", "Content-Range"]
    private = ["Set-Cookie", "WWW-Authenticate", "Authorization", "X-Auth-Token", "Keep-Alive", "Callgate-Error"]
    sent = dict.fromkeys([*useful, *private, "X-Powered-By", "X-Page"], "1") | {"Connection": "x-page"}
    api.always("/get", answering(202, sent | {"Retry-After": "5"}))
    gateway = await start(tool("get", response_headers=["X-Shard", *private]))
    assert (await gateway.call("get"))["headers"] == {name.lower(): "1" for name in useful} | {"retry-after": "5"}


async def test_headers_that_a_document_declares_pass(start, api, tmp_path):
    declared = {"200": {"description": "", "headers": {"X-Shard": {}, "Set-Cookie": {}}}}
    api.always("/things", answering(200, {"X-Shard": "4", "Set-Cookie": "a=b", "X-Other": "1"}))
    gateway = await start(upstreams=documented(tmp_path, api, {"get": {"operationId": "get", "responses": declared}}))
    assert (await gateway.call("api_get"))["headers"] == {"x-shard": "4"}


@pytest.mark.parametrize("method", ["post", "put", "patch", "delete"])
async def test_no_body_has_no_content_type(start, api, tmp_path, method):
    gateway = await start(upstreams=documented(tmp_path, api, {method: {"operationId": "act"}}))
    assert await gateway.outcome("api_act") == "success"
    assert "Content-Type" not in api.received[0].headers and api.received[0].body == b""


async def test_the_next_page_goes_through_the_proxy_and_carries_no_key(start, api):
    links = [
        ("Link", f'<{api.url}/v1/{SECRET}/list?k=fixed&page=a%2Fb&t={SECRET}&access_token=x>; rel="next"'),
        ("Link", '<https://user:pass@docs.example/a>; rel="help"; title="<b>"'),
    ]
    api.next(f"/v1/{SECRET}/list", answering(200, [*links, ("ETag", SECRET)]))
    upstream = {"url": f"{api.url}/v1/{SECRET}?k=fixed", "headers": {"Authorization": f"Bearer {SECRET}"}}
    gateway = await start(tool("list"), upstreams={"api": upstream})
    first = await gateway.http.get("/proxy/api/list", headers=bearer("alice"))
    assert first.headers["etag"] == "[redacted]"
    assert first.headers["link"] == (
        f'<{gateway.url}/proxy/api/list?page=a%2Fb>; rel="next", <https://docs.example/a>; rel="help"; title="<b>"'
    )
    (await gateway.http.get(first.links["next"]["url"], headers=bearer("alice"))).raise_for_status()
    assert api.received[1].target == f"/v1/{SECRET}/list?k=fixed&page=a%2Fb"


@pytest.mark.parametrize(
    ("reference", "given"),
    [
        ("?page=2", "https://gate/proxy/a/things/7?page=2"),
        ("8#top", "https://gate/proxy/a/things/8#top"),
        ("http://API.example/v1/x", "https://gate/proxy/a/x"),
        ("/v10/x", "https://api.example/v10/x"),
        ("../../admin", "https://api.example/admin"),
        ("https://api.example:8443/v1/x", "https://api.example:8443/v1/x"),
        ("//other.example/v1/x", "https://other.example/v1/x"),
        ("urn:thing:7", "urn:thing:7"),
        ("http://[bad", "http://[bad"),
    ],
)
def test_only_the_services_own_urls_lead_to_the_proxy(reference, given):
    base = URL("https://api.example/v1/")
    assert through_gateway(reference, upstream=base, path="/things/7", proxy="https://gate/proxy/a") == given


async def test_a_write_through_the_proxy_keeps_its_precondition(start, api):
    gateway = await start(tool("put", "PUT"))
    await gateway.http.put("/proxy/api/put", json={}, headers=bearer("alice") | {"If-Match": '"v1"'})
    assert api.received[0].headers["If-Match"] == '"v1"'


async def test_headers_are_bounded_and_never_cut(start, api):
    api.always("/get", answering(200, {f"X-Page-{number}": "x" * 5000 for number in range(9)} | CREATED))
    answer = await (await start(tool("get"))).call("get")
    assert answer["headers"] == CREATED | {"x-page-0": "x" * 5000, "x-page-1": "x" * 5000}
    assert "left out" in answer["notes"][0]


async def test_a_redirect_is_in_doubt_and_not_modified_is_a_success(start, api):
    api.always("/create", answering(303, CREATED))
    api.always("/get", answering(304, {"ETag": '"v1"'}))
    gateway = await start(tool("create", "POST"), tool("get"))
    moved, same = await gateway.call("create"), await gateway.call("get")
    assert (moved["error"]["executed"], moved["status"], moved["headers"]) == ("unknown", 303, CREATED)
    assert "a redirect, which is not followed" in moved["error"]["message"]
    assert (same["success"], same["status"], same["result"]) == (True, 304, None)


@pytest.mark.parametrize(
    "name",
    [
        "jsonl",
        "x-jsonl",
        "x-ndjson",
        "jsonlines",
        "x-jsonlines",
        "json-seq",
        "sql",
        "graphql",
        "toml",
        "csv",
        "x-anything;charset=utf-16",
    ],
)
def test_text_is_not_base64(name):
    text = '\x1e{"a": 1}\n' if name == "json-seq" else '{"a": 1}\n{"a": "é"}\n'
    body = text.encode("utf-16" if "utf-16" in name else "utf-8")
    assert Result.of(HttpReply(200, f"application/{name}", body)).content == text


@pytest.mark.parametrize(("name", "body"), [("pdf", b"%PDF-1.4"), ("zip", b"PK\x03\x04\xff")])
def test_a_charset_does_not_make_a_file_text(name, body):
    assert Result.of(HttpReply(200, f"application/{name};charset=ISO-8859-1", body)).kind == "binary"


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "br"])
async def test_a_compressed_body_is_read(start, api, encoding):
    module = pytest.importorskip("brotli") if encoding == "br" else gzip if encoding == "gzip" else zlib
    api.always(
        "/get", answering(200, {"Content-Encoding": encoding}, body=module.compress(b"hi"), content_type="text/csv")
    )
    assert (await (await start(tool("get"))).call("get"))["result"] == "hi"


@pytest.mark.parametrize(
    ("method", "sent", "result", "headers"),
    [
        ("POST", b"103 Early Hints\r\nLink: </a.css>\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi", "hi", {}),
        ("POST", b"100 Continue\r\n\r\nHTTP/1.1 201 Created\r\nContent-Length: 0\r\n\r\n", None, {}),
        ("POST", b"201 Created\r\nContent-Encoding: gzip\r\nContent-Length: 0\r\n\r\n", None, {}),
        ("DELETE", b"204 No Content\r\nContent-Length: 12\r\n\r\n", None, {}),
        ("DELETE", b"204 No Content\r\nTransfer-Encoding: chunked\r\n\r\n", None, {}),
        ("DELETE", b"204 No Content\r\nContent-Length: 4\r\n\r\nnull", None, {}),
        ("HEAD", b"200 OK\r\nContent-Length: 99999999\r\n\r\n", None, {"content-length": "99999999"}),
        ("HEAD", b"200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 9\r\n\r\n", None, {}),
        ("GET", b"200 OK\r\nETag: caf\xe9\r\nContent-Length: 0\r\n\r\n", None, {"etag": "café"}),
    ],
)
async def test_odd_framing_is_read_again_and_again(start, method, sent, result, headers):
    async def serve(reader, writer):
        while data := await reader.read(65536):
            writer.write(b"HTTP/1.1 " + sent if b" HTTP/1.1\r\n" in data else b"")
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        gateway = await start(tool("act", method, retry={"attempts": 1}), upstreams={"api": {"url": url}})
        for _ in range(2):
            answer = await gateway.call("act")
            assert (answer.get("error"), answer.get("result"), answer.get("headers", {})) == (None, result, headers)
        assert (await gateway.http.request(method, "/proxy/api/act", headers=bearer("alice"))).is_success
        await gateway.stop()


async def test_a_refused_slash_names_the_setting_that_allows_it(start):
    gateway = await start(tool("get", path="/projects/{id}"))
    assert "encoded_slashes" in (await gateway.error("get", {"id": "group/app"}))["violations"][0]["message"]


async def test_a_refused_repeat_is_told_where_the_first_thing_is(start, api):
    api.always("/pay", answering(201, CREATED))
    gateway = await start(tool("pay", "POST", effect="irreversible"))
    await gateway.call("pay", run="r")
    assert "/things/7" in json.dumps((await gateway.error("pay", run="r"))["detail"])


async def test_a_key_in_any_url_is_taken_out(start, api):
    api.always("/list", answering(200, {"X-Next-Page": "/list?k=abc&page=2", "Location": "?k=abc"}))
    gateway = await start(tool("list"), upstreams={"api": {"url": f"{api.url}?k=abc"}})
    assert (await gateway.call("list"))["headers"] == {"x-next-page": "/list?page=2", "location": "?"}


async def test_the_client_sends_no_key_for_loopback_to_a_proxy(start, api, monkeypatch):
    gateway = await start(tool("get"))
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", api.url)
    async with AsyncClient(gateway.url, KEYS["alice"]) as client:
        assert "get" in [each["name"] for each in await client.tools()]
    assert api.received == []
