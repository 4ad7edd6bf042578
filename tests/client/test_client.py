import asyncio
import inspect
import json
from types import SimpleNamespace

import httpx
import pytest
from aiohttp import web

from callgate import AsyncClient, Client
from callgate_registry.settings import CallSettings
from tests.support import price_list
from tests.support.gateway import ALLOW_ALL, KEYS, schema, tool
from tests.support.http_service import DROP, HANG
from tests.support.waiting import until

COUNT = tool("count", "POST", description="Counts sheep.", input_schema=schema(["n"], n={"type": "integer"}))


class Either:
    """Lets one test drive both clients. The blocking one gets a thread, as the gateway needs the loop."""

    def __init__(self, client):
        self.client = client

    def __getattr__(self, name):
        method = getattr(self.client, name)
        return method if inspect.iscoroutinefunction(method) else lambda *a, **k: asyncio.to_thread(method, *a, **k)


@pytest.fixture(params=[Client, AsyncClient])
async def connect(request):
    made = []

    def connect(server, key=KEYS["alice"], **options):
        made.append(Either(request.param(server.url, key, **options)))
        return made[-1]

    yield connect
    for each in made:
        await (each.close() if request.param is Client else each.aclose())


async def test_tools_are_listed_searched_and_called_within_a_run(start, connect):
    gateway = await start(COUNT, tool("other"))
    gate = connect(gateway, run="tâche 1")

    assert [each["name"] for each in await gate.tools("anthropic")] == ["count", "other"]
    assert [each["function"]["name"] for each in await gate.tools("openai", query="sheep & co", limit=1)] == ["count"]
    assert (await gate.call("count", {"n": 1}))["result"]["body"] == '{"n":1}'
    assert (await gate.call("count", {}, run="second"))["error"]["code"] == "invalid_arguments"
    assert {record["run_id"] for record in gateway.audit()} == {"tâche 1", "second"}


async def test_a_child_run_is_opened_read_charged_and_ended(start, connect):
    gate = connect(await start(COUNT, tool("other")), run="job")

    await gate.open_run(goal="Count.", budget={"tokens": 100, "cost": 2})
    child = await gate.open_run("part", parent="job", tools=["count"])
    assert (child["parent"], child["goal"], child["status"]) == ("job", "Count.", "pending")
    assert (await gate.call("other", run="part"))["error"]["code"] == "denied"
    assert (await gate.report_usage(tokens=30, cost=0.5, run="part"))["usage"]["tokens"] == 30
    assert (await gate.get_run())["budget_left"] == {"tokens": 70, "cost": 1.5}
    assert (await gate.set_status("completed", run="part"))["status"] == "completed"
    with pytest.raises(httpx.HTTPStatusError, match="completed cannot become running"):
        await gate.set_status("running", run="part")


async def test_a_runs_id_stays_text_and_is_never_guessed(start, connect):
    gate = connect(await start(COUNT))

    for run in ("..", "a/usage", "a/", "a?b#c", "%61", "tâche 1", (await gate.open_run())["id"]):
        await gate.open_run(run)
        await gate.report_usage(tokens=1, run=run)
        state = await gate.get_run(run)
        assert (state["id"], state["usage"]["tokens"]) == (run, 1)
    with pytest.raises(ValueError, match="needs a run id"):
        await gate.get_run()


def chat(arguments):
    return {"id": "c1", "type": "function", "function": {"name": "count", "arguments": json.dumps(arguments)}}


PROVIDERS = [
    (chat, lambda text, failed: {"role": "tool", "tool_call_id": "c1", "content": text}),
    (
        lambda given: {"type": "function_call", "id": "x", "call_id": "c1", **chat(given)["function"]},
        lambda text, failed: {"type": "function_call_output", "call_id": "c1", "output": text},
    ),
    (
        lambda given: SimpleNamespace(type="tool_use", id="c1", name="count", input=given),
        lambda text, failed: {"type": "tool_result", "tool_use_id": "c1", "content": text, "is_error": failed},
    ),
    (
        lambda given: {"functionCall": {"id": "c1", "name": "count", "args": given}},
        lambda text, failed: {
            "functionResponse": {"id": "c1", "name": "count", "response": {"error" if failed else "output": text}}
        },
    ),
    (
        lambda given: {"type": "function_call", "id": "c1", "name": "count", "arguments": given},
        lambda text, failed: {
            "type": "function_result",
            "call_id": "c1",
            "name": "count",
            "result": text,
            "is_error": failed,
        },
    ),
]


class Text:
    """Equal to any text, which it keeps."""

    def __eq__(self, other):
        self.json = json.loads(other)
        return True


async def test_each_providers_tool_call_gets_its_own_message_with_the_whole_answer(start, connect):
    gateway = await start({**COUNT, "loop": False})
    gate, text = connect(gateway), Text()

    for call, message in PROVIDERS:
        assert await gate.respond(call({"n": "5"})) == message(text, False)
        assert text.json["result"]["body"] == '{"n":5}'
        assert '"5"' in text.json["notes"][0]
        assert await gate.respond(call({"n": "many"})) == message(text, True)
        assert text.json["error"] == await gateway.error("count", {"n": "many"})


