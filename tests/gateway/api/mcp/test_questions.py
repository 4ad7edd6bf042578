"""A legacy server's questions in the middle of a call, to clients of both generations."""

import asyncio
import json
import sys

import mcp_types as types
import pytest
from mcp.shared.exceptions import MCPError

from callgate_gateway.api.mcp import held_calls
from callgate_gateway.pipeline import asking
from tests.support import asking_server
from tests.support.gateway import ALLOW_ALL
from tests.support.mcp_wire import events, legacy, modern, open_session, own_client
from tests.support.waiting import until

SECRET = "tok-8f2c1d9e7b6a5c4d3e2f"
FORMS = {"elicitation": {}}
NAME_SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}
FORM = {"method": "elicitation/create", "params": {"message": "Your name?", "requestedSchema": NAME_SCHEMA}}
LINK_PARAMS = {"mode": "url", "message": "Sign in.", "url": "https://example.com/a", "elicitationId": "e1"}
LINK = {"method": "elicitation/create", "params": LINK_PARAMS}
HELLO = {"type": "text", "text": "Hello"}
SAMPLE = {
    "method": "sampling/createMessage",
    "params": {"messages": [{"role": "user", "content": HELLO}], "maxTokens": 9},
}
DONE = {"method": "notifications/elicitation/complete", "params": {"elicitationId": "e1"}}
ROOTS = {"method": "roots/list"}
ANSWER = {"action": "accept", "content": {"name": "Ada"}}
ONE_FORM = {"rounds": [[FORM]]}
both_versions = pytest.mark.parametrize("mode", ["auto", "legacy"])


class Asker:
    def __init__(self, journal):
        self.journal = journal
        self.command = [sys.executable, "-S", asking_server.__file__]

    def heard(self):
        return [json.loads(line) for line in self.journal.read_text().splitlines(keepends=True) if line.endswith("\n")]

    def calls(self):
        return sum(message.get("method") == "tools/call" for message in self.heard())

    def errors(self):
        return [message["error"] for message in self.heard() if "error" in message]


@pytest.fixture
def asker(tmp_path):
    return Asker(tmp_path / "heard.jsonl")


@pytest.fixture
async def run_out(monkeypatch):
    """Ends at once the live timers that are about this long, and says how many there were."""
    loop, timers = asyncio.get_running_loop(), []
    call_later = loop.call_later

    def noting(seconds, callback, *arguments, **options):
        timers.append((seconds, handle := call_later(seconds, callback, *arguments, **options), callback, arguments))
        return handle

    def run_out(seconds):
        live = [each for each in timers if round(each[0]) == seconds and not each[1].cancelled()]
        for _, handle, callback, arguments in live:
            handle.cancel()
            callback(*arguments)
        return len(live)

    monkeypatch.setattr(loop, "call_later", noting)
    return run_out


@pytest.fixture
def before_asker(start, asker):
    async def before_asker(*tools, **files):
        upstream = {
            "mcp": {"command": asker.command, "env": {"API_TOKEN": SECRET, "JOURNAL": str(asker.journal)}},
            "prefix": "",
            "roots": True,
        }
        gateway = await start(*tools, upstreams={"fx": upstream}, **files)
        await gateway.until_listed("ask")
        return gateway

    return before_asker


async def ask(gateway, arguments=ONE_FORM, *, after=None, capabilities=FORMS, **more):
    """A modern request. `after` is the result whose questions it answers."""
    if after:
        answers = dict.fromkeys(after["inputRequests"], ANSWER)
        more = {"requestState": after["requestState"], "inputResponses": answers, **more}
    request = modern("tools/call", capabilities, name="ask", arguments=arguments, **more)
    request["headers"]["x-run-id"] = "task"
    answer = (await gateway.http.post("/mcp", **request)).json()
    return answer.get("result", answer)


def legacy_ask(session, arguments=ONE_FORM):
    return legacy(session, id=1, method="tools/call", params={"name": "ask", "arguments": arguments})


async def halt(gateway):
    (await gateway.admin("POST", "/halts", {"scope": "agent", "name": "alice", "reason": "test"})).raise_for_status()


def responses(result):
    return result["structuredContent"]["responses"]


async def give_name(context, params):
    return types.ElicitResult(**ANSWER)


async def accept(context, params):
    return types.ElicitResult(action="accept")


