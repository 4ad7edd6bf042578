"""`tls` and `proxy` for upstreams, and what is said when a connection fails."""

import asyncio
import socket
import ssl
from base64 import b64encode
from contextlib import suppress
from datetime import UTC, datetime

import httpx
import pytest
from yarl import URL

from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.core.download import download
from callgate_gateway.core.network_errors import Unreachable, describe_network_error
from callgate_gateway.core.proxies import proxy_from_variables, variables_for_child
from callgate_gateway.upstreams import pool
from tests.support.gateway import ALLOW_ALL, tool, unused_port, write_deployment
from tests.support.mcp_server import http_server
from tests.support.network import CREATED, Authority, raw_server, relay, set_proxy_variables, tinyproxy
from tests.support.telemetry import SECRET
from tests.support.waiting import until

LOGIN = "gate:proxy-password-0123"
PAST = {"not_before": datetime(2001, 1, 1, tzinfo=UTC), "not_after": datetime(2002, 1, 1, tzinfo=UTC)}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    set_proxy_variables(monkeypatch)
    monkeypatch.setattr(pool, "ACCEPTANCE_SECONDS", 60)


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path / "ca")


@pytest.fixture
def serve(start):
    def serve(url, **settings):
        upstream = {"url": url, "retry": {"attempts": 1}, **settings}
        return start(tool("make", "POST"), upstreams={"api": upstream})

    return serve


@pytest.fixture
def fails(caplog):
    async def fails(gateway, words):
        error = await gateway.error("make")
        assert error["executed"] == "no"
        problem = (await gateway.status())["upstreams"]["api"]["problem"]
        for told in (error["message"], gateway.audit()[0]["error"]["message"], problem, caplog.text):
            assert words in told
            assert "127.0.0.1" not in told
            assert "proxy-password" not in told

    return fails


@pytest.mark.parametrize(
    ("names", "options", "words"),
    [(["other.test"], {}, "is for another host name"), ([], PAST, "certificate has expired")],
)
async def test_a_bad_certificate_is_named(serve, fails, ca, names, options, words):
    async with raw_server(ca.server_context(*names, **options)) as (port, _):
        await fails(await serve(f"https://127.0.0.1:{port}", tls={"ca_file": ca.file}), words)


async def test_an_unknown_authority_and_a_closed_port_are_named(serve, fails, ca):
    async with raw_server(ca.server_context()) as (port, _):
        await fails(await serve(f"https://127.0.0.1:{port}"), "not signed by a trusted authority")
    await fails(await serve(f"http://127.0.0.1:{unused_port()}"), "server refused the connection")


def test_an_unknown_name_is_named():
    error = OSError()
    error.__cause__ = socket.gaierror(socket.EAI_NONAME, "crm.test")
    assert describe_network_error(error) == "The server's host name was not found."


async def test_a_client_certificate_that_is_refused_in_silence_and_then_replaced(serve, fails, ca, tmp_path):
    files = Authority(tmp_path / "other").issue("client")
    async with raw_server(ca.server_context(mutual=True)) as (port, heads):
        gateway = await serve(f"https://127.0.0.1:{port}", tls={"ca_file": ca.file, **files})
        await fails(gateway, "the client certificate")
        assert not heads
        ca.folder = tmp_path / "other"
        assert ca.issue("client") == files
        assert (await gateway.call("make"))["result"] == {"id": 1}
        assert (await gateway.status())["upstreams"]["api"]["problem"] is None


async def test_an_upstream_with_no_tls_setting_waits_for_no_ticket(serve, ca, monkeypatch):
    monkeypatch.setattr(pool.Pool, "_await_acceptance", None)
    ca.ca.configure_trust(trusted := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusted)  # As if it were a public authority.
    context = ca.server_context()
    context.num_tickets = 0
    async with raw_server(context) as (port, _):
        assert await (await serve(f"https://127.0.0.1:{port}")).outcome("make") == "success"


async def test_a_handshake_that_never_ends_is_a_call_that_never_left(serve):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway = await serve(f"https://127.0.0.1:{listener.getsockname()[1]}", timeout=0.05)
        error = await gateway.error("make")
    assert (error["code"], error["executed"]) == ("upstream_timeout", "no")
    assert "the connection timed out" in error["message"]


async def test_an_alert_that_comes_after_the_request_left(serve, fails, ca, monkeypatch):
    monkeypatch.setattr(pool, "ACCEPTANCE_SECONDS", 0)
    context = ca.server_context(mutual=True)

    def refuse(listener):
        with listener.accept()[0] as plain, plain.dup() as kept:
            with suppress(ssl.SSLError):
                context.wrap_socket(plain, server_side=True)
            with suppress(OSError):
                while kept.recv(4096):  # A close with unread bytes would be a reset, which may overtake the alert.
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        gateway = await serve(f"https://127.0.0.1:{listener.getsockname()[1]}", tls={"ca_file": ca.file})
        await asyncio.gather(asyncio.to_thread(refuse, listener), fails(gateway, "requires a client certificate"))


