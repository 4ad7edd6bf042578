import subprocess
import sys

from callgate_gateway.audit.unauthenticated import RECORDS_PER_MINUTE
from callgate_gateway.auth.identity import hash_key
from callgate_gateway.console.browser import COOKIE
from callgate_gateway.console.sessions import SESSION_SECONDS
from tests.support.commands import environment
from tests.support.console import form_token, submit
from tests.support.gateway import KEYS, bearer
from tests.support.identity_provider import IdentityProvider


async def is_signed_in(web):
    return (await web.get("/console")).status_code == 200


def stored_state(gateway):
    return b"".join(path.read_bytes() for path in gateway.folder.rglob("state.db*"))


async def test_only_a_session_opens_a_page_or_sends_a_form(gateway, visitor):
    web = await visitor(gateway)
    for path in ("", "/calls", "/calls/ab", "/runs", "/run", "/approvals", "/tools", "/tool", "/changes", "/halts"):
        answer = await web.get(f"/console{path}", headers=bearer("admin"))
        assert answer.headers["location"].startswith("/console/sign-in")
    answer = await web.post("/console/halts", data={"scope": "all"})
    assert "nothing was done" in (await web.get(answer.headers["location"])).text
    assert await gateway.outcome("read") == "success"


async def test_failed_sign_ins_share_the_unauthenticated_limit_and_an_agents_key_is_one(gateway, visitor):
    web = await visitor(gateway)
    await gateway.post("read", agent="nobody")
    for key in [KEYS["alice"], hash_key(KEYS["admin"]), "", *["wrong"] * RECORDS_PER_MINUTE]:
        answer = await web.post("/console/sign-in", data={"key": key})
        assert (answer.status_code, "set-cookie" in answer.headers) == (401, False)
    assert [call["door"] for call in gateway.audit()] == ["http"] + ["console"] * (RECORDS_PER_MINUTE - 1)


async def test_the_cookie_is_guarded_and_neither_it_nor_the_key_is_stored(gateway, visitor):
    web = await visitor(gateway)
    plain = (await web.post("/console/sign-in", data={"key": f" {KEYS['admin']}\n"})).headers["set-cookie"]
    assert {"HttpOnly", "SameSite=lax", "Path=/console"} <= set(plain.split("; ")) and "Secure" not in plain
    assert KEYS["admin"] not in plain
    stored, cookie = stored_state(gateway), web.cookies[COOKIE]
    assert hash_key(cookie).encode() in stored
    assert cookie.encode() not in stored and KEYS["admin"].encode() not in stored
    behind_tls = await web.post("/console/sign-in", data={"key": KEYS["admin"]}, headers={"X-Forwarded-Proto": "https"})
    assert "Secure" in behind_tls.headers["set-cookie"]
    assert (gateway.events()[0]["action"], gateway.events()[0]["operator"]) == ("sign_in", "admin")


async def test_a_session_outlives_the_process_but_not_its_time_or_a_sign_out(gateway, visitor, clock):
    first, second = await visitor(gateway, "admin"), await visitor(gateway, "admin")
    await gateway.restart()
    first.base_url = second.base_url = gateway.url
    copy = await visitor(gateway)
    copy.cookies.set(COOKIE, first.cookies[COOKIE])
    assert await is_signed_in(copy)
    await submit(first, "/console/sign-out")
    assert [await is_signed_in(web) for web in (first, copy, second)] == [False, False, True]
    clock.advance(SESSION_SECONDS)
    assert not await is_signed_in(second)


async def test_an_edit_to_the_operators_takes_effect_at_once(gateway, visitor):
    admin, approver, auditor = [await visitor(gateway, who) for who in ("admin", "approver", "auditor")]
    operators = {
        "admin": {"key": KEYS["admin"], "role": "auditor"},
        "approver": {"key": "a-new-key-0123456789", "role": "approver"},
        "successor": {"key": KEYS["auditor"], "role": "admin"},
    }
    assert not await gateway.reload(operators=operators)
    assert [await is_signed_in(web) for web in (admin, approver, auditor)] == [True, False, False]
    assert (await submit(admin, "/console/halts", scope="all")).status_code == 403


async def test_a_token_signs_in_until_it_expires_or_its_role_is_withdrawn(start, api, clock, visitor):
    provider = IdentityProvider(api, clock)
    gateway = await start(jwt=provider.settings(operator_roles={"sre": "admin"}))
    brief = provider.token(sub="kim", roles=["sre"], exp=clock.now() + 60)
    short, long = await visitor(gateway, brief), await visitor(gateway, provider.token(sub="kim", roles=["sre"]))
    assert "kim" in (await short.get("/console")).text
    assert brief.encode() not in stored_state(gateway)
    assert (await short.post("/console/sign-in", data={"key": provider.token()})).status_code == 401
    clock.advance(100)
    assert [await is_signed_in(web) for web in (short, long)] == [False, True]
    assert "The token has expired." in (await short.post("/console/sign-in", data={"key": brief})).text
    assert not await gateway.reload(jwt=provider.settings())
    assert not await is_signed_in(long)


async def test_a_link_signs_in_once(gateway, visitor):
    link = await gateway.console_link("admin")
    first, second = await visitor(gateway), await visitor(gateway)
    await second.head(link)
    assert [(await web.get(link)).status_code for web in (first, second)] == [303, 401]
    assert [await is_signed_in(web) for web in (first, second)] == [True, False]


async def test_signing_in_leads_only_to_the_console(gateway, visitor):
    web = await visitor(gateway)

    async def after(onward):
        return (await web.post("/console/sign-in", data={"key": KEYS["admin"], "next": onward})).headers["location"]

    assert await after("/console/run?agent=a&run=x%2Fy") == "/console/run?agent=a&run=x%2Fy"
    for onward in ("//example.test", "https://example.test/console", "/console/../admin", "/console\\x", "/console\n"):
        assert await after(onward) == "/console"


async def test_a_form_needs_its_sessions_token_and_the_consoles_own_origin(gateway, visitor):
    web, other = await visitor(gateway, "admin"), await visitor(gateway, "admin")
    for path in ("/console/halts", "/console/sign-out"):
        for token in ("", "é", await form_token(other)):
            assert (await web.post(path, data={"scope": "all", "form_token": token})).status_code == 403
    for headers in ({"Origin": "http://example.test"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert (await submit(web, "/console/halts", headers, scope="all")).status_code == 403
        assert (await web.post("/console/sign-in", data={"key": KEYS["admin"]}, headers=headers)).status_code == 403
    assert await gateway.outcome("read") == "success"
    await submit(web, "/console/halts", {"Origin": gateway.url}, scope="all")
    assert await gateway.outcome("read") == "halted"


async def test_a_form_that_cannot_be_read_is_refused(gateway):
    for body, status in ((b"key=%ff", 400), (b"\xff", 400), (b"a=1&" * 50, 400), (b"key=" + b"x" * 70_000, 413)):
        assert (await gateway.http.post("/console/sign-in", content=body)).status_code == status


def test_starting_does_not_load_the_template_engine():
    check = "import sys, callgate_gateway.app; "
    check += "print('callgate_gateway.console.routes' in sys.modules, 'jinja2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], env=environment()).split() == [b"True", b"False"]
