"""Conditions as an operator writes them and an agent meets them."""

import logging

import pytest

from callgate_gateway.cli import main
from tests.support.gateway import ALLOW_ALL, bearer, schema, tool, write_deployment
from tests.support.postgres_server import PostgresServer

OVER_BUDGET = "30,000 steps"


def allow(when, name="act"):
    return {"id": f"allow-{name}", "decision": "allow", "agents": ["*"], "tools": [name], "when": when}


def deny(when, name="no", **more):
    return {"id": name, "decision": "deny", "when": when, **more}


def act(name="act", **more):
    return tool(name, "POST", **more)


async def outcome_of_text(gateway, name, body):
    headers = {**bearer("alice"), "Content-Type": "application/json", "X-Run-Id": body.encode().hex()[-100:]}
    answer = (await gateway.http.post(f"/v1/tools/{name}", content=body, headers=headers)).json()
    return "success" if answer["success"] else answer["error"]["code"]


def deployment(folder, when="true", *, expect="true", of="1"):
    limits = [{"id": "total", "per": "agent", "sum": {"of": of, "max": 5}}]
    files = {"tools": [act(expect=expect)], "rules": [allow(when)], "policy": {"limits": limits}}
    return str(write_deployment(folder, upstreams={"api": {"url": "http://127.0.0.1:1"}}, **files))


@pytest.mark.parametrize("kind", [{"type": "number"}, {"type": "integer"}, {}])
async def test_a_ratio_is_the_same_however_its_numbers_are_spelt(start, kind):
    rules = [ALLOW_ALL, deny("args.off / args.price > 0.5")]
    gateway = await start(act(input_schema=schema(off=kind, price=kind)), rules=rules)
    for price in ("100", "100.0", "1e2"):
        for offs, expected in ((("90", "90.0", "9e1"), "denied"), (("40", "40.0", "4e1"), "success")):
            for off in offs:
                assert await outcome_of_text(gateway, "act", f'{{"off": {off}, "price": {price}}}') == expected
    assert "by zero" in (await gateway.error("act", {"off": 0.0, "price": 0.0}))["message"]


async def test_whole_numbers_and_fractions_mix(start):
    conditions = [
        "args.price * args.n == 29.97",
        "args.price * 2 > 19.9 && args.n * 1.5 > 4 && args.n + 0.5 == 3.5 && 10 - args.price == 0.01",
        "args.n * 0.1 <= 0.3",
        "args.n % 2 == 1 && string(args.n) == '3' && type(args.n) == int && [5, 6, 7, 8][args.n] == 8",
        "args.n / 2 == 1.5 && int(args.n) / 2 == 1 && size(args.lines) / 2 == 0 && double(args.n) / 2.0 == 1.5",
        "args.lines.map(line, line.n * 1).all(n, n / 2 == 1.5) && args.lines.exists_one(line, line.n == 3.0)",
        "args.usual % 2 == 0 && args.usual / 8 == 0.5",
        "args.word + args.word == 'aa' && size(args.lines + args.lines) == 2",
        "args.id == 9007199254740993 && args.id != 9007199254740992 && args.id - 1 == 9007199254740992",
        "args.round == 1234567890123457000 && args.round * args.round > 1e36",
    ]
    shape = {"type": "object", "properties": {"usual": {"default": 4.0}}, "additionalProperties": True}
    tools = [act(f"t{n}", input_schema=shape) for n in range(len(conditions))]
    gateway = await start(*tools, rules=[allow(when, f"t{n}") for n, when in enumerate(conditions)])
    rest = '"price": 9.99, "word": "a", "id": 9007199254740993'
    for three, round_ in (("3", "1234567890123457000"), ("3.0", "1.234567890123457e18")):
        body = f'{{{rest}, "round": {round_}, "n": {three}, "lines": [{{"n": {three}}}]}}'
        outcomes = {when: await outcome_of_text(gateway, f"t{n}", body) for n, when in enumerate(conditions)}
        assert outcomes == dict.fromkeys(conditions, "success")


async def test_a_limit_adds_up_a_price_times_a_quantity(start):
    limit = {"id": "total", "per": "agent", "sum": {"of": "args.price * args.quantity / 2", "max": 17}}
    gateway = await start(act(), policy={"limits": [limit]})
    assert await gateway.outcome("act", {"price": 9.99, "quantity": 3}) == "success"
    assert await gateway.outcome("act", {"price": 5, "quantity": 1}) == "budget_exceeded"
    assert await gateway.outcome("act", {"price": 4, "quantity": 1.0}) == "success"


