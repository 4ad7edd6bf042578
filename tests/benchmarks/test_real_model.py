import json
from zipfile import ZipFile

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.long_runs.tasks import Fault
from benchmarks.real_model import choice, errors, faults
from benchmarks.real_model.bfcl import read_cases
from benchmarks.real_model.model import Model

CITY = {"type": "string", "description": "Where to look."}
WEATHER = {"name": "sky.get", "description": "", "parameters": {"type": "dict", "properties": {"city": CITY}}}


def scripted(request):
    """Gives up at a fault, and corrects a call only when it is told what the argument is for."""
    last, names = request["messages"][-1], [tool["function"]["name"] for tool in request["tools"]]
    if names == ["sky_get"]:
        return [("sky_get", {"city": "Oslo"})] if last["role"] == "user" or "Where to look" in last["content"] else []
    if "refund_order" in names:
        return [("refund_order", {"order_id": int(last["content"][-2])})] if last["role"] == "user" else []
    return [(names[0], {})] if "When not to use" in request["tools"][0]["function"]["description"] else []


def wheel(folder):
    tool = WEATHER | {"parameters": WEATHER["parameters"] | {"required": ["city"]}}
    question = {"id": "1", "question": [[{"role": "user", "content": "Rain in Oslo?"}]], "function": [tool]}
    with ZipFile(folder / "bfcl.whl", "w") as archive:
        archive.writestr("bfcl_eval/data/BFCL_v4_few.json", json.dumps(question))
        answer = {"ground_truth": [{"sky.get": {"city": ["oslo"]}}]}
        archive.writestr("bfcl_eval/data/possible_answer/BFCL_v4_few.json", json.dumps(answer))
    return folder / "bfcl.whl"


async def test_each_experiment_scores_a_mock_model_and_no_completion_is_asked_for_twice(tmp_path):
    asked = []

    async def complete(request):
        asked.append(await request.text())
        calls = [json.dumps({"name": name, "arguments": given}) for name, given in scripted(await request.json())]
        text = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
        return web.json_response({"choices": [{"message": {"content": text}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    met = enumerate([Fault.THROTTLED, Fault.ANSWER_LOST])
    tasks = [faults.Task(order, ["refund_order"], "refund_order", fault) for order, fault in met]
    async with TestServer(app) as server, aiohttp.ClientSession() as http:
        model = Model(http, str(server.make_url("/v1")), "mock", tmp_path)
        by_arm = await faults.measure(model, tasks)
        recovered = await errors.measure(model, read_cases(wheel(tmp_path), "few"))
        chosen = await choice.measure(model, choice.PAIRS[:1])

    assert counts(by_arm) == {"Direct": [1, 0], "Blind retries": [1, 1], "Callgate": [2, 0], "No faults": [2, 0]}
    assert counts(recovered) == {"Added": [0, 1, 0], "Added: missing": [0, 1, 0]}
    assert counts(chosen) == {"Wrong tool": [0, 4], "Right tool": [0, 4], "No call": [8, 0]}
    assert len(asked) == len(set(asked))


def counts(table):
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("|")][2:]
    return {title: [int(cell.split()[0]) for cell in cells if " of " in cell] for title, *cells in rows}
