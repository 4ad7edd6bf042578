import json
from contextlib import closing
from itertools import count, permutations
from uuid import UUID

import apsw
import pytest
from aiohttp import web
from redis import Redis

from callgate_gateway.guards.loops.likeness import masked
from tests.support.gateway import ALLOW_ALL, schema, tool

HISTORY_STEPS, IDLE_SECONDS = 64, 1800
QUERY = "select name, total from orders where region = 'east' order by total"
QUERIES = [QUERY + end for end in ("", ";", " desc", " asc", " limit 5", " limit 9", " desc;", " asc;")]


async def outcomes(gateway, *calls, **options):
    return [await gateway.outcome(*(call if isinstance(call, tuple) else (call,)), **options) for call in calls]


async def answers(gateway, *calls, run="r"):
    return [await gateway.call(*(call if isinstance(call, tuple) else (call,)), run=run) for call in calls]


async def left_alone(gateway, *calls, run="r"):
    given = await answers(gateway, *calls, run=run)
    return not any(answer.get("notes") or answer.get("error", {}).get("code") == "loop_detected" for answer in given)


async def stored_history(gateway):
    """As it lies in the store once the gateway has stopped."""
    await gateway.stop()
    if store := json.loads(gateway.config.read_text()).get("store"):
        with Redis.from_url(store["url"]) as redis:
            [key] = redis.keys(f"*{store['prefix']}*loops:r")
            return b"".join(redis.lrange(key, 0, -1))
    with closing(apsw.Connection(str(gateway.state_folder / "state.db"))) as database:
        return b"\n".join(line for (line,) in database.execute("SELECT line FROM lines WHERE key LIKE '%loops:r'"))


@pytest.mark.parametrize("verdict", [{"passed": 12}, 422])
async def test_a_test_rerun_after_each_edit_is_progress_even_if_its_result_never_changes(start, api, verdict):
    gateway = await start(tool("test"), tool("edit", "POST"))
    api.always("/test", verdict)
    api.always("/edit", {"ok": True})
    assert await left_alone(gateway, *[call for n in range(10) for call in (("edit", {"n": n}), "test")])


async def test_a_changing_result_is_progress(start, api):
    gateway = await start(tool("status"))
    api.next("/status", *[{"done": percent} for percent in range(10)])
    assert await outcomes(gateway, *["status"] * 10, run="r") == ["success"] * 10


async def test_runs_and_agents_do_not_share_history(start):
    gateway = await start(tool("read"))
    assert (await outcomes(gateway, *["read"] * 4, run="r"))[-1] == "loop_detected"
    assert await gateway.outcome("read", run="other") == "success"
    assert await gateway.outcome("read", run="r", agent="bob") == "success"


async def test_the_same_refused_call_becomes_a_loop_that_still_says_what_was_wrong(start):
    rules = [ALLOW_ALL, {"id": "no", "decision": "deny", "tools": ["secret"], "message": "Off limits."}]
    gateway = await start(tool("read", input_schema=schema(["day"])), tool("secret"), rules=rules)
    assert await outcomes(gateway, *["read"] * 3, run="r") == ["invalid_arguments"] * 3
    error = await gateway.error("read", run="r")
    assert (error["code"], error["violations"][0]["path"]) == ("loop_detected", "/day")
    assert await outcomes(gateway, *["secret"] * 3, run="r") == ["denied"] * 3
    error = await gateway.error("secret", run="r")
    assert (error["code"], error["rule"]) == ("loop_detected", "no")
    assert "Off limits." in error["message"]


async def test_the_implicit_run_minds_only_unbroken_repeats_and_forgets_in_a_minute(start, clock):
    gateway = await start(tool("read"), tool("other"))
    for number in range(8):
        assert await outcomes(gateway, "read", ("other", {"n": number})) == ["success"] * 2
    assert await outcomes(gateway, *["read"] * 4) == ["success"] * 3 + ["loop_detected"]
    clock.advance(61)
    assert await gateway.outcome("read") == "success"