@both_versions
async def test_every_kind_is_answered_within_one_call_that_counts_once(before_asker, asker, mode):
    async def sample(context, params):
        return types.CreateMessageResult(role="assistant", content=params.messages[0].content, model="echo")

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///work")])

    async def on_progress(progress, *_):
        heard.append(progress)

    heard, limits = [], [{"id": "once", "tools": ["ask"], "per": "agent", "calls": 1, "window": "1d"}]
    gateway = await before_asker({"name": "ask", "effect": "irreversible"}, policy={"limits": limits})
    callbacks = {"elicitation_callback": give_name, "sampling_callback": sample, "list_roots_callback": roots}
    async with gateway.mcp(mode=mode, **callbacks) as client:
        result = await client.call_tool("ask", {"rounds": [[FORM, SAMPLE], [ROOTS]]}, progress_callback=on_progress)
        await until(lambda: 1 in heard)
    form, sampled, listed = (each["result"] for each in result.structured_content["responses"])
    assert (form["content"], sampled["content"], listed["roots"]) == ({"name": "Ada"}, HELLO, [{"uri": "file:///work"}])
    (record,) = gateway.audit()
    assert (record["outcome"], asker.calls()) == ("success", 1)
    assert record["tries"][0]["asked"] == ["elicitation.form", "sampling", "roots"]


@both_versions
async def test_a_prompt_may_ask_too(before_asker, mode):
    gateway = await before_asker(rules=[{**ALLOW_ALL, "tools": ["*"], "prompts": ["*"]}])
    async with gateway.mcp(mode=mode, elicitation_callback=give_name) as client:
        assert (await client.get_prompt("greet")).messages[0].content.text == "Hello, Ada"
    assert [record["outcome"] for record in gateway.audit()] == ["success"]


async def test_a_question_loses_the_gateways_secrets_and_what_the_revision_lacks(before_asker):
    link = {**LINK, "params": {**LINK_PARAMS, "message": f"Sign in with {SECRET}."}}
    result = await ask(await before_asker(), {"rounds": [[link]]}, capabilities={"elicitation": {"url": {}}})
    (question,) = result["inputRequests"].values()
    assert SECRET not in json.dumps(result)
    assert question["params"].keys() == {"mode", "message", "url"}


@pytest.mark.parametrize(("declared", "question", "kind"), [({}, SAMPLE, "sampling"), (FORMS, LINK, "elicitation.url")])
async def test_a_caller_that_cannot_answer_is_told_what_is_needed(before_asker, declared, question, kind):
    gateway = await before_asker()
    result = await ask(gateway, {"rounds": [[question]]}, capabilities=declared)
    assert responses(result)[0]["error"]["code"] == -32601
    assert f"needs an MCP client that supports {kind}" in result["content"][-1]["text"]
    assert f"supports {kind}" in json.dumps(await gateway.call("ask", {"rounds": [[question]]}))


async def test_a_question_that_is_not_valid_goes_back_to_the_server(before_asker):
    result = await ask(await before_asker(), {"rounds": [[{"method": "elicitation/create", "params": {"message": 7}}]]})
    assert responses(result)[0]["error"]["code"] == -32602


async def test_a_legacy_clients_refusal_reaches_the_server_as_it_was(before_asker):
    gateway, refusal = await before_asker(), {"code": -1, "message": "User rejected sampling request"}
    session = await open_session(gateway, sampling={})
    async with gateway.http.stream("POST", "/mcp", **legacy_ask(session, {"rounds": [[SAMPLE]]})) as response:
        stream = events(response)
        await gateway.http.post("/mcp", **legacy(session, id=(await anext(stream))["id"], error=refusal))
        result = (await anext(stream))["result"]
    assert responses(result) == [{"error": refusal}]
    assert "refused its sampling/createMessage" in result["content"][-1]["text"]


async def test_a_legacy_client_hears_that_a_link_was_dealt_with(before_asker):
    gateway = await before_asker()
    session = await open_session(gateway, elicitation={"url": {}})
    async with gateway.http.stream(
        "POST", "/mcp", **legacy_ask(session, {"rounds": [[LINK]], "then": [DONE]})
    ) as response:
        stream = events(response)
        question = await anext(stream)
        await gateway.http.post("/mcp", **legacy(session, id=question["id"], result={"action": "accept"}))
        assert (question["params"], await anext(stream)) == (LINK_PARAMS, {"jsonrpc": "2.0", **DONE})


