"""Cases of the Berkeley Function Calling Leaderboard (Apache 2.0), read from the `bfcl-eval` wheel.

The questions, tools and accepted answers are the work of the Gorilla project at UC Berkeley and its contributors.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from benchmarks.real_model.model import Call, Json

_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


class Case(NamedTuple):
    id: str
    messages: list[Json]
    tool: Json
    accepted: Json
    """For each argument, its accepted values. An empty text among them means that it may be left out."""

    @property
    def held_out(self) -> bool:
        """By the tool's name, so that no tool is in both halves."""
        return hashlib.sha256(self.tool["name"].encode()).digest()[0] % 2 == 1

    def is_right(self, call: Call) -> bool:
        return call.name == self.tool["name"] and _matches(call.arguments, self.accepted)


def read_cases(wheel: Path, category: str) -> list[Case]:
    with ZipFile(wheel) as archive:
        questions, answers = (
            map(json.loads, archive.read(f"bfcl_eval/data/{folder}BFCL_v4_{category}.json").splitlines())
            for folder in ("", "possible_answer/")
        )
    cases = []
    for question, answer in zip(questions, answers, strict=True):
        [(name, accepted)] = answer["ground_truth"][0].items()
        tool = next(each for each in question["function"] if each["name"] == name)
        tool |= {"name": name.replace(".", "_"), "parameters": _as_json_schema(tool["parameters"])}
        cases.append(Case(question["id"], question["question"][0], tool, accepted))
    return cases


def _as_json_schema(written: Json) -> Json:
    schema = written | {"type": _TYPES.get(written["type"], written["type"])}
    if schema["type"] == "any":
        del schema["type"]
    if "properties" in schema:
        schema["properties"] = {name: _as_json_schema(each) for name, each in schema["properties"].items()}
    if "items" in schema:
        schema["items"] = _as_json_schema(schema["items"])
    return schema


def _matches(value: Any, accepted: Any) -> bool:
    """Like the leaderboard's own check, this ignores the case, spaces and punctuation of text."""
    if isinstance(accepted, dict) and isinstance(value, dict):
        options = {name: each if isinstance(each, list) else [each] for name, each in accepted.items()}
        return all(name in value or "" in each for name, each in options.items()) and all(
            any(_matches(member, each) for each in options.get(name, ())) for name, member in value.items()
        )
    if isinstance(accepted, list) and isinstance(value, list):
        return len(value) == len(accepted) and all(map(_matches, value, accepted))
    if isinstance(accepted, str) and isinstance(value, str):
        return _plain(value) == _plain(accepted)
    return bool(value == accepted) and isinstance(value, bool) == isinstance(accepted, bool)


def _plain(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')
