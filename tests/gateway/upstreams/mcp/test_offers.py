"""Resources, prompts and subscriptions, in each caller's own session."""

import asyncio
from dataclasses import replace

import mcp_types as types
import pytest
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import ListenHandler, PromptsListChanged, ResourcesListChanged, ResourceUpdated

from callgate_gateway.upstreams.delivery import Attempt, Fault
from callgate_gateway.upstreams.mcp import listing
from callgate_gateway.upstreams.mcp.subscriptions import NotSubscribed
from callgate_registry.mcp_import import definition_digest
from tests.support.mcp_client import http, running, stdio
from tests.support.mcp_server import Fixture, http_server
from tests.support.offering_server import command, heard
from tests.support.waiting import until


@pytest.fixture
def offering(tmp_path, monkeypatch):
    monkeypatch.setattr("callgate_gateway.upstreams.mcp.session.SIDE_LIST_SECONDS", 60)
    return lambda **options: running(stdio(command(tmp_path, **options)))


async def call(upstream, agent, tool, /, **arguments):
    return await upstream.send(tool, Attempt(arguments, agent=agent))


async def test_all_is_listed_and_can_be_used(offering):
    async with offering() as upstream:
        assert (upstream.instructions, upstream.prompts) == ("Be brief.", [{"name": "greet"}])
        assert [*upstream.resources.resources, *upstream.resources.templates] == ["note://0", "note://{n}"]
        read = await upstream.send("note://0", Attempt({}), method="resources/read")
        assert read.reply.result == {"contents": [{"uri": "note://0", "text": "A note."}]}
        missing = await upstream.send("note://9", Attempt({}), method="resources/read")
        assert (missing.fault, missing.code) == (Fault.TOOL_ERROR, -32002)
        typed = {"ref": {"type": "ref/prompt", "name": "greet"}, "argument": {"name": "to", "value": "A"}}
        completion = (await upstream.send("", Attempt(typed), method="completion/complete")).reply.result["completion"]
        assert (completion["values"][0], len(completion["values"]), completion["hasMore"]) == ("A0", 100, True)


async def test_a_prompt_is_served_only_under_its_pin_and_a_new_one_is_heard_of(offering):
    async with offering() as upstream:
        pinned = definition_digest({"name": "greet"})
        assert upstream.offers("greet", pinned, "prompts") and not upstream.offers("greet", pinned)
        got = await upstream.send("greet", Attempt({"to": "Ann"}), pinned, "prompts/get")
        assert got.reply.result["messages"][0]["content"]["text"] == "Ann"
        attempt = Attempt({"to": "Ann"})
        assert (await upstream.send("greet", attempt, b"other", "prompts/get")).fault is Fault.NO_SESSION
        assert not attempt.sent
        await call(upstream, "", "add_prompt", name="late")
        await until(lambda: len(upstream.prompts) == 2)


@pytest.mark.parametrize("failing", ["tools/list", "prompts/list", "resources/list", "resources/templates/list"])
async def test_a_failing_list_does_not_cost_the_others(offering, failing):
    async with offering(fail={failing: -32603}) as upstream:
        lists = upstream.tools, upstream.prompts, upstream.resources.resources, upstream.resources.templates
        assert (upstream.state, sum(map(bool, lists))) == ("up", 3)
        assert ["-32603" in problem for problem in upstream.listing_problems] == [True]


async def test_a_server_with_no_tools_and_one_bad_resource_works(offering):
    extra = [{"name": "nowhere"}, {"uri": "note://odd", "name": "odd", "size": "big"}]
    async with offering(offers=["resources"], fail={"tools/list": -32603}, extra=extra) as upstream:
        assert (upstream.tools, list(upstream.resources.resources)) == ([], ["note://0", "note://odd"])
        assert len(upstream.listing_problems) == 2


async def test_many_resources_are_bounded_and_not_read_again_by_each_session(offering, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "RESOURCES", replace(listing.RESOURCES, max_entries=2500))
    async with offering(resources=2501) as upstream:
        # The first session reads an incomplete list once more.
        await until(lambda: len(heard(tmp_path, "resources/list")) == 6)
        for agent in ("alice", "bob", "carol"):
            await call(upstream, agent, "roots")
        assert len(upstream.resources.resources) == 2500 and "cut off" in upstream.listing_problems[0]
        assert len(heard(tmp_path, "resources/list")) == 6
        assert await upstream.list_resources("bob", "") is upstream.resources
        pages = len(heard(tmp_path, "resources/list"))
        await upstream.send("note://0", Attempt({}, agent="bob"), method="resources/read")
        await upstream.list_resources("bob", "")
        assert len(heard(tmp_path, "resources/list")) == pages