async def test_a_legacy_client_that_leaves_gives_the_server_an_error(before_asker, asker):
    gateway = await before_asker()
    async with gateway.http.stream("POST", "/mcp", **legacy_ask(await open_session(gateway, **FORMS))) as response:
        await anext(events(response))
    await gateway.drain()
    assert "stopped waiting" in asker.errors()[0]["message"]


async def test_only_its_own_agent_resumes_a_call_and_only_once(before_asker, asker):
    gateway = await before_asker()
    asked = await ask(gateway)
    for stranger in ({"agent": "bob"}, {"arguments": {"rounds": []}}):
        error = (await ask(gateway, after=asked, **stranger))["error"]
        assert (error["code"], "not been sent again" in error["message"]) == (-32602, True)
    assert responses(await ask(gateway, after=asked)) == [{"result": ANSWER}]
    assert (await ask(gateway, after=asked))["_meta"]["dev.callgate/error"]["executed"] == "unknown"
    assert asker.calls() == 1


async def test_a_retry_with_no_answer_is_asked_again(before_asker):
    gateway = await before_asker()
    asked = await ask(gateway)
    again = await ask(gateway, after=asked, inputResponses={})
    assert again["inputRequests"] == asked["inputRequests"]
    assert responses(await ask(gateway, after=again)) == [{"result": ANSWER}]


async def test_a_held_call_outlives_its_connection(before_asker):
    gateway = await before_asker()
    request = modern("tools/call", FORMS, name="ask", arguments=ONE_FORM)
    async with own_client(gateway) as http:
        asked = (await http.post("/runs/task/mcp", **request)).json()["result"]
    assert responses(await ask(gateway, after=asked)) == [{"result": ANSWER}]


@pytest.mark.parametrize("ending", ["no answer within", "stopped waiting"])
async def test_a_retry_that_comes_too_late_does_not_run_the_tool_again(before_asker, asker, run_out, ending):
    gateway = await before_asker()
    asked = await ask(gateway)
    if ending == "no answer within":
        run_out(600)
        await gateway.drain()
    else:
        await gateway.restart()
        await gateway.until_listed("ask")
    assert ending in asker.errors()[0]["message"]
    error = (await ask(gateway, after=asked))["_meta"]["dev.callgate/error"]
    assert (error["executed"], "not been sent again" in error["message"], asker.calls()) == ("unknown", True, 1)
    assert [(each["outcome"], each["executed"]) for each in gateway.audit()] == [
        ("interrupted", "yes"),
        ("malformed_request", "no"),
    ]


async def test_an_agent_may_keep_only_so_many_calls_waiting(before_asker, monkeypatch):
    monkeypatch.setattr(held_calls, "MAX_HELD_PER_AGENT", 1)
    gateway = await before_asker()
    first, second = await ask(gateway), await ask(gateway, {**ONE_FORM, "n": 2})
    assert "already waiting" in responses(second)[0]["error"]["message"]
    assert "inputRequests" in await ask(gateway, agent="bob")
    assert responses(await ask(gateway, after=first)) == [{"result": ANSWER}]


async def test_a_call_may_ask_only_so_many_questions(before_asker, monkeypatch):
    monkeypatch.setattr(asking, "MAX_QUESTIONS", 2)
    async with (await before_asker()).mcp(elicitation_callback=give_name) as client:
        result = await client.call_tool("ask", {"rounds": [[FORM]] * 3})
    assert [next(iter(each)) for each in result.structured_content["responses"]] == ["result", "result", "error"]


async def test_an_answer_does_not_reach_a_tool_that_was_halted_meanwhile(before_asker):
    gateway = await before_asker()
    asked = await ask(gateway)
    await halt(gateway)
    assert "halted" in responses(await ask(gateway, after=asked))[0]["error"]["message"]


@pytest.mark.parametrize("ending", ["interrupted", "halted"])
async def test_a_call_that_waited_for_roots_is_not_sent_once_it_is_unwanted(before_asker, asker, run_out, ending):
    gateway, declared = await before_asker(), {"roots": {}}
    await ask(gateway, {"rounds": [[ROOTS]]})  # From now on the server is known to want them.
    asked = await ask(gateway, {}, capabilities=declared)
    if ending == "halted":
        await halt(gateway)
        await ask(gateway, {}, after=asked, inputResponses={key: {"roots": []} for key in asked["inputRequests"]})
    else:
        run_out(600)
    await gateway.drain()
    record = gateway.audit()[-1]
    assert (record["outcome"], record["executed"], asker.calls()) == (ending, "no", 1)