async def test_a_server_that_reads_the_request_and_hangs_up_leaves_it_in_doubt(serve, ca):
    async with raw_server(ca.server_context(mutual=True), b"") as (port, heads):
        gateway = await serve(f"https://127.0.0.1:{port}", tls={"ca_file": ca.file, **ca.issue("client")})
        assert (await gateway.error("make"))["executed"] == "unknown"
        assert len(heads) == 1


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_through_a_real_proxy(serve, fails, ca, tmp_path, scheme):
    context = ca.server_context(mutual=True) if scheme == "https" else None
    tls = {"tls": {"ca_file": ca.file, **ca.issue("client")}} if context else {}
    async with raw_server(context) as (port, heads), tinyproxy(tmp_path, f"BasicAuth {LOGIN.replace(':', ' ')}") as via:
        url, proxy = f"{scheme}://127.0.0.1:{port}", f"http://{LOGIN}@127.0.0.1:{via}"
        assert (await (await serve(url, proxy=proxy, **tls)).call("make"))["result"] == {"id": 1}
        await fails(await serve(url, proxy=f"127.0.0.1:{via}", **tls), "proxy wants a login")
        closed = unused_port()
        await fails(await serve(f"{scheme}://127.0.0.1:{closed}", proxy=proxy, **tls), "proxy could not reach")
        await fails(await serve(url, proxy=f"http://127.0.0.1:{closed}", **tls), "proxy refused the connection")
    assert len(heads) == 1
    assert b"proxy-authorization" not in heads[0].lower()


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_through_a_proxy_that_speaks_tls(serve, fails, ca, tmp_path, scheme):
    async with (
        raw_server(ca.server_context() if scheme == "https" else None) as (port, heads),
        tinyproxy(tmp_path, f"BasicAuth {LOGIN.replace(':', ' ')}") as plain,
        relay(plain, ca.server_context()) as via,
        relay(plain, ca.server_context(**PAST)) as lapsed,
    ):
        url, tls = f"{scheme}://127.0.0.1:{port}", {"ca_file": ca.file}
        gateway = await serve(url, proxy=f"https://{LOGIN}@127.0.0.1:{via}", tls=tls)
        assert (await gateway.call("make"))["result"] == {"id": 1}
        gateway = await serve(url, proxy=f"https://{LOGIN}@127.0.0.1:{lapsed}", tls=tls)
        await fails(gateway, "proxy's TLS certificate has expired")
    assert len(heads) == 1
    assert b"proxy-authorization" not in heads[0].lower()


async def test_a_squid_error_is_no_proof_that_nothing_left(serve):
    reply = CREATED.replace(b"201 Created", b"503 No\r\nServer: squid/5.7\r\nX-Squid-Error: ERR_CONNECT_FAIL 111")
    async with raw_server(reply=reply) as (via, _):
        gateway = await serve("http://crm.test", proxy=f"http://127.0.0.1:{via}")
        assert (await gateway.error("make"))["executed"] == "unknown"


async def test_a_webhook_goes_through_the_proxy(start, monkeypatch):
    async with raw_server() as (via, heads):
        set_proxy_variables(monkeypatch, HTTP_PROXY=f"http://{LOGIN}@127.0.0.1:{via}")
        hold = {"id": "ask", "decision": "require_approval", "tools": ["make"]}
        hooks = {"team": {"url": "http://chat.test/hook", "secret": SECRET}}
        gateway = await start(tool("make", "POST"), rules=[ALLOW_ALL, hold], webhooks=hooks)
        assert await gateway.outcome("make") == "approval_required"
        await until(lambda: heads)
        await gateway.stop()
    assert heads[0].startswith(b"POST http://chat.test/hook ")
    assert b"Proxy-Authorization: Basic " + b64encode(LOGIN.encode()) in heads[0]


async def test_a_503_that_came_through_a_proxy_is_in_doubt(serve, tmp_path):
    async with raw_server(reply=CREATED.replace(b"201", b"503")) as (port, _), tinyproxy(tmp_path) as via:
        gateway = await serve(f"http://127.0.0.1:{port}", proxy=f"http://127.0.0.1:{via}")
        assert (await gateway.error("make"))["executed"] == "unknown"


async def test_an_mcp_server_with_mutual_tls_behind_a_proxy(start, ca, tmp_path):
    async with (
        http_server() as server,
        relay(URL(server.url).port, ca.server_context(mutual=True)) as port,
        tinyproxy(tmp_path) as via,
    ):
        tls = {"ca_file": ca.file, **ca.issue("client")}
        upstream = {"mcp": {"url": f"https://127.0.0.1:{port}/mcp"}, "tls": tls, "proxy": f"127.0.0.1:{via}"}
        gateway = await start(upstreams={"far": upstream})
        await gateway.until_listed("far_echo")
        assert await gateway.outcome("far_echo", {"text": "a"}) == "success"
        await gateway.stop()


