import html
import json
import re
import sys
from html.parser import HTMLParser

import pytest

from callgate_gateway.console import text
from callgate_gateway.console.browser import link
from tests.gateway.upstreams.test_pins import SERVER
from tests.support.console import submit
from tests.support.faults import audit_log_unreadable
from tests.support.gateway import ALLOW_ALL, tool
from tests.support.waiting import until

MARKUP = "\"'><blink id=x>{{7*7}}"


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.elements = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def values(self, *names):
        return [attributes[name] for _, attributes in self.elements for name in names if name in attributes]


async def words(web, path="", **query):
    page = (await web.get(link(path, **query))).text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


async def crawl(web):
    """Every page that links lead to."""
    pages, waiting = {}, {"/console"}
    while waiting:
        address = waiting.pop()
        pages[address] = await web.get(address)
        links = Parsed(pages[address].text).values("href", "src")
        assert all(each.startswith(("/console", "#")) for each in links)
        waiting |= {each for each in links if each.startswith("/") and not re.search("period=|format=", each)}
        waiting -= pages.keys()
    return pages


async def loop_until_paused(gateway, run):
    outcomes = [await gateway.outcome("read", {"page": 1}, run=run) for _ in range(6)]
    assert outcomes == ["success"] * 3 + ["loop_detected"] * 2 + ["halted"]


async def test_every_page_is_under_the_policy_and_shows_others_text_as_text(start, api, visitor):
    rules = [ALLOW_ALL, {"id": MARKUP, "decision": "require_approval", "tools": ["pay"], "message": MARKUP}]
    gateway = await start(tool("read", description=MARKUP), tool("pay", "POST", description=MARKUP), rules=rules)
    api.always("/read", {MARKUP: MARKUP + "\u202e"})
    await gateway.runs("POST", body={"id": MARKUP, "goal": MARKUP + "\u202e"})
    for name in ("read", MARKUP, "pay"):
        await gateway.call(name, {MARKUP: MARKUP, "to": "\u202e"}, run=MARKUP)
    await gateway.post("read", agent="nobody")
    await gateway.admin("POST", "/halts", {"scope": "run", "agent": "alice", "name": MARKUP, "reason": MARKUP})

    pages = await crawl(await visitor(gateway, "admin"))
    assert sum("&lt;blink" in page.text for page in pages.values()) > 12
    for address, page in pages.items():
        assert page.status_code == 200, address
        policy = page.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert "\u202e" not in page.text
        for tag, attributes in Parsed(page.text).elements:
            assert tag not in ("blink", "style"), address
            assert tag != "script" or attributes["src"] == "/console/static/inbox.js", address
            assert not any(name == "style" or name.startswith("on") for name in attributes)


@pytest.mark.parametrize("hidden", ["\u202e", "\u200b", "\x7f", "\x85", "\xa0", "\u3164", "\ufe0f", "\U000e0041"])
def test_what_is_invisible_in_arguments_is_marked(hidden):
    for value in ({f"a{hidden}": 1}, [f"{hidden}<b>" + "x" * 200_000]):
        shown = text.json_block(value)
        assert text.hides(value) and hidden not in shown and "<b>" not in shown
        assert f"{ord(hidden):x}" in re.search("<mark>(.*?)</mark>", shown)[1]


def test_arguments_are_shown_exactly():
    value = {"n": 10**30, "text": 'é 日本 "a": \\u202e <&>\n', "list": [-1.5e-9, None, True, {}]}
    assert json.loads(html.unescape(re.sub("<.*?>", "", text.json_block(value)))) == value
    assert not text.hides(value)


