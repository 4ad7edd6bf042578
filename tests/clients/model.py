"""A scripted model on loopback, in the wire formats of Anthropic, OpenAI's Responses and Gemini."""

import json
import secrets
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.http_service import http_service


@dataclass
class Use:
    """A step of a script: call the offered tool whose name ends so. Text ends the turn, and a function gives a step."""

    tool: str
    arguments: dict = field(default_factory=dict)
    id: str = field(default_factory=lambda: f"toolu_{secrets.token_hex(8)}")


class Model:
    def __init__(self, service):
        self.url = service.url
        self.script = []
        self.delegated = {}  # The scripts of subagents that run beside their parent, by their prompts.
        self.requests = []
        self.results = {}  # What the model was shown of each call, by the call's id.
        self.offered = {}  # The tools of the last request that had any, by name.
        service.always("/v1/messages", lambda received: self._anthropic(received.json))
        service.always("/v1/responses", lambda received: self._openai(received.json))
        service.always("/v1beta/models/scripted:streamGenerateContent", lambda received: self._gemini(received.json))

    def _next(self, request, tools, results):
        """The step, and the full name of its tool. A request with no tools, such as for a title, takes no step."""
        self.requests.append(request)
        self.results |= {call_id: _words(result) for call_id, result in results.items()}
        self.offered = tools or self.offered
        lines = _words(request).splitlines()
        script = next((steps for prompt, steps in self.delegated.items() if prompt in lines), self.script)
        step = script.pop(0) if tools and script else "Done."
        step = step() if callable(step) else step
        if isinstance(step, str):
            return step, None
        return step, next((name for name in tools if name.endswith(step.tool)), step.tool)

    def _anthropic(self, request):
        blocks = [block for turn in request["messages"] for block in turn["content"] if isinstance(block, dict)]
        results = {block["tool_use_id"]: block["content"] for block in blocks if block["type"] == "tool_result"}
        step, name = self._next(request, {tool["name"]: tool for tool in request.get("tools", ())}, results)
        if name:
            block = {"type": "tool_use", "id": step.id, "name": name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(step.arguments)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": step}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "role": "assistant", "content": []}
        return _stream(
            {"type": "message_start", "message": {**message, "model": request["model"], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use" if name else "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        )

    def _openai(self, request):
        outputs = [item for item in request["input"] if item.get("type") == "function_call_output"]
        tools = {}
        for tool in request.get("tools", ()):
            tools |= {f"{tool['name']}.{member['name']}": member for member in tool.get("tools", ())}
            tools[tool.get("name", tool["type"])] = tool
        step, name = self._next(request, tools, {item["call_id"]: item["output"] for item in outputs})
        if name:
            namespace, _, name = name.rpartition(".")
            item = {"type": "function_call", "call_id": step.id, "name": name, "arguments": json.dumps(step.arguments)}
            item |= {"namespace": namespace} if namespace else {}
        else:
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step}]}
        response = {"id": f"resp_{secrets.token_hex(8)}"}
        return _stream(
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        )

    def _gemini(self, request):
        parts = [part for turn in request["contents"] for part in turn["parts"]]
        answers = [part["functionResponse"] for part in parts if "functionResponse" in part]
        tools = {tool["name"]: tool for group in request.get("tools", ()) for tool in group["functionDeclarations"]}
        step, name = self._next(request, tools, {answer["id"]: answer["response"] for answer in answers})
        part = {"functionCall": {"id": step.id, "name": name, "args": step.arguments}} if name else {"text": step}
        return _stream({"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]})


def _stream(*events):
    lines = [
        (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n" for each in events
    ]
    return web.Response(text="".join(lines), content_type="text/event-stream")


def _words(value):
    if isinstance(value, dict):
        return _words(list(value.values()))
    return "\n".join(map(_words, value)) if isinstance(value, list) else str(value)


@asynccontextmanager
async def scripted_model():
    async with http_service() as service:
        yield Model(service)
