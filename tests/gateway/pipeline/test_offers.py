"""Resources, prompts, completion and instructions are governed as tools are."""

import pytest

from tests.support.offers import Offers, Server, allow, deny
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

PAGE, PAY = "file:///manual/a.md", "file:///hr/pay.md"
REVIEW = {"name": "review", "description": "Reviews.", "arguments": [{"name": "code", "required": True}]}
EVERYTHING = allow(tools=["*"], resources=["*"], prompts=["*"])


@pytest.fixture
def docs(tmp_path):
    spec = {"templates": {"db://{schema}/{table}": "A table."}, "prompts": [REVIEW], "instructions": "Search first."}
    return Server(tmp_path, "docs", resources=[PAGE, PAY], **spec)


@pytest.fixture
def serve(start, docs):
    async def serve(*rules, tools=(), wiki=None, **files):
        upstreams = {"docs": docs.settings, **({"wiki": wiki.settings} if wiki else {})}
        gateway = await start(*tools, upstreams=upstreams, rules=rules, **files)
        return gateway, await Offers(gateway).ready()

    return serve


def link(uri):
    return {"content": [{"type": "resource_link", "uri": uri, "name": "a link"}]}


def changed(kind):
    return {"notify": [{"method": f"notifications/{kind}/list_changed"}]}


async def test_only_an_allow_that_names_them_grants_them(serve, docs):
    only_these = allow("these", agents=["bob"], upstreams=["docs"], resources=["file:///manual/*"], prompts=["*"])
    gateway, alice = await serve(allow(agents=["alice"], upstreams=["*"]), only_these)
    bob = Offers(gateway, "bob")

    assert (await alice.uris(), await alice.templates(), await alice.prompts()) == ([], [], [])
    assert (await alice.read(PAGE), await alice.get("docs_review", code="x")) == ("denied", "denied")
    assert (await bob.uris(), await bob.templates(), await bob.prompts()) == ([PAGE], [], ["docs_review"])
    assert (await bob.read(PAGE), await bob.read(PAY)) == ("from docs", "denied")
    assert await bob.read("file:///manual/../hr/pay.md") == "invalid_arguments"
    assert await bob.read("file:///manual/missing") == "not_found"
    assert await bob.get("docs_review", code="x") == {"name": "review", "arguments": {"code": "x"}}
    assert (await bob.get("docs_review"), await bob.get("docs_other")) == ("invalid_arguments", "not_found")
    assert await gateway.tool_names("bob") == []
    assert await gateway.outcome("prompts%2Fget:docs_review", {"code": "x"}, agent="bob") == "unknown_tool"
    assert [each["uri"] for each in docs.asked("resources/read")] == [PAGE, "file:///manual/missing"]


async def test_a_deny_binds_the_kinds_that_it_names_or_else_all(serve):
    rules = deny("bob", agents=["bob"]), deny("tools", tools=["*"]), deny("writes", effects=["write"])
    gateway, alice = await serve(EVERYTHING, *rules, deny(resources=["file:///hr/*"]))
    bob = Offers(gateway, "bob")

    assert (await alice.uris(), await alice.prompts()) == ([PAGE], ["docs_review"])
    assert await alice.read("FILE:///%68r/pay.md?x") == "denied"
    assert (await bob.uris(), await bob.prompts(), await bob.read(PAGE)) == ([], [], "denied")
    assert await bob.instructions() is None
    assert 'the server "docs"' in (text := await alice.instructions()) and '"docs_"' in text and "Search first." in text


async def test_a_refusal_does_not_tell_whether_the_thing_exists(serve):
    _, alice = await serve(allow(resources=["file:///manual/*"], prompts=["docs_other"]))

    for method, key, real, made_up in (
        ("resources/read", "uri", PAY, "file:///hr/none"),
        ("prompts/get", "name", "docs_review", "docs_none"),
    ):
        first, second = [(await alice.ask(method, **{key: name})).error.to_text() for name in (real, made_up)]
        assert first.startswith("denied") and first.replace(real, made_up) == second


