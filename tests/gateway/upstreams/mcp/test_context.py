"""A legacy server's questions reach the right client, and roots never widen what the operator allowed."""

import asyncio
import shlex

import pytest

from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.call import LogListener
from callgate_gateway.upstreams.delivery import Attempt
from callgate_gateway.upstreams.mcp.context import context_for, gateway_files
from tests.support.mcp_client import running, stdio, text_of
from tests.support.needs import ROOT, program
from tests.support.offering_server import command, heard
from tests.support.waiting import until


class Client:
    def __init__(self, conversation, *roots):
        self.conversation, self.roots, self.asked, self.logged = conversation, roots, [], []

    async def ask(self, method, params):
        self.asked.append(method)
        if method == "roots/list":
            return {"result": {"roots": [{"uri": root} for root in self.roots]}}
        return {"result": {"action": "accept"}}

    def attempt(self, **arguments):
        return Attempt(
            arguments,
            agent="alice",
            log_listener=LogListener("debug", lambda *entry: self.logged.append(entry)),
            capabilities={"roots": {}} if self.roots else {},
            ask=self.ask,
            conversation=self.conversation,
        )

    async def call(self, upstream, tool):
        return (await upstream.send(tool, self.attempt())).reply.result["structuredContent"]


def reference_server(name):
    return program(f"mcp-server-{name}", ROOT / "tests/conformance/node_modules/.bin")


@pytest.mark.parametrize(
    ("holding", "asking", "relayed"), [("one", "one", True), ("one", "two", False), (None, None, False)]
)
async def test_a_question_or_log_is_passed_on_only_if_its_conversation_is_certain(tmp_path, holding, asking, relayed):
    async with running(stdio(command(tmp_path))) as upstream:
        holder, asker = Client(holding), Client(asking)
        held = asyncio.create_task(holder.call(upstream, "hold"))
        await until(lambda: heard(tmp_path, "tools/call"))
        answer = await asker.call(upstream, "ask")
        await asker.call(upstream, "log")
        assert (bool(answer["answer"]), bool(asker.asked), bool(asker.logged)) == (relayed,) * 3
        assert relayed or "several conversations" in answer["error"]["message"]
        assert holder.asked == holder.logged == []
        await asker.call(upstream, "release")
        await held
        assert (await asker.call(upstream, "ask"))["answer"] == {"action": "accept"}


async def test_a_call_that_was_given_up_may_still_be_the_one_that_asks(tmp_path, monkeypatch):
    monkeypatch.setattr("callgate_gateway.upstreams.mcp.callers.ABANDONED_SECONDS", 3600)
    async with running(stdio(command(tmp_path))) as upstream:
        held = asyncio.create_task(Client("one").call(upstream, "hold"))
        await until(lambda: heard(tmp_path, "tools/call"))
        held.cancel()
        await asyncio.wait([held])
        assert (await Client("two").call(upstream, "ask"))["answer"] is None
        assert (await Client("one").call(upstream, "ask"))["answer"]


async def test_a_shared_session_is_told_of_no_client_and_says_so(tmp_path):
    async with running(UpstreamSettings(mcp={"command": command(tmp_path)}, session="shared")) as upstream:
        client = Client("one")
        assert (await client.call(upstream, "ask"))["error"]["code"] == -32601
        await client.call(upstream, "log")
        assert client.asked == client.logged == []
        assert not heard(tmp_path, "initialize")[0]["params"]["capabilities"].keys() - {"extensions"}
        assert "session: shared" in upstream.left_out[0]


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr("callgate_gateway.upstreams.mcp.roots.UPTAKE_SECONDS", 60)


async def test_each_call_runs_under_its_own_clients_roots(tmp_path, patient):
    async with running(stdio(command(tmp_path, roots=True))) as upstream:
        one, two = Client("one", "file:///one"), Client("two", "file:///two")
        for client in (one, one, two, Client("none"), one):
            assert (await client.call(upstream, "roots"))["roots"] == [{"uri": root} for root in client.roots]
        assert (len(one.asked), len(two.asked)) == (2, 1)
        one.roots = ["file:///moved"]
        upstream.roots_changed("alice")
        assert (await one.call(upstream, "roots"))["roots"] == [{"uri": "file:///moved"}]


