"""A load balancer's cookie stays with the session that it was given to."""

from itertools import count

import pytest

from callgate_gateway.upstreams.delivery import Attempt
from tests.support.http_service import http_service
from tests.support.mcp_client import http, running
from tests.support.untidy_server import ANSWER, UntidyServer, raw


@pytest.mark.parametrize("has_sessions", [True, False])
async def test_cookies_are_kept_for_each_session_and_never_across_agents(has_sessions):
    async with http_service() as api:
        server, replicas = UntidyServer(api), count(1)
        greet = server.answers["initialize"]

        def initialize(message):
            response = greet(message)
            response.headers.add("set-cookie", f"replica={next(replicas)}/a+b==; Path=/; HttpOnly")
            response.headers.add("set-cookie", "login=theirs")
            if not has_sessions:
                del response.headers["mcp-session-id"]
            return response

        server.answers |= {"initialize": initialize, "tools/call": raw(ANSWER, **{"set-cookie": "cart=1"})}
        async with running(http(f"{api.url}/mcp", Cookie="login=ours")) as upstream:
            for agent in ("alice", "bob", "alice"):
                assert (await upstream.send("act", Attempt({}, agent=agent))).fault is None
    sent = [set(each.headers["Cookie"].split("; ")) - {"login=ours"} for each in api.received if b"/call" in each.body]
    own = [{"replica=1/a+b=="}, {"replica=2/a+b=="}, {"replica=1/a+b==", "cart=1"}]
    assert sent == (own if has_sessions else [set()] * 3)
    assert all("login=ours" in each.headers["Cookie"] for each in api.received)