async def test_detection_can_be_tuned_or_switched_off(start):
    gateway = await start(tool("free", loop=False), tool("tight", loop={"repeats": 2}))
    assert await outcomes(gateway, *["free"] * 8, run="r") == ["success"] * 8
    assert await outcomes(gateway, *["tight"] * 3, run="r") == ["success", "success", "loop_detected"]


async def test_the_third_identical_write_is_warned_and_only_the_fourth_is_refused(start, api, clock):
    gateway = await start(tool("save", "POST"), tool("read"))
    *sent, refused = await answers(gateway, *["save"] * 4)
    warning = "save has given the same result 3 times for these arguments. The next such call will be refused."
    assert [answer["notes"] for answer in sent] == [[], [], [warning]]
    error = refused["error"]
    assert (error["code"], error["executed"], error["retryable"]) == ("loop_detected", "no", False)
    clock.advance(600)
    assert await outcomes(gateway, "save", "read", "save", run="r") == ["loop_detected", "success", "success"]
    assert len(api.received) == 5


async def test_an_idle_run_forgets_its_loop(start, clock):
    gateway = await start(tool("save", "POST"), store=None)  # Redis expires a log by its own clock.
    assert (await outcomes(gateway, *["save"] * 4, run="r"))[-1] == "loop_detected"
    clock.advance(IDLE_SECONDS + 1)
    assert await left_alone(gateway, "save", "save")


@pytest.mark.parametrize("run", ["r", None])
async def test_a_polling_tool_and_the_calls_between_polls_are_left_alone(start, api, run):
    gateway = await start(tool("status", polling=True), tool("sleep", "POST"))
    api.always("/status", {"state": "running"})
    assert await left_alone(gateway, *["status"] * 30, *["sleep", "status"] * 5, run=run)
    assert len(api.received) == 40


async def test_polling_another_tool_is_slowed_but_never_shut_out(start, api, clock):
    gateway = await start(tool("status"))
    api.next("/status", *[{"state": "running"}] * 30, {"state": "done"})
    await answers(gateway, *["status"] * 3)
    waits = []
    for _ in range(28):
        response = await gateway.post("status", run="r")
        error = response.json()["error"]
        assert (error["code"], error["retryable"]) == ("loop_detected", True)
        waits.append(int(response.headers["Retry-After"]))
        clock.advance(error["retry_after"])
        assert await gateway.outcome("status", run="r") == "success"
    assert waits == [5, 10, 20, 40] + [60] * 24
    assert await left_alone(gateway, "status")


@pytest.mark.parametrize("run", ["r", None])
async def test_asking_too_early_does_not_lengthen_the_wait(start, clock, run):
    gateway = await start(tool("status"))
    await answers(gateway, *["status"] * 3, run=run)
    for left in range(5, 0, -1):
        assert (await gateway.error("status", run=run))["retry_after"] == left
        clock.advance(1)
    assert await gateway.outcome("status", run=run) == "success"


@pytest.mark.parametrize(("pause", "fourth"), [(15, "loop_detected"), (60, "success")])
async def test_a_slow_model_is_still_told_but_a_read_once_a_minute_passes(start, clock, pause, fourth):
    gateway = await start(tool("status"))
    for _ in range(3):
        await gateway.call("status", run="r")
        clock.advance(pause)
    assert await gateway.outcome("status", run="r") == fourth


async def test_batch_work_and_paging_draw_no_warning(start, api):
    gateway = await start(tool("search"), tool("move", "POST"), tool("edit", "POST"), tool("page"))
    for path in ("/search", "/move", "/edit"):
        api.always(path, {"ok": True})
    batch = [call for n in range(40) for call in (("search", {"file": n}), "move", ("edit", {"file": n}))]
    assert await left_alone(gateway, *batch, *[("page", {"file": "a", "page": n}) for n in range(20)])


