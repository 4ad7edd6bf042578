"""What `check` and the policy commands say of resources and prompts."""

import pytest

from tests.support.gateway import write_deployment
from tests.support.offers import Offers, Server, allow, deny

PAGE, PAY = "file:///manual/a.md", "file:///hr/pay.md"
CHART = {
    "name": "chart",
    "inputSchema": {"type": "object"},
    "annotations": {"readOnlyHint": True},
    "_meta": {"ui": {"resourceUri": "ui://chart"}},
}


@pytest.fixture
def docs(tmp_path):
    prompts = [{"name": "review"}, {"name": "plan"}]
    server = Server(tmp_path, "docs", resources=[PAGE, PAY], templates={"db://{table}": ""}, prompts=prompts, values=[])
    del server.settings["session"]
    return server


@pytest.fixture
def deploy(tmp_path, docs):
    return lambda *rules, **more: write_deployment(
        tmp_path / "d", upstreams={"docs": docs.settings}, rules=rules, **more
    )


async def test_check_names_all_that_is_left_out(callgate, deploy, docs):
    slow = {**CHART, "name": "slow", "_meta": {}, "execution": {"taskSupport": "required"}}
    docs.change(tools=[CHART, slow], resources=[PAGE, PAY, "file:///a/../b"])
    docs.settings["session"] = "shared"
    config = deploy(allow(tools=["*"], resources=["file:///manual/*", "file:///mannual/*"], prompts=["docs_reveiw"]))

    ran = await callgate("check", "-c", config, "--json")

    messages = [problem["message"] for problem in ran.json["problems"]]
    for words in (
        ("1 resource is left out", "no agent", PAY),
        ("1 resource template is left out", "db://{table}"),
        ("2 prompts are left out", "docs_review, docs_plan"),
        ("1 resource is left out", "segment", "file:///a/../b"),
        ("app of docs_chart", "alice, bob", "ui://chart"),
        ("tasks", "slow"),
        ("shared", "sampling"),
        ('"file:///mannual/*" matches no resource',),
        ('"docs_reveiw" matches no prompt', "docs_review"),
    ):
        assert sum(all(word in message for word in words) for message in messages) == 1, (words, messages)
    assert ran.status == 0 and len(messages) == 9


async def test_check_is_content_when_all_is_granted(callgate, deploy, docs):
    docs.change(tools=[CHART])
    config = deploy(allow(tools=["*"], resources=["file:///*", "db://*", "ui://*"], prompts=["docs_*"]))

    assert "no problems" in (await callgate("check", "-c", config)).out


async def test_policy_tests_and_explain_take_resources_and_prompts(callgate, deploy):
    tests = [
        {"agent": "alice", "resource": PAGE, "expect": "allow", "rule": "granted"},
        {"agent": "alice", "resource": "file:///%68r/x", "expect": "deny", "rule": "refused"},
        {"agent": "alice", "prompt": "docs_review", "expect": "allow"},
        {"agent": "alice", "prompt": "docs_plan", "expect": "deny"},
        {"agent": "alice", "prompt": "docs_plna", "expect": "deny"},
    ]
    rules = (
        allow(resources=["*"], prompts=["docs_review"]),
        deny(resources=["file:///hr/*"]),
        allow("old", upstreams=["*"]),
    )
    config = deploy(*rules, policy={"tests": tests})

    faults = [each["fault"] for each in (await callgate("policy", "test", "-c", config, "--json")).json["tests"]]
    told = (await callgate("policy", "explain", "alice", "--resource", PAY, "-c", config, "--json")).json

    assert faults[:4] == [None] * 4 and "no prompt" in faults[4]
    assert (told["tool"], told["decision"], told["rule"]) == ("resources/read:docs", "deny", "refused")
    assert [(each["id"], each["matched"]) for each in told["rules"]] == [
        ("granted", True),
        ("refused", True),
        ("old", False),
    ]
    assert told["rules"][2]["why"] == "it has no `resources`"


async def test_replay_learn_and_search_read_their_records(callgate, start, docs):
    rule = allow(tools=["docs_say"], resources=["file:///manual/*", "db://*"], prompts=["docs_review"])
    gateway = await start(upstreams={"docs": docs.settings}, rules=[rule])
    alice = await Offers(gateway).ready()
    await gateway.call("docs_say", {})
    for uri in (PAGE, PAY, "file:///manual/../x"):
        await alice.read(uri)
    for name in ("docs_review", "docs_plan", "docs_none"):
        await alice.get(name)
    await alice.complete("docs_review", "code")
    await alice.complete("db://{table}", "table")
    await gateway.stop()

    async def run(*words):
        return await callgate(*words, "-c", gateway.config)

    summary = (await run("policy", "replay", "--json")).json["summary"]
    assert (summary["replayed"], summary["changed"], summary["unknown"], summary["skipped"]) == (8, 0, 0, 1)
    assert f"resources/read:docs {PAGE}" in " ".join((await run("audit", "list", "--search", "a.md")).out.split())

    gateway.write("policies/policy.json", {"rules": []})
    gateway.write("policies/old.json", {"rules": [rule]})
    draft = (await run("policy", "learn")).out
    gateway.write("policies/old.json", {"rules": []})
    gateway.write("policies/draft.yaml", draft)
    changes = (await run("policy", "replay", "--json")).json["changes"]
    assert [(each["tool"], each["after"]) for each in changes] == [("completion/complete:docs", "deny")]
