"""A model behind an OpenAI-compatible URL, with every completion kept on disk."""

import asyncio
import hashlib
import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

Json = dict[str, Any]

AT_ONCE = 4
_MOST_TOKENS = 200
_WRITTEN_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: Json


class Reply(NamedTuple):
    text: str
    calls: list[Call]


@dataclass
class Model:
    http: aiohttp.ClientSession
    url: str
    name: str
    cache: Path
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(AT_ONCE))
    locks: dict[Path, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))

    async def reply(self, messages: list[Json], tools: list[Json], **options: Any) -> Reply:
        # With a choice of "none", llama.cpp shows the tools but applies no grammar, so calls can be invalid.
        request = {
            "model": self.name,
            "messages": messages,
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "tool_choice": "none",
            "temperature": 0,
            "max_tokens": _MOST_TOKENS,
        } | options
        kept = self.cache / hashlib.sha256(json.dumps(request).encode()).hexdigest()
        async with self.locks[kept]:  # Batching can change a completion, and arms that ask alike must get the same.
            if not kept.exists():
                async with self.slots, self.http.post(f"{self.url}/chat/completions", json=request) as response:
                    response.raise_for_status()
                    kept.write_text((await response.json())["choices"][0]["message"]["content"] or "")
        text = kept.read_text()
        return Reply(text, _calls_in(text))


def _calls_in(text: str) -> list[Call]:
    """Granite writes one object in each tag, and SmolLM2 a list of them."""
    calls = []
    for written in _WRITTEN_CALL.findall(text):
        with suppress(ValueError, KeyError, TypeError):
            parsed = json.loads(written)
            for each in parsed if isinstance(parsed, list) else [parsed]:
                arguments = each["arguments"]
                calls.append(Call(each["name"], dict(json.loads(arguments) if type(arguments) is str else arguments)))
    return calls


def exchange(*answered: tuple[Call, str]) -> list[Json]:
    """The messages that record one turn's calls and their answers."""
    calls = [
        {"id": str(at), "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for at, (call, _) in enumerate(answered)
    ]
    answers = [{"role": "tool", "tool_call_id": str(at), "content": text} for at, (_, text) in enumerate(answered)]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *answers]
