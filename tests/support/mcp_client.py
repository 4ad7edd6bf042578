"""Shorthand for tests of `McpUpstream`."""

from contextlib import asynccontextmanager
from pathlib import Path

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.upstreams.delivery import Attempt
from callgate_gateway.upstreams.mcp import HttpTarget, McpUpstream, StdioTarget
from callgate_gateway.upstreams.mcp.history import SessionHistory


def stdio(command, **env):
    return StdioTarget(tuple(command), env, Path.cwd())


def http(url, **headers):
    return HttpTarget(url, headers)


@asynccontextmanager
async def running(target, on_listing=lambda: None, wait=True):
    settings = UpstreamSettings.model_validate({"mcp": {"command": ["unused"]}})
    upstream = McpUpstream("fixture", target, settings, clock=Clock(), history=SessionHistory(), on_listing=on_listing)
    upstream.start()
    try:
        if wait:
            await upstream.first_contact()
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
