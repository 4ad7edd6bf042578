"""A gateway whose upstream `crm` needs each user's consent."""

from contextlib import asynccontextmanager
from dataclasses import dataclass

from tests.support.gateway import tool


@dataclass
class Crm:
    upstream: object
    tools: list
    settings: dict

    async def ask(self, gateway, agent="alice"):
        """The error that has the link. An MCP server's tools are not known until someone has connected."""
        listed = "crm_echo" in await gateway.tool_names(agent)
        return await gateway.error("crm_echo" if listed else "crm_sign_in", agent=agent)

    @property
    def last_account(self):
        return [request for request in self.upstream.guard.accepted if request["method"] in (None, "POST")][-1]["sub"]

    @property
    def last_session(self):
        calls = [headers for headers, message in self.upstream.requests if message.get("method") == "tools/call"]
        return calls[-1]["mcp-session-id"]


@asynccontextmanager
async def crm(issuer, kind="http", **auth):
    """Its tool is `crm_echo`. The issuer is discovered, and the gateway registers itself."""
    auth = {"grant": "authorization_code", "scopes": ["read"], **auth}
    async with issuer.http_upstream() if kind == "http" else issuer.mcp_upstream(kind == "legacy") as upstream:
        place = {"url": upstream.url} if kind == "http" else {"mcp": {"url": upstream.url}}
        tools = [tool("crm_echo", upstream="crm")] if kind == "http" else []
        yield Crm(upstream, tools, {"upstreams": {"crm": place | {"auth": auth}}, "token_key": "0123456789abcdef" * 4})
