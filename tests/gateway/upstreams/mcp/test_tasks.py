"""A server's task is followed inside one attempt, and no mishap makes the tool seem not to have run."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from starlette.responses import JSONResponse, Response

from callgate_gateway.upstreams.delivery import Attempt, Fault
from callgate_gateway.upstreams.mcp.tasks import EXTENSION, RELATED_TASK
from tests.support.mcp_client import http, running, text_of
from tests.support.mcp_server import http_server
from tests.support.waiting import until

both_designs = pytest.mark.parametrize("legacy", [False, True], ids=["extension", "2025-11-25"])
DONE = {"content": [{"type": "text", "text": "Done."}]}
QUESTION = {"method": "elicitation/create", "params": {"message": "Which?"}}


def task(status, **more):
    return {"result": {"taskId": "t1", "status": status, "pollIntervalMs": 1, "pollInterval": 1, **more}}


def error(code, message="No."):
    return {"error": {"code": code, "message": message}}


@asynccontextmanager
async def scripted(legacy, **script):
    """Each method, such as `get`, gives its answers in turn, and then repeats the last."""
    created = task("working")["result"]
    tool = {"name": "slow", "inputSchema": {"type": "object"}, "execution": {"taskSupport": "required"}}
    offers = {"tools": {}, "extensions": {EXTENSION: {}}}
    answers = {
        "server/discover": [{"result": {"supportedVersions": ["2026-07-28"], "capabilities": offers}}],
        "tools/list": [{"result": {"tools": [tool]}}],
        "tools/call": [{"result": {"task": created} if legacy else {"resultType": "task", **created}}],
        "tasks/update": [{"result": {}}],
        "tasks/cancel": [{"result": {}}],
    } | {f"tasks/{name}": list(each) for name, each in script.items()}

    def respond(message):
        if not (left := answers.get(message.get("method"))):
            return None
        answer = left.pop(0) if len(left) > 1 else left[0]
        if isinstance(answer, int):
            return Response(status_code=answer)
        return JSONResponse({"jsonrpc": "2.0", "id": message["id"], **answer})

    async with http_server(legacy) as server:
        server.intercept = respond
        async with running(http(server.url)) as upstream:
            yield upstream, lambda method: [each for each in server.requests if each[1].get("method") == method]


@both_designs
async def test_a_task_outlasts_an_outage_and_is_made_once(legacy):
    ending = {"result": DONE | {"_meta": {RELATED_TASK: {"taskId": "t1"}}}}
    script = {"result": [503, 429, ending]} if legacy else {"get": [503, 429, task("completed", result=DONE)]}
    async with scripted(legacy, **script) as (upstream, received):
        delivery = await upstream.send("slow", Attempt({}))
    assert (delivery.fault, delivery.reply.result) == (None, DONE)
    [(_, call)] = received("tools/call")
    assert not received("tasks/cancel")
    if legacy:
        assert call["params"]["task"] == {}
    else:
        assert EXTENSION in call["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"]["extensions"]
        assert {headers["mcp-name"] for headers, _ in received("tasks/get")} == {"t1"}


@both_designs
@pytest.mark.parametrize("answer", [401, 404, error(-32602), error(-32020), error(-32042), {"result": {"status": 1}}])
async def test_a_task_that_cannot_be_followed_is_in_doubt_and_never_made_again(legacy, answer):
    async with scripted(legacy, get=[answer], result=[error(-32602)]) as (upstream, received):
        delivery = await upstream.send("slow", attempt := Attempt({}))
    assert delivery.fault in (Fault.DROPPED, Fault.GARBLED) and attempt.sent
    assert len(received("tools/call")) == 1


@both_designs
@pytest.mark.parametrize(
    ("status", "code", "fault"),
    [("failed", 7, Fault.TOOL_ERROR), ("failed", -32042, Fault.GARBLED), ("cancelled", 7, Fault.GARBLED)],
)
async def test_how_a_task_ended_decides_whether_it_is_in_doubt(legacy, status, code, fault):
    async with scripted(legacy, get=[task(status, **error(code))], result=[error(code)]) as (upstream, received):
        delivery = await upstream.send("slow", Attempt({}))
    assert (delivery.fault, delivery.rejected, received("tasks/cancel")) == (fault, False, [])


@both_designs
async def test_status_is_progress_and_an_attempt_that_ends_cancels_its_task(legacy):
    heard = []

    async def on_progress(*report):
        heard.append(report)

    states = [task("working", statusMessage=words) for words in ("Reading", "Reading", "Writing")]
    async with scripted(legacy, get=states, result=[503]) as (upstream, received):
        sending = asyncio.create_task(upstream.send("slow", attempt := Attempt({}, on_progress=on_progress)))
        await until(lambda: len(heard) == 2)
        sending.cancel()
        await until(lambda: received("tasks/cancel"))
    assert heard == [(1, None, "Reading"), (2, None, "Writing")] and attempt.sent


async def test_a_question_is_asked_once_though_the_task_shows_it_longer():
    asked = []

    async def ask(method, params):
        asked.append({"method": method, "params": params})
        return {"result": {"action": "accept"}}

    waiting = task("input_required", inputRequests={"q": QUESTION})
    async with scripted(False, get=[waiting, waiting, task("completed", result=DONE)]) as (upstream, received):
        assert text_of(await upstream.send("slow", Attempt({}, ask=ask))) == "Done."
    [(_, update)] = received("tasks/update")
    assert (asked, update["params"]["inputResponses"]) == ([QUESTION], {"q": {"action": "accept"}})


async def test_a_question_that_nobody_can_answer_cancels_the_task():
    async with scripted(False, get=[task("input_required", inputRequests={"q": QUESTION})]) as (upstream, received):
        assert (await upstream.send("slow", Attempt({}))).fault is Fault.TOOL_ERROR
        await until(lambda: received("tasks/cancel"))