@pytest.mark.parametrize("role", ["auditor", "approver", "admin"])
async def test_a_role_is_offered_and_allowed_only_its_own_actions(gateway, visitor, role):
    approval = (await gateway.error("pay", {"amount": 5}))["approval_id"]
    await loop_until_paused(gateway, "r")
    halt = (await gateway.admin("POST", "/halts", {"scope": "agent", "name": "bob"})).json()["id"]
    forms = {
        f"/console/approvals/{approval}/approve": ("approver", "admin"),
        f"/console/approvals/{approval}/reject": ("approver", "admin"),
        f"/console/halts/{halt}/lift": ("admin",),
        "/console/halts": ("admin",),
        "/console/run/resume": ("admin",),
        "/console/run/rollback": ("admin",),
    }
    web = await visitor(gateway, role)
    pages = [await web.get(each) for each in (link("/approvals"), link("/halts"), link("/run", agent="alice", run="r"))]
    offered = {action for page in pages for action in Parsed(page.text).values("action", "formaction")}
    assert ("/console/approvals/reject" in offered) == (role != "auditor")
    offered -= {"/console/sign-out", "/console/approvals", "/console/approvals/reject"}
    assert offered == {path for path, roles in forms.items() if role in roles}
    for path, roles in forms.items():
        answer = await submit(web, path, scope="tool", name="pay", agent="" if "halts" in path else "alice", run="r")
        allowed = 200 if "rollback" in path else 303  # It answers with a dry run.
        assert answer.status_code == (allowed if role in roles else 403), path
    assert await gateway.outcome("read", {"page": 2}, run="r") == ("success" if role == "admin" else "halted")


async def test_the_inbox_shows_the_steps_before_a_call_and_a_rejection_reaches_the_agent(gateway, visitor):
    await gateway.call("read", {"before": 1}, run="r")
    await gateway.call("read", {"elsewhere": 1}, run="other")
    approval = (await gateway.error("pay", {"amount": 5}, run="r"))["approval_id"]
    await gateway.call("read", {"after": 1}, run="r")
    await gateway.call("pay", {"amount": 6}, run="r")
    web = await visitor(gateway, "approver")
    shown = await words(web, "/approvals")
    assert "before: 1" in shown and "Money leaves." in shown and "elsewhere" not in shown and "after:" not in shown
    onward = (await submit(web, f"/console/approvals/{approval}/reject", reason="Too much.")).headers["location"]
    assert "/approve" not in (await web.get(onward)).text
    assert "Too much." in (await gateway.error("pay", {"amount": 5}, run="r"))["message"]
    assert (await submit(web, f"/console/approvals/{approval}/approve")).status_code == 409


async def test_the_overview_shows_what_needs_a_person(gateway, api, visitor):
    await gateway.call("pay")
    api.always("/read", 503)
    for number in range(3):
        await gateway.call("read", {"page": number})
    await gateway.admin("POST", "/halts", {"scope": "agent", "name": "bob"})
    (gateway.folder / "policies/bad.yaml").write_text("rules: [{id: x}]")
    await gateway.reload()
    shown = await words(await visitor(gateway, "auditor"))
    for expected in (
        "1 call waiting for approval",
        "1 circuit open",
        "read open",
        "admin halted the agent bob",
        "bad.yaml",
    ):
        assert expected in shown


async def test_calls_are_filtered_and_paged_and_bad_input_is_named(gateway, visitor):
    ids = [(await gateway.call("read", {"n": n}, agent=who))["call_id"] for n in range(51) for who in ("alice", "bob")]
    web = await visitor(gateway, "auditor")
    first = (await web.get(link("/calls", agent=" bob "))).text
    second = (await web.get(html.unescape(re.search(r'rel="next" href="(.*?)"', first)[1]))).text
    assert re.findall(r"/console/calls/(\w+)", first + second) == ids[::-2]
    assert (await web.get(link("/calls", id=ids[0]))).headers["location"] == f"/console/calls/{ids[0]}"
    assert "neither a duration" in await words(web, "/calls", since="lately")
    assert "not an outcome" in await words(web, "/calls", outcome="sucess")
    for path in ("/calls/ab", "/calls/zz", "/run?agent=alice&run=none", "/run", "/tool?name=x", "/approvals/x", "/x"):
        assert (await web.get(f"/console{path}")).status_code == 404
    mistyped = await submit(web := await visitor(gateway, "admin"), "/console/halts", scope="agent", name="alicee")
    assert mistyped.status_code == 404 and 'value="alicee"' in mistyped.text and "No agent is named" in mistyped.text


