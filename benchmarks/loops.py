"""Which recorded agent runs does loop detection stop, and which do simpler rules stop?

    python benchmarks/loops.py DATA_FOLDER

Each run is sent through a gateway with default settings to a loopback upstream that gives each call's recorded result.
A run is stopped at its first `loop_detected`: what the agent would have done next is not on record.

The labels are computed. A stuck run is unsolved, and has one call with its result five times or more. A healthy run is
solved, and has none four times in a row. The sketch has a random key, so the counts for variants may differ a little
between replays. The records have no times, no clear case of polling, and results cut to 2,000 characters.
"""

import argparse
import gzip
import json
import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zlib import crc32

import aiohttp
import uvloop
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from callgate_gateway.app import listen, serve, serve_asgi
from callgate_gateway.config.deployment import load_deployment

Run = dict[str, Any]
Pair = tuple[str, str]  # A call and its result.
Rule = Callable[[list[Pair]], bool]  # Given a run so far, whether the rule fires at its last call.
SOURCES = ("agentdojo", "intercode-bash", "mini-swe-agent", "tau-bench")
GROUPS = ("stuck", "healthy", "other solved", "other unsolved")
_SHELL = {"name": "bash", "description": "Runs a command.", "inputSchema": {"type": "object"}, "readOnly": False}
_KEY = "key-of-the-benchmark"
_EXPECTED = {None, "tool_error", "invalid_arguments", "unknown_tool", "loop_detected"}


def _ends_in_cycle(items: list[Any], length: int, turns: int) -> bool:
    return len(items) >= length * turns and items[-length * turns :] == items[-length:] * turns


def _calls(pairs: list[Pair]) -> list[str]:
    return [call for call, _ in pairs]


def _nothing_new(pairs: list[Pair]) -> bool:
    *past, (call, _) = pairs
    latest = next((pair for pair in reversed(past) if pair[0] == call), None)
    if latest is None or past.count(latest) < 3:
        return False
    return past[max(map(past.index, set(past))) :].count(latest) >= 3 or past.count(latest) >= 5


SIMPLER_RULES: dict[str, Rule] = {
    "Fourth call with the same arguments": lambda pairs: _calls(pairs).count(pairs[-1][0]) >= 4,
    "Three identical calls and results, anywhere": lambda pairs: pairs.count(pairs[-1]) >= 3,
    "Three calls in a row with the same arguments": lambda pairs: _ends_in_cycle(_calls(pairs), 1, 3),
    "Four identical calls and results in a row, or A-B three times": lambda pairs: (
        _ends_in_cycle(pairs, 1, 4) or _ends_in_cycle(pairs, 2, 3)
    ),
    "A cycle of up to five calls, five times": lambda pairs: any(_ends_in_cycle(pairs, n, 5) for n in range(1, 6)),
    "Three identical since anything new, or five in all": _nothing_new,
}


def load(data: Path) -> list[Run]:
    runs: list[Run] = []
    for source in SOURCES:
        with gzip.open(data / f"runs/{source}.jsonl.gz") as lines:
            runs += map(json.loads, lines)
    return runs


def group_of(run: Run) -> str:
    return run["label"] or ("other solved" if run["solved"] else "other unsolved")


def in_second_half(run: Run) -> bool:
    """Half of the tasks, each with all of its runs. The detector's rules were drafted on the other half."""
    return crc32(run["task"].encode()) % 2 == 1


def stopped_by(rule: Rule, runs: list[Run]) -> list[Run]:
    def fires(run: Run) -> bool:
        pairs = [(json.dumps([c["tool"], c["arguments"]], sort_keys=True), c["result"]) for c in run["calls"]]
        return any(rule(pairs[: end + 1]) for end in range(len(pairs)))

    return list(filter(fires, runs))


async def replay(data: Path, folder: Path, runs: list[Run]) -> tuple[list[Run], list[Run]]:
    """The runs that the gateway stops, and those that it warns or stops."""
    call: dict[str, Any] = {}

    async def answer(_: Request) -> PlainTextResponse:
        return PlainTextResponse(call["result"], 400 if call["is_error"] else 200)

    async def send(http: aiohttp.ClientSession, run: Run) -> tuple[bool, bool]:
        headers, warned = {"Authorization": f"Bearer {_KEY}", "X-Run-Id": run["id"]}, False
        for recorded in run["calls"]:
            call.update(recorded)
            async with http.post(f"/v1/tools/{call['tool']}", json=call["arguments"], headers=headers) as response:
                reply = await response.json()
            if (code := reply.get("error", {}).get("code")) not in _EXPECTED:
                raise SystemExit(f"{run['id']} was not replayed as recorded: {reply}")
            if code == "loop_detected":
                return True, True
            warned = warned or any("The next such call" in note for note in reply.get("notes", ()))
        return False, warned

    stopped, warned = [], []
    async with serve_asgi(Starlette(routes=[Route("/", answer, methods=["POST"])]), listen("127.0.0.1:0")) as url:
        for source in SOURCES:
            config = _write_deployment(folder / source, data / f"runs/{source}.tools.json", url)
            async with serve(load_deployment(config)) as serving, aiohttp.ClientSession(serving.url) as http:
                for run in (run for run in runs if run["source"] == source):
                    was_stopped, was_warned = await send(http, run)
                    stopped += [run] * was_stopped
                    warned += [run] * was_warned
    return stopped, warned


def _write_deployment(folder: Path, schemas: Path, url: str) -> Path:
    """A source with no file of schemas has only a shell."""
    definitions = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["inputSchema"]}
        | {"upstream": "recorded", "http": {"path": "/"}, "effect": "read" if tool["readOnly"] else "write"}
        for tool in (json.loads(schemas.read_bytes()) if schemas.exists() else [_SHELL])
    ]
    rules = [{"id": "all", "decision": "allow", "agents": ["agent"], "upstreams": ["recorded"]}]
    settings = {"listen": "127.0.0.1:0", "agents": {"agent": {"key": _KEY}}, "upstreams": {"recorded": {"url": url}}}
    files = {"callgate.yaml": settings, "tools/all.json": definitions, "policies/all.json": {"rules": rules}}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder / "callgate.yaml"


def row(name: str, runs: list[Run]) -> str:
    counts = Counter(map(group_of, runs))
    return f"| {name} | {' | '.join(f'{counts[group]:,}' for group in GROUPS)} |"


async def main(data: Path) -> None:
    runs = load(data)
    with TemporaryDirectory() as scratch:
        stopped, warned = await replay(data, Path(scratch), runs)
    print(f"| Runs stopped by | {' | '.join(group.capitalize() for group in GROUPS)} |\n|---|---|---|---|---|")
    print(row("All runs", runs))
    for name, rule in SIMPLER_RULES.items():
        print(row(name, stopped_by(rule, runs)))
    print(row("Callgate", stopped))
    print(row("Callgate, warned or stopped", warned))
    print(row("Second half: all runs", list(filter(in_second_half, runs))))
    print(row("Second half: Callgate", list(filter(in_second_half, stopped))))
    for run in runs:
        if run["label"] and (run in stopped) != (run["label"] == "stuck"):
            print(f"Wrong for the {run['label']} run {run['source']} {run['id']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds runs/")
    logging.disable(logging.WARNING)
    uvloop.run(main(parser.parse_args().data))
