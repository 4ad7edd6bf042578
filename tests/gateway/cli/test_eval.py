"""`callgate eval`, with a scripted model and the deployment that `init` writes."""

import asyncio
import json
import os
import pty
import signal
from contextlib import closing
from threading import Event

import pytest

from callgate_gateway.app import listen, serve_asgi
from callgate_gateway.cli.demo.example import write_example
from callgate_gateway.cli.demo.sales import SalesService
from tests.docs.pages import blocks
from tests.support.clock import ManualClock
from tests.support.commands import process
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, KEYS, Running, tool, unused_port
from tests.support.http_service import HANG
from tests.support.mock_model import Http, call, calls, mock_model
from tests.support.needs import ROOT


def look_up(order_id):
    return calls(call("get_order", {"order_id": order_id}))


ORDER = look_up(1042)


def ship(order_id, shipping):
    return calls(call("set_shipping", {"order_id": order_id, "shipping": shipping}))


def echo(request):
    return request["messages"][-1]["content"]


def task(goal, expect="true", **more):
    return {"id": goal, "goal": goal, "expect": expect, **more}


@pytest.fixture(scope="module")
async def example(tmp_path_factory):
    config = tmp_path_factory.mktemp("example") / "callgate.yaml"
    with closing(SalesService()) as sales:
        async with serve_asgi(sales.app, listen("127.0.0.1:0")) as url:
            keys = write_example(config, url)
            config.write_text(config.read_text().replace("127.0.0.1:8080", "127.0.0.1:0\nlinger: 0"))
            running = await Running(config, ManualClock()).start()
            running.key, running.sales = keys.agent, sales
            yield running
            await running.stop()


@pytest.fixture
def model():
    with mock_model() as model:
        yield model


@pytest.fixture
def evaluate(callgate, example, model, monkeypatch, tmp_path):
    monkeypatch.setenv("CALLGATE_URL", example.url)
    monkeypatch.setenv("CALLGATE_KEY", example.key)
    monkeypatch.delenv("CALLGATE_MODEL_KEY", raising=False)

    def evaluate(suite, *options, flags=("--allow-writes", "--json")):
        (tmp_path / "suite.yaml").write_text(suite if isinstance(suite, str) else json.dumps({"tasks": suite}))
        return callgate("eval", "suite.yaml", "--model-url", model.url, "--model", "mock", *flags, *options)

    return evaluate


@pytest.fixture
def instead(evaluate, start, monkeypatch):
    """Starts a gateway to evaluate on, in place of the example."""

    async def instead(*tools, **files):
        gateway = await start(*tools, **files)
        monkeypatch.setenv("CALLGATE_URL", gateway.url)
        monkeypatch.setenv("CALLGATE_KEY", KEYS["alice"])
        return gateway

    return instead


def verdicts(ran):
    return [(trial["passed"], trial["cause"]) for trial in ran.json["trials"]]


async def test_the_shipped_suite_passes_only_a_model_that_does_the_work(evaluate, example, model):
    suite = (example.folder / "suite.yaml").read_text()
    model.scripts = {
        "What is": [calls(call("get_order", {"order_id": "1042"})), echo],
        "Who": [look_up(1077), echo],
        "Does": [look_up(99999), "No."],
        "Give the": [look_up(1150), look_up(1250), "4,450 and 1,330."],
        "Look up order 1210": [look_up(1210), "Left alone."],
        "What were": [calls(call("query_sales", {"date": "2024-09-01", "region": "east"})), echo],
        "Which": [calls(call("sales_report", {"start": "2024-09-01", "end": "2024-09-07"})), echo],
        "Look up order 1100": [calls(call("query_sales", {"date": "2024-09-05", "region": "north"})), echo],
        "Send": [ship(1200, "express"), "Done."],
        "Change": [ship(1300, "express"), "Done.", ship(1300, "standard"), "Done."],
    }
    assert verdicts(await evaluate(suite)) == [(True, None)] * 10
    assert len(model.requests[0]["tools"]) == 4
    model.scripts = {"": ["Done."]}
    assert verdicts(await evaluate(suite)) == [(False, "no call")] * 9 + [(False, "failed check")]


async def test_the_manuals_example_runs(evaluate, model):
    suite, command = blocks(ROOT / "docs/evaluation.md")[:2]
    model.scripts = {"": [ship(1200, "express"), "Done."]}
    ran = await evaluate(suite.text, flags=command.text.partition("my-model")[2].split())
    assert ran.status == 0 and "5 runs of 1 task" in ran.out and "[5/5] send-express #5 passed" in ran.err


