"""Does `when_not_to_use` make a model call the wrong one of two similar tools less often?"""

import asyncio
from pathlib import Path

import yaml

from benchmarks.real_model import report
from benchmarks.real_model.model import Json, Model
from callgate_registry.schemas import Schema
from callgate_registry.tool import Effect, Tool

PAIRS: list[list[Json]] = yaml.safe_load(Path(__file__).with_name("similar_tools.yaml").read_text())
_SCHEMA = {"type": "object", "properties": {"subject": {"type": "string"}}, "required": ["subject"]}


def _published(written: Json, *, advised: bool) -> Json:
    advice = written["when_not_to_use"] if advised else ""
    tool = Tool(written["name"], "service", None, Effect.READ, Schema(_SCHEMA), written["description"], "", advice)
    return {"name": tool.name, "description": tool.full_description, "parameters": _SCHEMA}


async def _choice(model: Model, tools: list[Json], request: str, meant: str) -> str:
    calls = (await model.reply([{"role": "user", "content": request}], tools)).calls
    return "No call" if not calls else "Right tool" if calls[0].name == meant else "Wrong tool"


async def _choices(model: Model, pairs: list[list[Json]], *, advised: bool) -> list[str]:
    """Half of each tool's requests see it listed first."""
    return await asyncio.gather(
        *(
            _choice(model, [_published(each, advised=advised) for each in listed], request, meant["name"])
            for pair in pairs
            for half, listed in enumerate((pair, pair[::-1]))
            for meant in pair
            for request in meant["requests"][half::2]
        )
    )


async def measure(model: Model, pairs: list[list[Json]]) -> str:
    arms = [await _choices(model, pairs, advised=advised) for advised in (False, True)]
    rows = []
    for outcome in ("Wrong tool", "Right tool", "No call"):
        plain, advised = ([choice == outcome for choice in arm] for arm in arms)
        rows.append([outcome, report.share(plain), report.share(advised), report.gain(advised, plain)])
    return report.table(["First call", "Description alone", "With when_not_to_use", "Change"], rows)