async def test_a_server_that_asks_for_roots_only_as_it_starts_is_started_with_the_callers(tmp_path, monkeypatch):
    monkeypatch.setattr("callgate_gateway.upstreams.mcp.roots.UPTAKE_SECONDS", 0.01)
    async with running(stdio(command(tmp_path, roots="once"))) as upstream:
        client = Client("one", "file:///one")
        await asyncio.gather(client.call(upstream, "roots"), client.call(upstream, "roots"))
        assert (len(heard(tmp_path, "initialize")), len(heard(tmp_path, "tools/call"))) == (2, 2)
        assert (await client.call(upstream, "roots"))["roots"] == [{"uri": "file:///one"}]
        await Client("two", "file:///two").call(upstream, "roots")  # By now a restart would lose its state.
        assert len(heard(tmp_path, "initialize")) == 2


async def test_a_line_of_a_servers_log_is_not_taken_for_the_answer(tmp_path):
    async with running(stdio(command(tmp_path))) as upstream:
        assert (await upstream.send("log", Attempt({}))).fault is None


def test_no_root_opens_the_environment_file_or_the_folder_that_it_links_to(tmp_path):
    (tmp_path / "gate").mkdir()
    (tmp_path / "gate/callgate.yaml").write_text("agents: {me: {key: k1}}")
    (tmp_path / "gate/callgate.env").symlink_to(tmp_path / "vault/keys")
    own = gateway_files(load_deployment(tmp_path / "gate/callgate.yaml"))
    context = context_for(UpstreamSettings(mcp={"command": ["server"]}), tmp_path, own)
    passed = [bool(context.safe_root((tmp_path / root).as_uri())) for root in ("gate/callgate.env", "vault", "work")]
    assert passed == [False, False, True]


@pytest.mark.parametrize(
    ("line", "env", "passed"),
    [
        ("npx -y @modelcontextprotocol/server-filesystem", {}, True),
        ("node server.js stdio", {"PATH": "/usr/bin", "API": "https://example.com/v1"}, True),
        ("server data", {}, False),
        ("server .", {}, False),
        ("server --root=data", {}, False),
        ("server ~/made-later", {}, False),
        ("docker run -i image /only-in-the-container", {}, False),
        ("sh -c 'server data'", {}, False),
        ("server", {"ALLOWED": "data,other"}, False),
    ],
)
def test_roots_are_withheld_from_a_command_that_names_a_folder(tmp_path, line, env, passed):
    (tmp_path / "data").mkdir()
    (tmp_path / "server.js").touch()
    mcp = {"command": shlex.split(line), "env": env}
    context = context_for(UpstreamSettings(mcp=mcp), tmp_path)
    assert (context.roots, context.left_out is None) == (passed, passed)
    assert context_for(UpstreamSettings(mcp=mcp, roots=not passed), tmp_path).roots is not passed


@pytest.mark.parametrize("folders", ["none", "on the command line", "in a script"])
async def test_the_filesystem_server_takes_roots_only_if_it_was_given_no_folders(tmp_path, folders, patient):
    for name in ("given", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    line = [reference_server("filesystem"), *([] if folders == "none" else [str(tmp_path / "given")])]
    if folders == "in a script":
        (tmp_path / "start.sh").write_text(f"exec {shlex.join(line)}")
        line = ["sh", str(tmp_path / "start.sh")]
    async with running(stdio(line)) as upstream:
        client = Client("one", (tmp_path / "other").as_uri())
        paths = [str(tmp_path / name / "file") for name in ("other", "given")]
        read = [(await upstream.send("read_text_file", client.attempt(path=path))).fault is None for path in paths]
        assert read == [folders == "none", folders != "none"]
        assert bool(upstream.left_out) is (folders != "none")


async def test_the_everything_server_lists_its_tools_for_capable_clients_and_gets_roots(patient):
    async with running(stdio([reference_server("everything")])) as upstream:
        needing = {"get-roots-list", "trigger-elicitation-request", "trigger-sampling-request"}
        await until(lambda: needing <= {tool["name"] for tool in upstream.tools})
        for name in ("one", "two"):
            attempt = Client(name, f"file:///{name}").attempt()
            assert f"file:///{name}" in text_of(await upstream.send("get-roots-list", attempt))


@pytest.mark.parametrize(
    ("root", "passed"),
    [("work", True), ("", False), ("gate", False), ("gate/state/deep", False), ("link", False), ("work/%2e%2e", False)],
)
def test_no_root_opens_the_gateways_own_files(tmp_path, root, passed):
    (tmp_path / "link").symlink_to(tmp_path / "gate")
    own = [tmp_path / "gate/callgate.yaml", tmp_path / "gate/state"]
    context = context_for(UpstreamSettings(mcp={"command": ["server"]}), tmp_path, own)
    assert bool(context.safe_root(f"{tmp_path.as_uri()}/{root}")) is passed
    assert context.safe_root("~") is None
