import pytest

from tests.support.gateway import ALLOW_ALL, schema, tool

TOOLS = [
    tool("refund", input_schema=schema(["amount"], amount={}, note={}, currency={"default": "EUR"})),
    tool("lookup", input_schema=schema(["order"], order={})),
    tool("anything"),
]
MISSPELT = '"ammount" is not an argument of refund. Did you mean "amount"?'
OPTIONAL = '"note" is optional in refund, and has no default. Test it first with has(args.note).'


def warnings(gateway):
    problems = gateway.gateway.live.snapshot.problems
    return [problem.message.partition(": ")[2] for problem in problems if problem.file.startswith("policies")]


@pytest.mark.parametrize(
    ("tools", "when", "expected"),
    [
        (["refund"], "args.amount < 5 && args.currency == 'args.other' && args.size() > 0", []),
        (["refund"], "args.ammount < 5", [MISSPELT]),
        (["refund"], "has(args.ammount)", [MISSPELT]),
        (["refund"], "args['ammount'] < 5", [MISSPELT]),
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
    assert warnings(await start(*TOOLS, rules=[{**ALLOW_ALL, "tools": tools, "when": when}])) == expected


async def test_so_is_the_amount_of_a_sum(start):
    limit = {"id": "refunds", "per": "run", "tools": ["refund"], "sum": {"of": "args.ammount", "max": 5}}
    assert warnings(await start(*TOOLS, policy={"limits": [limit]})) == [MISSPELT]