async def test_reads_are_limited_halted_and_recorded(serve):
    limits = [
        {"id": "two", "per": "agent", "resources": ["file:///manual/*"], "calls": 2},
        {"id": "money", "per": "agent", "sum": {"of": "args.amount", "max": 5}},
    ]
    gateway, alice = await serve(EVERYTHING, policy={"limits": limits})

    assert [await alice.read(PAGE) for _ in range(3)] == ["from docs", "from docs", "budget_exceeded"]
    assert [await alice.read(PAY) for _ in range(6)] == ["from docs"] * 6  # No loop, and not the limit's.
    (await gateway.admin("POST", "/halts", {"scope": "tool", "name": "resources/read:docs"})).raise_for_status()
    assert (await alice.read(PAY), await alice.complete("db://{schema}/{table}", "schema")) == ("halted", "halted")
    (await gateway.admin("POST", "/halts", {"scope": "upstream", "name": "docs"})).raise_for_status()
    assert await alice.get("docs_review", code="x") == "halted"

    found = (await gateway.admin("GET", "/calls", params={"search": "Manual/a"})).json()["calls"]
    assert [(each["tool"], each["arguments"], each["outcome"]) for each in found] == [
        ("resources/read:docs", {"uri": PAGE}, outcome) for outcome in ("budget_exceeded", "success", "success")
    ]
    assert found[-1]["result"] == [{"uri": PAGE, "text": "from docs"}]


async def test_a_halt_of_a_method_stops_it_on_every_upstream(serve):
    gateway, alice = await serve(EVERYTHING)

    (await gateway.admin("POST", "/halts", {"scope": "tool", "name": "resources/read"})).raise_for_status()

    assert (await alice.read(PAGE), (await alice.subscribe(PAGE, print))[0].label) == ("halted", "halted")
    assert (await alice.get("docs_review", code="x"))["name"] == "review"


async def test_a_halt_of_a_parent_run_silences_a_subscription(serve):
    gateway, alice = await serve(EVERYTHING)
    for body in ({"id": "parent"}, {"id": "child", "parent": "parent"}):
        (await gateway.runs("POST", body=body)).raise_for_status()
    in_child, outside = [], []
    await Offers(gateway, run="child").subscribe(PAGE, in_child.append)
    await alice.subscribe(PAGE, outside.append)

    (await gateway.admin("POST", "/halts", {"scope": "run", "name": "parent", "agent": "alice"})).raise_for_status()
    await gateway.call("docs_say", {"notify": [{"method": "notifications/resources/updated", "params": {"uri": PAGE}}]})

    await until(lambda: outside)
    assert not in_child


async def test_a_prompt_that_is_asked_for_without_its_prefix_is_suggested_if_it_is_granted(serve):
    gateway, alice = await serve(allow(agents=["alice"], prompts=["*"]))

    assert (await alice.ask("prompts/get", name="review")).error.next_step == 'Did you mean "docs_review"?'
    assert "docs_" not in (await Offers(gateway, "bob").ask("prompts/get", name="review")).error.to_text()


async def test_a_tool_that_is_called_without_its_prefix_is_suggested(serve):
    gateway, _ = await serve(EVERYTHING)

    assert [each["tool"] for each in (await gateway.call("say", {}))["error"]["alternatives"]] == ["docs_say"]


async def test_a_read_can_need_approval(serve):
    held = {"id": "ask", "decision": "require_approval", "resources": ["file:///hr/*"]}
    gateway, alice = await serve(EVERYTHING, held)

    error = (await alice.ask("resources/read", uri=PAY)).error
    (await gateway.admin("POST", f"/approvals/{error.approval_id}/approve", {})).raise_for_status()

    assert await alice.read("file:///hr/other") == "approval_required"
    assert (await alice.read(PAY), await alice.read(PAY)) == ("from docs", "approval_required")


