"""MCP servers that say what tools they have only to a user. Each caller's own token is used to ask."""

import asyncio
from contextlib import suppress
from functools import lru_cache

from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import Refused, Unavailable
from callgate_gateway.pipeline.authorizing import Authorizer, Credential
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.snapshot_manager import FIRST_LISTING_SECONDS, SnapshotManager
from callgate_gateway.policy.matching import may_allow
from callgate_gateway.runs.halts import Halts
from callgate_gateway.upstreams.credentials.errors import NoToken
from callgate_gateway.upstreams.upstream import Upstream
from callgate_registry.definition import Effect
from callgate_registry.schemas import Schema
from callgate_registry.tool import Tool


@lru_cache(maxsize=256)
def _sign_in_tool(upstream: str, prefix: str) -> Tool:
    description = (
        f"The tools of {upstream} appear once your user has signed in to it. "
        "Call this for a link to show them. When they have finished, list your tools again."
    )
    return Tool(
        f"{prefix or f'{upstream}_'}sign_in", upstream, None, Effect.READ, Schema({"type": "object"}), description
    )


def _aliases(snapshot: Snapshot, upstream: str, prefix: str) -> list[str]:
    """The names that `from` gives to the upstream's tools, whether or not it has listed them."""
    definitions = (entry.definition for entry in snapshot.deployment.definitions)
    sources = {each.name: each.from_ for each in definitions if each.from_}

    def leads_there(name: str) -> bool:
        seen = set()
        while name in sources and name not in seen:
            seen.add(name)
            name = sources[name]
        tool = snapshot.tools.get(name)
        return tool.upstream == upstream if tool else name.startswith(prefix)

    return list(filter(leads_there, sources))


class UserListings:
    def __init__(self, snapshots: SnapshotManager, authorizer: Authorizer, halts: Halts) -> None:
        self._snapshots, self._authorizer, self._halts = snapshots, authorizer, halts

    async def before_listing(self, agent: Agent, run_id: str) -> list[Tool]:
        """Has the agent's servers list their tools. Gives a tool to sign in with for each that still has not."""

        async def ask(upstream: Upstream) -> None:
            with suppress(Refused, NoToken, Unavailable):
                await self._ask(upstream, agent, run_id)

        usable = self._usable(agent)
        await asyncio.gather(*(ask(upstream) for upstream, _ in usable))
        return [
            _sign_in_tool(upstream.name, prefix)
            for upstream, prefix in usable
            if upstream.mcp and not upstream.mcp.tools and (upstream.mcp.needs_user or upstream.has_listed)
            if upstream.settings.auth and upstream.settings.auth.signs_in
        ]

    async def before_call(self, call: Call) -> Tool | None:
        """For a name that no tool has. Gives the tool for signing in, if it is that. Raises Refused or Unavailable."""
        for upstream, prefix in self._usable(call.agent):
            tool, credentials = _sign_in_tool(upstream.name, prefix), upstream.credentials
            assert credentials
            assert upstream.mcp
            names = (tool.name, *_aliases(self._snapshots.snapshot, upstream.name, prefix))
            if call.tool_name not in names and not call.tool_name.startswith(prefix):
                continue
            self._halts.check(call, tool)
            if call.tool_name == tool.name or not upstream.mcp.tools:
                credential = Credential(credentials.identify(call.agent), {})
                await self._authorizer.fetch(call, tool, credentials, credential, FIRST_LISTING_SECONDS)
            with suppress(NoToken):
                await self._ask(upstream, call.agent, call.run_id)
            if call.tool_name == tool.name and tool.name not in self._snapshots.snapshot.tools:
                return tool
        return None

    async def _ask(self, upstream: Upstream, agent: Agent, run_id: str) -> None:
        assert upstream.mcp
        assert upstream.credentials
        deadline = asyncio.get_running_loop().time() + FIRST_LISTING_SECONDS
        before = upstream.mcp.tools
        await upstream.mcp.list_as(agent.name, run_id, upstream.credentials.identify(agent), FIRST_LISTING_SECONDS)
        snapshot = self._snapshots.snapshot
        if upstream.mcp.tools is not before or (upstream.has_listed and not snapshot.tool_counts[upstream.name]):
            await self._snapshots.first_listings(deadline)  # Its pins are being read.

    def _usable(self, agent: Agent) -> list[tuple[Upstream, str]]:
        snapshot, found = self._snapshots.snapshot, []
        for name, upstream in snapshot.upstreams.items():
            if upstream.mcp and upstream.credentials and upstream.credentials.per_user:
                given = snapshot.deployment.settings.upstreams[name].prefix
                prefix = f"{name}_" if given is None else given
                if may_allow(snapshot.deployment.policy.rules, agent, name, prefix, _aliases(snapshot, name, prefix)):
                    found.append((upstream, prefix))
        return found