async def test_writes_that_each_return_a_new_id_are_a_loop_only_for_the_same_arguments(start, api):
    gateway, ids = await start(tool("create", "POST")), count()
    api.always("/create", lambda _: {"id": next(ids)})
    assert await left_alone(gateway, *[("create", {"title": f"Task {n}"}) for n in range(10)])
    assert await outcomes(gateway, *[("create", {"title": "Again"})] * 4, run="r") == ["success"] * 3 + [
        "loop_detected"
    ]


async def test_a_reset_between_attempts_that_fail_in_new_ways_is_progress(start, api):
    gateway, lines = await start(tool("reset", "POST"), tool("migrate", "POST")), count()
    api.always("/migrate", lambda _: web.Response(status=400, text=f"line {next(lines)} is wrong"))
    assert await left_alone(gateway, *[call for n in range(8) for call in ("reset", ("migrate", {"n": n}))])


@pytest.mark.parametrize("run", ["r", None])
async def test_a_cycle_is_caught_and_named_whatever_the_order_of_keys(start, api, run):
    gateway = await start(tool("read"), tool("edit", "POST"), tool("test", "POST"))
    api.always("/read", "text")
    api.always("/edit", 422)
    api.always("/test", 400)
    orders = permutations({"path": "a", "old": "b", "new": "c"}.items())
    calls = [(name, dict(order)) for order in orders for name in ("read", "edit", "test")]
    given = await answers(gateway, *calls[:11], run=run)
    assert [bool(answer.get("notes")) for answer in given[:9]] == [False] * 8 + [True]
    assert "read → edit → test" in given[9]["error"]["message"]
    assert "edit → test → read" in given[10]["error"]["message"]
    assert len(api.received) == 9


async def test_going_over_old_ground_in_no_fixed_order_is_a_loop(start):
    gateway = await start(*(tool(name, "POST") for name in "abc"))
    assert await outcomes(gateway, *"abcabacaa", run="r") == ["success"] * 8 + ["loop_detected"]


@pytest.mark.parametrize(("method", "arguments"), [("GET", {"queue": "a"}), ("GET", {}), ("POST", {})])
@pytest.mark.parametrize(
    "answer",
    [
        lambda n: {"id": n},
        lambda n: {"now": f"2024-09-01T10:00:{n:02}Z"},
        lambda n: {"time": 1725184800 + n},
        lambda n: str(UUID(int=n)),
    ],
)
async def test_a_new_id_or_time_is_progress_for_a_read_or_a_call_with_no_arguments(
    start, api, method, arguments, answer
):
    gateway = await start(tool("next", method))
    api.next("/next", *map(answer, range(6)))
    assert await left_alone(gateway, *[("next", arguments)] * 6)


async def test_how_long_a_call_took_is_no_progress(start, api):
    gateway = await start(tool("test", "POST"))
    api.next("/test", *[{"out": f"3 failed in 0.{n}s", "elapsed_ms": n} for n in range(4)])
    assert await outcomes(gateway, *["test"] * 4, run="r") == ["success"] * 3 + ["loop_detected"]