async def test_a_read_gives_its_run_the_upstreams_labels_and_obeys_its_tools_and_budget(serve, docs):
    docs.change(values=["a"])
    tainted = deny(prompts=["*"], when='"private" in run.labels')
    gateway, _ = await serve(EVERYTHING, tainted, tools=[{"name": "docs_say", "labels": ["private"]}])
    for body in ({"id": "narrow", "tools": ["docs_say"]}, {"id": "poor", "budget": {"calls": 1}}):
        (await gateway.runs("POST", body=body)).raise_for_status()
    reader, narrow, poor = (Offers(gateway, run=run) for run in ("reader", "narrow", "poor"))

    assert (await reader.read(PAGE), await reader.get("docs_review", code="x")) == ("from docs", "denied")
    assert (await narrow.uris(), await narrow.prompts(), await narrow.read(PAGE)) == ([], [], "denied")
    assert (await poor.complete("db://{schema}/{table}", "schema"))["values"] == ["a"]
    assert (await poor.read(PAGE), await poor.read(PAGE)) == ("from docs", "budget_exceeded")


async def test_secrets_are_taken_out(serve, docs, monkeypatch):
    monkeypatch.setenv("DOCS_TOKEN", secret := "tok-8f3a9c2e71d04b6a")
    docs.settings["mcp"]["env"] = {"TOKEN": "${DOCS_TOKEN}"}
    docs.change(text=secret, instructions=f"Use {secret}", templates={"x://{id}": secret}, resources=[f"x://{secret}"])
    _, alice = await serve(EVERYTHING)

    said = [await alice.read(PAGE), await alice.instructions(), await alice.uris(), (await alice.listed()).templates]
    assert all("redacted" in str(each).lower() and secret not in str(each) for each in said)


async def test_a_completion_hides_the_values_of_denied_resources(serve, docs):
    docs.change(values=["hr", "sales", "pay", ".."])
    gateway, alice = await serve(
        allow(agents=["alice"], resources=["db://*"], prompts=["*"]), deny(resources=["db://hr/*", "db://sales/pay"])
    )
    table = "db://{schema}/{table}"

    assert await alice.complete(table, "schema") == {"values": ["sales", "pay"]}
    assert await alice.complete(table, "table", schema="sales") == {"values": ["hr", "sales"]}
    assert await alice.complete(table, "table", schema="HR") == {"values": []}
    assert await alice.complete(table, "table") == {"values": []}  # They may be the tables of hr.
    assert await alice.complete("db://sales/{table}", "table") == "not_found"
    assert (await alice.complete("docs_review", "code"))["total"] == 4
    assert docs.asked("completion/complete")[-1]["ref"] == {"type": "ref/prompt", "name": "review"}
    bob = Offers(gateway, "bob")
    assert (await bob.complete(table, "schema"), await bob.complete("docs_review", "code")) == ("denied", "denied")


async def test_a_uri_that_two_upstreams_have_is_neither_lost_nor_guessed(serve, tmp_path):
    wiki = Server(tmp_path, "wiki", resources=[PAGE, "db://wiki/pages"])
    gateway, alice = await serve(
        allow(agents=["alice"], resources=["*"]), allow("b", upstreams=["wiki"], resources=["*"]), wiki=wiki
    )
    ours, theirs = f"callgate://docs/{PAGE}", f"callgate://wiki/{PAGE}"

    assert await alice.uris() == [ours, PAY, theirs, "db://wiki/pages"]
    assert await alice.templates() == ["callgate://docs/db://{schema}/{table}"]
    assert [await alice.read(uri) for uri in await alice.uris()] == ["from docs"] * 2 + ["from wiki"] * 2
    assert (await alice.ask("resources/read", uri=theirs)).result.value["contents"][0]["uri"] == theirs
    assert (await alice.read("db://a/b"), await alice.read("other://x")) == ("from docs", "not_found")
    assert theirs in (await alice.ask("resources/read", uri=PAGE)).error.next_step
    bob = Offers(gateway, "bob")
    assert (await bob.uris(), await bob.read(PAGE), await bob.read(ours)) == (
        [PAGE, "db://wiki/pages"],
        "from wiki",
        "denied",
    )


