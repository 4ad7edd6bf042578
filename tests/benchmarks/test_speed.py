"""The speed benchmark counts only correct answers, and its parts fit together. Nothing here is timed."""

import json
import sys
from itertools import islice

import pytest

from benchmarks.speed import report
from benchmarks.speed.cases import CASES
from benchmarks.speed.findings import Figure, Options, Target
from benchmarks.speed.load import BenchmarkError, drive
from benchmarks.speed.service import PROGRESS, ROW_BYTES, answer, progress_notification, rows
from benchmarks.speed.stage import open_stage
from benchmarks.speed.throughput import Cost
from benchmarks.speed.traffic import MCP, SERVICE, Dialect, calls, mcp_client
from tests.support.needs import missing


@pytest.fixture
async def stage(tmp_path):
    if sys.platform != "linux":
        missing("the speed benchmark needs Linux")
    async with open_stage(tmp_path) as opened:
        yield opened


@pytest.mark.parametrize("dialect", [SERVICE, MCP])
async def test_a_good_answer_to_other_arguments_is_not_counted(stage, dialect):
    def every_third_changed(call):
        other = call._replace(arguments=call.arguments | {"item": 0})
        return dialect.request(call if call.number % 3 else other)

    muddled = Dialect(every_third_changed, dialect.result)

    tally = await drive(stage.upstream.port, muddled, islice(calls(["lookup"]), 30), connections=4)

    assert (tally.correct, tally.wrong) == (20, 10)
    with pytest.raises(BenchmarkError, match="none of 1 answers was correct"):
        await drive(stage.upstream.port, muddled, islice(calls(["lookup"]), 1))


@pytest.mark.parametrize(
    ("status", "reply_id", "is_error", "correct"),
    [(200, 0, False, True), (500, 0, False, False), (200, 1, False, False), (200, 0, True, False)],
)
def test_an_mcp_answer_must_be_a_success_with_its_requests_id(status, reply_id, is_error, correct):
    call = next(calls(["lookup"]))
    reply = {"id": reply_id, "result": {"structuredContent": answer(call.arguments), "isError": is_error}}

    assert MCP.is_correct(call, status, json.dumps(reply).encode()) is correct


@pytest.mark.parametrize(
    ("reports", "token", "correct"),
    [(PROGRESS, 0, True), (PROGRESS, 1, False), (PROGRESS[:1], 0, False), (PROGRESS[::-1], 0, False), ((), 0, False)],
)
def test_an_answer_that_wants_progress_counts_only_after_all_of_it(reports, token, correct):
    call = next(calls(["lookup"]))
    reply = {"id": 0, "result": {"structuredContent": answer(call.arguments)}}
    messages = [*(progress_notification(token, each) for each in reports), reply]
    stream = "".join(f"event: message\r\ndata: {json.dumps(each)}\r\n\r\n" for each in messages)

    assert mcp_client(progress=PROGRESS).is_correct(call, 200, stream.encode()) is correct


async def test_a_legacy_client_gets_progress_in_the_session_that_the_gateway_opened(stage):
    async with stage.serving("callgate-legacy-progress") as server:
        tally = await server.drive(islice(server.calls(), 8), connections=2)

    assert (tally.correct, tally.wrong) == (8, 0)
    assert b"\r\nmcp-session-id: " in server.dialect.request(next(server.calls()))


@pytest.mark.parametrize(("case", "value", "verdict"), [("http", 0.5, "missed"), ("progress", 2, "missed")])
def test_taking_twice_the_rivals_time_is_half_its_speed(case, value, verdict):
    figure = CASES[case].figure("by rates", 16, [(Cost(0.002, 1), Cost(0.001, 2))])

    assert (figure.value, figure.verdict, figure.wrong) == (value, verdict, 3)


def test_the_load_is_as_large_and_varied_as_the_report_says():
    sent = list(islice(calls(["lookup"]), 4000))

    assert len({call.arguments["item"] for call in sent}) == 4000
    assert len({call.run for call in sent}) == 4000 // 50
    assert len(json.dumps(rows(100), separators=(",", ":"))) == 100 * ROW_BYTES + 1


def test_a_figure_stands_beside_its_target_and_verdict():
    figures = [Figure("Rate", 0.49, Target("at least", 0.5), "a"), Figure("Cost", 1.2, Target("at most", 1.2), "b")]

    table = report.markdown(figures, Options(), "A machine")

    assert "| Rate | 0.490 | at least 0.5 | missed |" in table
    assert "| Cost | 1.200 | at most 1.2 | met |" in table


async def test_callgate_and_the_bare_proxy_answer_every_call_of_a_tiny_case(stage):
    options = Options(rounds=1, seconds=0.1, connections=(2,), rest_seconds=0)

    ours, rival, ratio, by_processor = [finding async for finding in CASES["http"](stage, options)]

    assert (ours.contender, ours.wrong, rival.contender, rival.wrong) == ("callgate-http", 0, "bare", 0)
    assert ratio.value == pytest.approx(ours.calls_a_second / rival.calls_a_second)
    assert by_processor.value > 0 and by_processor.wrong == 0
