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
from callgate_gateway.api.mcp import sign_in
from callgate_gateway.api.mcp.approval_links import ApprovalLink
from callgate_gateway.api.mcp.held_calls import HeldCall, HeldResult
from callgate_gateway.api.mcp.legacy_call import LegacyCall
from callgate_gateway.api.mcp.notifications import Notifications, notifications_for
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.revisions import TASKS
from callgate_gateway.api.mcp.round_trips import (
    ANSWERABLE,
    MODERN,
    State,
    StateSeal,
    answerable,
    input_required,
    no_longer_held,
    require_capabilities,
)
from callgate_gateway.api.mcp.sessions import Session, Sessions
from callgate_gateway.api.mcp.tasks import Tasks
from callgate_gateway.core.call import Agent, Call, Caller, RoundTrip
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.core.offload import PIECE_BYTES, encode_in_pieces, in_thread
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_registry.routes import McpRoute

Message = dict[str, Any]
# Turns a call's last outcome into its method's result, in a revision. May raise MCPError.
Write = Callable[[Outcome, str], Awaitable[Message]]

_FIRST_ROUND = State()


class Calls:
    def __init__(self, gateway: Gateway, sessions: Sessions, tasks: Tasks, server_info: Message) -> None:
        self._gateway = gateway
        self._sessions = sessions
        self._tasks = tasks
        self._server_info = server_info

    async def serve(
        self, revision: str, message: Message, call: Call, reply: Reply, write: Write, *, as_task: bool = False
    ) -> None:
        """Runs the call and ends the reply. Never cancel this: it sees for itself that the client has gone."""
        status, answer, modern = 200, {"jsonrpc": "2.0", "id": message["id"]}, revision == MODERN
        meta = message["params"].get("_meta") or {}
        wants_reports = "progressToken" in meta or types.LOG_LEVEL_META_KEY in meta
        if wants_reports or (not modern and self._sessions.listens(Session.of(reply.request))):
            reply.may_stream = self._can_speak(call)  # Progress, a log message or a question may precede the answer.
            # So may the gateway's own progress, unless a stream could cost this client a large answer.
            reply.may_stream |= "progressToken" in meta and (modern or not reply.limits_events)
        reply.keep_alive(acknowledge=not modern)
        try:
            if modern:
                result = answer["result"] = await self._modern(message["params"], call, reply, write, as_task)
                result.setdefault("resultType", "complete")
                result.setdefault("_meta", {})[types.SERVER_INFO_META_KEY] = self._server_info
            else:
                ended = await self._legacy(message, call, reply, as_task)
                answer["result"] = await write(ended, revision) if isinstance(ended, Outcome) else ended
        except MCPError as error:
            status = ERROR_CODE_HTTP_STATUS.get(error.code, 200) if modern else 200
            answer["error"] = error.error.model_dump(exclude_none=True)
        finally:
            reply.stop_pinging()
            reply.connection.watch(None)  # A held call outlives its connection, and an idle one would keep the call.
        if reply.cancelled:
            return await reply.end_cancelled()
        match answer:
            case {"result": {"content": [{"text": str(text)}, *_]}} if len(text) > PIECE_BYTES:
                body = await in_thread(encode_in_pieces, answer)
            case _:
                body = msgspec.json.encode(answer)
        if modern and reply.may_stream and "result" in answer and reply.would_overflow(body):
            large = HeldResult(call.agent.name, answer["result"], len(body))
            if self._sessions.held.has_room(large):
                body = msgspec.json.encode(answer | {"result": self._hold(call, large)})
        return await reply.end(status, body)

    def roots_changed(self, agent: Agent) -> None:
        for upstream in self._gateway.snapshots.snapshot.upstreams.values():
            if upstream.mcp:
                upstream.mcp.roots_changed(agent.name)

    async def _legacy(self, message: Message, call: Call, reply: Reply, as_task: bool) -> Outcome | Message:
        """The call's outcome, or the handle of its task."""
        session = Session.of(reply.request)
        capabilities, log_level = session.capabilities if session else {}, self._sessions.log_level(session)
        token = (message["params"].get("_meta") or {}).get("progressToken")
        notifications = None
        if token is not None or log_level or "url" in capabilities.get("elicitation", ()):
            notifications = notifications_for(self._gateway, call, token, log_level, reply.notify)
            call.caller.tell, reply.on_ping = notifications.tell, notifications.keep_alive
        call.caller.conversation = session.id if session else None
        read_again = partial(self._read_again, reply.request, call)
        legacy = LegacyCall(message["id"], call, read_again, reply)
        reply.connection.watch(legacy.stop_asking)  # In these revisions, hanging up does not cancel a call.
        link = ApprovalLink.if_wanted(self._gateway, call, capabilities) if capabilities else None
        if link:
            call.caller.on_held, reply.may_stream = partial(link.put_on_stream, legacy.ask), True
        with self._sessions.holding(session, legacy):
            if as_task:
                outcome = await self._tasks.create(call, read_again, TASKS, capabilities)
            else:
                outcome = await legacy.run(self._gateway, capabilities, notifications)
        if link:
            await link.withdraw()
        if notifications:
            await notifications.flush()
            notifications.address(None, None, partial(self._sessions.notify, session))  # A sign-in may end later.
        if isinstance(outcome, Outcome) and outcome.error and (links := sign_in.links_to_open(outcome, capabilities)):
            raise sign_in.as_legacy_error(outcome, links)
        return outcome

    async def _read_again(self, request: Request, call: Call) -> Call:
        """The agent may have lost its key or a role while a person was answering."""
        agent = await requests.identify(request, self._gateway)
        if isinstance(agent, Agent):
            return replace(
                call, agent=agent, caller=Caller(conversation=call.caller.conversation, identify=call.caller.identify)
            )
        error = Error(Code.UNAUTHENTICATED, "Your key is no longer valid.", "Report it to the user.")
        return replace(call, error=error)

    async def _modern(self, params: Message, call: Call, reply: Reply, write: Write, as_task: bool) -> Message:
        gateway, meta = self._gateway, params["_meta"]
        capabilities, state, responses = answerable(meta[types.CLIENT_CAPABILITIES_META_KEY]), _FIRST_ROUND, None
        if ("requestState" in params or "inputResponses" in params) and not call.error:
            state, responses = await self._read_retry(params, call)
        link = ApprovalLink.if_wanted(gateway, call, capabilities) if capabilities and state is _FIRST_ROUND else None
        if link:
            call.caller.on_held = link.put_in_answer
        held = self._sessions.held.take(call.agent.name, state.held) if state.held else None
        if isinstance(held, HeldResult):
            return held.result
        as_task = as_task and (state.sign_in or state.approval or (state is _FIRST_ROUND and responses is None))
        if held:
            held.rejoin(responses or {}, meta, reply)
            notifications = held.notifications
        else:
            if state.held:
                call = replace(call, error=no_longer_held(call))
            elif state.sign_in:
                call, responses = replace(call, error=sign_in.refusal_in(responses, call)), None
            elif state.approval:
                responses = None  # Only the store can say whether it was approved.
            call.caller.round_trip = RoundTrip(capabilities, responses, state.upstream, state.follows)
            notifications = self._listen(call, meta, reply) if reply.may_stream else None
            # Only a call that may be asked something is worth a coroutine of its own.
            if not as_task and not capabilities.keys().isdisjoint(ANSWERABLE) and self._can_speak(call):
                held = HeldCall(self._sessions.held, gateway, call, notifications)
        reply.on_ping = notifications.keep_alive if notifications else None
        reply.connection.watch(held.leave if held else call.caller.leave)
        ended: Outcome | Message | None
        try:
            if as_task:
                read_again = partial(self._read_again, reply.request, call)
                if not isinstance(ended := await self._tasks.create(call, read_again, MODERN, capabilities), Outcome):
                    return ended
            elif not held:
                ended = await gateway.call(call)
            elif (ended := await held.outcome()) is None:
                return {**self._hold(call, held), "inputRequests": held.questions.unanswered}
        finally:
            if notifications:
                await notifications.finish()
        if link and link.input_requests:
            return {**_retry_with(StateSeal(call, gateway).close_approval()), "inputRequests": link.input_requests}
        return await self._conclude(call, ended, state, capabilities, write)

    async def _conclude(
        self, call: Call, outcome: Outcome, state: State, capabilities: Message, write: Write
    ) -> Message:
        gateway = self._gateway
        if outcome.error:
            require_capabilities(call, outcome)
            # Only once: the error, which has the links too, lets a model tell a user who has yet to sign in.
            if not state.sign_in and (links := sign_in.links_to_open(outcome, capabilities)):
                asking = {"inputRequests": sign_in.as_input_requests(links)}
                return {**_retry_with(StateSeal(call, gateway).close_sign_in()), **asking}
        elif outcome.needs_input:
            return await input_required(call, outcome, gateway)
        return await write(outcome, MODERN)

    async def _read_retry(self, params: Message, call: Call) -> tuple[State, Message | None]:
        responses = params.get("inputResponses")
        try:
            state = StateSeal(call, self._gateway).open(params.get("requestState"))
            return state, None if responses is None else requests.read_arguments(responses)
        except Refused as refusal:
            # A fault of the client's program, which no model can put right.
            await self._gateway.call(replace(call, error=(fault := refusal.error)))
            raise MCPError(types.INVALID_PARAMS, f"{fault.message} {fault.next_step}") from None

    def _listen(self, call: Call, meta: Message, reply: Reply) -> Notifications | None:
        token, log_level = meta.get("progressToken"), meta.get(types.LOG_LEVEL_META_KEY)
        if token is None and not log_level:
            return None
        notifications = notifications_for(self._gateway, call, token, log_level, reply.notify)
        notifications.follow(call.caller)
        return notifications

    def _hold(self, call: Call, held: HeldCall | HeldResult) -> Message:
        return _retry_with(StateSeal(call, self._gateway).close_held(self._sessions.held.put(held)))

    def _can_speak(self, call: Call) -> bool:
        """Whether an MCP server may be the one to take the call."""
        if call.method:
            return True
        tool = self._gateway.snapshots.snapshot.tools.get(call.tool_name)
        return tool is None or isinstance(tool.route, McpRoute) or tool.fallback is not None


def _retry_with(state: str) -> Message:
    return {"resultType": "input_required", "requestState": state}