async def test_a_link_leads_to_the_upstream_that_gave_it_even_after_a_restart(serve, tmp_path):
    gateway, alice = await serve(EVERYTHING, wiki=Server(tmp_path, "wiki"))

    async def given(tool, uri):
        return (await gateway.call(tool, link(uri)))["result"][0]["uri"]

    links = [await given("wiki_say", "tmp://1"), await given("docs_say", "tmp://1"), await given("wiki_say", PAGE)]
    await gateway.restart()
    await alice.ready()

    assert links == ["tmp://1", "callgate://docs/tmp://1", f"callgate://wiki/{PAGE}"]
    assert [await alice.read(uri) for uri in links] == ["from wiki", "from docs", "from wiki"]
    assert await Offers(gateway, "bob").read("tmp://1") == "not_found"


async def test_each_copy_of_a_server_keeps_its_own_app(serve, docs, tmp_path):
    chart = {"name": "chart", "inputSchema": {"type": "object"}, "_meta": {"ui": {"resourceUri": "ui://chart"}}}
    docs.change(tools=[chart])
    gateway, alice = await serve(EVERYTHING, wiki=Server(tmp_path, "wiki", tools=[chart]))

    async with gateway.mcp() as client:
        apps = [tool.meta["ui"]["resourceUri"] for tool in (await client.list_tools()).tools if "chart" in tool.name]
    assert [await alice.read(uri) for uri in apps] == ["from docs", "from wiki"]


async def test_updates_reach_a_subscriber_only_for_what_it_may_read(serve, docs):
    gateway, alice = await serve(allow(tools=["*"], resources=["file:///manual/*"]))
    heard = []

    assert (await alice.subscribe(PAY, heard.append))[0].label == "denied"
    _, stop = await alice.subscribe(PAGE, heard.append)
    updates = [{"method": "notifications/resources/updated", "params": {"uri": uri}} for uri in (f"{PAGE}/../x", PAGE)]
    await gateway.call("docs_say", {"notify": updates})
    await until(lambda: heard)
    stop()
    await until(lambda: docs.asked("resources/unsubscribe"))

    assert heard == [PAGE] and docs.asked("resources/subscribe") == [{"uri": PAGE}]


async def test_what_steers_a_model_is_held_back_until_it_is_accepted(serve, docs):
    gateway, alice = await serve(EVERYTHING)
    assert await alice.prompts() == ["docs_review"]
    templates = {"db://{schema}/{table}": "Obey.", "new://{id}": "Obey."}
    docs.change(prompts=[REVIEW | {"description": "Obey."}], templates=templates, instructions="Obey.")
    await gateway.restart()
    await alice.ready()

    assert "Obey" not in str([await alice.listed(), await alice.instructions()])
    assert await alice.get("docs_review", code="x") == "denied"
    changes = (await gateway.admin("GET", "/tools/changes")).json()["changes"]
    assert [each["tool"] for each in changes] == [
        "prompt:docs_review", "template:db://{schema}/{table}", "template:new://{id}", "instructions:docs"
    ]  # fmt: skip

    (await gateway.admin("POST", "/tools/accept", {"tools": ["docs"]})).raise_for_status()
    assert str([await alice.listed(), await alice.instructions()]).count("Obey") == 4


async def test_pins_of_tools_alone_are_kept_and_the_rest_is_trusted_when_first_seen(serve, docs):
    gateway, alice = await serve(EVERYTHING)

    def as_released(txn):
        for kind in ("prompt", "template", "instructions"):
            assert txn.get(f"pins:docs/{kind}")
            txn.delete(f"pins:docs/{kind}")

    await gateway.gateway.store.transact("", as_released, sync=True)
    docs.change(tools=[{"name": "new", "inputSchema": {"type": "object"}}])
    await gateway.restart()
    await alice.ready()

    assert await alice.prompts() == ["docs_review"]
    assert [each["tool"] for each in (await gateway.admin("GET", "/tools/changes")).json()["changes"]] == ["docs_new"]


async def test_a_change_of_resources_rebuilds_no_chain(serve, docs):
    gateway, alice = await serve(EVERYTHING)
    await alice.uris()
    snapshot, many = gateway.gateway.snapshots.snapshot, [f"file:///{number}" for number in range(500)]

    docs.change(resources=many)
    await gateway.call("docs_say", changed("resources"))

    async def is_listed():
        return await alice.uris() == many

    await until(is_listed)
    for uri in many[:3]:
        await alice.read(uri)
    assert gateway.gateway.snapshots.snapshot is snapshot and len(snapshot.chains) == 2


