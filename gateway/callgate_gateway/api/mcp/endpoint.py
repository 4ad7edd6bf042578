"""The MCP endpoint over HTTP: a request's origin, key, method and body, and a legacy client's session."""

from typing import Any

from mcp.server.streamable_http import check_accept_headers
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from callgate_gateway.api import requests
from callgate_gateway.api.cors import origin_allowed
from callgate_gateway.api.mcp.batches import check_batch, serve_batch
from callgate_gateway.api.mcp.methods import Methods, protocol_error
from callgate_gateway.api.mcp.replies import Reply, as_protocol_errors
from callgate_gateway.api.mcp.revisions import revision_of
from callgate_gateway.api.mcp.sessions import Session, Sessions
from callgate_gateway.api.mcp.subscriptions import Subscriptions
from callgate_gateway.api.mcp.translate import MCP
from callgate_gateway.api.responses import turn_away
from callgate_gateway.api.routing import CALL_HEADERS, ApiRoute
from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import HTTP_STATUS, Code, Refused
from callgate_gateway.core.offload import offload
from callgate_gateway.pipeline.gateway import Gateway

_MAX_ENDED = 10_000


class McpEndpoint:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._sessions = Sessions()
        self._subscriptions = Subscriptions(gateway)
        self._methods = Methods(gateway, self._sessions, self._subscriptions)
        self._ended: dict[tuple[str, bytes], None] = {}  # The latest sessions that their clients deleted here.
        self.sdk = self._methods.sdk
        # fmt: off
        self.routes = [
            ApiRoute("/mcp", self, "agent", body=dict, headers=CALL_HEADERS,
                     name="mcp", summary="Tools, resources and prompts over MCP Streamable HTTP."),
            ApiRoute("/runs/{run_id:path}/mcp", self, "agent", body=dict, headers=CALL_HEADERS,
                     name="mcp_in_run", summary="MCP, with the run's id in the URL.", published_path="/runs/{id}/mcp"),
            Route("/mcp/", self),
        ]
        # fmt: on

    def close(self) -> None:
        """Ends the requests that only wait, for a change or for a person to answer, so that the rest can drain."""
        self._subscriptions.close()
        self._sessions.close()
        self._methods.tasks.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        agent = await requests.identify(request, self._gateway)
        if (origin := requests.header(request, b"origin")) is not None and not origin_allowed(origin, self._gateway):
            return await protocol_error(403, INVALID_REQUEST, "This Origin is not allowed.")(scope, receive, send)
        if not isinstance(agent, Agent):
            return await (await turn_away(request, self._gateway, "mcp"))(scope, receive, send)
        if (agent.name, scope["first_headers"].get(b"mcp-session-id")) in self._ended:
            return await protocol_error(404, INVALID_REQUEST, "This session has ended.")(scope, receive, send)
        scope["state"]["agent"] = agent
        if scope["method"] != "POST":
            response = await self._serve_session(request, send)
            return await response(scope, receive, send) if response else None
        code = None
        try:
            body = await requests.read_body(request)
            message: Any = await offload(len(body), requests.parse_json, body)
            if type(message) is list:
                code = INVALID_REQUEST
                check_batch(request, message)
        except Refused as refusal:
            error = refusal.error
            await self._gateway.call(Call(agent, MCP, "", error=error))
            code = code or (PARSE_ERROR if error.code is Code.MALFORMED_REQUEST else INVALID_REQUEST)
            return await protocol_error(HTTP_STATUS[error.code], code, error.message)(scope, receive, send)
        if type(message) is list:
            return await serve_batch(request, message, body, send, self._methods.serve)
        return await self._methods.serve(request, message, body, send)

    async def _serve_session(self, request: Request, send: Send) -> Response | None:
        """A legacy client's GET and DELETE. Returns the response, unless that was a stream."""
        is_legacy = revision_of(request) in HANDSHAKE_PROTOCOL_VERSIONS
        if not is_legacy or request.method not in ("GET", "DELETE"):
            return Response(status_code=405, headers={"Allow": "GET, POST, DELETE" if is_legacy else "POST"})
        if (session := Session.of(request)) is None:
            # Also the answer to a client that tries the HTTP+SSE transport, which would wait for ever on a stream.
            words = f"{request.method} needs the Mcp-Session-Id that `initialize` gave. Messages are sent with POST."
            return protocol_error(405, INVALID_REQUEST, words, {"Allow": "POST"})
        if request.method == "DELETE":
            self._subscriptions.end_session(session)
            self._sessions.end(session)
            self._ended[session.agent, session.id.encode(errors="surrogateescape")] = None
            if len(self._ended) > _MAX_ENDED:
                del self._ended[next(iter(self._ended))]
            return Response(status_code=204)
        if not check_accept_headers(request)[1]:
            return protocol_error(406, INVALID_REQUEST, "The client must accept text/event-stream.")
        reply = Reply(request, send, None, may_stream=True)
        try:
            with as_protocol_errors(), self._sessions.streaming(session, reply):
                await self._subscriptions.stream(reply)
        except MCPError as error:
            return protocol_error(503 if error.code == INTERNAL_ERROR else 400, error.code, error.message)
        return None
