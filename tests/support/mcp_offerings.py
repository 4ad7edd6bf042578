"""An MCP server on the official SDK that also has resources, prompts, completion and instructions."""

import asyncio
import json
from contextlib import suppress

import anyio
import mcp_types as types
from mcp.server.lowlevel import NotificationOptions
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.subscriptions import event_to_notification
from mcp.shared.uri_template import UriTemplate
from pydantic import TypeAdapter

from tests.support.mcp_server import Fixture

PAGE = {"resultType": "complete", "ttlMs": 60_000, "cacheScope": "public"}
_QUESTIONS = {
    "elicitation/create": (types.ElicitRequest, types.ElicitResult),
    "sampling/createMessage": (types.CreateMessageRequest, types.CreateMessageResult),
    "roots/list": (types.ListRootsRequest, types.ListRootsResult),
}


def user(*blocks):
    return {"resultType": "complete", "messages": [{"role": "user", "content": block} for block in blocks]}


class Offerings(Fixture):
    def __init__(self, legacy=False):
        super().__init__(legacy)
        self.resources = {"note://a": {"mimeType": "text/plain", "text": "A."}, "note://b": {"blob": "Qg=="}}
        self.templates = ["note://day/{day}"]
        self.prompts = {"greet": ["who"]}  # The names of its arguments.
        self.subscribed = set()  # By legacy clients.
        self._sessions = {}
        self._has_stream = asyncio.Event()
        self.server.instructions = "Read the notes first."
        options = self.server.create_initialization_options
        self.server.create_initialization_options = lambda *_: options(NotificationOptions(True, True, True))
        for method, params, handler in [
            ("resources/list", types.PaginatedRequestParams, self.list_resources),
            ("resources/templates/list", types.PaginatedRequestParams, self.list_templates),
            ("resources/read", types.ReadResourceRequestParams, self.read_resource),
            ("resources/subscribe", types.SubscribeRequestParams, self.subscribe),
            ("resources/unsubscribe", types.UnsubscribeRequestParams, self.unsubscribe),
            ("prompts/list", types.PaginatedRequestParams, self.list_prompts),
            ("prompts/get", types.GetPromptRequestParams, self.get_prompt),
            ("completion/complete", types.CompleteRequestParams, self.complete),
            ("logging/setLevel", types.SetLevelRequestParams, self.set_level),
        ]:
            self.server.add_request_handler(method, params, handler)

    async def serve_request(self, manager, scope, receive, send):
        async def sending(message):
            await send(message)
            if scope["method"] == "GET":
                self._has_stream.set()

        await super().serve_request(manager, scope, receive, sending)

    async def announce(self, event):
        """Takes an event of `mcp.server.subscriptions`, and tells clients of either generation."""
        await self.bus.publish(event)
        if self._sessions:
            await self._has_stream.wait()  # What is sent before that is lost.
        for session in list(self._sessions.values()):
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                await session.send_notification(event_to_notification(event, None))

    async def answers(self, ctx, questions):
        """A legacy server asks now. A modern one has only what the request brought."""
        if not self.legacy:
            return ctx.params.get("inputResponses") or {}
        answers, related = {}, ServerMessageMetadata(related_request_id=ctx.request_id)
        for key, question in questions.items():
            request, result = _QUESTIONS[question["method"]]
            answer = await ctx.session.send_request(
                TypeAdapter(request).validate_python(question), result, metadata=related
            )
            answers[key] = answer.model_dump(mode="json", by_alias=True, exclude_none=True)
        return answers

    async def list_resources(self, ctx, _):
        if self.legacy:
            self._sessions[ctx.request.headers["mcp-session-id"]] = ctx.session
        return PAGE | {"resources": [{"uri": uri, "name": uri, "description": "Listed."} for uri in self.resources]}

    async def list_templates(self, *_):
        return PAGE | {"resourceTemplates": [{"uriTemplate": each, "name": each} for each in self.templates]}

    async def read_resource(self, ctx, params):
        contents = self.resources.get(params.uri)
        for template in self.templates:
            if not contents and (values := UriTemplate.parse(template).match(params.uri)):
                contents = None if "never" in values.values() else {"text": json.dumps(values)}
        if contents is None:
            raise MCPError(-32002 if self.legacy else types.INVALID_PARAMS, "No such note.", {"uri": params.uri})
        return PAGE | {"contents": [{"uri": params.uri, **contents}]}

    async def subscribe(self, _, params):
        self.subscribed.add(params.uri)
        return {}

    async def unsubscribe(self, _, params):
        self.subscribed.discard(params.uri)
        return {}

    async def list_prompts(self, *_):
        prompts = [
            {"name": name, "description": "Listed.", "arguments": [{"name": each, "required": True} for each in names]}
            for name, names in self.prompts.items()
        ]
        return PAGE | {"prompts": prompts}

    async def get_prompt(self, ctx, params):
        return await self.write_prompt(ctx, params.name, params.arguments or {})

    async def write_prompt(self, ctx, name, arguments):
        return user({"type": "text", "text": f"{name} {json.dumps(arguments)}"})

    async def complete(self, _, params):
        about = params.ref.name if params.ref.type == "ref/prompt" else params.ref.uri
        return {"resultType": "complete", "completion": {"values": [f"{params.argument.value}…", about]}}

    async def set_level(self, *_):
        return {}