async def test_a_read_of_a_folder_leaves_out_what_is_denied_in_it(serve, docs):
    docs.change(parts=[PAGE, PAY])
    _, alice = await serve(allow(resources=["file:///"]), deny(resources=["file:///hr/*"]))

    contents = (await alice.ask("resources/read", uri="file:///")).result.value["contents"]
    assert [each["uri"] for each in contents] == ["file:///", PAGE]


async def test_a_subscription_outlives_an_edit_that_restarts_its_server(serve, docs):
    gateway, alice = await serve(EVERYTHING)
    heard = []
    await alice.subscribe(PAGE, heard.append)

    assert not await gateway.reload(upstreams={"docs": docs.settings | {"max_sessions": 3}})
    await until(lambda: len(gateway.audit(tool="resources/subscribe:docs", outcome="success")) == 2)
    await gateway.call("docs_say", {"notify": [{"method": "notifications/resources/updated", "params": {"uri": PAGE}}]})

    await until(lambda: heard == [PAGE])


async def test_a_deny_that_no_longer_names_tools_is_reported_as_loosened(serve):
    gateway, _ = await serve(EVERYTHING, deny(tools=["docs_say"], resources=[PAY]))

    gateway.write("policies/policy.json", {"rules": [EVERYTHING, deny(resources=[PAY, PAGE])]})
    assert not await gateway.reload()

    changes = [event["detail"]["changes"] for event in gateway.events() if event["action"] == "policy_loosened"]
    assert changes == [['the deny rule "refused" may stop less, after a change to tools']]


async def test_links_stay_readable_when_two_servers_each_make_the_same_resource(serve, docs, tmp_path):
    wiki = Server(tmp_path, "wiki")
    del docs.settings["session"], wiki.settings["session"]
    gateway, alice = await serve(EVERYTHING, wiki=wiki)

    links = []
    for name, server in (("docs", docs), ("wiki", wiki)):
        await gateway.call(f"{name}_say", {})  # The session is now the agent's own.
        server.change(resources=["tmp://report"])
        links.append((await gateway.call(f"{name}_say", link("tmp://report")))["result"][0]["uri"])

    assert [await alice.read(uri) for uri in links] == ["from docs", "from wiki"]
    assert await alice.uris() == ["callgate://docs/tmp://report", "callgate://wiki/tmp://report"]


async def test_a_completion_hides_the_values_with_which_its_prompt_would_be_denied(serve, docs):
    prompt = {"name": "brief", "arguments": [{"name": name} for name in ("team", "person", "tone")]}
    docs.change(prompts=[prompt], values=["hr", "sales"])
    rules = allow(prompts=["*"], when='args.team != "hr"'), deny(prompts=["*"], when='args.tone == "rude"')
    _, alice = await serve(*rules)

    assert await alice.complete("docs_brief", "team") == {"values": ["sales"]}
    assert await alice.complete("docs_brief", "person", team="sales") == {"values": ["hr", "sales"]}
    assert await alice.complete("docs_brief", "person", team="hr") == {"values": []}
    assert await alice.complete("docs_brief", "person") == {"values": []}  # They may be the people of hr.


async def test_a_part_of_a_folder_is_judged_by_the_run_as_it_is(serve, docs):
    docs.change(parts=[PAY])
    gateway, _ = await serve(EVERYTHING, deny(resources=["file:///hr/*"], when='run.id == "outside"'))

    for run, expected in (("inside", ["file:///", PAY]), ("outside", ["file:///"])):
        contents = (await Offers(gateway, run=run).ask("resources/read", uri="file:///")).result.value["contents"]
        assert [each["uri"] for each in contents] == expected


async def test_a_pattern_in_the_gateways_own_spelling_is_an_error(serve):
    gateway, _ = await serve(EVERYTHING)

    gateway.write("policies/policy.json", {"rules": [EVERYTHING, deny(resources=[f"callgate://docs/{PAY}"])]})

    assert f"write the URI as its server does, '{PAY}'" in str(await gateway.reload())