async def test_the_variables_apply_to_calls_and_downloads_but_not_to_loopback(serve, monkeypatch):
    async with raw_server() as (via, proxied), raw_server() as (port, direct):
        set_proxy_variables(monkeypatch, HTTP_PROXY=f"http://127.0.0.1:{via}")
        for url in ("http://crm.test", f"http://127.0.0.1:{port}"):
            assert await (await serve(url)).outcome("make") == "success"
            assert (await download(f"{url}/keys", 100))[0] == 201
    assert [head.split()[1] for head in proxied] == [b"http://crm.test/make", b"http://crm.test/keys"]
    assert len(direct) == 2


async def test_a_download_says_what_failed(ca):
    async with raw_server(ca.server_context()) as (port, _):
        with pytest.raises(httpx.HTTPError, match="not signed by a trusted authority"):
            await download(f"https://127.0.0.1:{port}", 100)


@pytest.mark.parametrize(
    ("no_proxy", "url", "direct"),
    [
        ("", "http://localhost.", True),
        ("", "http://127.8.0.1", True),
        ("", "http://[::ffff:127.0.0.1]", True),
        ("", "http://localhost.test", False),
        ("*", "https://a.test", True),
        ("b.test, .A.test", "https://x.a.test", True),
        ("*.a.test", "https://a.test", True),
        ("a.test", "https://banana.test", False),
        ("a.test:443", "https://a.test", True),
        ("a.test:443", "http://a.test", False),
        ("10.0.0.0/8", "http://10.1.2.3", True),
        ("10.0.0.0/8,2.3", "http://11.1.2.3", False),
        ("fd00::/8", "http://[fd00::1]", True),
        ("[fd00::1]:81", "http://[fd00::1]:81", True),
    ],
)
def test_no_proxy(no_proxy, url, direct):
    chosen = proxy_from_variables(URL(url), {"ALL_PROXY": "egress:3128", "NO_PROXY": no_proxy})
    assert chosen == (None if direct else URL("http://egress:3128"))


def test_which_variable_wins_and_one_that_cannot_be_used():
    variables = {"https_proxy": "low:1", "HTTPS_PROXY": "high:1", "all_proxy": "socks5://any:1"}
    assert proxy_from_variables(URL("https://a.test"), variables).host == "low"
    with pytest.raises(Unreachable, match="ALL_PROXY"):
        proxy_from_variables(URL("http://a.test"), variables)


def test_a_command_inherits_a_proxy_but_no_login():
    variables = {"HTTP_PROXY": "http://egress:1", "HTTPS_PROXY": f"http://{LOGIN}@egress:1", "NO_PROXY": "a.test"}
    direct = "a.test,localhost,127.0.0.1,::1"
    assert variables_for_child({}, variables) == {
        "HTTP_PROXY": "http://egress:1",
        "NO_PROXY": direct,
        "no_proxy": direct,
    }
    assert variables_for_child({"https_proxy": ""}, variables) == {}


@pytest.mark.parametrize(
    "headers", [b"X-Long: " + b"a" * 100_000 + b"\r\n", b"X-Many: a\r\n" * 1000], ids=["long", "many"]
)
async def test_large_headers_and_a_post_with_no_body(serve, headers):
    async with raw_server(reply=CREATED.replace(b"Content-Type", headers + b"Content-Type")) as (port, heads):
        assert (await (await serve(f"http://127.0.0.1:{port}")).call("make"))["result"] == {"id": 1}
    assert b"octet-stream" not in heads[0]


def test_a_certificate_that_is_out_of_date_is_a_warning(ca, tmp_path):
    future = {"not_before": datetime(2200, 1, 1, tzinfo=UTC), "not_after": datetime(2201, 1, 1, tzinfo=UTC)}
    upstreams = {
        name: {"url": "https://a.test", "tls": ca.issue(name, **more)}
        for name, more in [("api", {}), ("early", future)]
    }
    config = write_deployment(tmp_path / "files", tls=ca.issue("late", **PAST), upstreams=upstreams)
    assert [(each.warning, each.message) for each in load_deployment(config).problems] == [
        (True, "cert_file: late.pem expired on 2002-01-01 at 00:00 UTC"),
        (True, "cert_file: early.pem is not valid before 2200-01-01 at 00:00 UTC"),
    ]


def test_files_are_checked_at_load(ca, tmp_path):
    one, other = ca.issue("one"), ca.issue("other")
    for tls, words in [
        ({"ca_file": "absent.pem"}, "ca_file: absent.pem cannot be read: No such file"),
        ({"ca_file": one["key_file"]}, "one.key holds no whole certificate"),
        ({"cert_file": one["cert_file"]}, "one.pem holds no private key"),
        ({**one, "key_file": other["key_file"]}, "other.key is not the key of the certificate in one.pem"),
        ({"key_file": one["key_file"]}, "key_file needs cert_file"),
    ]:
        config = write_deployment(tmp_path / "files", upstreams={"api": {"url": "https://a.test", "tls": tls}})
        assert words in str(load_deployment(config).problems[0])
