from tests.support.gateway import ALLOW_ALL, schema, tool


async def outcomes(gateway, *calls, **options):
    return [await gateway.outcome(*(call if isinstance(call, tuple) else (call,)), **options) for call in calls]


async def test_a_test_rerun_after_each_edit_is_progress(start):
    gateway = await start(tool("test"), tool("edit", "POST"))
    for number in range(4):
        assert await outcomes(gateway, ("edit", {"n": number}), "test", run="r") == ["success"] * 2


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
