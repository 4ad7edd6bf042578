"""The console on Redis and PostgreSQL: what is done on one replica is seen on the other."""

import html
import re

import pytest

from tests.gateway.console.test_health import verified
from tests.gateway.console.test_pages import Parsed, words
from tests.support.busy_day import ARABIC_RUN, PAYMENT, make_calls, start_with_a_change
from tests.support.console import kind_of, walk
from tests.support.waiting import until

pytestmark = pytest.mark.redis

PAGES = {"", "/runs", "/run", "/calls", "/calls/ID", "/agent", "/approvals", "/approvals/ID", "/tools", "/tool"}
PAGES |= {"/changes", "/change", "/tokens", "/health", "/halts", "/events"}


@pytest.fixture
async def fleet(start, api, redis_store, postgres, tmp_path, visitor):
    """One session, with a client for each replica."""
    audit = {"database": postgres.url(postgres.new_database())}
    one, another = await start_with_a_change(start, tmp_path / "listing.json", store=redis_store, audit=audit)
    other = await another()
    await other.until_status(lambda status: status["held_back"])
    calls = await make_calls(api, one, other)
    here, there = await visitor(one, "admin"), await visitor(other)
    there.cookies = here.cookies
    return one, other, here, there, calls


async def test_every_page_covers_both_replicas_and_each_form_can_go_to_the_other(fleet):
    one, other, here, there, calls = fleet

    async def press(path, action, **typed):
        """Reads a form from one replica and sends it to the other. Gives the banner that the first then shows."""
        forms = re.findall(r"(?s)<form\b.*?</form>", (await here.get(f"/console{path}")).text)
        form = next(form for form in forms if re.search(rf'action="[^"]*{action}"', form))
        inputs = [each for tag, each in Parsed(form).elements if tag == "input" and each.get("type") == "hidden"]
        address = html.unescape(re.search(rf'action="([^"]*{action})"', form)[1])
        sent = await there.post(address, data={each["name"]: each["value"] for each in inputs} | typed)
        assert sent.status_code == 303, sent.text
        return re.search(r'(?s)role="status">(.*?)</p>', (await here.get(sent.headers["location"])).text)[1]

    async def shows(path, *phrases, **query):
        async def shown():
            pages = [await words(web, path, **query) for web in (here, there)]
            return all(phrase in page for page in pages for phrase in phrases)

        await until(shown)

    await shows("", f"Calls {calls} ")
    await shows("/agent", f"Calls {calls} ", name="alice")
    await shows("/calls", "1 call", "مرحبا", search="مرحبا")
    await shows("/runs", "stuck", "one-step", "credentials", ARABIC_RUN)
    await shows("/run", "2 attempts", "loop_detected", agent="alice", run="stuck")
    await shows("/health", "2 replicas")
    pages = await walk(there)
    assert {kind_of(address)[0] for address in pages} >= PAGES

    waiting = (await one.admin("GET", "/approvals")).json()["approvals"]
    payment, small = (each["id"] for each in sorted(waiting, key=lambda each: -each["arguments"]["amount"]))
    assert "Approved" in await press(f"/approvals/{payment}", "/approve")
    assert await one.outcome("pay", PAYMENT, headers={"X-Run-Id": ARABIC_RUN.encode()}) == "success"
    assert "Rejected" in await press(f"/approvals/{small}", f"{small}/reject", reason="Not ann again")
    await shows(f"/approvals/{payment}", "admin", "payments-need-a-person")
    await shows(f"/approvals/{small}", "Not ann again")

    assert "stuck" in await press("/run?agent=alice&run=stuck", "/resume")
    assert await one.outcome("read", {"page": 2}, run="stuck") == "success"
    assert "fs_open" in await press("/changes", "/accept")
    await one.until_listed("fs_open")
    assert "bob" in await press("/halts", "/halts", scope="agent", name="bob", reason="A drill")
    await shows("/halts", "A drill")
    assert await one.outcome("read", agent="bob") == "halted"
    assert "bob" in await press("/halts", "/lift")
    assert await other.outcome("read", agent="bob") == "success"
    await shows("/run", "admin approved", agent="alice", run=ARABIC_RUN)
    await shows("/events", "A drill", "Not ann again", "fs_open")

    assert "records verified" in await verified(here)
    await shows("/health", "records verified")
    await walk(here)
