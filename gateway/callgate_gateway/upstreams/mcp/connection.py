"""One conversation with a server, from its handshake until its channel is lost.

The SDK's client session conducts the handshake. Listings and calls bypass its models, which drop unknown fields and
reject a whole page for one bad tool.
"""

import asyncio
from collections.abc import Awaitable, Mapping
from importlib.metadata import version
from typing import Any

import mcp_types
from mcp.client.session import ClientSession
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from callgate_gateway.core.tasks import reconnect_delays
from callgate_gateway.core.trace import TRACEPARENT
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault
from callgate_gateway.upstreams.mcp import results
from callgate_gateway.upstreams.mcp.channel import Channel, ChannelError, Message, garbled
from callgate_gateway.upstreams.mcp.http import HttpChannel
from callgate_gateway.upstreams.mcp.listing import Listing, read_listing

PROBE_SECONDS = 5.0
LISTEN_AGAIN_SECONDS = 1.0

_CLIENT_INFO = {"name": "callgate", "version": version("callgate")}
_CLIENT_META = {mcp_types.CLIENT_INFO_META_KEY: _CLIENT_INFO, mcp_types.CLIENT_CAPABILITIES_META_KEY: {}}


class Connection:
    def __init__(self, channel: Channel, *, probe: bool) -> None:
        self.channel = channel
        self._probe = probe
        self.modern_version: str | None = None
        self._mirrored_arguments: dict[str, dict[tuple[str, ...], str]] = {}

    async def open(self) -> None:
        await self.channel.open()
        client_info = mcp_types.Implementation.model_validate(_CLIENT_INFO)
        session = ClientSession(dispatcher=_Dispatcher(self.channel), client_info=client_info)
        try:
            await (_negotiate(session) if self._probe else _initialize(session))
        except ValidationError:
            raise garbled() from None
        except RuntimeError:
            raise ChannelError("The server speaks no revision of MCP that Callgate does.", Fault.GARBLED) from None
        if session.discover_result:
            self.modern_version = session.protocol_version

    async def list_tools(self) -> Listing:
        mirrors = self.modern_version is not None and isinstance(self.channel, HttpChannel)
        listing = await read_listing(lambda params: self._request("tools/list", params, {}, {}), check_headers=mirrors)
        if mirrors:
            tools = listing.tools.items()
            self._mirrored_arguments = {name: inbound.x_mcp_header_map(tool["inputSchema"]) for name, tool in tools}
        return listing

    async def call(self, tool_name: str, attempt: Attempt) -> Delivery:
        headers: dict[str, str] = {}
        params: Message = {"name": tool_name, "arguments": attempt.arguments}
        meta: Message = {TRACEPARENT: traceparent} if (traceparent := attempt.headers.get(TRACEPARENT)) else {}
        # Only a modern server can be asked again with answers.
        round_trip = attempt.round_trip if self.modern_version else None
        # A modern request speaks for its own caller, though the connection may be shared.
        if self.modern_version:
            headers = inbound.mcp_param_headers(self._mirrored_arguments.get(tool_name, {}), attempt.arguments)
            headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(tool_name)
            if attempt.log_listener:
                meta[mcp_types.LOG_LEVEL_META_KEY] = attempt.log_listener.level
        if round_trip:
            meta[mcp_types.CLIENT_CAPABILITIES_META_KEY] = round_trip.capabilities
            answers = {"inputResponses": round_trip.input_responses, "requestState": round_trip.request_state}
            params |= {key: value for key, value in answers.items() if value is not None}
        try:
            return results.from_result(await self._request("tools/call", params, meta, headers, attempt), round_trip)
        except MCPError as error:
            if error.code == mcp_types.HEADER_MISMATCH:  # Our copy of the tool's schema is out of date.
                self.channel.tools_changed.set()
            return results.from_error(error)

    async def listen_for_changes(self) -> None:
        """Keep open the stream that announces changes to the tools, unless the server turns it down."""
        for delay_seconds in reconnect_delays(LISTEN_AGAIN_SECONDS, 60):
            try:
                if self.modern_version:
                    await self._request("subscriptions/listen", {"notifications": {"toolsListChanged": True}}, {}, {})
                elif isinstance(self.channel, HttpChannel):
                    await self.channel.listen()
                else:
                    return  # A legacy child needs no invitation.
            except MCPError:
                return
            except ChannelError:
                pass
            await asyncio.sleep(delay_seconds)

    def _request(
        self, method: str, params: Message, meta: Message, headers: dict[str, str], attempt: Attempt | None = None
    ) -> Awaitable[Message]:
        if self.modern_version:
            meta = {mcp_types.PROTOCOL_VERSION_META_KEY: self.modern_version, **_CLIENT_META, **meta}
            headers[inbound.MCP_PROTOCOL_VERSION_HEADER] = self.modern_version
            headers[inbound.MCP_METHOD_HEADER] = method
        return self.channel.request(method, {**params, "_meta": meta} if meta else params, headers, attempt)


async def _negotiate(session: ClientSession) -> None:
    """Try a modern version first. Legacy servers refuse the probe in every possible way, silence included."""
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            await session.discover()
        return
    except ChannelError as error:
        if error.delivery.fault is Fault.UNREACHABLE:
            raise
    except (MCPError, TimeoutError, ValidationError, RuntimeError):
        pass
    await _initialize(session)


async def _initialize(session: ClientSession) -> None:
    try:
        await session.initialize()
    except MCPError as error:
        if error.code != mcp_types.UNSUPPORTED_PROTOCOL_VERSION:
            raise
        await session.discover()  # A modern server after all, which was slow to start.


class _Dispatcher:
    """A channel, in the shape that the SDK's session expects."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> Message:
        return await self._channel.request(method, dict(params or {}), opts.get("headers", {}) if opts else {})

    async def notify(self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None) -> None:
        await self._channel.notify({"jsonrpc": "2.0", "method": method, "params": dict(params or {})})

    async def run(self, *_: object, **__: object) -> None:
        """The session is never entered, since the channel does its own reading."""
