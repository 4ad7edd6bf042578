"""Finding out how a server wants to be spoken to: which revision and, over HTTP, which transport."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version

import mcp_types
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import MCP_METHOD_HEADER, MCP_PROTOCOL_VERSION_HEADER
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS

from callgate_gateway.core.result import HttpReply
from callgate_gateway.upstreams.delivery import Fault
from callgate_gateway.upstreams.mcp.channel import Channel, ChannelError, Message
from callgate_gateway.upstreams.mcp.http import HttpChannel
from callgate_gateway.upstreams.mcp.stdio import StdioChannel

PROBE_SECONDS = 5.0

_CLIENT_INFO = {"name": "callgate", "version": version("callgate")}
CLIENT_META = {mcp_types.CLIENT_INFO_META_KEY: _CLIENT_INFO, mcp_types.CLIENT_CAPABILITIES_META_KEY: {}}
_LEGACY_VERSIONS = ("2024-10-07", *HANDSHAKE_PROTOCOL_VERSIONS)  # The TypeScript SDK still takes the first.


@dataclass(frozen=True, slots=True)
class Greeting:
    version: str
    capabilities: Message
    instructions: str | None

    @property
    def modern(self) -> bool:
        return self.version in MODERN_PROTOCOL_VERSIONS


async def shake_hands(channel: Channel, *, probe: bool, capabilities: Message | None = None) -> Greeting:
    """Open the channel and agree on a revision. `capabilities` are declared to a legacy server."""
    declared = capabilities or {}
    await channel.open()
    if probe and isinstance(channel, StdioChannel):
        try:
            with channel.on_trial():
                return await _probe(channel) or await _initialize(channel, declared)
        except (ChannelError, MCPError):
            # Some servers exit, or refuse all that follows, if their first message is not `initialize`.
            await channel.restart()
    elif probe and (greeting := await _probe(channel)):
        return greeting
    try:
        return await _initialize(channel, declared)
    except ChannelError as error:
        if not (isinstance(channel, HttpChannel) and _may_be_http_sse(error) and await channel.switch_to_http_sse()):
            raise
    return await _initialize(channel, declared)


async def _probe(channel: Channel) -> Greeting | None:
    """Try a modern revision. Legacy servers refuse that in every possible way, silence included."""
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            return await _discover(channel)
    except ChannelError as error:
        if error.delivery.fault is Fault.UNREACHABLE:
            raise
    except (MCPError, TimeoutError):
        pass
    return None


async def _discover(channel: Channel) -> Greeting:
    method, revision = "server/discover", MODERN_PROTOCOL_VERSIONS[-1]
    params = {"_meta": {mcp_types.PROTOCOL_VERSION_META_KEY: revision, **CLIENT_META}}
    result = await channel.request(method, params, {MCP_PROTOCOL_VERSION_HEADER: revision, MCP_METHOD_HEADER: method})
    if not isinstance(offered := result.get("supportedVersions"), list) or revision not in offered:
        raise _no_shared_revision()
    return _greeting(revision, result)


async def _initialize(channel: Channel, capabilities: Message, revision: str = _LEGACY_VERSIONS[-1]) -> Greeting:
    params = {"protocolVersion": revision, "capabilities": capabilities, "clientInfo": _CLIENT_INFO}
    try:
        result = await channel.request("initialize", params, {})
    except MCPError as error:
        offered = error.data.get("supported") if isinstance(error.data, dict) else None
        offered = offered if isinstance(offered, list) else []
        if older := [each for each in _LEGACY_VERSIONS if each in offered and each < revision]:
            return await _initialize(channel, capabilities, older[-1])
        if offered and MODERN_PROTOCOL_VERSIONS[-1] not in offered:
            raise _no_shared_revision() from None
        # It may be a modern server after all, which was slow to start or was not probed.
        if error.code == mcp_types.UNSUPPORTED_PROTOCOL_VERSION:
            return await _discover(channel)
        with suppress(ChannelError):
            if greeting := await _probe(channel):
                return greeting
        raise
    if (agreed := result.get("protocolVersion") or revision) not in _LEGACY_VERSIONS:
        raise _no_shared_revision()
    await channel.notify({"jsonrpc": "2.0", "method": "notifications/initialized"})
    return _greeting(agreed, result)


def _greeting(revision: str, result: Message) -> Greeting:
    capabilities, instructions = result.get("capabilities"), result.get("instructions")
    stated = capabilities.items() if isinstance(capabilities, dict) else ()
    # PHP writes an empty object as [], and some servers write true.
    offered = {name: each if isinstance(each, dict) else {} for name, each in stated if each not in (None, False)}
    return Greeting(revision, offered, instructions if isinstance(instructions, str) else None)


def _may_be_http_sse(error: ChannelError) -> bool:
    """Such a server's URL takes only GET."""
    if isinstance(reply := error.delivery.reply, HttpReply):
        return reply.status == 501 or (400 <= reply.status < 500 and reply.status not in (401, 429))
    return error.delivery.fault is Fault.GARBLED


def _no_shared_revision() -> ChannelError:
    known = f"{HANDSHAKE_PROTOCOL_VERSIONS[0]} to {MODERN_PROTOCOL_VERSIONS[-1]}"
    return ChannelError(f"The server speaks no revision of MCP that Callgate does ({known}).", Fault.GARBLED)
