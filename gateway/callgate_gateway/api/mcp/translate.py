"""Tools, calls and answers in MCP's wire forms."""

from collections.abc import Awaitable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.requests import Request

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.entries import listed_output_schema
from callgate_gateway.api.responses import http_fields, http_notes, identify_answer
from callgate_gateway.core.call import Agent, Api, Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.trace import TRACEPARENT, read_trace
from callgate_registry.definition import Effect
from callgate_registry.exports.output import with_notes
from callgate_registry.schemas import Violation

MCP = Api("mcp")
RUN_KEY = "dev.callgate/run"
IDEMPOTENCY_KEY = "dev.callgate/idempotency-key"
CALL_KEY = "dev.callgate/call"
HTTP_KEY = "dev.callgate/http"
ERROR_KEY = "dev.callgate/error"


def read_call(request: Request, agent: Agent, params: Mapping[str, Any], size_bytes: int) -> Call:
    meta = params.get("_meta")
    meta = meta if isinstance(meta, dict) else {}
    trace = read_trace(meta[TRACEPARENT]) if TRACEPARENT in meta else None  # The header may be the connection's own.
    key = meta.get(IDEMPOTENCY_KEY)
    call = requests.read_call(request, agent, MCP, params["name"], *run_ids(request, meta), key=key, trace=trace)
    try:
        return replace(call, arguments=requests.read_arguments(params.get("arguments")), size_bytes=size_bytes)
    except Refused as refusal:
        return replace(call, error=call.error or refusal.error)


def run_ids(request: Request, meta: Mapping[str, Any]) -> tuple[object, ...]:
    return request.path_params.get("run_id"), meta.get(RUN_KEY), _conversation_id(meta)


def _conversation_id(meta: Mapping[str, Any]) -> Any:
    codex = meta.get("x-codex-turn-metadata")
    if not isinstance(codex, dict):
        return meta.get("vscode.conversationId")
    # A subagent or a fork has a thread of its own, and knows what its parent has read.
    parent = codex.get("session_id") if codex.get("parent_thread_id") else codex.get("forked_from_thread_id")
    return parent or codex.get("thread_id") or meta.get("threadId")


def write_answer(outcome: Outcome, *, modern: bool) -> Awaitable[dict[str, Any]]:
    return offload(len(outcome.result.data) if outcome.result else 0, _write_answer, outcome, modern)


def _write_answer(outcome: Outcome, modern: bool) -> dict[str, Any]:
    meta: dict[str, Any] = {CALL_KEY: identify_answer(outcome)}
    if fields := http_fields(outcome):
        meta[HTTP_KEY] = fields
    told = http_notes(outcome) + outcome.notes
    notes = [_text("\n".join(f"Note: {note}" for note in told))] if told else []
    if outcome.error is None:
        assert outcome.result
        result = (outcome.preview or outcome.result).for_mcp()
        result = {**result, "_meta": {**(result.get("_meta") or {}), **meta}}
        if outcome.needs_input:
            return result
        if error := _breach_of_schema(outcome, result, modern):
            content = [_text(error.to_text()), *_as_content(result), *notes]
            return {"content": content, "isError": True, "_meta": {**result["_meta"], ERROR_KEY: error.to_json()}}
        if notes and result.get("structuredContent") is not None:  # Many clients show their model nothing else.
            result["structuredContent"] = with_notes(result["structuredContent"], told)
        return {**result, "content": [*result.get("content", ()), *notes]}
    content = [_text(outcome.error.to_text())]
    if outcome.error.code is Code.TOOL_ERROR and outcome.result and outcome.result.kind == "mcp":
        # Its text is in ours. A screenshot of what went wrong is not.
        own = outcome.result.value
        content += [block for block in own.get("content", ()) if block.get("type") != "text"]
        meta = {**(own.get("_meta") or {}), **meta}
    return {"content": content + notes, "isError": True, "_meta": {**meta, ERROR_KEY: outcome.error.to_json()}}


def _breach_of_schema(outcome: Outcome, result: dict[str, Any], modern: bool) -> Error | None:
    """A client would throw such a result away, and its agent would lose a read or make a write again."""
    tool = outcome.published or outcome.tool
    if tool is None or "outputSchema" not in tool.mcp_fields:
        return None
    if (schema := listed_output_schema(tool, modern=modern)) is None:
        return None
    missing = "structuredContent" not in result
    violations = [Violation("", "No structured result.")] if missing else schema.violations(result["structuredContent"])
    if not violations:
        return None
    message = f"{tool.name} ran, but its result does not meet its own output schema."
    advice = "Use it with care." if tool.effect is Effect.READ else "It took effect, so do not repeat it."
    next_step = f"{advice} Its result follows."
    return Error(Code.INVALID_OUTPUT, message, next_step, Executed.YES, violations=violations)


def _as_content(result: dict[str, Any]) -> list[dict[str, Any]]:
    """Some clients check `structuredContent` even in an error."""
    content: list[dict[str, Any]] = result.get("content", [])
    if result.get("structuredContent") is None:
        return content
    whole = _text(msgspec.json.encode(result["structuredContent"]).decode())
    return [whole, *(block for block in content if block != whole)]


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