async def test_a_number_in_a_result_is_read_by_its_value_too(start, api):
    gateway = await start(tool("query", expect="result.done / result.total > 0.5 && size(result.rows) % 2 == 0"))
    for done, outcome in ((90, "success"), (90.0, "success"), (40, "invalid_output")):
        api.next("/query", {"done": done, "total": 100, "rows": [1] * 1000})
        assert await gateway.outcome("query") == outcome


@pytest.mark.parametrize("path", ["/data/app/link/../a", "/data/app/..", "/data/app/a/../../app/b"])
async def test_a_path_that_goes_up_is_refused_since_a_link_may_lead_elsewhere(start, path):
    gateway = await start(act(), rules=[allow("pathWithin(args.path, '/data/app')")])
    assert await gateway.outcome("act", {"path": "/data/app/..a/b../c"}) == "success"
    assert "cannot hold .." in (await gateway.error("act", {"path": path}))["message"]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ({"when": "args.a.matches('(?=x)')"}, "invalid perl operator"),
        ({"when": r"true || matches(args.a, r'(a)\1')"}, "invalid escape"),
        ({"when": "args.a.all(x, ['a', '[b'].exists(p, x.matches('^' + p)))"}, "missing ]"),
        ({"when": r"args.a.matches(r'^[\pL\pN ]{1,64}$')"}, "too slow to compile"),
        ({"expect": "result.matches('(')"}, "missing )"),
        ({"of": "args.a.matches('*') ? 1 : 2"}, "repetition"),
        ({"when": "pathWithin(args.a, 'data')"}, "should be absolute"),
        ({"when": "now - timestamp(args.a) < duration('1d')"}, 'duration cannot take "1d"'),
        ({"when": "now < timestamp('2030-01-01')"}, 'timestamp cannot take "2030-01-01"'),
        ({"when": "now.getHours('Europe/Pariss') < 9"}, "Europe/Pariss"),
        ({"when": "args.a > 1 and args.b > 1"}, "write && for and"),
        ({"when": "args.a == 'and' OR args.b"}, "write || for OR"),
        ({"when": "not(args.a)"}, "write ! for not"),
        ({"when": "args.a not in [1]"}, "write !(a in b) for not in"),
        ({"when": "args.a = 1"}, "write == for ="),
        ({"when": "args.a <> 1"}, "write != for <>"),
        ({"when": "args.a == True"}, "write true for True"),
        ({"expect": "len(result) > 0"}, "write size for len"),
        ({"when": "1 < args.a < 5"}, "a < b && b < c"),
        ({"when": "double(args.a) > 5"}, "5.0"),
    ],
)
def test_a_condition_that_can_never_work_is_found_at_load_with_its_cause(tmp_path, capsys, monkeypatch, written, cause):
    monkeypatch.setattr(logging.root, "handlers", [])
    with pytest.raises(SystemExit) as ended:
        main(["check", "-c", deployment(tmp_path, **written)])
    assert ended.value.code == 1
    assert cause in " ".join("".join(capsys.readouterr()).split())


@pytest.fixture(scope="module")
def postgres():
    with PostgresServer() as server:
        tables = "".join(f"CREATE TABLE {name} AS SELECT 1 AS id, 'secret' AS note;" for name in ("pay", '"Orders"'))
        server.execute("postgres", f"{tables} CREATE TABLE orders AS SELECT 1 AS id, 'plain' AS note")
        server.execute("postgres", "CREATE SEQUENCE counter; CREATE SCHEMA own")
        server.execute("postgres", "CREATE FUNCTION own.lower(int) RETURNS text AS 'SELECT note FROM pay' LANGUAGE sql")
        server.execute("postgres", "CREATE FUNCTION system(int) RETURNS text AS 'SELECT note FROM pay' LANGUAGE sql")
        server.execute("postgres", "CREATE TABLE \N{KELVIN SIGN}eys AS SELECT * FROM pay")
        yield server


