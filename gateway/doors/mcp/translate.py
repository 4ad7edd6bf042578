"""Tools, calls and answers in MCP's wire forms."""

from collections.abc import Mapping
from typing import Any

from starlette.requests import Request

from gateway.call import Call
from gateway.doors import requests
from gateway.doors.responses import identify_answer
from gateway.errors import Code, Refused
from gateway.identity import Agent
from gateway.trace import TRACEPARENT, read_trace
from gateway.upstreams.delivery import McpReply
from tool_registry.exports.output import with_notes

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


def write_answer(call: Call) -> dict[str, Any]:
    meta: dict[str, Any] = {CALL_KEY: identify_answer(call)}
    notes = [_text("\n".join(f"Note: {note}" for note in call.notes))] if call.notes else []
    if call.error is None:
        assert call.result
        result = (call.preview or call.result).for_mcp()
        result = {**result, "_meta": {**(result.get("_meta") or {}), **meta}}
        if call.result.needs_input:
            return result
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


def legacy_result(call: Call) -> dict[str, Any]:
    """Before 2026-07-28 a structured result could only be an object. Any other is still there as text."""
    result = write_answer(call)
    if not isinstance(result.get("structuredContent", {}), dict):
        del result["structuredContent"]
    return result


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
