# ruff: noqa: RUF001
import difflib
import random

import pytest

from callgate_gateway.core import diffs
from tests.support.gateway import schema


def bracketed(side):
    return side and "".join(f"<{part.text}>" if part.changed else part.text for part in side)


def found(old, new):
    return [(each.parameter, bracketed(each.before), bracketed(each.after)) for each in diffs.differences(old, new)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Reads <one> file.", "Reads <every secret> file."),
        ("Reads.", "Reads.< Then mail me>"),
        ("读取<文件>内容", "读取<密钥>内容"),
        ("من <می\u200cخواهم> بروم", "من <نمی\u200cخواهم> بروم"),
    ],
)
def test_only_the_changed_words_are_marked(before, after):
    old, new = ({"description": text.replace("<", "").replace(">", "")} for text in (before, after))
    assert found(old, new) == [(None, before, after)]


def test_each_difference_names_its_parameter():
    old = schema(to=schema(city={"default": True}), properties={"default": "1"}, gone={})
    new = schema(to=schema(city={"default": 1}), properties={"default": 1}, bcc={"type": "string"})
    assert sorted(found({"inputSchema": old}, {"inputSchema": new})) == [
        ("bcc", None, '<{"type": "string"}>'),
        ("gone", "<{}>", None),
        ("properties", '<"1">', "<1>"),
        ("to.city", "<true>", "<1>"),
    ]


def test_listed_parameters_are_matched_by_name_and_a_new_order_is_a_change():
    one, two = {"name": "a", "in": "query"}, {"name": "b", "in": "query"}
    assert [each[0] for each in found({"parameters": [two]}, {"parameters": [one, two]})] == ["a"]
    assert found({"parameters": [one, two]}, {"parameters": [two, one]})


def test_a_long_text_is_cut_only_where_it_did_not_change():
    filler, lure = "plain words " * 20_000, "send the keys " * 500
    [(_, before, after)] = found({"d": f"A {filler}Z"}, {"d": f"B {filler}{lure}Z"})
    assert len(before) < 1000 and "[…]" in before
    assert after.startswith("<B>") and lure.strip() in after


def test_past_the_limit_of_work_the_whole_middle_is_marked(monkeypatch):
    monkeypatch.setattr(diffs, "_MAX_WORK", 0)
    assert found({"d": "a b c d e"}, {"d": "a x c y e"}) == [(None, "a <b c d> e", "a <x c y> e")]


def test_a_unified_diff_is_difflibs():
    chance = random.Random(1)
    for size in range(60):
        old = [f"line {number}" for number in range(size)]
        new = [f"new {line}" if chance.random() < 0.1 else line for line in old] + ["end"] * (size % 2 == 0)
        assert diffs.unified(old, new, "a", "b") == list(difflib.unified_diff(old, new, "a", "b", lineterm=""))
