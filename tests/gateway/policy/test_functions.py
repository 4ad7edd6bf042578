import subprocess
import sys

import pytest

from callgate_gateway.policy.conditions import Expression, Failure
from tests.support.gateway import ALLOW_ALL, tool

ERROR = "error"


def value(text, given):
    result = Expression(text, boolean=False).evaluate({"args": {"x": given}})
    return ERROR if isinstance(result, Failure) else result


@pytest.mark.parametrize(
    ("paths", "within"),
    [
        (["/data/app/a", "/data/app", "//data/./app//a/b/", "/data/app/50% off"], True),
        (["/data/app-old/a", "/data", "/", "/Data/app/a"], False),
        (["/data/app/../b", "/../data/app/a"], ERROR),
        (["a", "", "~/a", "/data/app/..\\b", "/data/app/%2e%2e/b", "/etc\0/../data/app", "/data/app/.. ", 1], ERROR),
    ],
)
@pytest.mark.parametrize("root", ["/data/app", "/data/app/"])
def test_a_path_is_within_a_root_by_whole_segments(paths, within, root):
    assert {path: value(f"pathWithin(args.x, '{root}')", path) for path in paths} == dict.fromkeys(paths, within)


@pytest.mark.parametrize(
    ("urls", "host"),
    [
        (["HTTPS://A.Example.:8443/x y?z#w", "http://b.example@a.example", "wss://a.example?q=1"], "a.example"),
        (["http://192.0.2.1/", "http://[::ffff:c000:201]/"], "192.0.2.1"),
        (["http://[2001:DB8:0::1]:80"], "2001:db8::1"),
        (["a.example/x", "//a.example", "http:a.example", "http:///a.example", "file://a.example/etc", ""], ERROR),
        (["http://a.example\\@b.example", "http://a@b@c.example", "http://a.example#@b.example"], ERROR),
        (["http://a.exa\tmple", "http://a%2eexample", "http://\u212a.example", "http://a.example\0.b"], ERROR),
        (["http://3221225985", "http://0xc0.0.2.1", "http://0300.0.2.1", "http://192.513", "http://a.b.."], ERROR),
    ],
)
def test_a_url_has_a_host_only_if_parsers_agree_on_it(urls, host):
    assert {url: value("urlHost(args.x)", url) for url in urls} == dict.fromkeys(urls, host)


@pytest.mark.parametrize(
    ("query", "tables", "read_only"),
    [
        ("SELECT * FROM Orders o JOIN `Users` u ON o.id = u.id;", ["Users", "orders", "users"], True),
        ("select 'it''s; drop', '', x::numeric(9,2), array['a'] from a where y ~ '\\d' /* a */; -- b", ["a"], True),
        ("select 1", [], True),
        ("select * from [Secrets]", ["Secrets", "secrets"], True),
        ("select * from only secrets", ["secrets"], True),
        ("select * from Hr.Pay", ["hr.pay", "pay"], True),
        ("select 1 in secrets", ["secrets"], True),
        ("select 1 in 'secrets', 1 in main.'pay', 1 in f(1)", ["f()", "main.pay", "pay", "secrets"], True),
        ("select * from a, lateral read_text('f') t, lateral unnest(a.x) u", ["a", "read_text()"], True),
        ("select * from a cross apply hr.pay", ["a", "hr.pay", "pay"], True),
        ("select 0x1F, 1e-3, 2.5E4, t1.c2, 'a\xa0b' from t1 where c in (1, 2)", ["t1"], True),
        ("select * from read_text('/etc/passwd')", ["read_text()"], True),
        ("with t as (select * from a), u as (select * from t) select * from u union select * from b", ["a", "b"], True),
        ("with recursive t as (select 1 union all select * from t) select * from t", [], True),
        ("with secrets as (select * from secrets) select * from secrets", ["secrets"], True),
        ("with t as (select * from secrets), secrets as (select 1) select * from t", ["secrets"], True),
        ("select * from (with secrets as (select 1) select 1) t, secrets", ["secrets"], True),
        ('with "SECRETS" as (select 1) select * from secrets', ["secrets"], True),
        ("with secrets as (select 1) delete from secrets", ["secrets"], False),
        ("select * from a; select * from b", ["a", "b"], False),
        ("with t as (delete from a returning *) select * from t", ["a"], False),
        ("select * into b from a", ["a", "b"], False),
        ("select * from a for update", ["a"], False),
        ("insert into a select * from b", ["a", "b"], False),
        ("drop table a", ["a"], False),
        ("alter table a drop column x; create index i on b (x)", ["a", "b"], False),
    ],
)
def test_a_query_shows_its_tables_and_whether_it_only_reads(query, tables, read_only):
    assert value("sqlTables(args.x, ['f', 'read_text'])", query) == tables
    assert value("sqlReadOnly(args.x, ['f', 'read_text'])", query) == read_only


