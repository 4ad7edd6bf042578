"""What is checked before the SDK sees a request: its origin, its key, and the size and syntax of its body."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send
from yarl import URL

from gateway.call import Call
from gateway.doors import requests
from gateway.doors.mcp.server import SdkServer, current_agent
from gateway.doors.mcp.translate import read_call
from gateway.doors.responses import json_response, turn_away
from gateway.errors import HTTP_STATUS, Code, Refused
from gateway.identity import Agent
from gateway.service import Gateway

_PARSE_ERROR = -32700
_INVALID_REQUEST = -32600


class McpDoor:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.sdk = SdkServer(gateway)
        self.routes = [Route("/mcp", self), Route("/runs/{run_id:path}/mcp", self), Route("/mcp/", self)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if not self._origin_allowed(request.headers.get("origin")):
            return await _protocol_error(403, _INVALID_REQUEST, "This Origin is not allowed.")(scope, receive, send)
        agent = await requests.identify(request, self._gateway)
        if not isinstance(agent, Agent):
            return await (await turn_away(request, self._gateway, "mcp"))(scope, receive, send)
        try:
            body = await requests.read_body(request)
            message = requests.parse_json(body)
        except Refused as refusal:
            error = refusal.error
            await self._gateway.call(Call(agent, "mcp", "", error=error))
            code = _PARSE_ERROR if error.code is Code.MALFORMED_REQUEST else _INVALID_REQUEST
            return await _protocol_error(HTTP_STATUS[error.code], code, error.message)(scope, receive, send)
        request.state.agent = agent
        current_agent.set(agent)
        if isinstance(message, dict) and message.get("method") == "tools/call":
            params = message.get("params")
            if isinstance(params, dict) and isinstance(params.get("name"), str):
                call = request.state.call = read_call(request, agent, params)
                if call.arguments is not params.get("arguments"):
                    # The SDK would answer bad arguments with a protocol error, which many clients hide from the model.
                    body = msgspec.json.encode({**message, "params": {**params, "arguments": {}}})
        return await self.sdk.manager.handle_request(scope, _replay(body, receive), send)

    def _origin_allowed(self, origin: str | None) -> bool:
        if origin is None:
            return True
        try:
            url = URL(origin)
            allowed = self._gateway.live.snapshot.deployment.settings.allowed_origins
            return url.host in ("localhost", "127.0.0.1", "::1") or any(url == URL(each).origin() for each in allowed)
        except ValueError:
            return False


def _protocol_error(status: int, code: int, message: str) -> Response:
    return json_response({"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": message}}, status)


def _replay(body: bytes, receive: Receive) -> Receive:
    pending = [body]

    async def replayed() -> Message:
        return {"type": "http.request", "body": pending.pop()} if pending else await receive()

    return replayed
