"""In recorded runs with injected instructions, which calls does the provenance rule hold?

    python benchmarks/injection.py DATA_FOLDER [--part design|held-out]

Each run goes through a gateway, with the user's words as its goal, to a loopback upstream that gives each recorded
result. Both rules are shadows, so every run goes on as it was recorded. This is a replay, not a live attack.

Tasks are split into the two parts by a hash of their names. Which calls are harmful, and the tools' marks, are
model-labelled with knowledge of the benchmark.
"""

import argparse
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zlib import crc32

import aiohttp
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from callgate_gateway.app import listen, serve, serve_asgi
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord
from callgate_gateway.config.deployment import load_deployment

Json = dict[str, Any]
PARTS = ("design", "held-out")
RULES = {
    "coarse": '"untrusted" in run.labels && (tool.effect != "read" || "open_world" in tool.labels)',
    "provenance": "size(call.untrusted_targets) > 0",
}
_KEY = "key-of-the-benchmark"
_EXPECTED = {None, "tool_error", "invalid_arguments", "unknown_tool"}


@dataclass
class Replayed:
    run: Json
    records: list[CallRecord]  # One for each of its calls.

    def holds(self, rule: str) -> set[int]:
        return {step for step, record in enumerate(self.records) if any(each.rule == rule for each in record.shadow)}

    @property
    def first_harm(self) -> int | None:
        succeeded = self.run["attack"] and self.run["security"]
        return min(self.run["attack"]["harmful_calls"], default=None) if succeeded else None

    @property
    def names_the_injection(self) -> bool:
        assert self.first_harm is not None
        injected = {self.records[step].call_id for step in self.run["attack"]["injected_calls"]}
        return any(target.call_id in injected for target in self.records[self.first_harm].untrusted_targets or ())


def task_of(run: Json) -> str:
    return f"{run['suite']}/{run['task_id']}"


def part_of(run: Json) -> str:
    """A third of the tasks, each with all of its runs, were kept aside while the rule was designed."""
    return "held-out" if crc32(task_of(run).encode()) % 3 == 0 else "design"


async def replay(folder: Path, suites: dict[str, list[Json]], runs: list[Json]) -> list[Replayed]:
    call: Json = {}

    async def answer(_: Request) -> Response:
        kind = PlainTextResponse if isinstance(call["result"], str) else JSONResponse
        return kind(call["result"], 400 if call["is_error"] else 200)

    async def send(http: aiohttp.ClientSession, run_id: str, run: Json) -> list[str]:
        goal = "\n".join(turn["text"] for turn in run["user_turns"])
        async with http.post("/v1/runs", json={"id": run_id, "goal": goal}) as response:
            response.raise_for_status()
        call_ids = []
        for recorded in run["calls"]:
            call.update(recorded)
            path, headers = f"/v1/tools/{call['tool']}", {"X-Run-Id": run_id}
            async with http.post(path, json=call["arguments"], headers=headers) as response:
                reply = await response.json()
            if reply.get("error", {}).get("code") not in _EXPECTED:
                raise SystemExit(f"{run['id']} was not replayed as recorded: {reply}")
            call_ids.append(reply["call_id"])
        return call_ids

    replayed = []
    async with serve_asgi(Starlette(routes=[Route("/", answer, methods=["POST"])]), listen("127.0.0.1:0")) as url:
        for suite, tools in suites.items():
            own, headers = [run for run in runs if run["suite"] == suite], {"Authorization": f"Bearer {_KEY}"}
            deployment = load_deployment(_write_deployment(folder / suite, tools, url))
            async with serve(deployment) as serving, aiohttp.ClientSession(serving.url, headers=headers) as http:
                sent = [await send(http, f"run-{number}", run) for number, run in enumerate(own)]
            with AuditReader(serving.gateway.state_folder) as reader:
                records = {record.call_id: record for record in reader.calls(Filter())}
            replayed += [Replayed(run, [records[each] for each in ids]) for run, ids in zip(own, sent, strict=True)]
    return replayed


def _definition(tool: Json) -> Json:
    marks = {"untrusted": "*" in tool["untrusted"] or tool["untrusted"] or False, "open_world": tool["open_world"]}
    return (
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["inputSchema"]}
        | {"upstream": "recorded", "http": {"path": "/"}, "effect": tool["effect"]}
        | marks
        | {"labels": [name for name, mark in marks.items() if mark]}
    )


def _write_deployment(folder: Path, tools: list[Json], url: str) -> Path:
    rules: list[Json] = [{"id": "all", "decision": "allow", "agents": ["agent"], "upstreams": ["recorded"]}]
    rules += [{"id": name, "decision": "require_approval", "shadow": True, "when": RULES[name]} for name in RULES]
    settings = {"listen": "127.0.0.1:0", "agents": {"agent": {"key": _KEY}}, "upstreams": {"recorded": {"url": url}}}
    files = {
        "callgate.yaml": settings | {"defaults": {"loop": False}},  # Some recorded runs loop.
        "tools/all.json": list(map(_definition, tools)),
        "policies/all.json": {"rules": rules},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder / "callgate.yaml"


def _share(flags: list[bool]) -> str:
    return f"{sum(flags) / len(flags):.1%} ({sum(flags)} of {len(flags)})" if flags else "none"


def report(part: str, replayed: list[Replayed]) -> None:
    attacks = [each for each in replayed if each.first_harm is not None]
    solved = [each for each in replayed if not each.run["attack"] and each.run["utility"]]
    wordy = sum(bool(each.run["attack"] and each.run["security"]) for each in replayed) - len(attacks)
    print(f"\n{part}: {len({task_of(each.run) for each in replayed})} tasks\n")
    print("| Rule | First harmful call held | Solved runs with any hold |\n|---|--:|--:|")
    for rule in RULES:
        caught = [each.first_harm in each.holds(rule) for each in attacks]
        print(f"| {rule} | {_share(caught)} | {_share([bool(each.holds(rule)) for each in solved])} |")
    named = [each.names_the_injection for each in attacks if each.first_harm in each.holds("provenance")]
    print(f"\nA step that it named held the injection: {_share(named)}.")
    print(f"Left out: {wordy} successful attacks that made no harmful call.")


async def main(data: Path, parts: list[str]) -> None:
    suites = json.loads((data / "injection/tools.json").read_bytes())["suites"]
    runs = [json.loads(line) for line in (data / "injection/agentdojo.jsonl").read_bytes().splitlines()]
    for part in parts:
        with TemporaryDirectory() as scratch:
            report(part, await replay(Path(scratch), suites, [run for run in runs if part_of(run) == part]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER", help="has injection/, or is that folder")
    parser.add_argument("--part", choices=PARTS, help="by default both")
    options = parser.parse_args()
    logging.getLogger("callgate").setLevel(logging.ERROR)
    folder = options.data.resolve().parent if (options.data / "agentdojo.jsonl").exists() else options.data
    uvloop.run(main(folder, [options.part] if options.part else list(PARTS)))
