"""Running a governed call for an MCP client of any revision, with all that passes between them before its answer.

It serves `tools/call`, `resources/read` and `prompts/get` alike, once the request is known to be valid MCP.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import mcp_types as types
import msgspec
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS
from msgspec.structs import replace
from starlette.requests import Request

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.held_calls import HeldCall
from callgate_gateway.api.mcp.legacy_call import LegacyCall
from callgate_gateway.api.mcp.notifications import Notifications, notifications_for
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.round_trips import (
    MODERN,
    StateSeal,
    answerable,
    input_required,
    no_longer_held,
    require_capabilities,
)
from callgate_gateway.api.mcp.sessions import Session, Sessions
from callgate_gateway.api.mcp.tool_results import tool_result
from callgate_gateway.core.call import Agent, Call, Caller, RoundTrip
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_registry.routes import McpRoute

Message = dict[str, Any]
# Turns a call's last outcome into its method's result, in a revision. May raise MCPError.
Write = Callable[[Outcome, str], Awaitable[Message]]


class Calls:
    def __init__(self, gateway: Gateway, sessions: Sessions, server_info: Message) -> None:
        self._gateway = gateway
        self._sessions = sessions
        self._server_info = server_info

    async def serve(
        self, revision: str, message: Message, call: Call, reply: Reply, write: Write = tool_result
    ) -> None:
        """Runs the call and ends the reply. Never cancel this: it sees for itself that the client has gone."""
        status, answer, modern = 200, {"jsonrpc": "2.0", "id": message["id"]}, revision == MODERN
        reply.may_stream = self._may_speak_first(reply.request, message["params"], call)
        reply.keep_alive(acknowledge=not modern)
        try:
            if modern:
                result = answer["result"] = await self._modern(message["params"], call, reply, write)
                result.setdefault("resultType", "complete")
                result.setdefault("_meta", {})[types.SERVER_INFO_META_KEY] = self._server_info
            else:
                answer["result"] = await write(await self._legacy(message, call, reply), revision)
        except MCPError as error:
            status = ERROR_CODE_HTTP_STATUS.get(error.code, 200) if modern else 200
            answer["error"] = error.error.model_dump(exclude_none=True)
        finally:
            reply.stop_pinging()
            reply.connection.watch(None)  # A held call outlives its connection, and an idle one would keep the call.
        await (reply.end_cancelled() if reply.cancelled else reply.end(status, msgspec.json.encode(answer)))

    def roots_changed(self, agent: Agent) -> None:
        for upstream in self._gateway.snapshots.snapshot.upstreams.values():
            if upstream.mcp:
                upstream.mcp.roots_changed(agent.name)

    async def _legacy(self, message: Message, call: Call, reply: Reply) -> Outcome:
        session = Session.of(reply.request)
        capabilities, log_level = session.capabilities if session else {}, self._sessions.log_level(session)
        token = (message["params"].get("_meta") or {}).get("progressToken")
        notifications = None
        if token is not None or log_level or "url" in capabilities.get("elicitation", ()):
            notifications = notifications_for(self._gateway, call, token, log_level, reply.notify)
            call.caller.tell = notifications.tell
        call.caller.conversation = session.id if session else None
        legacy = LegacyCall(message["id"], call, partial(self._read_again, reply.request, call), reply)
        reply.connection.watch(legacy.stop_asking)  # In these revisions, hanging up does not cancel a call.
        with self._sessions.holding(session, legacy):
            outcome = await legacy.run(self._gateway, capabilities, notifications)
        if notifications:
            await notifications.flush()
        return outcome

    async def _read_again(self, request: Request, call: Call) -> Call:
        """The agent may have lost its key or a role while a person was answering."""
        agent = await requests.identify(request, self._gateway)
        if isinstance(agent, Agent):
            return replace(call, agent=agent, caller=Caller(conversation=call.caller.conversation))
        return replace(
            call, error=Error(Code.UNAUTHENTICATED, "Your key is no longer valid.", "Report it to the user.")
        )

    async def _modern(self, params: Message, call: Call, reply: Reply, write: Write) -> Message:
        gateway, meta, held = self._gateway, params["_meta"], None
        capabilities = answerable(meta[types.CLIENT_CAPABILITIES_META_KEY])
        if "requestState" in params or "inputResponses" in params:
            call, held = await self._resume(params, call, capabilities)
        else:
            call.caller.round_trip = RoundTrip(capabilities)
        token, log_level = meta.get("progressToken"), meta.get(types.LOG_LEVEL_META_KEY)
        notifications: Notifications | None = None
        if held:
            if notifications := held.notifications:
                notifications.address(token, log_level, reply.notify)
        else:
            if token is not None or log_level:
                notifications = notifications_for(gateway, call, token, log_level, reply.notify)
                notifications.follow(call.caller)
            if capabilities and self._can_speak(call):
                held = HeldCall(self._sessions.held, gateway, call, notifications)
        reply.connection.watch(held.leave if held else call.caller.leave)
        outcome = await (held.outcome() if held else gateway.call(call))
        if outcome is None:
            assert held
            state = StateSeal(call, gateway).close_held(self._sessions.held.put(held))
            asking = {"resultType": "input_required", "inputRequests": held.questions.unanswered, "requestState": state}
        if notifications:
            await notifications.finish()
        if outcome is None:
            return asking
        if outcome.error:
            require_capabilities(call, outcome)
        elif outcome.needs_input:
            return await input_required(call, outcome, gateway)
        return await write(outcome, MODERN)

    async def _resume(self, params: Message, call: Call, capabilities: Message) -> tuple[Call, HeldCall | None]:
        """Reads what a retry brings. If its call is held here, that is given the answers."""
        responses, sealed = params.get("inputResponses"), params.get("requestState")
        if call.error:
            return call, None
        try:
            responses = None if responses is None else requests.read_arguments(responses)
            state = StateSeal(call, self._gateway).open(sealed)
        except Refused as refusal:
            # A fault of the client's program, which no model can put right.
            await self._gateway.call(replace(call, error=(fault := refusal.error)))
            raise MCPError(types.INVALID_PARAMS, f"{fault.message} {fault.next_step}") from None
        if state.held is None:
            call.caller.round_trip = RoundTrip(capabilities, responses, state.upstream, state.follows)
            return call, None
        if (held := self._sessions.held.take(call.agent.name, state.held)) is None:
            return replace(call, error=no_longer_held(call)), None
        for key, result in (responses or {}).items():
            held.questions.answer(key, {"result": result})
        return call, held

    def _may_speak_first(self, request: Request, params: Message, call: Call) -> bool:
        """Whether progress, a log message or a question could come before the answer."""
        meta = params.get("_meta") or ()
        asked = "progressToken" in meta or types.LOG_LEVEL_META_KEY in meta
        return (asked or self._sessions.listens(Session.of(request))) and self._can_speak(call)

    def _can_speak(self, call: Call) -> bool:
        """Whether an MCP server may be the one to take the call."""
        tool = self._gateway.snapshots.snapshot.tools.get(call.tool_name)
        return tool is None or isinstance(tool.route, McpRoute) or tool.fallback is not None
