"""What is checked before the SDK sees a request: its origin, its key, and the size and syntax of its body."""

from typing import Any

import msgspec
from mcp_types import LOG_LEVEL_META_KEY
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from callgate_gateway.api import requests
from callgate_gateway.api.cors import origin_allowed
from callgate_gateway.api.mcp.changes import ListChanges
from callgate_gateway.api.mcp.direct import MODERN, Direct
from callgate_gateway.api.mcp.legacy_call import LegacyCall
from callgate_gateway.api.mcp.replies import Reply, SdkReply
from callgate_gateway.api.mcp.server import SdkServer, current_agent
from callgate_gateway.api.mcp.sessions import SESSION_HEADER, Session, Sessions, mint_session_id
from callgate_gateway.api.mcp.translate import MCP, read_call
from callgate_gateway.api.responses import json_response, turn_away
from callgate_gateway.api.routing import CALL_HEADERS, ApiRoute
from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import HTTP_STATUS, Code, Error, Refused
from callgate_gateway.core.offload import offload
from callgate_gateway.pipeline.gateway import Gateway
from callgate_registry.routes import McpRoute

_PARSE_ERROR = -32700
_INVALID_REQUEST = -32600
_UNAWAITED = "No call is waiting for this answer. It has ended, or is held by another replica of the gateway."


class McpEndpoint:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._sessions = Sessions()
        self._changes = ListChanges(gateway)
        self.sdk = SdkServer(gateway, self._sessions, self._changes)
        self._direct = Direct(gateway, self._sessions, self.sdk.info)
        # fmt: off
        self.routes = [
            ApiRoute("/mcp", self, "agent", body=dict, headers=CALL_HEADERS,
                     name="mcp", summary="The same tools over MCP Streamable HTTP."),
            ApiRoute("/runs/{run_id:path}/mcp", self, "agent", body=dict, headers=CALL_HEADERS,
                     name="mcp_in_run", summary="MCP, with the run's id in the URL.", published_path="/runs/{id}/mcp"),
            Route("/mcp/", self),
        ]
        # fmt: on

    def close(self) -> None:
        """Ends the requests that only wait, for a list to change or a person to answer, so that the rest can drain."""
        self._changes.close()
        self._sessions.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        agent = await requests.identify(request, self._gateway)
        if (origin := requests.header(request, b"origin")) is not None and not origin_allowed(origin, self._gateway):
            return await _protocol_error(403, _INVALID_REQUEST, "This Origin is not allowed.")(scope, receive, send)
        if not isinstance(agent, Agent):
            return await (await turn_away(request, self._gateway, "mcp"))(scope, receive, send)
        try:
            body = await requests.read_body(request)
            message = await offload(len(body), requests.parse_json, body)
        except Refused as refusal:
            error = refusal.error
            await self._gateway.call(Call(agent, MCP, "", error=error))
            code = _PARSE_ERROR if error.code is Code.MALFORMED_REQUEST else _INVALID_REQUEST
            return await _protocol_error(HTTP_STATUS[error.code], code, error.message)(scope, receive, send)
        scope["state"]["agent"] = agent
        params = message.get("params") if type(message) is dict and message.get("method") == "tools/call" else None
        if type(params) is not dict or type(params.get("name")) is not str:
            return await self._hand_to_sdk(request, message, body, send, may_stream=False)
        call = await offload(len(body), read_call, request, agent, params, len(body))
        may_stream = self._may_speak_first(request, params)
        if revision := self._direct.takes(request, message, call):
            reply = Reply(request, send, message["id"], may_stream=may_stream)
            legacy = None if revision == MODERN else self._legacy_call(request, message, call, reply)
            return await self._direct.serve(revision, message, call, reply, legacy)
        if call.arguments is not params.get("arguments"):
            # The SDK would answer bad arguments with a protocol error, which many clients hide from the model.
            body = msgspec.json.encode({**message, "params": {**params, "arguments": {}}})
        request.state.call, request.state.handled = call, False
        await self._hand_to_sdk(request, message, body, send, may_stream=may_stream)
        if not request.state.handled:
            await self._gateway.call(replace(call, error=requests.malformed("The request was not valid MCP.").error))
        return None

    async def _hand_to_sdk(self, request: Request, message: Any, body: bytes, send: Send, *, may_stream: bool) -> None:
        receive = _replay(body, request.receive)
        current_agent.set(request.state.agent)
        match message:
            case {"method": "tools/list" | "tools/call", "id": request_id}:
                reply = request.state.reply = SdkReply(request, send, request_id, may_stream=may_stream)
                send = reply.take
        version = request.headers.get("mcp-protocol-version")
        if request.method == "POST" and (version is None or version in HANDSHAKE_PROTOCOL_VERSIONS):
            return await self._serve_legacy(request, message, receive, send)
        return await self.sdk.manager.handle_request(request.scope, receive, send)

    async def _serve_legacy(self, request: Request, message: Any, receive: Receive, send: Send) -> None:
        """Does what the SDK would need a session for."""
        scope, session = request.scope, Session.of(request)
        match message:
            case {"method": "initialize", "params": {"capabilities": capabilities}}:
                send = _with_header(send, SESSION_HEADER, mint_session_id(capabilities))
            case {"method": "notifications/cancelled", "params": {"requestId": request_id}}:
                self._sessions.cancel(session, request_id)
            case {"method": "tools/call", "id": _, "params": {"name": str()}}:
                legacy = request.state.legacy = self._legacy_call(
                    request, message, request.state.call, request.state.reply
                )
                try:
                    with self._sessions.holding(session, legacy):
                        return await self.sdk.manager.handle_request(scope, receive, send)
                finally:
                    legacy.stop_asking()
            case {"id": _} if "method" not in message and ("result" in message or "error" in message):
                taken = self._sessions.answer(session, message)
                response = Response(status_code=202) if taken else _protocol_error(400, _INVALID_REQUEST, _UNAWAITED)
                return await response(scope, receive, send)
        return await self.sdk.manager.handle_request(scope, receive, send)

    def _legacy_call(self, request: Request, message: Any, call: Call, reply: Reply) -> LegacyCall:
        async def read_again() -> Call:
            """The agent may have lost its key or a role while a person was answering."""
            agent = await requests.identify(request, self._gateway)
            if isinstance(agent, Agent):
                return read_call(request, agent, message["params"], call.size_bytes)
            error = Error(Code.UNAUTHENTICATED, "Your key is no longer valid.", "Report it to the user.")
            return replace(call, error=error)

        return LegacyCall(message["id"], call, read_again, reply)

    def _may_speak_first(self, request: Request, params: dict[str, Any]) -> bool:
        """Whether progress, a log message or a question could come before the answer."""
        tool, meta = self._gateway.snapshots.snapshot.tools.get(params["name"]), params.get("_meta")
        speaks = tool is None or isinstance(tool.route, McpRoute) or tool.fallback is not None
        asked = isinstance(meta, dict) and ("progressToken" in meta or LOG_LEVEL_META_KEY in meta)
        return speaks and (asked or self._sessions.listens(Session.of(request)))


def _protocol_error(status: int, code: int, message: str) -> Response:
    return json_response({"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}}, status)


def _with_header(send: Send, name: str, value: str) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], (name.encode(), value.encode())]}
        await send(message)

    return sending


def _replay(body: bytes, receive: Receive) -> Receive:
    pending = [body]

    async def replayed() -> Message:
        return {"type": "http.request", "body": pending.pop()} if pending else await receive()

    return replayed
