"""`callgate check` on tools' `before`, `verify` and `undo`."""

import pytest

from tests.support.gateway import ALLOW_ALL, schema, tool, write_deployment

pytestmark = pytest.mark.anyio

READ = {"tool": "get", "args": {"sku": "args.sku"}}
VERIFY = {**READ, "expect": "result.price == args.price"}
UNDO = {"tool": "set", "args": {"sku": "args.sku", "price": "before.price"}}
SOUND = {"before": READ, "verify": VERIFY, "undo": UNDO}


@pytest.fixture
def check(callgate, tmp_path):
    async def check(changes, *more, rules=(ALLOW_ALL,)):
        output = schema(price={}) | {"additionalProperties": False}
        words = {"when_not_to_use": "Never."}
        tools = [
            tool("get", input_schema=schema(["sku"], sku={}), output_schema=output, **words),
            tool("set", "POST", input_schema=schema(["sku"], sku={}, price={}), **words, **SOUND | changes),
            {"name": "get_a", "from": "get", "set": {"sku": "'a'"}},
        ]
        write_deployment(tmp_path, tools=[*tools, *more], rules=rules, upstreams={"api": {"url": "http://127.0.0.1:1"}})
        ran = await callgate("check")
        return ran.status, ran.out + ran.err

    return check


async def test_sound_steps_pass(check):
    code, said = await check({})
    assert (code, "tools.json" in said) == (0, False)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"verify": VERIFY | {"tool": "gett"}}, 'verify: no tool is named "gett". Did you mean'),
        ({"verify": VERIFY | {"tool": "set"}}, "verify must be a read, and the effect of set is write"),
        ({"before": READ | {"tool": "set"}}, "before must be a read"),
        ({"before": {"tool": "gate_status"}}, "gate_status is built in"),
        ({"undo": READ}, "undo: get is a read"),
        ({"effect": "read"}, "verify is for a write"),
        ({"verify": VERIFY | {"expect": "result.price =="}}, "verify: expect: bad expression"),
        ({"verify": VERIFY | {"expect": "args.price > 0"}}, "never reads result"),
        ({"verify": VERIFY | {"expect": "result.price == args.prise"}}, '"prise" is not an argument of set. Did you'),
        ({"verify": VERIFY | {"expect": "result.prise == 1"}}, 'the result of get has no "prise"'),
        ({"verify": READ}, "expect"),
        ({"before": READ | {"args": {"sku": "written.sku"}}}, "written is not known yet"),
        ({"before": READ | {"args": {"sku": "abc"}}}, "a constant text needs quotes"),
        ({"before": None}, "undo: price: it reads before, and set has no before"),
        ({"before": READ | {"args": {"skuu": "args.sku"}}}, '"skuu" is not an argument of get. Did you mean'),
        ({"before": {"tool": "get"}}, 'get needs the argument "sku"'),
        ({"before": READ | {"tool": "get_a"}}, '"sku" is already set by get_a'),
        ({"undo": UNDO | {"args": {"sku": "result.sku"}}}, "undo: sku: bad expression"),
    ],
)
async def test_a_slip_is_an_error(check, changes, fault):
    code, said = await check(changes)
    assert (code, fault in " ".join(said.split())) == (1, True), said


async def test_another_name_cannot_change_the_steps(check):
    code, said = await check({}, {"name": "other", "from": "set", "verify": VERIFY})
    assert (code, "verify cannot differ" in said) == (1, True)


async def test_a_deny_that_stops_a_check_and_an_unread_before_are_pointed_out(check):
    code, said = await check({"undo": None}, rules=[ALLOW_ALL, {"id": "no", "decision": "deny", "tools": ["get"]}])
    assert code == 0
    assert "verify: the rule no stops this call too" in said
    assert "neither verify nor undo reads it" in said