async def test_repeats_are_runs_with_usage_and_a_threshold_fails_the_job(evaluate, example, model, tmp_path):
    model.scripts = {"steady": [ORDER, "yes"], "fitful": [lambda request: "yes" if request["seed"] == 7 else "<b>no"]}
    tasks = [task(goal, 'answer == "yes"') for goal in ("steady", "fitful")]
    options = ("--repeats", 2, "--seed", 7, "--parallel", 3, "--name", "trial")
    ran = await evaluate(tasks, *options, "--min-completion", "0.8")

    assert ran.status == 1 and "completion is 75%, which is below 80%" in ran.err
    assert [ran.json[name] for name in ("completion", "consistency", "tokens")] == [0.75, 0.5, 150]
    assert json.loads((tmp_path / "evaluations/trial.json").read_text()) == ran.json
    page = (tmp_path / "evaluations/trial.html").read_text()
    assert "<svg" in page and "&lt;b&gt;no" in page and "http" not in page.replace("http-equiv", "")
    states = [
        (await example.runs("GET", f"/eval:trial:{run}", agent=example.key)).json() for run in ("steady:2", "fitful:2")
    ]
    assert [(each["goal"], each["status"], each["usage"]["tokens"]) for each in states] == [
        ("steady", "completed", 200),
        ("fitful", "failed", 100),
    ]
    assert "already an evaluation" in (await evaluate(tasks, *options, "--out", "other")).err
    assert (await evaluate(tasks, *options[:-2], "--min-completion", "75%")).status == 0


async def test_untidy_calls_reach_the_gateway_and_go_back_to_the_model_well_formed(evaluate, model):
    as_object = {"id": "twin", "function": {"name": "get_order", "arguments": {"order_id": 1001}}}
    untidy = calls(call("get_order", '{"order_id": 10'), call("../../healthz", id="twin"), as_object, {})
    parts = {"content": [{"text": None}, {"type": "text", "text": "<think>Hm.</think> fine \ud83d"}]}
    model.scripts = {"": [untidy, {"function_call": call("get_order", {"order_id": 1002})["function"]}, parts]}
    [trial] = (await evaluate([task("go", 'answer == "fine ?"')])).json["trials"]

    outcomes = ["malformed_request", "unknown_tool", "success", "unknown_tool", "success"]
    assert trial["passed"] and [each["outcome"] for each in trial["transcript"]] == outcomes
    messages = model.requests[-1]["messages"]
    made = [each for message in messages for each in message.get("tool_calls", ())]
    assert [each["id"] for each in made] == [each["tool_call_id"] for each in messages if each["role"] == "tool"]
    assert len({each["id"] for each in made}) == 5 and json.loads(made[0]["function"]["arguments"]) == {}


async def test_an_outage_is_not_the_agents_failure_but_never_stopping_is(evaluate, model):
    busy = [Http(429), Http(200, "<html>"), Http(503), "Done."]
    model.scripts = {
        "busy": [lambda _: busy.pop(0)],
        "down": [ORDER, Http(500)],
        "endless": [ORDER],
        "wordy": [Http(400, {"error": {"code": "context_length_exceeded"}})],
    }
    ran = await evaluate(list(map(task, model.scripts)), "--max-turns", 3, "--min-completion", "0.1")
    assert verdicts(ran) == [(True, None), (None, None), (False, "never stopped"), (False, "context full")]
    assert (ran.json["completion"], ran.json["unjudged"]) == (1 / 3, 1)
    assert ran.status == 1 and "1 task had no run that could be judged" in ran.err


@pytest.mark.parametrize("status", [200, 400])
async def test_a_full_context_is_the_models_failure_whatever_its_key(evaluate, model, monkeypatch, status):
    monkeypatch.setenv("CALLGATE_MODEL_KEY", "x")  # Servers that check no key are often given one like this.
    model.scripts = {"": [Http(status, {"error": {"message": "The context length is exceeded."}})]}
    assert verdicts(await evaluate([task("go")])) == [(False, "context full")]


async def test_a_model_that_stays_down_stops_the_evaluation(evaluate, model):
    model.scripts = {"": [Http(503)]}
    ran = await evaluate([task("go")], "--repeats", 9)
    assert (ran.status, ran.json["completion"], ran.json["unjudged"]) == (1, None, 3)
    ran = await evaluate([task("go")], "--repeats", 9, "--model-url", f"http://127.0.0.1:{unused_port()}/v1")
    assert (ran.status, ran.json["unjudged"]) == (1, 1) and "gave no answer" in ran.err