async def test_fresh_ids_and_times_do_not_hide_a_resent_message(start, api):
    gateway, serial = await start(tool("status", "POST")), count(8)

    def answer(_):
        n = next(serial)
        return {"request": str(UUID(int=n)), "state": "running", "at": f"2024-09-01T10:00:{n:02}Z", "took": n}

    api.always("/status", answer)
    assert await outcomes(gateway, *[("status", {"text": "Hi"})] * 4, run="r") == ["success"] * 3 + ["loop_detected"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("3 failed in 0.52s", "3 failed in 11.3s"),
        ("ok (9 ms)", "ok (120 ms)"),
        ("real\t0m1.5s", "real\t1m12.0s"),
        ("[09:59:59.120] waiting", "[10:00:01.004] waiting"),
        ("a\n2024-09-01 10:00:00,123 up", "a\n2024-09-02 11:30:07,456 up"),
        ("f47ac10b-58cc-4372-a567-0e02b2c3d479", "16fd2706-8baf-433b-82eb-8c7fada847da"),
        ("see req_011CRxq8Zk3mPw7Tn5Yb", "see req_Hq2LmZ90aaXw41KdPp0s"),
        ("<Job at 0x7f3a2c001d90>", "<Job at 0x7f11aa04be10>"),
        ('{"requestId": "a-1", "created_at": 1725184800}', '{"requestId": "b-22", "created_at": 1725184801}'),
        ("id_: '27'", "id_: '28'"),
        ("ts=1725184800.1 elapsed_ms=9", "ts=1725184807.25 elapsed_ms=10"),
    ],
)
def test_what_changes_with_every_answer_is_masked_also_inside_json_and_round_a_long_result(one, other):
    for wrap in (str, json.dumps, lambda text: f"{text} {'word ' * 5000}{text}"):
        assert masked(wrap(one).encode()) == masked(wrap(other).encode())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("3 failed in 0.5s", "2 failed in 0.5s"),
        ('{"done": 10}', '{"done": 20}'),
        ('{"bytes": 1725184800}', '{"bytes": 1725184900}'),
        ('{"paid": 1, "results": 4}', '{"paid": 2, "results": 4}'),
        ('{"results": 4}', '{"results": 5}'),
        ('{"step_id": "build"}', '{"step_id": "test"}'),
        ('{"finished_at": null}', '{"finished_at": "2024-09-01T10:00:00Z"}'),
        ("due 2024-09-01", "due 2024-09-02"),
        ("5 steps", "6 steps"),
        pytest.param("x " * 5000 + "1" + " x" * 5000, "x " * 5000 + "2" + " x" * 5000, id="in the middle"),
    ],
)
def test_real_changes_are_not_masked(one, other):
    assert masked(one.encode()) != masked(other.encode())


async def test_one_failure_under_small_changes_is_warned_then_slowed(start, api, clock):
    gateway = await start(tool("sql", "POST"))
    api.always("/sql", lambda request: web.json_response({"error": f"No table: {request.json['q']}"}, status=400))
    tries = [("sql", {"q": query}) for query in QUERIES if "limit" not in query]
    *failed, refused = await answers(gateway, *tries)
    assert [bool(answer.get("notes")) for answer in failed] == [False] * 4 + [True]
    error = refused["error"]
    assert (error["code"], error["retry_after"], len(api.received)) == ("loop_detected", 5, 5)
    assert "failed the same way 5 times for nearly the same arguments" in error["message"]
    assert await gateway.outcome("sql", {"q": "SHOW DATABASES"}, run="r") == "tool_error"
    clock.advance(5)
    assert await outcomes(gateway, tries[-1], run="r") == ["tool_error"]


async def test_an_exact_repeat_is_not_counted_as_a_small_change(start, api):
    gateway = await start(tool("sql", "POST"))
    api.always("/sql", 400)
    assert await left_alone(gateway, *[("sql", {"q": QUERIES[n]}) for n in (0, 1, 2, 2, 3, 3)])


async def test_small_changes_after_real_work_or_in_the_implicit_run_are_left_alone(start, api):
    gateway = await start(tool("sql", "POST"), tool("edit", "POST"))
    api.always("/sql", 400)
    assert await left_alone(gateway, *[("sql", {"q": query}) for query in QUERIES], run=None)
    assert await left_alone(gateway, *[(name, {"q": query}) for query in QUERIES for name in ("edit", "sql")])


@pytest.mark.parametrize("answer", [404, lambda request: web.Response(status=400, text=f"No {request.json['name']}")])
async def test_a_batch_of_numbered_things_that_do_not_exist_is_left_alone(start, api, answer):
    gateway = await start(tool("find", "POST"))
    api.always("/find", answer)
    assert await left_alone(gateway, *[("find", {"name": f"invoices/2024/INV-{n:04}"}) for n in range(12)])


async def test_one_invalid_argument_under_small_changes_is_a_loop_but_the_fixed_call_goes(start):
    gateway = await start(tool("sql", input_schema=schema(["day"])))
    tries = [("sql", {"q": query}) for query in QUERIES[:6]]
    assert await outcomes(gateway, *tries, run="r") == ["invalid_arguments"] * 5 + ["loop_detected"]
    assert await gateway.outcome("sql", {"q": QUERY, "day": 1}, run="r") == "success"


