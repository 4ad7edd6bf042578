"""Who serves each JSON-RPC message."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    HEADER_MISMATCH,
    INVALID_REQUEST,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    SERVER_INFO_META_KEY,
)
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Send

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.calls import Calls, Write
from callgate_gateway.api.mcp.direct import Direct
from callgate_gateway.api.mcp.lists import Lists
from callgate_gateway.api.mcp.offerings import call_of, offering_result
from callgate_gateway.api.mcp.replies import Reply, as_protocol_errors
from callgate_gateway.api.mcp.revisions import revision_for_structure, revision_of, with_revision
from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.server import SdkServer
from callgate_gateway.api.mcp.sessions import SESSION_HEADER, Session, Sessions, mint_session_id
from callgate_gateway.api.mcp.subscriptions import Subscriptions
from callgate_gateway.api.mcp.tasks import Tasks
from callgate_gateway.api.mcp.tool_results import tool_result
from callgate_gateway.api.mcp.translate import read_call
from callgate_gateway.api.responses import json_response
from callgate_gateway.core.offload import offload
from callgate_gateway.pipeline.gateway import Gateway

# Takes a valid request and its revision, and gives its result. May raise MCPError, Refused or Unavailable.
Handler = Callable[[Reply, dict[str, Any], str], Awaitable[dict[str, Any]]]

_MAY_ASK = ("tools/call", "resources/read", "prompts/get")  # For input, in mid-call.
_UNAWAITED = "No call is waiting for this answer. It has ended, or is held by another replica of the gateway."


class Methods:
    def __init__(self, gateway: Gateway, sessions: Sessions, subscriptions: Subscriptions) -> None:
        self._gateway = gateway
        self._sessions = sessions
        lists, tasks = Lists(gateway), Tasks(gateway)
        self.tasks = tasks
        self._handlers: dict[str, Handler] = {
            "tools/list": lists.tools,
            "resources/list": lists.offered,
            "resources/templates/list": lists.offered,
            "prompts/list": lists.offered,
            "completion/complete": self._complete,
            "subscriptions/listen": subscriptions.listen,
            "resources/subscribe": subscriptions.subscribe,
            "resources/unsubscribe": subscriptions.unsubscribe,
            "tasks/get": tasks.get,
            "tasks/result": tasks.result,
            "tasks/list": tasks.listed,
            "tasks/update": tasks.update,
            "tasks/cancel": tasks.cancel,
        }
        self.sdk = SdkServer(gateway, sessions, lists, [*_MAY_ASK, *self._handlers])
        self._direct = Direct(gateway)
        self._calls = Calls(gateway, sessions, tasks, self.sdk.info)

    async def serve(self, request: Request, message: Any, body: bytes, send: Send) -> None:
        params = message.get("params") if type(message) is dict and message.get("method") == "tools/call" else None
        if type(params) is not dict or type(params.get("name")) is not str:
            return await self._serve_other(request, message, body, send)
        call = await offload(len(body), read_call, request, request.scope["state"]["agent"], params, len(body))
        write: Write = tool_result
        if (revision := self._direct.takes(request, message, call)) is None:
            if call.arguments is not params.get("arguments"):
                # The SDK would answer bad arguments with a protocol error, which many clients hide from the model.
                body = msgspec.json.encode({**message, "params": {**params, "arguments": {}}})
            if not await self.sdk.accepts(request, body, send):
                invalid = requests.malformed("The request was not valid MCP.")
                await self._gateway.call(replace(call, error=invalid.error))
                return None
            revision, write = revision_of(request), partial(tool_result, for_structure=revision_for_structure(request))
        reply = Reply(request, send, message["id"])
        has_extensions = revision == MODERN and "extensions" in params["_meta"][CLIENT_CAPABILITIES_META_KEY]
        as_task = (has_extensions or "task" in params) and self.tasks.is_wanted(params, call, revision)
        return await self._calls.serve(revision, message, call, reply, write, as_task=as_task)

    async def _serve_other(self, request: Request, message: Any, body: bytes, send: Send) -> None:
        revision, session = revision_of(request), Session.of(request)
        match message if revision in HANDSHAKE_PROTOCOL_VERSIONS else None:  # What the SDK would need a session for.
            case {"method": "initialize", "params": {"capabilities": capabilities, "protocolVersion": asked}}:
                send = _with_header(send, SESSION_HEADER, with_revision(mint_session_id(capabilities), asked))
            case {"method": "notifications/cancelled", "params": {"requestId": request_id}}:
                self._sessions.cancel(session, request_id)
            case {"method": "notifications/roots/list_changed"}:
                self._calls.roots_changed(request.state.agent)
            case {"id": _} if "method" not in message and ("result" in message or "error" in message):
                taken = self._sessions.answer(session, message) or await self.tasks.take_response(request, message)
                response = Response(status_code=202) if taken else protocol_error(400, INVALID_REQUEST, _UNAWAITED)
                return await response(request.scope, request.receive, send)
        if not await self.sdk.accepts(request, body, send):
            return None
        reply, method, params = Reply(request, send, message["id"]), message["method"], message.get("params")
        if method not in _MAY_ASK:
            return await self._answer(self._handlers[method], reply, message, revision)
        call = call_of(request, method, params, len(body))
        return await self._calls.serve(revision, message, call, reply, partial(offering_result, method, params))

    async def _complete(self, reply: Reply, message: dict[str, Any], revision: str) -> dict[str, Any]:
        method, params = message["method"], message["params"]
        call = call_of(reply.request, method, params)
        reply.connection.watch(call.caller.leave)
        try:
            return await offering_result(method, params, await self._gateway.call(call), revision)
        finally:
            reply.connection.watch(None)

    async def _answer(self, handler: Handler, reply: Reply, message: dict[str, Any], revision: str) -> None:
        status, answer = 200, {"jsonrpc": "2.0", "id": message["id"]}
        try:
            with as_protocol_errors():
                answer["result"] = result = await handler(reply, message, revision)
            if revision == MODERN:
                meta = result.get("_meta", {}) | {SERVER_INFO_META_KEY: self.sdk.info}
                answer["result"] = {"resultType": "complete", **result, "_meta": meta}
        except MCPError as error:
            answer["error"] = error.error.model_dump(exclude_none=True)
            status = 400 if error.code in (HEADER_MISMATCH, MISSING_REQUIRED_CLIENT_CAPABILITY) else 200
        await reply.end(status, msgspec.json.encode(answer))


def protocol_error(status: int, code: int, words: str, headers: dict[str, str] | None = None) -> Response:
    return json_response({"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": words}}, status, headers)


def _with_header(send: Send, name: str, value: str) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], (name.encode(), value.encode())]}
        await send(message)

    return sending