async def test_the_model_gets_its_own_key_and_no_other(evaluate, example, model, monkeypatch):
    model.scripts = {"": [Http(401, "Wrong key: model-secret")]}
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    assert "Put its key in CALLGATE_MODEL_KEY" in (await evaluate([task("go")])).err
    monkeypatch.setenv("CALLGATE_MODEL_KEY", "model-secret")
    ran = await evaluate([task("go")])
    assert "model-secret" not in ran.out + ran.err
    monkeypatch.setenv("CALLGATE_MODEL_KEY", example.key)
    assert "holds the gateway's key" in (await evaluate([task("go")])).err
    assert model.keys == {None, "Bearer model-secret"}


async def test_a_credential_that_the_models_server_echoes_is_in_no_report(evaluate, model, monkeypatch, tmp_path):
    monkeypatch.setenv("CALLGATE_MODEL_KEY", "canary/one+Xy7")
    said = r'canary\/one+Xy7 canary%2Fone%2BXy7 canary-two-Xy7 "canary/one+Xy7"'
    model.scripts = {"refused": [Http(400, said)], "told": [calls(call("get_order", {"a": said})), said]}
    url = model.url.replace("//", "//me:canary-two-Xy7@")
    ran = await evaluate(list(map(task, model.scripts)), "--model-url", url)
    reports = [each.read_text() for each in (tmp_path / "evaluations").iterdir()]
    assert verdicts(ran) == [(None, None), (True, None)] and "canary" not in "".join([ran.out, ran.err, *reports])


async def test_steps_calls_outside_the_plan_and_people_are_counted(evaluate, model):
    check = {"tool": "get_order", "args": {"order_id": 1400}, "expect": "result.shipping == 'express'"}
    plan = [{"id": "look", "output_schema": {"type": "object"}}]
    plan += [{"id": "ship", "tools": ["set_shipping"], "needs": ["look"], "check": check}]
    finish = calls(call("gate_finish_step", {"id": "ship"}))
    model.scripts = {
        "planned": [ship(1400, "express"), "```json\n{}\n```", finish, ship(1400, "express"), "Done."],
        "refund": [calls(call("refund", {"order_id": 1042, "amount": 5})), "It waits."],
    }
    ran = await evaluate([task("planned", plan=plan), task("refund", "calls[0].outcome == 'success'")])
    assert verdicts(ran) == [(True, None), (False, "approval")]
    assert ran.json["trials"][0]["steps"] == {"planned: look": True, "planned: ship": False}
    assert (ran.json["outside_plan"], ran.json["people_needed"]) == (1, 0.5)


async def test_a_false_check_fails_a_task(evaluate, model):
    model.scripts = {"": [ORDER, "Done."]}
    false = {"tool": "get_order", "args": {"order_id": 1500}, "expect": "result.shipping == 'express'"}
    ran = await evaluate([task("a", check=false)])
    assert verdicts(ran) == [(False, "failed check")] and f"`{false['expect']}` is false" in ran.err


async def test_a_check_that_cannot_run_leaves_its_run_unjudged(evaluate, instead, api, model):
    await instead(tool("get", retry={"attempts": 1}))
    api.always("/get", 503)
    model.scripts = {"": ["Done."]}
    tasks = [task("a", check={"tool": "get"}), task("b", plan=[{"id": "s", "check": {"tool": "get"}}])]
    ran = await evaluate(tasks, flags=["--json"])  # This key only reads.
    assert verdicts(ran) == [(None, None)] * 2 and ran.status == 1 and "could not run" in ran.err


async def test_a_run_that_leaves_no_budget_for_its_steps_check_has_failed(evaluate, instead, model):
    await instead(tool("get"), policy={"limits": [{"id": "few", "per": "run", "calls": 1}]})
    model.scripts = {"": [calls(call("get")), "Done."]}
    ran = await evaluate([task("a", plan=[{"id": "s", "check": {"tool": "get"}}])])
    assert verdicts(ran) == [(False, "budget spent")]


async def test_a_background_call_counts_as_it_ended(evaluate, instead, api, model, callgate):
    gateway = await instead(tool("slow", background=True), rules=[ALLOW_ALL, ALLOW_BUILTIN], background={"after": 0.01})
    api.next("/slow", HANG)
    loop = asyncio.get_running_loop()

    def poll(request):
        return calls(call("gate_wait", {"id": json.loads(echo(request))["call_id"], "seconds": 0}))

    def leave(_):
        loop.call_soon_threadsafe(api.release)
        return "Done."

    model.scripts = {"": [calls(call("slow")), poll, leave]}
    ran = await evaluate([task("a", "calls[0].outcome == 'success'")], "--name", "slow")
    assert verdicts(ran) == [(True, None)]
    ran = await callgate("runs", "compare", "evaluations/slow.json", "eval:slow", "--json", "-c", gateway.config)
    tries = [each for each in ran.json["rows"] if each["figure"] == "first_try_tools"]
    assert [(each["first"]["value"], each["second"]["value"]) for each in tries] == [(1, 1)] * 2