async def test_the_timeout_stands_still_while_a_question_waits(before_asker, run_out):
    gateway = await before_asker({"name": "ask", "timeout": 77})
    asked = await ask(gateway)
    assert run_out(77) == 0
    assert responses(await ask(gateway, after=asked)) == [{"result": ANSWER}]


async def test_the_timeout_runs_again_once_the_last_question_is_answered():
    expired = asyncio.Event()
    countdown = asking.Countdown(0.001, expired.set)
    with countdown:
        with countdown:
            pass
        await asyncio.sleep(0.005)  # Timers fire in order, so one that was still set would have gone first.
        assert not expired.is_set()
    await expired.wait()


@pytest.mark.parametrize("action", ["accept", "decline"])
async def test_a_modern_client_is_asked_to_open_a_sign_in_link(before_asker, asker, tmp_path, action):
    async def open_link(context, params):
        assert params.url == "https://example.com/sign-in"
        (tmp_path / "token").touch()
        return types.ElicitResult(action=action)

    async with (await before_asker()).mcp(elicitation_callback=open_link) as client:
        result = await client.call_tool("sign_in", {"signed_in": str(tmp_path / "token")})
    if action == "accept":
        assert (result.structured_content, asker.calls()) == ({"signed_in": True}, 2)
    else:
        assert (result.meta["dev.callgate/error"]["executed"], asker.calls()) == ("no", 1)


async def test_a_sign_in_link_reaches_every_other_client_too(before_asker, asker, tmp_path):
    gateway, arguments = await before_asker(), {"signed_in": str(tmp_path / "token")}
    async with gateway.mcp(mode="legacy", elicitation_callback=accept) as client:
        with pytest.raises(MCPError) as raised:
            await client.call_tool("sign_in", arguments)
    assert (raised.value.code, raised.value.data["elicitations"][0]["elicitationId"]) == (-32042, "e1")
    # One that cannot open links, and one whose user said yes but has yet to sign in.
    for run, options in enumerate(({"mode": "legacy"}, {"elicitation_callback": accept})):
        async with gateway.mcp(headers={"X-Run-Id": f"r{run}"}, **options) as client:
            assert "https://example.com/sign-in" in (await client.call_tool("sign_in", arguments)).content[0].text


async def test_a_legacy_client_hears_on_its_own_stream_that_a_sign_in_is_complete(before_asker, tmp_path):
    gateway = await before_asker()
    session = await open_session(gateway, elicitation={"url": {}})
    call = {"name": "sign_in", "arguments": {"signed_in": str(tmp_path / "token")}}
    async with gateway.http.stream("GET", "/mcp", headers=legacy(session)["headers"]) as response:
        await gateway.http.post("/mcp", **legacy(session, id=1, method="tools/call", params=call))
        await gateway.call("ask", {"then": [DONE]})  # Another caller, who is not the one to hear of it.
        async for event in events(response):
            if event["method"] == DONE["method"]:
                break
    assert event == {"jsonrpc": "2.0", **DONE}


async def test_a_large_result_reaches_the_python_client_after_progress(before_asker, asker):
    async def long_name(context, params):
        return types.ElicitResult(action="accept", content={"name": "x" * 600_000})  # The result has it twice.

    async def on_progress(progress, *_):
        heard.append(progress)

    heard, gateway = [], await before_asker()
    async with gateway.mcp(elicitation_callback=long_name) as client:
        result = await client.call_tool("ask", ONE_FORM, progress_callback=on_progress)
    assert len(result.structured_content["responses"][0]["result"]["content"]["name"]) == 600_000
    assert (heard, asker.calls(), len(gateway.audit())) == ([0], 1, 1)


async def test_a_held_calls_result_stays_in_the_run_that_has_its_labels(before_asker):
    gateway = await before_asker()
    asked = await ask(gateway)
    answers = {"requestState": asked["requestState"], "inputResponses": dict.fromkeys(asked["inputRequests"], ANSWER)}
    request = modern("tools/call", FORMS, name="ask", arguments=ONE_FORM, **answers)
    request["headers"]["x-run-id"] = "another"

    refusal = (await gateway.http.post("/mcp", **request)).json()["error"]

    assert "not issued for this agent, run" in refusal["message"]
    assert responses(await ask(gateway, after=asked)) == [{"result": ANSWER}]