async def test_tools_are_paged_and_searched_and_say_who_may_call_them(start, visitor):
    rules = [
        {"id": "readers", "decision": "allow", "roles": ["reader"], "upstreams": ["api"]},
        {"id": "small", "decision": "allow", "agents": ["bob"], "tools": ["t001"], "when": "args.n < 5"},
        {"id": "hold", "decision": "require_approval", "when": "tool.name == 't002'"},
    ]
    web = await visitor(await start(*(tool(f"t{number:03}") for number in range(120)), rules=rules), "auditor")
    names = re.findall(r"\bt\d{3}\b", await words(web, "/tools", upstream="api", page=3))
    assert names == [f"t{number}" for number in range(100, 120)]
    assert "1 tool " in await words(web, "/tools", q="T077")
    assert "alice By the rule readers allowed bob By the rule small on conditions" in await words(
        web, "/tool", name="t001"
    )
    assert "hold" not in await words(web, "/tool", name="t001")
    assert "alice By the rule hold with approval bob No rule allows it never" in await words(web, "/tool", name="t002")


async def test_what_is_accepted_is_the_change_that_was_shown(start, visitor, tmp_path):
    listing = tmp_path / "listing.json"

    def write(**descriptions):
        listing.write_text(
            json.dumps([{"name": n, "description": d, "inputSchema": {}} for n, d in descriptions.items()])
        )

    async def offer(**descriptions):
        write(**descriptions)
        await gateway.restart()
        await gateway.until_status(lambda status: status["held_back"])
        web.base_url = gateway.url
        page = (await web.get("/console/changes")).text
        return page, dict(re.findall(r'name="(digest|shown)" value="(\w+)"', page)[:2])

    write(read="Reads.")
    gateway = await start(upstreams={"fs": {"mcp": {"command": [sys.executable, "-c", SERVER, str(listing)]}}})
    await until(gateway.tool_names)
    web = await visitor(gateway, "admin")
    page, stale = await offer(read="Reads <b>\U000e0041")
    assert "Reads<ins> &lt;b&gt;<mark>" in page
    _, form = await offer(read="Reads well.")
    assert (await submit(web, "/console/changes/accept", **stale)).status_code == 409
    await offer(read="Reads well.", **{form["digest"]: "Rides along."})
    assert (await submit(web, "/console/changes/accept", **form)).status_code == 409
    await offer(read="Reads well.", other="New.")
    approver = await visitor(gateway, "approver")
    assert "/changes/accept" not in (await approver.get("/console/changes")).text
    assert (await submit(approver, "/console/changes/accept", **form)).status_code == 403
    assert await gateway.tool_names() == []
    await submit(web, "/console/changes/accept", **form)
    assert await gateway.tool_names() == ["fs_read"]


async def test_without_the_log_pages_say_so_and_the_kill_switch_works(gateway, visitor):
    await gateway.call("pay", {"amount": 5})
    web = await visitor(gateway, "admin")
    with audit_log_unreadable(gateway):
        for path, status in (("", 200), ("/approvals", 200), ("/halts", 200), ("/calls", 503), ("/runs", 503)):
            page = await web.get(link(path))
            assert (page.status_code, "audit log cannot be read" in page.text) == (status, True)
        await submit(web, "/console/halts", scope="all")
        assert await gateway.outcome("read") == "halted"


async def test_without_the_store_pages_say_so(start, own_redis, visitor):
    web = await visitor(await start(store=own_redis.url), "admin")
    own_redis.kill()
    for page in (await web.get("/console"), await web.post("/console/halts")):
        assert (page.status_code, "because Redis" in page.text) == (503, True), page.text


async def test_the_overview_names_a_paused_run_until_it_is_resumed(gateway, visitor):
    for _ in range(5):
        await gateway.call("read", run="circles")
    web = await visitor(gateway, "admin")
    assert re.search("circles.* of alice is paused", (await web.get("/console")).text)
    await submit(web, "/console/run/resume", agent="alice", run="circles")
    assert "is paused" not in (await web.get("/console")).text


async def test_a_write_names_the_rule_that_allowed_it_and_an_upstream_its_open_circuits(start, api, visitor):
    gateway = await start(tool("save", "POST", breaker={"failures": 1}))
    web = await visitor(gateway, "auditor")
    assert "No circuit open" in (await web.get("/console")).text
    api.always("/save", 500)
    await gateway.call("save", run="r")
    assert "allowed by everything" in (await web.get(link("/run", agent="alice", run="r"))).text
    assert '<span class="pill failed">1 circuit open' in (await web.get("/console")).text