async def test_a_call_that_was_denied_goes_once_policy_allows_it(start, clock):
    rule = {"id": "early", "decision": "deny", "tools": ["save"], "when": "now < timestamp('2027-01-15T08:00:30Z')"}
    gateway = await start(tool("save", "POST"), rules=[ALLOW_ALL, rule])
    assert await outcomes(gateway, *["save"] * 5, run="r") == ["denied"] * 3 + ["loop_detected"] * 2
    clock.advance(31)
    assert await gateway.outcome("save", run="r") == "success"


async def test_limits_halts_approvals_and_transient_faults_never_count(start, api):
    rules = [ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["held"]}]
    limits = [
        {"id": "pace", "per": "agent", "tools": ["paced"], "calls": 1, "window": "1m"},
        {"id": "once", "per": "run", "tools": ["once"], "calls": 1},
    ]
    tools = [tool(name, retry={"attempts": 1}) for name in ("held", "paced", "once", "stopped", "busy")]
    gateway = await start(*tools, rules=rules, policy={"limits": limits})
    api.always("/busy", 429)
    await answers(gateway, "paced", "once")
    await gateway.admin("POST", "/halts", {"scope": "tool", "name": "stopped"})
    codes = ("approval_required", "rate_limited", "budget_exceeded", "halted", "upstream_failed")
    for each, code in zip(tools, codes, strict=True):
        assert await outcomes(gateway, *[each["name"]] * 5, run="r") == [code] * 5


async def test_many_tasks_under_one_key_do_not_trip_each_other(start):
    gateway = await start(tool("login", "POST"), tool("config"), tool("work"))
    tasks = [("login", "config", ("work", {"task": n % 7}), "config") for n in range(8)]
    assert await left_alone(gateway, *[call for task in tasks for call in task], run=None)


async def test_history_is_bounded_and_holds_nothing_that_the_agent_or_tool_wrote(start):
    gateway = await start(tool("read_file"))
    await answers(gateway, *[("read_file", {"secret": n}) for n in range(HISTORY_STEPS + 5)])
    assert await outcomes(gateway, *["a secret name"] * 4, run="r") == ["unknown_tool"] * 3 + ["loop_detected"]
    history = await stored_history(gateway)
    assert len(history.splitlines()) == HISTORY_STEPS
    assert b"secret" not in history and max(map(len, history.splitlines())) <= 50


async def test_a_write_that_meets_an_outage_has_more_tries_and_is_slowed_but_never_shut_out(start, api, clock):
    keyed = {"idempotency_header": "X-Once", "retry": {"attempts": 1}}
    gateway = await start(tool("send", "POST", breaker={"failures": 100}, **keyed))
    api.next("/send", *[503] * 5)
    errors = [await gateway.error("send", run="r") for _ in range(6)]
    assert [error["code"] for error in errors] == ["upstream_failed"] * 5 + ["loop_detected"]
    clock.advance(errors[-1]["retry_after"])
    assert await gateway.outcome("send", run="r") == "success"


@pytest.mark.parametrize(
    ("answer", "last"),
    [
        (lambda n: {"id": n, "url": f"https://example.com/c/{n}"}, "loop_detected"),
        (lambda n: {"number": n, "html_url": f"https://example.com/issues/{n}#top"}, "loop_detected"),
        (lambda n: {"sid": f"SM{n}"}, "loop_detected"),
        (lambda n: {"id": 1, "url": f"https://example.com/page/{n}"}, "success"),
        (lambda n: {"page_number": n}, "success"),
    ],
)
async def test_a_receipt_may_be_a_number_or_a_link_to_its_id(start, api, answer, last):
    gateway = await start(tool("send", "POST"))
    api.next("/send", *map(answer, range(10, 14)))
    assert await outcomes(gateway, *[("send", {"text": "Hi"})] * 4, run="r") == ["success"] * 3 + [last]