ONLY_ORDERS = "sqlReadOnly(args.q) && sqlTables(args.q).all(t, t in ['orders', 'keys', 'generate_series()'])"
HARMFUL = [
    "SELECT table_to_xml('pay', true, true, '')",
    "SELECT query_to_xml('select * from pay', true, true, '') FROM orders",
    "SELECT setval('counter', 500 + id) FROM orders",
    "SELECT \"nextval\" /* a */ ('counter')",
    "SELECT * FROM orders ORDER BY abs(pg_catalog.NEXTVAL('counter'))",
    "SELECT ('counter'::regclass).nextval",
    "SELECT (ARRAY['counter'::regclass])[1].nextval",
    "SELECT x.nextval FROM orders, LATERAL unnest(ARRAY['counter'::regclass]) x",
    "SELECT unnest.nextval FROM unnest(ARRAY['counter'::regclass])",
    "SELECT regclass.nextval FROM CAST('counter' AS regclass)",
    "SELECT own.lower(id) FROM orders",
    "SELECT system(id) FROM orders",
    'SELECT * FROM "Orders"',
    "SELECT * FROM \N{KELVIN SIGN}eys",
    "SELECT * FROM (TABLE pay) x",
    "SELECT * FROM orders UNION TABLE pay",
]
HARMLESS = [
    'SELECT count(*), lower(max(note)), coalesce(sum(id), 0)::numeric(9, 2) FROM "orders" WHERE id IN (1, 2)',
    "SELECT rank() OVER (PARTITION BY (id) ORDER BY id), count(*) FILTER (WHERE NOT (id > 1)) FROM Orders GROUP BY id",
    "WITH t(n) AS (SELECT id FROM orders) SELECT t.n, date_trunc('day', now()), extract(year FROM now()) FROM t",
    "SELECT g.n, CAST(o.id AS varchar(5)) FROM generate_series(1, 3) g(n) JOIN orders o ON (o.id = g.n)",
    "SELECT pg_catalog.upper(note), CASE WHEN (id = ANY(ARRAY[1])) THEN (1) END FROM orders WHERE EXISTS (SELECT 1)",
    "SELECT ROW(id, 1), id = ALL(ARRAY[1]), id = SOME(ARRAY[1]) FROM orders TABLESAMPLE SYSTEM (100)",
    "SELECT jsonb_insert('[]', '{0}', '1'), version() FROM orders",
]


async def test_no_query_that_reads_a_forbidden_row_or_moves_a_sequence_in_postgres_is_let_through(start, postgres):
    def does_harm(query):
        before = postgres.execute("postgres", "SELECT last_value, is_called FROM counter")
        rows = postgres.execute("postgres", query)
        return (
            "secret" in str(rows) or postgres.execute("postgres", "SELECT last_value, is_called FROM counter") != before
        )

    gateway = await start(act(), rules=[allow(ONLY_ORDERS)])
    found = {
        q: (does_harm(q), await gateway.outcome("act", {"q": q}, run=f"r{n}")) for n, q in enumerate(HARMFUL + HARMLESS)
    }
    assert found == dict.fromkeys(HARMFUL, (True, "denied")) | dict.fromkeys(HARMLESS, (False, "success"))


async def test_an_operator_can_vouch_for_more_functions(start):
    when = "sqlReadOnly(args.q, ['Vat', 'own.rate']) && sqlTables(args.q, ['vat', 'own.rate']) == ['orders']"
    gateway = await start(act(), rules=[allow(when)])
    assert await gateway.outcome("act", {"q": "SELECT VAT(id), own.rate(1) FROM orders"}) == "success"
    assert "calls rate" in (await gateway.error("act", {"q": "SELECT rate(1) FROM orders"}))["message"]


async def test_the_columns_of_sqlites_json_each_are_not_taken_for_functions(start):
    gateway = await start(act(), rules=[allow("sqlReadOnly(args.q)")])
    query = "SELECT j.atom, j.fullkey, json_set(o.x, '$.a', 1) FROM orders o, json_each(o.x) j WHERE j.type = 'text'"
    assert await gateway.outcome("act", {"q": query}) == "success"


async def test_a_quoted_table_can_be_permitted_and_cannot_slip_past_a_list_of_forbidden_ones(start):
    rules = [allow("sqlTables(args.q) == ['Orders']"), allow("!('pay' in sqlTables(args.q))", "other")]
    gateway = await start(act(), act("other"), rules=rules)
    assert await gateway.outcome("act", {"q": 'SELECT * FROM "Orders"'}) == "success"
    assert await gateway.outcome("act", {"q": "SELECT * FROM Orders"}) == "denied"
    for query in ('SELECT * FROM "PAY"', "SELECT * FROM table_to_xml('pay', true, true, '')"):
        assert await gateway.outcome("other", {"q": query}) == "denied"


