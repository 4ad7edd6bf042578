import html
import re
from urllib.parse import parse_qsl, urlsplit

from callgate_gateway.core.clock import timestamp
from tests.support.gateway import tool


async def traffic(start, api, clock):
    """`quiet` has answered 401 for ten minutes, behind calls that are newer."""
    gateway = await start(tool("read"), tool("quiet"))
    await gateway.call("quiet")
    clock.advance(7200)
    api.always("/quiet", 401)
    broke = clock.now()
    for number in range(2):
        await gateway.call("quiet", {"page": number})
        clock.advance(300)
    api.next("/read", 503)
    for number in range(4):
        await gateway.call("read", {"page": number})
    await gateway.call("missing")
    return gateway, broke


async def test_each_figure_links_to_exactly_its_calls(start, api, clock, visitor):
    gateway, _ = await traffic(start, api, clock)
    web = await visitor(gateway, "auditor")
    for period, calls in (("15m", "7"), ("7d", "8")):
        page = (await web.get("/console", params={"period": period})).text
        figures = re.findall(r'<a href="([^"]*until[^"]*)">(\d+)</a>', page)
        bars = re.findall(r'<a href="([^"]*)" tabindex="-1"><rect[^>]*><title>[^<]*UTC: (\d+) ', page)
        assert (figures[0][1], len(figures), sum(int(count) for _, count in bars)) == (calls, 10, int(calls))
        for address, count in figures + bars:
            query = dict(parse_qsl(urlsplit(html.unescape(address)).query))
            assert len((await gateway.admin("GET", "/calls", params=query)).json()["calls"]) == int(count), query
    assert "is neither a duration" in (await web.get("/console", params={"since": "soon"})).text
    assert "No calls in this period" in (await web.get("/console", params={"since": "9d", "until": "8d"})).text


async def test_the_api_and_the_command_give_the_same_answer(start, api, clock, callgate):
    clock.time = 1_700_000_000.0  # The command has the real clock, and counts nothing in its future.
    gateway, broke = await traffic(start, api, clock)
    period = {"since": timestamp(broke), "until": timestamp(clock.now() + 0.001)}
    answer = (await gateway.admin("GET", "/summary", params=period, who="auditor")).json()
    assert [(each["tool"], each["since"]) for each in answer["failing"]] == [("quiet", timestamp(broke))]
    assert [answer["total"][name] for name in ("calls", "refused", "failed", "saved_by_retry")] == [7, 1, 2, 1]
    command = "audit", "summary", "-c", gateway.config, "--since", period["since"], "--until", period["until"]
    assert (await callgate(*command, "--json")).json == answer
    assert f"quiet has been failing since {timestamp(broke)}" in (await callgate(*command)).out
    assert (await callgate(*command, "--since", "soon")).failed_with("is neither a duration")
    assert (await gateway.admin("GET", "/summary", params={"since": "1h", "until": "2h"})).status_code == 400


async def test_a_log_that_is_still_being_indexed_shows_no_figures(gateway, visitor, monkeypatch):
    monkeypatch.setattr("callgate_gateway.audit.indexes.INDEXES", [])
    monkeypatch.setattr("callgate_gateway.pipeline.gateway._INDEX_WAIT_SECONDS", -1)
    await gateway.call("read")
    page = (await (await visitor(gateway, "auditor")).get("/console")).text
    assert "The audit log is being indexed" in page and 'class="figures' not in page
    assert (await gateway.admin("GET", "/summary")).status_code == 503