async def test_cut_off_arguments_are_refused_by_the_gateway_and_logged(start, connect):
    gateway = await start(COUNT)

    message = await connect(gateway).respond({"id": "c1", "function": {"name": "count", "arguments": '{"n": '}})

    assert json.loads(message["content"])["error"]["code"] == "malformed_request"
    assert [record["outcome"] for record in gateway.audit()] == ["malformed_request"]


async def test_a_tools_name_stays_text(start, connect, api):
    gate = connect(await start(COUNT))

    for name in ("..", "../runs", "x/../count", "count?n=1", "count#", "%63ount", "", "数"):
        assert (await gate.call(name, {"n": 1}))["error"]["code"] == "unknown_tool", name
    assert not (await gate.call("co\nunt", {"n": 1}))["success"]
    assert api.received == []


async def test_the_run_and_the_idempotency_key_are_sent_and_a_failure_is_not_retried(api, connect):
    api.next("/v1/tools/pay", DROP, web.Response(status=502, text="<h1>Bad gateway</h1>"))
    gate = connect(api)

    with pytest.raises(httpx.TransportError):
        await gate.call("pay", run="r", idempotency_key="k")
    with pytest.raises(httpx.HTTPStatusError, match=r"502 .* not an answer from Callgate"):
        await gate.call("pay")

    first, second = (received.headers for received in api.received)
    assert (first["X-Run-Id"], first["Idempotency-Key"]) == ("r", "k")
    assert "Idempotency-Key" not in second


async def test_a_refused_listing_raises_with_the_cause(start, connect):
    with pytest.raises(httpx.HTTPStatusError, match="unauthenticated"):
        await connect(await start(COUNT), key="wrong").tools()


async def test_the_address_and_key_come_from_the_environment(start, monkeypatch):
    monkeypatch.setenv("CALLGATE_URL", (await start(COUNT)).url + "/")
    monkeypatch.delenv("CALLGATE_KEY", raising=False)
    with pytest.raises(ValueError, match="CALLGATE_KEY"):
        AsyncClient()

    monkeypatch.setenv("CALLGATE_KEY", KEYS["alice"] + "\n")
    async with AsyncClient() as gate:
        assert (await gate.call("count", {"n": 1}))["success"]
        with pytest.raises(TypeError, match="not a tool call"):
            await gate.respond({"type": "text", "text": "Hello"})


def test_the_client_waits_longer_than_the_gateway():
    assert inspect.signature(Client).parameters["timeout"].default > CallSettings().timeout


async def test_a_plan_is_set_followed_and_rolled_back(start, api, connect):
    prices = price_list.serve_prices(api)
    gateway = await start(*price_list.TOOLS, rules=price_list.RULES)
    gate, steps = connect(gateway, run="job"), [price_list.pricing("a", 5), price_list.pricing("b", 6)]

    with pytest.raises(httpx.HTTPStatusError, match=r"(?s)invalid_arguments.*no_such_tool"):
        await gate.open_run(plan=[{"id": "first", "goal": "Fail.", "tools": ["no_such_tool"]}])
    assert (await gate.open_run(plan=steps, constraints=["Be brief."]))["constraints"] == ["Be brief."]
    assert (await gate.finish_step("price-a"))["error"]["code"] == "invalid_output"
    await gate.call("set_price", {"sku": "a", "price": 5})
    assert (await gate.finish_step("price-a"))["result"]["plan"]["finished"] == ["price-a"]
    await gate.call("set_price", {"sku": "b", "price": 60})
    await gate.report_usage(note="That was a slip.")
    assert gateway.events()[-1]["detail"]["note"] == "That was a slip."
    assert len((await gate.rollback(dry_run=True))["undone"]) == 2
    assert (await gate.rollback(to="price-a"))["complete"]
    assert prices == {"a": 5, "b": 2}
    assert (await gate.propose_plan(steps, run="other"))["result"]["set_by"] == "model"


async def test_a_call_waits_for_its_approval_and_a_background_answer_is_fetched(start, api, connect):
    hold = {"id": "hold", "decision": "require_approval", "tools": ["count"]}
    gateway = await start(COUNT, tool("slow", "POST"), rules=[ALLOW_ALL, hold])
    gate = connect(gateway, run="job")

    async def pending():
        return (await gateway.admin("GET", "/approvals")).json()["approvals"]

    waiting = asyncio.create_task(gate.call("count", {"n": 1}, wait=29.5))
    await until(pending)
    await gateway.admin("POST", f"/approvals/{(await pending())[0]['id']}/approve")
    assert (await waiting)["success"]

    api.next("/slow", HANG)
    call_id = (await gate.call("slow", background=True))["call_id"]
    assert (await gate.get_call(call_id))["error"]["code"] == "in_progress"
    api.release()
    assert (await gate.get_call(call_id, wait=30))["result"]["target"] == "/slow"
