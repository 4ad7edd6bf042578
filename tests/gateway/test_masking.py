"""What a masker finds, and what it leaves."""

import json
import random

import pytest
from stdnum import iban, luhn

from callgate_gateway.core.result import HttpReply, Result
from callgate_gateway.masking import masker
from callgate_gateway.masking.masker import Masker, Unexaminable
from callgate_gateway.masking.results import mask_result
from callgate_gateway.policy.files import Mask

ALL = {"fields": ["salary", "größe"], "kinds": ["email", "card", "iban", "phone"], "patterns": [r"^EMP-\d{4}$"]}


def masked(value, **hidden):
    return Masker([Mask(id="m", **(hidden or ALL))]).value(value)


@pytest.mark.parametrize(
    "marked",
    [
        "Write to «ann.o'hara+x@mail.example.co.uk».",
        "“«jörg@münchen.de»”, '«a@b.io»' and <«b@c.io»>",
        "/u?to=«ann%40example.com»&x=1 «ann&#64;example.com» «j\\u00f6rg\\u0040example.com»",
        "«4111111111111111», «4111 1111 1111 1111» 123, «3782-822463-10005»",
        "2024 «4111\u00a01111\u00a01111\u00a01111»",
        "«DE89 3704 0044 0532 0130 00» EUR, «gb82west12345698765432»",
        "«+44 20 7946 0958», «(415) 555-2671» or «555-123-4567»",
        "«+44 20 7946 0958» «+44 20 7946 0959» 12",
        "«EMP-1234»",
        'Found {"Salary": «91000», "b": 1} and {"salary": «{"a": [1, "]"]}», "c": 2}',
        "{'salary': '«9, or so»', 'size': 1}",
        'log: "{\\"salary\\": \\"«high»\\", \\"b\\": 1}"',
        '{"a": 1, "salary": «[1, 2, "cut sh»',
        "name: Ann\nsalary: «91,000 EUR»\nage: 3",
        "salary:\n  «base: 1\n  bonus: 2»\nage: 3",
        "salary:\n- «1\n- 2»\nage: 3",
        'Found, in all:\nname,Salary,age\r\n"Lee,\nA",«"91,234"»,3\r\n\r\nBo,«2»,4\r\n\r\nThat is all, thanks.',
        "\ufeffsalary;name\n«1,5»;Ann\n;Bo",
        "name\tsalary\nAnn\t«1»",
        "| name | **salary** |\n|---|--:|\n| A \\| B | «91,234» |\n\nDone | really",
        "| field | value |\n|---|---|\n| salary | «high» |\n| age | 3 |",
        "| field | value |\n|---|---|\n| age | 3 |\n| salary | «high» |",
        " name | salary\n------+-------\n Ann  |  «91234»\n(1 row)",
        "salary\n------\n«91234»\n\nDone",
        "<table><tr><th>a</th><th>b</th><th><b>Salary</b></th></tr><tr><td colspan=2>A</td><td>«<i>9</i>»</td></table>",
        "<tr><th>Salary</th><td>«high»</td></tr><tr><th>age</th><td>3</td></tr>",
        'Found {"columns": ["name", "salary"], "rows": [«["A", 1], ["B", 2]»], "more": false}',
        "Found [['name', 'salary'], «['A', 1], ['B', 2]»] in all",
        "name,base_salary\nAnn,1\nWe spoke of her salary, and more\nthen, we left",
        '<p:Salary unit="EUR">«9<b>1</b>»</p:Salary><age>3</age>',
        "?salary=«91000»&age=3 GRÖSSE Größe=«2»",
        "4111111111111112 1700000000000 0.4111111111111111 DE89370400440532013001 2024-01-15 10:30:00",
        "react@18.2.0, @ann, base_salary: 1, the salary is fair, 192.168.100.200, xEMP-1234",
    ],
)
def test_hides_exactly_what_is_marked(marked):
    parts = marked.replace("»", "«").split("«")
    expected = "".join("[masked]" if place % 2 else part for place, part in enumerate(parts))
    assert masked(["before", "".join(parts), "after"]) == ["before", expected, "after"]


