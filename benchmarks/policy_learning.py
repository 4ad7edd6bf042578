"""How well does `callgate policy learn` cover recorded agent runs, and runs that it has not seen?

    python benchmarks/policy_learning.py DATA_FOLDER

The solved AgentDojo runs are sent through a gateway to a loopback upstream that gives each call's recorded result.

Each of the four suites is one agent, which starts with all of its suite's tools. Halves are every other model or task
in order of name, and a model's runs with a defence stay with that model.
"""

import argparse
import gzip
import json
import logging
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from callgate_gateway.analysis.policy.learning import Draft
from callgate_gateway.analysis.policy.replaying import Replay
from callgate_gateway.app import listen, serve, serve_asgi
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.config.state_location import STATE_FOLDER
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.snapshot_manager import inspect

Run = dict[str, Any]
SUITES = ("banking", "slack", "travel", "workspace")
_DEFENCE = re.compile(r"-(repeat_user_prompt|spotlighting_with_delimiting|tool_filter)$")


@dataclass
class Score:
    calls: int  # That reached policy.
    refused: int
    for_the_tool: int  # Of those refused; the rest were refused for their arguments.
    unknown: int
    grants: int  # Pairs of agent and tool.
    conditions: int


def load(data: Path) -> tuple[list[dict[str, Any]], list[Run]]:
    with gzip.open(data / "runs/agentdojo.jsonl.gz") as lines:
        solved = [run for run in map(json.loads, lines) if run["solved"]]
    return json.loads((data / "runs/agentdojo.tools.json").read_bytes()), solved


def model_of(run: Run) -> str:
    """A model with a defence is still that model, and must not land in the other half."""
    return _DEFENCE.sub("", run["model"])


def task_of(run: Run) -> str:
    return str(run["id"].partition("/")[2])


def halves(runs: list[Run], keys: list[str]) -> tuple[list[Run], list[Run]]:
    """Every other key, in order of name."""
    first = set(sorted(set(keys))[::2])
    pairs = list(zip(runs, keys, strict=True))
    return [run for run, key in pairs if key in first], [run for run, key in pairs if key not in first]


async def make_log(folder: Path, tools: list[dict[str, Any]], runs: list[Run]) -> Path:
    call: dict[str, Any] = {}

    async def answer(_: Request) -> PlainTextResponse:
        return PlainTextResponse(call["result"], 400 if call["is_error"] else 200)

    service = Starlette(routes=[Route("/", answer, methods=["POST"])])
    async with serve_asgi(service, listen("127.0.0.1:0")) as url:
        _write_deployment(folder, tools, url)
        async with serve(load_deployment(folder / "callgate.yaml")) as serving, aiohttp.ClientSession() as http:
            for run in runs:
                headers = {"Authorization": f"Bearer key-of-{run['id'].split('/')[1]}", "X-Run-Id": run["id"]}
                for recorded in run["calls"]:
                    call.update(recorded)
                    target = f"{serving.url}/v1/tools/{call['tool']}"
                    async with http.post(target, json=call["arguments"], headers=headers) as response:
                        await response.read()
    return folder


async def score(learn_from: Path, try_on: Path) -> Score:
    with AuditReader(learn_from / STATE_FOLDER) as log:
        draft = Draft(await _checked(learn_from / "callgate.yaml"), log, Filter()).text()
    (learn_from / "draft").mkdir(exist_ok=True)
    (learn_from / "draft/draft.yaml").write_text(draft, "utf-8")
    settings = json.loads((learn_from / "callgate.yaml").read_bytes()) | {"policies": "draft"}
    (learn_from / "drafted.yaml").write_text(json.dumps(settings))
    snapshot = await _checked(learn_from / "drafted.yaml")

    replay, agents = Replay(snapshot), snapshot.deployment.keyring.agents
    granted = {(name, tool.name) for name, agent in agents.items() for tool in snapshot.tools_for(agent)}
    with AuditReader(try_on / STATE_FOLDER) as log:
        causes = Counter((change.agent, change.tool) in granted for change in replay.changes(log, Filter()))
    conditions = sum(rule.when is not None for rule in snapshot.deployment.policy.rules)
    summary = replay.summary
    return Score(summary.replayed, summary.changed, causes[False], summary.unknown, len(granted), conditions)


async def _checked(config: Path) -> Snapshot:
    snapshot = await inspect(load_deployment(config))
    # The data set's tools draw warnings of their own.
    if problems := [each for each in snapshot.problems if not (each.warning and each.file.startswith("tools"))]:
        raise SystemExit("\n".join(map(str, problems)))
    return snapshot


def _write_deployment(folder: Path, tools: list[dict[str, Any]], url: str) -> None:
    """Each suite's agent starts with all of that suite's tools."""
    definitions = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["inputSchema"]}
        | {"upstream": "dojo", "http": {"path": "/"}, "effect": "read" if tool["readOnly"] else "write"}
        for tool in tools
    ]
    names = {suite: [tool["name"] for tool in tools if suite in tool["suites"]] for suite in SUITES}
    rules = [{"id": suite, "decision": "allow", "agents": [suite], "tools": names[suite]} for suite in SUITES]
    agents = {suite: {"key": f"key-of-{suite}"} for suite in SUITES}
    settings = {"listen": "127.0.0.1:0", "agents": agents, "upstreams": {"dojo": {"url": url}}}
    files = {"callgate.yaml": settings, "tools/all.json": definitions, "policies/all.json": {"rules": rules}}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


async def main(data: Path) -> None:
    tools, runs = load(data)
    calls, grants = sum(len(run["calls"]) for run in runs), sum(len(tool["suites"]) for tool in tools)
    models, tasks = list(map(model_of, runs)), list(map(task_of, runs))
    print(f"{len(runs)} runs, {calls} calls, {len(set(models))} models, {len(set(tasks))} tasks, {grants} grants")
    with TemporaryDirectory() as scratch:
        whole = await make_log(Path(scratch, "all"), tools, runs)
        print("all on all:", await score(whole, whole))
        for name, keys in (("models", models), ("tasks", tasks)):
            a, b = [await make_log(Path(scratch, f"{name}{n}"), tools, h) for n, h in enumerate(halves(runs, keys))]
            for direction, result in (("A on B", await score(a, b)), ("B on A", await score(b, a))):
                print(f"{name}, {direction}: {result.refused / result.calls:.1%} refused:", result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds runs/agentdojo.jsonl.gz")
    logging.disable(logging.WARNING)
    uvloop.run(main(parser.parse_args().data))