async def test_a_resource_of_one_session_is_listed_and_announced_only_to_its_owner(offering):
    async with offering() as upstream:
        told = []
        with upstream.watch_resources(told.append):
            await call(upstream, "alice", "make", uri="note://private")
            await call(upstream, "bob", "roots")
            listed = [await upstream.list_resources(agent, "") for agent in ("alice", "bob", "carol")]
        assert ["note://private" in each.resources for each in (*listed, upstream.resources)] == [1, 0, 0, 0]
        assert told == [("alice", None, None)]


async def test_subscriptions_are_counted_and_stay_in_their_session(offering, tmp_path):
    async with offering() as upstream:
        first, second, bobs = [], [], []
        async with upstream.subscribe("note://0", "bob", "", bobs.append):
            async with upstream.subscribe("note://0", "alice", "", first.append):
                async with upstream.subscribe("note://0", "alice", "", second.append):
                    for uri in ("note://0", "note://00", "note://0/part"):
                        await call(upstream, "alice", "touch", uri=uri)
                await call(upstream, "alice", "touch", uri="note://0")
                assert (len(heard(tmp_path, "resources/subscribe")), heard(tmp_path, "resources/unsubscribe")) == (
                    2,
                    [],
                )
            await until(lambda: heard(tmp_path, "resources/unsubscribe"))
        assert (second, first, bobs) == (["note://0", "note://0/part"], [*second, "note://0"], [])


async def test_a_subscription_is_renewed_after_a_crash(offering, tmp_path):
    async with offering() as upstream:
        updates = []
        async with upstream.subscribe("note://0", "alice", "", updates.append):
            await call(upstream, "alice", "exit")
            await until(lambda: updates)
            await call(upstream, "alice", "touch", uri="note://0")
            assert (len(updates), len(heard(tmp_path, "resources/subscribe"))) == (2, 2)


async def test_a_refused_subscription_names_the_cause(offering):
    async with offering(fail={"resources/subscribe": -32601}) as upstream:
        with pytest.raises(NotSubscribed, match="-32601"):
            async with upstream.subscribe("note://0", "alice", "", print):
                pass


class Modern(Fixture):
    def __init__(self, legacy):
        super().__init__(legacy)
        self.names = ["first"]
        self.server = Server(
            "modern",
            instructions="Be modern.",
            on_list_prompts=self.list_prompts,
            on_list_resources=self.list_resources,
            on_read_resource=self.read,
            on_subscriptions_listen=ListenHandler(self.bus),
        )

    async def list_prompts(self, ctx, params):
        return types.ListPromptsResult(prompts=[types.Prompt(name=name) for name in self.names])

    async def list_resources(self, ctx, params):
        return types.ListResourcesResult(resources=[types.Resource(name=n, uri=f"note://{n}") for n in self.names])

    async def read(self, ctx, params):
        return types.ReadResourceResult(contents=[types.TextResourceContents(uri=params.uri, text="A note.")])


async def test_a_modern_server_is_read_and_its_changes_and_updates_are_heard():
    async with http_server(kind=Modern) as server, running(http(server.url)) as upstream:
        assert (upstream.tools, upstream.instructions, upstream.listing_problems) == ([], "Be modern.", [])
        read = await upstream.send("note://é", Attempt({}), method="resources/read")
        assert read.reply.result == {"contents": [{"uri": "note://é", "text": "A note."}]}
        updates = asyncio.Queue()
        async with upstream.subscribe("note://first", "alice", "", updates.put_nowait):
            await server.bus.publish(ResourceUpdated("note://first"))
            assert await updates.get() == "note://first"
        server.names.append("second")
        for change in (PromptsListChanged(), ResourcesListChanged()):
            await server.bus.publish(change)
        await until(lambda: len(upstream.prompts) == len(upstream.resources.resources) == 2)
