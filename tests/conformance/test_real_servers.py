"""Everything on six real servers, directly and through the gateway. Only what docs/clients.md states may differ."""

import base64
import re

import mcp_types as types
import pytest
from mcp import Client, StdioServerParameters

from tests.conformance.real_servers import SERVERS, empty
from tests.support.gateway import ALLOW_ALL

ALL_THE_REST = {**ALLOW_ALL, "id": "the-rest", "resources": ["*"], "prompts": ["*"]}
WHO_ANSWERED = ("dev.callgate/call", types.SERVER_INFO_META_KEY)
NEEDS_A_TASK = {"simulate-research-query"}
# What differs between two direct runs too: the time, and commits, which hold the time.
_CHANGING = re.compile(
    r"\d+:\d\d:\d\d(\s[AP]M)?|\d{4}-\d\d-\d\d|\b(Mon|Tue|Wed|Thu|Fri|Sat|Sun)(\w*day| \w+ \d+ \d+)|\b[0-9a-f]{40}\b"
)


def context(folder):
    """A client that has a person, a model and a folder."""

    async def sample(_, params):
        content = types.TextContent(type="text", text=f"Asked: {params.messages[0].content.text}")
        return types.CreateMessageResult(role="assistant", content=content, model="scripted")

    async def elicit(_, params):
        return types.ElicitResult(action="accept", content={"name": "Ana"} if params.mode == "form" else None)

    async def roots(_):
        return types.ListRootsResult(roots=[types.Root(uri=folder.as_uri(), name="work")])

    return {"sampling_callback": sample, "elicitation_callback": elicit, "list_roots_callback": roots, "cache": None}


def steady(value):
    match value:
        case {"blob": str(blob), "mimeType": "text/plain" | "application/octet-stream"}:
            value = value | {"blob": base64.b64decode(blob).decode()}
    if isinstance(value, dict):
        return {key: steady(each) for key, each in value.items()}
    if isinstance(value, list):
        return [steady(each) for each in value]
    return _CHANGING.sub("…", value) if isinstance(value, str) else value


def plain(model):
    seen = model.model_dump(mode="json", by_alias=True, exclude_none=True)
    for of_the_revision in ("resultType", "ttlMs", "cacheScope"):
        seen.pop(of_the_revision, None)
    meta = {key: value for key, value in seen.pop("_meta", {}).items() if key not in WHO_ANSWERED}
    return steady(seen) | {"_meta": meta}


async def use_everything(client, server, prefix):
    def by_name(entries):
        return {each.name.removeprefix(prefix): plain(each) | {"name": None} for each in entries}

    offers = client.server_capabilities
    seen = {"tools": by_name((await client.list_tools()).tools), "calls": {}, "progress": [], "reads": {}}
    uris = list(server.reads)

    async def on_progress(*report):
        seen["progress"].append(report)

    for step, (name, arguments) in enumerate(server.calls):
        result = await client.call_tool(prefix + name, arguments, progress_callback=on_progress)
        seen["calls"][f"{step} {name}"] = plain(result)
        uris += [block.uri for block in result.content if block.type == "resource_link"]
    resources = (await client.list_resources()).resources if offers.resources else []
    templates = (await client.list_resource_templates()).resource_templates if offers.resources else []
    seen["resources"] = {each.uri: plain(each) for each in resources}
    seen["templates"] = {each.uri_template: plain(each) for each in templates}
    for uri in [*seen["resources"], *uris]:
        seen["reads"][uri] = plain(await client.read_resource(uri))
    seen["prompts"] = by_name((await client.list_prompts()).prompts if offers.prompts else [])
    seen["messages"] = {
        name: plain(await client.get_prompt(prefix + name, server.prompts[name])) for name in seen["prompts"]
    }
    seen["completions"] = []
    for ref, argument, others in server.completions:
        is_prompt = "name" in ref
        ref = types.PromptReference(name=prefix + ref["name"]) if is_prompt else types.ResourceTemplateReference(**ref)
        seen["completions"].append(plain(await client.complete(ref, argument, others)))
    return seen


def differences(direct, through, path=()):
    if isinstance(direct, dict) and isinstance(through, dict):
        for key in sorted(direct.keys() | through.keys()):
            yield from differences(direct.get(key), through.get(key), (*path, key))
    elif direct != through:
        yield path, direct, through


def is_stated(path, direct, through):
    match path:
        case ("tools", _, "execution"):
            return through is None
        case ("tools", _, "execution", "taskSupport"):
            return (direct, through) == ("required", "optional")
        case ("tools", _, "annotations", "idempotentHint"):
            return (direct, through) == (None, True)
        case ("tools", _, "outputSchema", "$schema" | "$defs" | "patternProperties"):
            return True
        case ("tools", _, "outputSchema", "properties", _, _, *_):  # The client has checked each result against it.
            return True
        case ("calls", _, "_meta", "dev.callgate/error"):
            return through["code"] == "tool_error"
        case ("calls", _, "content"):
            said = through[0].get("text", "")
            return said.startswith("tool_error: ") and all(block["text"] in said for block in direct)
    return False


@pytest.mark.parametrize("make", SERVERS)
async def test_a_server_is_the_same_through_the_gateway(node, start, tmp_path, make):
    folder = tmp_path / "work"

    def afresh():
        empty(folder)
        return make(node, folder)

    server = afresh()
    program = StdioServerParameters(command=server.command[0], args=server.command[1:], env=server.env)
    async with Client(program, mode="legacy", **context(folder)) as client:
        direct, instructions = await use_everything(client, server, ""), client.instructions
    assert direct["tools"].keys() - NEEDS_A_TASK == {name for name, _ in server.calls}

    upstream = {"mcp": {"command": server.command, "env": server.env}, "prefix": "real_"}
    gateway = await start(upstreams={"real": upstream}, rules=[ALLOW_ALL, ALL_THE_REST])
    for agent, mode in (("alice", "legacy"), ("bob", "auto")):
        afresh()
        await gateway.until_listed("real_" + server.calls[0][0])
        async with gateway.mcp(agent, mode=mode, **context(folder)) as client:
            through = await use_everything(client, server, "real_")
            assert (instructions or "").strip() in (client.instructions or "")
        assert [each for each in differences(direct, through) if not is_stated(*each)] == []
