"""Tools, calls and answers in MCP's wire forms."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.requests import Request

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.entries import listed_output_schema
from callgate_gateway.api.responses import identify_answer
from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused
from callgate_gateway.core.offload import offload
from callgate_gateway.core.result import McpReply
from callgate_gateway.core.trace import TRACEPARENT, read_trace
from callgate_registry.definition import Effect
from callgate_registry.exports.output import with_notes
from callgate_registry.schemas import Violation

RUN_KEY = "dev.callgate/run"
IDEMPOTENCY_KEY = "dev.callgate/idempotency-key"
CALL_KEY = "dev.callgate/call"
ERROR_KEY = "dev.callgate/error"


def read_call(request: Request, agent: Agent, params: Mapping[str, Any]) -> Call:
    call = Call(agent, "mcp", params["name"])
    meta = params.get("_meta")
    meta = meta if isinstance(meta, dict) else {}
    call.trace = read_trace(meta.get(TRACEPARENT))  # Before the header, which may be the connection's own.
    try:
        requests.read_labels(call, request, *run_ids(request, meta), key=meta.get(IDEMPOTENCY_KEY))
        call.arguments = requests.read_arguments(params.get("arguments"))
    except Refused as refusal:
        call.error = refusal.error
    return call


def run_ids(request: Request, meta: Mapping[str, Any]) -> tuple[object, ...]:
    return request.path_params.get("run_id"), meta.get(RUN_KEY), _conversation_id(meta)


def _conversation_id(meta: Mapping[str, Any]) -> Any:
    codex = meta.get("x-codex-turn-metadata")
    thread = codex.get("thread_id") or meta.get("threadId") if isinstance(codex, dict) else None
    return thread or meta.get("vscode.conversationId")


async def write_answer(call: Call, *, modern: bool) -> dict[str, Any]:
    return await offload(len(call.result.data) if call.result else 0, lambda: _write_answer(call, modern))


def _write_answer(call: Call, modern: bool) -> dict[str, Any]:
    meta: dict[str, Any] = {CALL_KEY: identify_answer(call)}
    notes = [_text("\n".join(f"Note: {note}" for note in call.notes))] if call.notes else []
    if call.error is None:
        assert call.result
        result = (call.preview or call.result).for_mcp()
        result = {**result, "_meta": {**(result.get("_meta") or {}), **meta}}
        if call.result.needs_input:
            return result
        if error := _breach_of_schema(call, result, modern):
            content = [_text(error.to_text()), *_as_content(result), *notes]
            return {"content": content, "isError": True, "_meta": {**result["_meta"], ERROR_KEY: error.to_json()}}
        if notes and result.get("structuredContent") is not None:  # Many clients show their model nothing else.
            result["structuredContent"] = with_notes(result["structuredContent"], call.notes)
        return {**result, "content": [*result.get("content", ()), *notes]}
    content = [_text(call.error.to_text())]
    if call.error.code is Code.TOOL_ERROR and call.result and isinstance(call.result.reply, McpReply):
        # Its text is in ours. A screenshot of what went wrong is not.
        own = call.result.reply.result
        content += [block for block in own.get("content", ()) if block.get("type") != "text"]
        meta = {**(own.get("_meta") or {}), **meta}
    return {"content": content + notes, "isError": True, "_meta": {**meta, ERROR_KEY: call.error.to_json()}}


def _breach_of_schema(call: Call, result: dict[str, Any], modern: bool) -> Error | None:
    """A client would throw such a result away, and its agent would make the write again."""
    tool = call.tool
    if tool is None or tool.effect is Effect.READ or "outputSchema" not in tool.mcp_fields:
        return None
    if (schema := listed_output_schema(tool, modern=modern)) is None:
        return None
    missing = "structuredContent" not in result
    violations = [Violation("", "No structured result.")] if missing else schema.violations(result["structuredContent"])
    if not violations:
        return None
    message = f"{tool.name} ran, but its result does not meet its own output schema."
    next_step = "It took effect, so do not repeat it. Its result follows."
    return Error(Code.INVALID_OUTPUT, message, next_step, Executed.YES, violations=violations)


def _as_content(result: dict[str, Any]) -> list[dict[str, Any]]:
    """Some clients check `structuredContent` even in an error."""
    content: list[dict[str, Any]] = result.get("content", [])
    if result.get("structuredContent") is None:
        return content
    whole = _text(msgspec.json.encode(result["structuredContent"]).decode())
    return [whole, *(block for block in content if block != whole)]


async def legacy_result(call: Call) -> dict[str, Any]:
    """Before 2026-07-28 a structured result could only be an object. Any other is still there as text."""
    result = await write_answer(call, modern=False)
    if not isinstance(result.get("structuredContent", {}), dict):
        del result["structuredContent"]
    return result


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
