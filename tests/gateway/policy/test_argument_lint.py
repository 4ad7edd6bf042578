import pytest

from callgate_gateway.policy.files import Sum
from tests.support.gateway import ALLOW_ALL, schema, tool

TOOLS = [
    tool("refund", input_schema=schema(["amount"], amount={}, note={}, currency={"default": "EUR"})),
    tool("lookup", input_schema=schema(["order"], order={})),
    tool("anything", labels=["internet"]),
]
MISSPELT = '"ammount" is not an argument of refund. Did you mean "amount"?'
OPTIONAL = '"note" is optional in refund, and has no default. Test it first with has(args.note).'


async def warnings(gateway):
    """Without the place and the rule's id."""
    return [each.split(": ", 3)[3] for each in (await gateway.status())["warnings"] if each.startswith("policies")]


@pytest.mark.parametrize(
    ("tools", "when", "expected"),
    [
        (["refund"], "args.amount < 5 && args.currency == 'args.other' && args.size() > 0", []),
        (["refund"], "args.ammount < 5", [MISSPELT]),
        (["refund"], "has(args.ammount)", [MISSPELT]),
        (["refund"], "args['ammount'] < 5", [MISSPELT]),
        (["refund"], "args['$amount'] < 5 // args.x", [MISSPELT.replace("ammount", "$amount")]),
        (["refund"], "args.note == ''", [OPTIONAL]),
        (["refund"], "'a' in args.note", [OPTIONAL]),
        (["refund"], "!has(args.note) || args.note == ''", []),
        (["refund"], "'note' in args && args.note == ''", []),
        (["*"], "tool.name != 'refund' || args.amount < 5", []),
        (["anything"], "args.amount < 5", []),
        (
            ["refund", "lookup"],
            "args.amount < 5",
            ['"amount" is not an argument of lookup. Test it first with has(args.amount).'],
        ),
    ],
)
async def test_a_condition_that_may_read_an_absent_argument_is_pointed_out(start, tools, when, expected):
    assert await warnings(await start(*TOOLS, rules=[{**ALLOW_ALL, "tools": tools, "when": when}])) == expected


async def test_so_is_the_amount_of_a_sum(start):
    limit = {"id": "refunds", "per": "run", "tools": ["refund"], "sum": {"of": "args.ammount", "max": 5}}
    assert await warnings(await start(*TOOLS, policy={"limits": [limit]})) == [MISSPELT]


@pytest.mark.parametrize(
    ("when", "stray"),
    [
        ('"internte" in run.labels', "internte"),
        ("'internte' in tool.labels", "internte"),
        ('!("look_up" in run.succeeded)', "look_up"),
        ('tool.effect != "reads"', "reads"),
        ('"refunds" == tool.name', "refunds"),
        ('"internet" in run.labels || "destructive" in tool.labels || "lookup" in run.succeeded', None),
        ('tool.name == "re" + "fund" || tool.name == "\'x\' in run.labels".substring(9) // "y" in run.labels', None),
    ],
)
async def test_a_condition_that_looks_for_a_name_that_nothing_has_is_pointed_out(start, when, stray):
    found = await warnings(await start(*TOOLS, rules=[{**ALLOW_ALL, "when": when}]))
    assert [warning.partition(" is never in ")[0] for warning in found] == ([f'"{stray}"'] if stray else [])


async def test_a_limit_or_pause_that_binds_nothing_is_pointed_out(start):
    limit = {"id": "idle", "per": "run", "tools": ["refund"], "effects": ["irreversible"], "calls": 1}
    gateway = await start(*TOOLS, policy={"limits": [limit], "pauses": [{"id": "p", "agents": ["alise"], "loops": 1}]})
    messages = {each.partition(": warning: ")[2] for each in (await gateway.status())["warnings"]}
    assert {"idle matches no tool", 'p: "alise" matches no agent. Did you mean "alice"?'} <= messages


def test_a_sum_of_what_is_never_a_number_is_an_error():
    with pytest.raises(ValueError, match="should give a number"):
        Sum(of="'amount'", max=5)