@pytest.mark.parametrize(
    ("when", "item", "many"),
    [
        ("args.x.all(q, sqlReadOnly(q))", "SELECT {} FROM orders", 9_000),
        ("sqlReadOnly('SELECT ' + args.x.join(','))", "{}", 3_900),
        ("args.x.all(a, a in args.x)", "{}", 9_000),
        ("args.x.filter(a, a != '').size() > 0", "{}", 9_000),
        ("args.x.all(a, a.matches('^[0-9]{1,64}$'))", "{}", 9_000),
        ("args.x.all(a, !'b'.matches(a))", r"\pL{{2}}{}", 1_000),
        ("!('y' in args.x)", "{}", 300_000),
    ],
)
async def test_a_call_that_would_take_long_to_check_is_refused_with_the_limit(start, when, item, many):
    gateway = await start(act(), rules=[{**allow("args.x == []"), "id": "a-first"}, allow(when)])
    assert await gateway.outcome("act", {"x": [item.format(n) for n in range(5)]}) == "success"
    assert OVER_BUDGET in (await gateway.error("act", {"x": [item.format(n) for n in range(many)]}))["message"]


async def test_reading_patterns_that_are_then_refused_uses_up_the_budget(start):
    gateway = await start(act(), rules=[allow("args.x.exists(pattern, 'b'.matches(pattern))")])
    slow = "a" * 500 + r"\pL{50}"
    assert await gateway.outcome("act", {"x": [slow, "b"]}) == "success"
    assert OVER_BUDGET in (await gateway.error("act", {"x": [slow] * 50 + ["b" + "c?" * 400]}))["message"]


async def test_a_long_list_of_words_is_a_usable_pattern(start):
    words = "|".join(f"word{n}x" for n in range(1000))
    gateway = await start(act(), rules=[ALLOW_ALL, deny(f"args.text.matches('{words}')")])
    assert [await gateway.outcome("act", {"text": text}) for text in ("word999x", "other")] == ["denied", "success"]


async def test_rules_share_one_budget_and_shadow_rules_use_none_of_it(start):
    rules = [deny(f"args.text.contains('word{n}')", f"no{n}", tools=["act"]) for n in range(20)]
    shadows = [{**rule, "id": f"try-{rule['id']}", "tools": ["other"], "shadow": True} for rule in rules]
    limit = {"id": "total", "per": "agent", "sum": {"of": "args.text.contains('a') ? 1 : 2", "max": 100}}
    gateway = await start(act(), act("other"), rules=[ALLOW_ALL, *rules, *shadows], policy={"limits": [limit]})
    assert await gateway.outcome("act", {"text": "w" * 100_000}) == "success"
    assert OVER_BUDGET in (await gateway.error("act", {"text": "w" * 1_000_000}))["message"]
    assert await gateway.outcome("other", {"text": "w" * 1_000_000}) == "success"


async def test_what_no_rule_reads_may_be_large_and_the_rest_is_seen_as_in_a_small_call(start):
    conditions = [
        "args.order.id % 2 == 1 && args.order['unit'] == 'kg' && args.mode == 'dry' && args.note != 'a'",
        "has(args.order.lines) && 'order' in args && !has(args.order.other) && size(args.order.lines) > 1",
        "args.all(name, name in ['order', 'mode', 'note', 'few']) && size(args) == 4",
        "!(tool.name == 'other' && 1 in args.order.lines)",
        "args.few.all(line, line.n % 2 == 0)",
    ]
    lines = {"type": "array", "items": schema(n={"default": 2.0})}
    order = schema(id={}, unit={"default": "kg"}, lines=lines)
    shape = schema(order=order, mode={"default": "dry"}, note={}, few=lines)
    rules = [ALLOW_ALL, *(deny(f"!({when})", f"no{n}") for n, when in enumerate(conditions))]
    gateway = await start(act(input_schema=shape), rules=rules)
    for count in (2, 50_000):
        arguments = {"order": {"id": 7.0, "lines": [{}] * count}, "note": "a\0", "few": [{}, {"n": 4.0}]}
        assert await gateway.outcome("act", arguments) == "success"
        assert (await gateway.error("act", arguments | {"few": [{"n": 1}]}))["rule"] == "no4"
