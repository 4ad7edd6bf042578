"""What one replica was given or holds for an MCP client, as another replica sees it."""

import sys

from tests.support import asking_server
from tests.support.mcp_wire import modern
from tests.support.offers import Offers, Server, allow

FORM = {"message": "Go on?", "requestedSchema": {"type": "object", "properties": {}}}
ONE_FORM = {"rounds": [[{"method": "elicitation/create", "params": FORM}]]}


async def test_a_link_that_one_gave_is_followed_by_another(fleet, tmp_path):
    upstreams = {name: Server(tmp_path, name).settings for name in ("docs", "wiki")}
    one, other = await fleet(count=2, upstreams=upstreams, rules=[allow(tools=["*"], resources=["*"])])
    readers = [await Offers(each).ready() for each in (one, other)]
    link = {"content": [{"type": "resource_link", "uri": "tmp://1", "name": "a link"}]}

    links = [
        (await each.call(tool, link))["result"][0]["uri"] for each, tool in ((one, "wiki_say"), (other, "docs_say"))
    ]

    assert links == ["tmp://1", "callgate://docs/tmp://1"]
    assert [await each.read(uri) for each in readers for uri in links] == ["from wiki", "from docs"] * 2
    assert await Offers(other, "bob").read("tmp://1") == "not_found"


async def test_a_held_call_is_not_sent_again_by_another(fleet, tmp_path):
    journal = tmp_path / "heard.jsonl"
    server = {"command": [sys.executable, "-S", asking_server.__file__], "env": {"JOURNAL": str(journal)}}
    one, other = await fleet(count=2, upstreams={"fx": {"mcp": server, "prefix": ""}})
    for each in (one, other):
        await each.until_listed("ask")

    async def ask(replica, **more):
        request = modern("tools/call", {"elicitation": {}}, name="ask", arguments=ONE_FORM, **more)
        request["headers"] |= {"x-run-id": "task", "idempotency-key": "k"}
        return (await replica.http.post("/mcp", **request)).json()["result"]

    asked = await ask(one)
    answers = {key: {"action": "accept"} for key in asked["inputRequests"]}
    retry = {"requestState": asked["requestState"], "inputResponses": answers}

    assert (await ask(other, **retry))["_meta"]["dev.callgate/error"]["executed"] == "unknown"
    assert (await ask(other))["isError"]
    for result in (await ask(one, **retry), await ask(other)):
        assert result["structuredContent"]["responses"] == [{"result": {"action": "accept"}}]
    assert journal.read_text().count('"tools/call"') == 1
