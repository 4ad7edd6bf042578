import asyncio
import hmac
import re
from base64 import b64decode, b64encode

import pytest
from aiohttp import web

from callgate_gateway.config.deployment import load_deployment
from tests.support.gateway import ALLOW_ALL, tool, write_deployment
from tests.support.http_service import DROP, HANG
from tests.support.telemetry import SECRET, SIGNING_KEY, scrape
from tests.support.waiting import until

HOLD = {"id": "ask-first", "decision": "require_approval", "tools": ["refund"]}
TOOLS = [tool("refund", "POST"), tool("read", retry={"attempts": 1}, breaker={"failures": 2})]
FILES = {"rules": [ALLOW_ALL, HOLD], "policy": {"pauses": [{"id": "stuck", "agents": ["alice"], "failures": 3}]}}


@pytest.fixture
def hooks(receiver):
    return lambda **named: {
        name: {"url": f"{receiver.url}/{name}", "secret": SECRET, **more} for name, more in named.items()
    }


@pytest.fixture
async def gateway(start, hooks):
    return await start(*TOOLS, webhooks=hooks(team={}), **FILES)


def signed_with(request, key):
    headers = request.headers
    content = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + request.body
    signatures = [b64decode(each[3:]) for each in headers["webhook-signature"].split() if each.startswith("v1,")]
    return hmac.digest(key, content, "sha256") in signatures


async def results(gateway, name="team"):
    """Once nothing is waiting."""

    async def settled():
        metric = await scrape(gateway)
        return not metric("webhooks_waiting", receiver=name) and metric

    metric = await until(settled)
    kinds = ("delivered", "retried", "failed", "dropped")
    return {kind: count for kind in kinds if (count := metric("webhooks_total", receiver=name, result=kind))}


async def test_each_event_that_needs_a_person_is_sent_once_and_signed(gateway, receiver, api, clock):
    approval_id = (await gateway.error("refund", {"to": "an argument"}, run="r"))["approval_id"]
    await gateway.call("refund", {"to": "an argument"}, run="r")
    await gateway.admin("POST", f"/approvals/{approval_id}/approve")
    api.always("/read", 500)
    for word in "abc":
        await gateway.call("read", {"q": word}, run="r")
    (gateway.folder / "tools/tools.json").write_text("[")
    await until(lambda: len(receiver.received) == 4)
    approval, circuit, pause, reload = sent = [each.json for each in receiver.received]
    assert [each["type"] for each in sent] == ["approval_requested", "circuit_opened", "run_paused", "reload_failed"]
    assert approval["text"] == f"Approval needed: `alice` wants to call `refund` in run `r`. Request `{approval_id}`."
    assert approval["data"]["id"] == approval_id and "an argument" not in str(approval)
    assert circuit["data"] == {"tool": "read", "upstream": "api", "agent": "alice", "failures": 2}
    assert "keeps failing for `alice`" in circuit["text"]
    assert "3 failures in a row" in pause["text"] and "tools.json" in reload["data"]["problems"][0]
    assert all(signed_with(each, SIGNING_KEY) for each in receiver.received)
    assert receiver.received[0].headers["webhook-timestamp"] == str(int(clock.now()))
    assert await results(gateway) == {"delivered": 4}
    assert "circuit_opened" in [event["action"] for event in gateway.events()]


async def test_an_agents_text_cannot_mention_link_or_break_out(gateway, receiver):
    run = "` <!channel> <https://a.example|click> @here www.b.example & *bold*"
    await gateway.call("refund", run=run)
    message = (await until(lambda: receiver.received))[0].json
    shown = "`' &lt;!channel&gt; &lt;https[:]//a[.]example|click&gt; [@]here www[.]b[.]example &amp; *bold*`"
    assert shown in message["text"]
    assert message["data"]["run_id"] == run


async def test_a_failure_is_retried_later_and_later_under_the_same_id(gateway, receiver, clock):
    receiver.next("/team", 500, DROP, web.Response(status=429, headers={"Retry-After": "900"}))
    await gateway.call("refund")
    assert await results(gateway) == {"retried": 3, "delivered": 1}
    assert clock.sleeps == [pytest.approx(5, rel=0.2), pytest.approx(30, rel=0.2), 900]
    assert len({(each.headers["webhook-id"], each.body) for each in receiver.received}) == 1
    assert len({each.headers["webhook-timestamp"] for each in receiver.received}) == 4
    assert all(signed_with(each, SIGNING_KEY) for each in receiver.received)