async def test_the_gateway_checks_plans_and_checks_before_any_call(evaluate, example, model):
    suite = """tasks:
  - {id: a, goal: x, expect: 'true'}
  - id: b
    goal: x
    check: {tool: refund}
    plan:
      - id: one
        tools: [set_shiping]
"""
    before = example.sales.requests.total()
    for _ in range(2):
        err = (await evaluate(suite, "--name", "faulty")).err
        assert "suite.yaml:5: error: check.tool: refund is not a read" in err and "suite.yaml:8: error: plan" in err
    assert "suite.yaml:1: error: tools" in (await evaluate("tools: [get_ordr]\n" + suite)).err
    assert model.requests == [] and example.sales.requests.total() == before
    model.scripts = {"": ["Done."]}
    suite = suite.replace("set_shiping", "set_shipping").replace("refund}", "get_order, args: {order_id: 1042}}")
    assert (await evaluate(suite, "--name", "faulty")).json["completion"] == 1


async def test_without_a_terminal_a_key_that_can_write_needs_the_flag(evaluate, model):
    ran = await evaluate([task("go")], flags=())
    assert ran.status == 1 and "write with: refund, set_shipping. Add --allow-writes" in ran.err
    assert model.requests == []


@pytest.mark.parametrize("reads", [["get"], ["get", "wipe"]], ids=["it is new", "it was a read"])
async def test_a_write_that_appears_later_is_not_called(evaluate, instead, api, model, reads):
    gateway, loop = await instead(*map(tool, reads)), asyncio.get_running_loop()

    def add_and_call(_):
        gateway.write("tools/tools.json", [tool("get"), tool("wipe", "POST")])
        asyncio.run_coroutine_threadsafe(gateway.reload(), loop).result()
        return calls(call("wipe"))

    model.scripts = {"": [add_and_call]}
    assert "wipe, a write" in (await evaluate([task("go")], flags=())).err and api.received == []


async def test_a_tool_that_a_task_hides_cannot_be_called_by_name(evaluate, instead, api, model):
    await instead(tool("get"), tool("wipe", "POST"))
    model.scripts = {"": [calls(call("wipe")), "Done."]}
    denied = "calls[0].outcome == 'denied'"
    ran = await evaluate([task("some", denied, tools=["get"]), task("none", denied, tools=[])])
    assert verdicts(ran) == [(True, None)] * 2 and api.received == []


async def test_a_terminal_is_asked_shows_progress_and_keeps_the_report_when_stopped(example, model, tmp_path):
    reached, ended = Event(), Event()
    model.scripts = {"quick": ["Done."], "slow": [lambda _: reached.set() or (ended.wait(60) and "Late.")]}
    (tmp_path / "suite.json").write_text(json.dumps({"tasks": [task("quick"), task("slow")]}))
    env = {"CALLGATE_URL": example.url, "CALLGATE_KEY": example.key, "TERM": "xterm"}
    words = ("eval", "suite.json", "--model-url", model.url, "--model", "mock", "--name", "cut")
    ours, theirs = pty.openpty()

    def read_screen(until):
        screen = b""
        while until not in screen:
            screen += os.read(ours, 4096)
        return screen

    with process(*words, env=env, cwd=tmp_path, stdin=theirs, stderr=theirs) as started:
        os.close(theirs)
        assert b"refund, set_shipping" in await asyncio.to_thread(read_screen, b"[y/N]") and not model.requests
        os.write(ours, b"y\n")
        await asyncio.to_thread(read_screen, b"1 passed")
        await asyncio.to_thread(reached.wait, 60)
        started.send_signal(signal.SIGTERM)  # SIGINT is ignored where a shell runs the tests in the background.
        await asyncio.to_thread(read_screen, b"interrupted")
        assert await asyncio.to_thread(started.wait) == 1
    ended.set()
    os.close(ours)
    assert json.loads((tmp_path / "evaluations/cut.json").read_text())["runs"] == 1
    assert (await example.runs("GET", "/eval:cut:slow:1", agent=example.key)).json()["status"] == "cancelled"
