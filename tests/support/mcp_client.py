"""Shorthand for tests of `McpUpstream`."""

from contextlib import asynccontextmanager
from pathlib import Path

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.upstreams.delivery import Attempt
from callgate_gateway.upstreams.mcp.session import SessionHistory
from callgate_gateway.upstreams.mcp.upstream import McpUpstream


def stdio(command, **env):
    return UpstreamSettings(mcp={"command": list(command), "env": env})


def http(url, **headers):
    return UpstreamSettings(mcp={"url": url}, headers=headers)


@asynccontextmanager
async def running(settings, on_listing=lambda: None, wait=True):
    upstream = McpUpstream("fixture", settings, Path.cwd(), on_listing, Clock(), SessionHistory())
    try:
        if wait:
            await upstream.contacted.wait()
        yield upstream
    finally:
        await upstream.close()


async def call(upstream, tool_name, /, **arguments):
    """The structured content of a call that has to succeed."""
    delivery = await upstream.send(tool_name, Attempt(arguments))
    assert delivery.fault is None, (delivery, upstream.problem)
    return delivery.reply.result["structuredContent"]


def text_of(delivery):
    return delivery.reply.result["content"][0]["text"]