async def test_a_redirect_is_a_failure_and_is_not_followed(gateway, receiver, caplog):
    receiver.always("/team", lambda _: web.Response(status=307, headers={"Location": "/elsewhere"}))
    await gateway.call("refund")
    assert await results(gateway) == {"retried": 5, "failed": 1}
    assert [each.target for each in receiver.received] == ["/team"] * 6
    assert re.search(r"The webhook team never got msg_\w+: it answered HTTP 307", caplog.text)


async def test_gone_is_not_retried(gateway, receiver):
    receiver.always("/team", 410)
    await gateway.call("refund")
    assert await results(gateway) == {"failed": 1}


async def test_a_receiver_that_never_answers_is_given_up(gateway, receiver, timers):
    timers.hurry(15)
    receiver.always("/team", HANG)
    await gateway.call("refund")
    assert await results(gateway) == {"retried": 5, "failed": 1}


async def test_a_stuck_receiver_holds_up_nothing_else_and_its_queue_is_bounded(start, hooks, receiver, internals):
    internals.lower_limit("waiting webhooks", 2)
    receiver.always("/stuck", HANG)
    gateway = await start(*TOOLS, webhooks=hooks(stuck={}, team={}), **FILES)
    for amount in range(5):
        assert await gateway.outcome("refund", {"amount": amount}) == "approval_required"
        assert await results(gateway) == {"delivered": amount + 1}
    assert (await scrape(gateway))("webhooks_waiting", receiver="stuck") == 2
    receiver.release()
    assert await results(gateway, "stuck") == {"delivered": 2, "dropped": 3}


async def test_a_message_that_waits_lets_others_by_and_follows_an_edit(gateway, hooks, receiver, api, clock):
    later = asyncio.Event()
    clock.sleep = lambda _: later.wait()
    receiver.next("/team", 500)
    for amount in range(2):
        await gateway.call("refund", {"amount": amount})
    await until(lambda: len(receiver.received) == 2)
    new_key = b"another key, for the next quarter"
    edited = {"url": f"{receiver.url}/moved", "secret": [SECRET, b64encode(new_key).decode()], "events": ["run_paused"]}
    files = {"tools": TOOLS, "upstreams": {"api": {"url": api.url}}, **FILES}
    write_deployment(gateway.folder, webhooks=hooks(team=edited), **files)
    await gateway.reload()
    await gateway.call("refund", {"amount": "no longer announced"})
    later.set()
    assert await results(gateway) == {"retried": 1, "delivered": 2}
    first, _, again = receiver.received
    assert (again.target, again.body) == ("/moved", first.body)
    assert signed_with(again, SIGNING_KEY) and signed_with(again, new_key)


async def test_stopping_does_not_wait_long_for_a_receiver(gateway, receiver, timers, caplog):
    timers.hurry(2)
    receiver.always("/team", HANG)
    await gateway.call("refund")
    await gateway.stop()
    assert "The webhook team stopped with undelivered messages: 1" in caplog.text


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"secret": "hidden words"}, "openssl rand -base64 32"),
        ({"secret": "hidden00"}, "24 or more random bytes"),
        ({"secret": []}, "secret: should be text"),
        ({"secret": None}, 'the key "secret" is missing'),
        ({"url": "127.0.0.1/hidden"}, "should be a URL"),
        ({"events": ["run_pause"]}, 'Did you mean "run_paused"?'),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(tmp_path, settings, advice):
    config = write_deployment(tmp_path, webhooks={"team": {"url": "http://127.0.0.1/", "secret": SECRET, **settings}})
    (problem,) = load_deployment(config).problems
    assert advice in problem.message and "hidden" not in problem.message


def test_a_receivers_url_and_secret_are_secrets(tmp_path):
    path, signature = "the-part-that-is-its-key", "a-signature-in-the-query"
    url = f"http://127.0.0.1/services/{path}?sig={signature}"
    scrub = load_deployment(write_deployment(tmp_path, webhooks={"team": {"url": url, "secret": SECRET}})).secrets
    assert scrub.elsewhere.text(f"{url} /services/{path} {signature} {SECRET[6:]}") == (
        "[redacted] /services/[redacted] [redacted] [redacted]"
    )
