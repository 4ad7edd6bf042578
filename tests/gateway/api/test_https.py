"""`tls` on the listener."""

import asyncio
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from callgate import Client
from callgate_gateway.api import https
from callgate_gateway.app import listen, serve_asgi
from callgate_gateway.core.tls import ReloadingContext, TlsFiles
from tests.support.gateway import KEYS, bearer, tool, unused_port
from tests.support.network import Authority
from tests.support.waiting import until

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path / "ca")


async def connect(url, ca):
    return await asyncio.open_connection("127.0.0.1", httpx.URL(url).port, ssl=ca.client_context())


async def serial(url, ca):
    _, writer = await connect(url, ca)
    number = writer.get_extra_info("peercert")["serialNumber"]
    writer.close()
    return number


async def test_calls_and_a_secure_console_cookie(start, ca):
    gateway = await start(tool("look"), tls=ca.issue("gate"))
    async with httpx.AsyncClient(base_url=gateway.url, verify=ca.client_context(), trust_env=False, timeout=40) as http:
        for number in range(3):
            answer = await http.post("/v1/tools/look", headers={**bearer("alice"), "X-Run-Id": f"r{number}"})
            assert answer.json()["success"]
        assert "Secure" in (await http.get(await gateway.console_link("admin"))).headers["set-cookie"]
        await gateway.stop()  # With an idle client, which sends no close_notify.


async def test_the_python_client_trusts_its_ca_file(start, ca, tmp_path, monkeypatch):
    url = (await start(tool("look"), tls=ca.issue("gate"))).url

    def call(**options):
        with Client(url, KEYS["alice"], **options) as client:
            return client.call("look", {})

    monkeypatch.setenv("CALLGATE_CA_FILE", Authority(tmp_path / "other").file)
    assert (await asyncio.to_thread(call, ca_file=ca.file))["success"]
    with pytest.raises(Exception, match="certificate verify failed"):
        await asyncio.to_thread(call)


async def test_a_command_that_speaks_plain_http_to_it_is_told(start, ca, callgate, monkeypatch):
    monkeypatch.setenv("CALLGATE_URL", (await start(tls=ca.issue("gate"))).url.replace("https:", "http:"))
    monkeypatch.setenv("CALLGATE_KEY", KEYS["admin"])
    told = (await callgate("tokens", "list")).err
    assert "use https://" in told and "taken effect" not in told


async def test_a_swapped_secret_is_served_and_a_broken_one_is_not(start, ca, tmp_path, caplog):
    def publish(name, cert_file, key_file):
        (tmp_path / name).mkdir()
        shutil.copy(cert_file, tmp_path / name / "tls.crt")
        shutil.copy(key_file, tmp_path / name / "tls.key")
        (tmp_path / "next").symlink_to(name)
        os.replace(tmp_path / "next", tmp_path / "data")

    first, second = ca.issue("first"), ca.issue("second")
    publish("1", **first)
    url = (await start(tls={"cert_file": f"{tmp_path}/data/tls.crt", "key_file": f"{tmp_path}/data/tls.key"})).url
    reader, writer = await connect(url, ca)
    old = await serial(url, ca)
    publish("2", second["cert_file"], first["key_file"])
    assert await serial(url, ca) == old
    assert "stay in use. key_file: tls.key is not the key of the certificate" in caplog.text
    (tmp_path / "data/tls.crt").write_text(Path(second["cert_file"]).read_text()[:200])
    assert await serial(url, ca) == old
    assert "tls.crt holds no whole certificate" in caplog.text
    publish("3", **second)
    assert await serial(url, ca) != old
    writer.write(HEALTH)
    assert b" 200 " in await reader.readline()
    writer.close()


async def test_a_stalled_handshake_is_dropped(start, ca, monkeypatch):
    monkeypatch.setattr(https, "HANDSHAKE_SECONDS", 0.01)
    gateway = await start(tls=ca.issue("gate"))
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(gateway.url).port)
    with suppress(ConnectionResetError):
        assert await reader.read() == b""
    writer.close()


@pytest.mark.parametrize("reads", [True, False])
async def test_a_long_answer_arrives_whole_unless_its_reader_stalls(ca, clock, reads):
    body, sent = b"x" * (16 << 20), []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})
        sent.append(scope["state"]["connection"])

    def is_dropped():
        clock.advance(31)
        return sent[0] not in sent[0].connections

    files = TlsFiles(None, *map(Path, ca.issue("gate").values()))
    certificate = ReloadingContext("a test", files, TlsFiles.server_context)
    async with serve_asgi(app, listen("0"), clock=clock, certificate=certificate) as url:
        reader, writer = await connect(url, ca)
        writer.write(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        await until(lambda: sent)
        if reads:
            assert (await reader.read()).endswith(body)
        else:
            await until(is_dropped)
        writer.transport.abort()


async def command(*words, stdin=b"", **variables):
    env = {"PATH": os.environ["PATH"], "ALL_PROXY": f"http://127.0.0.1:{unused_port()}", **variables}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "callgate_gateway.cli", *words, env=env, **pipes
    )
    process.stdin.write(stdin)
    first = await process.stdout.readline() if stdin else b""
    process.stdin.close()
    out, err = await process.communicate()
    return (first + out).decode() or err.decode()


async def test_the_bridge_works_from_the_settings_and_from_what_connect_prints(start, ca):
    gateway = await start(tls=ca.issue("gate", "localhost"))
    settings = gateway.folder / "copy.yaml"
    settings.write_text(json.dumps(json.loads(gateway.config.read_text()) | {"listen": httpx.URL(gateway.url).port}))
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}).encode() + b"\n"
    key = {"CALLGATE_KEY": KEYS["alice"]}
    assert "serverInfo" in await command("stdio", "-c", settings, stdin=line, **key)
    env = json.loads(await command("connect", "claude-desktop", "-c", settings))["mcpServers"]["callgate"]["env"]
    assert "serverInfo" in await command("stdio", stdin=line, **env | key)
    assert "certificate verify failed" in await command("stdio", stdin=line, CALLGATE_URL=env["CALLGATE_URL"], **key)


async def test_the_certificate_in_the_settings_is_the_only_one_trusted(start, ca):
    from callgate_gateway.cli.gateway_trust import trust

    port = httpx.URL((await start(tls=ca.issue("gate"))).url).port
    async with httpx.AsyncClient(
        verify=trust(Path(ca.issue("other")["cert_file"])), trust_env=False, timeout=40
    ) as http:
        with pytest.raises(httpx.ConnectError, match="certificate verify failed"):
            await http.get(f"https://127.0.0.1:{port}/healthz")