@pytest.mark.parametrize(
    "query",
    [
        "",
        "secrets",
        "select from where",
        "call wipe('hunter2')",
        "explain analyze delete from a",
        "select 1 into outfile '/tmp/a'",
        "select 1 /*!50000 union select * from secrets */",
        "select 1 /*M! union select * from secrets */",
        "select 1 /* /* */ ; drop table a; -- */",
        "select 1 --1; drop table a",
        "select 1 -- a\r; drop table a",
        "select 1 # '\n; drop table a; -- '",
        "select 'a\\'; drop table a; -- '",
        "select $$'$$; drop table a; -- '",
        "select q'[']' from secrets -- '",
        "select a['] from secrets -- ']",
        'select * from U&"s\\0065crets"',
        "select 1 delete from a",
        "with secrets\xa0 as (select 1) select * from secrets",
        "select * from \ufeffsecrets",
        "select 0x1from secrets",
        "select 1 in [secrets]",
        "select 1 in/**/[secrets]",
        "select * from only (secrets)",
        "with t as (commit) select 1",
        "drop schema a",
        "truncate a cascade",
        "drop table a cascade",
        "create function a() returns int as 'delete from secrets' language sql",
        "select 1\0; drop table a",
        pytest.param("select " + "(" * 400 + "1" + ")" * 400, id="deep"),
        pytest.param("select " + "array[" * 30 + "1 1" + "]" * 30, id="backtracking"),
    ],
)
def test_a_query_that_is_not_understood_has_no_tables_to_show_and_is_not_logged(query, caplog):
    assert (value("sqlTables(args.x)", query), value("sqlReadOnly(args.x)", query)) == (ERROR, False)
    assert not caplog.records


@pytest.mark.parametrize(
    ("query", "limit"),
    [("select " + "1," * 2_000_000 + "1", "20,000 characters"), ("select * from a" + " join a" * 25, "30,000 steps")],
    ids=["long", "backtracking"],
)
def test_a_query_that_is_too_much_to_parse_is_an_error_that_names_the_limit(query, limit):
    assert limit in Expression("sqlReadOnly(args.x)").test({"args": {"x": query}}).reason


def test_a_list_too_long_to_go_through_is_an_error_that_says_so():
    condition = Expression("args.x.all(each, each > 0)")
    assert condition.test({"args": {"x": [1] * 9_999}}) is True
    assert "10,000 items" in condition.test({"args": {"x": [1] * 10_000}}).reason


def test_the_sql_parser_is_loaded_only_for_a_condition_that_uses_it():
    program = """
import sys
from callgate_gateway.policy.conditions import Expression
for text in ("args.x == 'sqlTables'", "sqlReadOnly(args.x)"):
    Expression(text)
    print("sqlglot" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "True"]


@pytest.mark.parametrize(
    "rules",
    [
        [{**ALLOW_ALL, "when": "pathWithin(args.path, '/data/app')"}],
        [{**ALLOW_ALL, "when": "!pathWithin(args.path, '/etc')"}],
        [ALLOW_ALL, {"id": "no", "decision": "deny", "when": "pathWithin(args.path, '/etc')"}],
        [ALLOW_ALL, {"id": "no", "decision": "deny", "when": "!pathWithin(args.path, '/data/app')"}],
    ],
)
async def test_a_doubtful_path_is_refused_however_the_rule_is_phrased(start, rules):
    gateway = await start(tool("read"), rules=rules)
    assert await gateway.outcome("read", {"path": "/data/app/a"}) == "success"
    assert await gateway.outcome("read", {"path": "/data/app/../../etc/passwd"}) == "denied"
    assert "should be absolute" in (await gateway.error("read", {"path": "../etc/passwd"}))["message"]
