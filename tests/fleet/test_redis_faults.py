"""A Redis that is unfit, away, frozen or replaced."""

import asyncio
import subprocess

import pytest

from callgate_gateway.core.errors import CannotStart
from tests.support.gateway import tool, unused_port
from tests.support.http_service import HANG
from tests.support.needs import program
from tests.support.redis_servers import RedisServer, redis_with_sentinel
from tests.support.waiting import until

LOOK, PAY = tool("look", loop=False), tool("pay", "POST", effect="irreversible")


async def recovered(gateway):
    async def ready():
        return (await gateway.http.get("/readyz")).status_code == 200

    await until(ready)


async def assert_refuses(gateway, why):
    error, readiness = await asyncio.gather(gateway.error("look"), gateway.http.get("/readyz"))
    assert (error["code"], error["executed"], error["retryable"]) == ("gateway_unavailable", "no", True)
    assert (readiness.status_code, readiness.json()["problems"]) == (503, [why])


async def test_with_redis_down_calls_are_refused_but_one_already_sent_is_answered_and_settled(start, api, own_redis):
    own_redis.client.config_set("appendfsync", "always")
    gateway = await start(LOOK, PAY, store=own_redis.url)
    api.next("/pay", HANG)
    paying = asyncio.create_task(gateway.call("pay", key="k"))
    await until(lambda: api.received)
    own_redis.kill()
    await assert_refuses(gateway, "Redis cannot be reached")
    api.release()
    paid = await paying
    assert paid["success"]
    assert [record["outcome"] for record in gateway.audit()] == ["success", "gateway_unavailable"]

    own_redis.start()
    await recovered(gateway)
    assert (await gateway.call("pay", key="k"))["replay_of"] == paid["call_id"]
    assert len(api.received) == 1


async def test_a_call_refused_while_redis_is_frozen_keeps_its_key_and_its_budget(start, api, own_redis):
    gateway = await start(LOOK, PAY, store=own_redis.url, policy={"limits": [{"id": "one", "per": "run", "calls": 1}]})
    own_redis.freeze()
    paying = asyncio.create_task(gateway.outcome("pay", key="k", run="r"))
    halting = asyncio.create_task(gateway.admin("POST", "/halts", {"scope": "agent", "name": "bob"}))
    await assert_refuses(gateway, "Redis does not answer")
    assert await paying == "gateway_unavailable"
    assert (await halting).json()["error"]["executed"] == "unknown"
    assert [(event["action"], event["detail"]["attempted"]) for event in gateway.events()] == [("unconfirmed", "halt")]
    own_redis.thaw()
    await recovered(gateway)
    assert await gateway.outcome("pay", key="k", run="r") == "success"
    assert len(api.received) == 1


async def test_an_admission_whose_reply_is_lost_is_undone(start, api, own_redis):
    passing, admitted, links = asyncio.Event(), asyncio.Event(), []

    async def copy(reader, writer, gate):
        while data := await reader.read(1 << 16):
            await gate()
            writer.write(data)

    async def hold_from_the_admission_on():
        if not admitted.is_set() and own_redis.client.keys("*:key:*"):
            admitted.set()
            passing.clear()
        await passing.wait()

    async def relay(reader, writer):
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", own_redis.port)
        links.extend((writer, to_redis))
        requests = copy(reader, to_redis, lambda: asyncio.sleep(0))
        await asyncio.gather(requests, copy(from_redis, writer, hold_from_the_admission_on))

    passing.set()
    proxy = await asyncio.start_server(relay, "127.0.0.1")
    gateway = await start(PAY, store=f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
    assert await gateway.outcome("pay", key="k") == "gateway_unavailable"
    assert own_redis.client.keys("*:key:*")
    passing.set()
    await until(lambda: not own_redis.client.keys("*:key:*"))
    assert await gateway.outcome("pay", key="k") == "success"
    assert len(api.received) == 1
    await gateway.stop()
    for link in (*links, proxy):
        link.close()


async def test_a_gateway_starts_unready_without_redis_and_checks_it_when_it_comes(start, own_redis):
    own_redis.client.config_set("maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
    own_redis.client.config_rewrite()
    own_redis.kill()
    gateway = await start(LOOK, store=own_redis.url)
    await assert_refuses(gateway, "Redis cannot be reached")
    own_redis.start()
    assert "may evict keys" in (await gateway.http.get("/readyz")).text
    own_redis.client.config_set("maxmemory-policy", "noeviction")
    await recovered(gateway)
    assert await gateway.outcome("look") == "success"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["appendonly no"], "set `appendonly yes`"),
        (["maxmemory 100mb", "maxmemory-policy volatile-lru"], "set `maxmemory-policy noeviction`"),
        (["cluster-enabled yes", "cluster-port PORT"], "set `cluster: true`"),
    ],
)
async def test_an_unfit_redis_stops_the_start(start, tmp_path, lines, cause):
    lines = [line.replace("PORT", str(unused_port())) for line in lines]
    with RedisServer(tmp_path / "redis", *lines) as redis, pytest.raises(CannotStart, match=cause):
        await start(LOOK, store=redis.url)


async def test_a_later_format_stops_the_start(start, redis_server, redis_store):
    redis_server.client.set(redis_store["prefix"] + ":{@}:@format", 99)
    with pytest.raises(CannotStart, match="format 99, from a later Callgate"):
        await start(LOOK, store=redis_store)


async def test_tls_and_a_password(start, tmp_path, caplog):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", unused_port()
    making = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=redis -addext"
    command = [program("openssl"), *making.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    (both := tmp_path / "both.pem").write_text(certificate.read_text() + key.read_text())
    tls = f"tls-port {port}", f"tls-cert-file {certificate}", f"tls-key-file {key}", f"tls-ca-cert-file {certificate}"
    with RedisServer(tmp_path / "redis", *tls, password="canary/password"):
        url, files = f"rediss://:canary%2Fpassword@127.0.0.1:{port}", {"cert_file": str(both)}
        untrusting = await start(LOOK, store={"url": url, **files})
        assert await untrusting.outcome("look") == "gateway_unavailable"
        assert "certificate verify failed" in caplog.text
        files["ca_file"] = str(certificate)
        assert await (await start(LOOK, store={"url": url, **files})).outcome("look") == "success"
        with pytest.raises(CannotStart, match="refuses the user name or password"):
            await start(LOOK, store={"url": url.replace("%2F", "-"), **files})
    assert "canary" not in caplog.text


async def test_a_running_gateway_follows_a_sentinel_failover(start, api, tmp_path):
    with redis_with_sentinel(tmp_path) as watched:
        gateway = await start(LOOK, PAY, store=watched.settings)
        paid = await gateway.call("pay", key="k")
        await asyncio.to_thread(watched.lose_master)
        assert await gateway.outcome("look") == "gateway_unavailable"
        await recovered(gateway)
        assert (await gateway.call("pay", key="k"))["replay_of"] == paid["call_id"]
        await gateway.stop()
    assert len(api.received) == 1


async def test_store_settings_that_can_never_work_stop_the_start(start, redis_store, tmp_path):
    (junk := tmp_path / "junk.pem").write_text("junk")
    with pytest.raises(CannotStart, match="Redis is not a cluster"):
        await start(store={**redis_store, "cluster": True})
    for key in ("ca_file", "cert_file"):
        with pytest.raises(CannotStart, match=r"junk\.pem should hold a certificate"):
            await start(store={"url": redis_store["url"].replace("redis", "rediss"), key: str(junk)})