def test_json_keeps_its_shape_and_its_original():
    inner = '{"salary": 1, "rate": 0.12345678901234567890123}'
    value = {"a@b.io": 1, "c@d.io": [4111111111111111, 7, True], "SALARY": {"x": 1}, "größe": None, "in": inner}
    before = json.dumps(value)
    assert masked(value) == {
        "[masked]": 1,
        "[masked] 2": ["[masked]", 7, True],
        "SALARY": "[masked]",
        "größe": None,
        "in": '{"salary":"[masked]","rate":0.12345678901234567890123}',
    }
    assert json.dumps(value) == before
    assert masked('{ "a": 1 }') == '{ "a": 1 }'
    assert masked('{"a": "x@y.io", "a": 1}') == '{"a":1}'
    assert masked('{"s\\u0061lary": 1}\n{"b": 2}\n') == '{"salary":"[masked]"}\n{"b":2}\n'


@pytest.mark.parametrize(
    "table",
    [
        lambda rows: {"columns": ["name", "Salary"], "rows": rows},
        lambda rows: {"schema": {"fields": [{"name": "name"}, {"name": "salary"}]}, "data": rows},
        lambda rows: [["name", "salary"], *rows],
    ],
)
def test_a_column_of_json_rows_is_hidden(table):
    assert masked(table([["Ann", 91234], ["Bo", None], []])) == table([["Ann", "[masked]"], ["Bo", None], []])


def test_a_path_or_a_pattern_in_slashes_is_doubted():
    mask = Mask(id="m", fields=["salary", "employee.salary"], patterns=[r"/EMP-\d+/", "a/b"])
    assert [doubt[:2] for doubt in mask.doubts()] == [("fields", 1), ("patterns", 0)]


def test_a_long_text_has_no_seam():
    for shift in range(0, 30, 3):
        start = " " * ((1 << 18) - shift)
        assert masked(f"{start}4111 1111 1111 1111 a@b.io", kinds=["card", "email"]) == f"{start}[masked] [masked]"


def test_a_json_result_keeps_every_digit_and_no_repeated_key():
    def sent(body):
        return mask_result(Masker([Mask(id="m", **ALL)]), Result.of(HttpReply(200, "application/json", body))).data

    assert sent(b'{"a": 0.12345678901234567891, "salary": 1}') == b'{"a":0.12345678901234567891,"salary":"[masked]"}'
    assert sent(b'{"a": "x@y.io", "a": 1}') == b'{"a":1}'
    assert sent(b'{ "a": 1.10 }') == b'{ "a": 1.10 }'


def test_a_pattern_stays_within_one_string():
    assert masked(["key: a", "b", "", "key:"], patterns=["key:[^,]*"]) == ["[masked]", "b", "", "[masked]"]


def test_checksums_agree_with_stdnum():
    chance = random.Random(1)
    for _ in range(300):
        card = "4" + "".join(chance.choices("0123456789", k=chance.randint(12, 18)))
        assert (masked(card, kinds=["card"]) != card) == luhn.is_valid(card)
        account = "WEST" + "".join(chance.choices("0123456789", k=14))
        number = "GB" + chance.choice([iban.calc_check_digits(f"GB00{account}"), "42"]) + account
        assert (masked(number, kinds=["iban"]) != number) == iban.is_valid(number)


def test_a_search_is_bounded(monkeypatch):
    assert masked("a" * 50_000, patterns=["(a+)+b"]) == "a" * 50_000
    monkeypatch.setattr(masker, "_SECONDS", -10)
    with pytest.raises(Unexaminable, match="too long"):
        masked("a" * 100, patterns=["a*b|a"])


@pytest.mark.parametrize(
    ("hidden", "fault"),
    [
        ({}, "needs fields, kinds or patterns"),
        ({"patterns": ["(?<=a)b"]}, "no lookaround"),
        ({"fields": ["*_salary"]}, "own name"),
        ({"fields": ["$.salary"]}, "own name"),
        ({"patterns": ["\bEMP"]}, "single quotes"),
        ({"patterns": ["a*"]}, "matches empty text"),
        ({"kinds": ["phone"], "regions": ["UK"]}, "two-letter code"),
    ],
)
def test_a_bad_mask_says_why(hidden, fault):
    with pytest.raises(ValueError, match=fault):
        Mask(id="m", **hidden)
