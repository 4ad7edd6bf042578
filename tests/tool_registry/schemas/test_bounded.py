"""The keywords and patterns that stand in for the validator's own give the verdicts that it would."""

import random

import jsonschema_rs
import pytest

from callgate_registry.schemas import Schema
from callgate_registry.schemas.nodes import Document
from tests.tool_registry.schemas.test_public_data import DIALECTS, suite

NUMBERS = [0, -0.0, 1, 1.0, True, 3, 0.07, 19.99, 0.1 + 0.2, 1e-300, 2**53, 2.0**53, 2**53 + 1, 10**23, 1e23, 1e308]
PIECES = [
    *(".", "^", "$", "a", "é", "-", r"\.", r"\b", r"\B", r"\d", r"\D", r"\w+", r"\W", r"\s", r"\S*", r"\p{L}", "[^]"),
    *(r"[\w-]", r"[^\W\d]", r"[\S\n]", "[.$]", "[[a]", r"[\]a]", r"\u00e9", r"\u{1F34B}", r"\x61", r"\cJ", "(?<!a)"),
    *(r"(?=\d)", r"(.)\1"),
]
CHARACTERS = "aaA1_-.$[] \n\r\té٣\ufeff\xa0\x85\u2028🍋"


@pytest.mark.parametrize("draft", DIALECTS)
def test_the_official_suite_passes(draft):
    for name, document, cases in suite(draft):
        root = Document(document, draft7=draft == "draft7", bounded=True, unusual_numbers=True).root
        assert [root.accepts(case["data"]) for case in cases] == [case["valid"] for case in cases], name


def test_numbers_of_any_size_compare_alike():
    for stated in (number for number in NUMBERS if number is not True):
        rules = [{keyword: stated} for keyword in ("const", "minimum", "exclusiveMaximum")] + [{"enum": [stated, "a"]}]
        for rule in rules + [{"multipleOf": stated}] * (0 < stated < 2**53):
            schema, oracle = Schema({"prefixItems": [rule]}), jsonschema_rs.Draft202012Validator(rule)
            for value in NUMBERS:
                assert (not schema.violations([value, 10**30])) == oracle.is_valid(value), (rule, value)


def test_patterns_with_lookaround_match_alike():
    rng, matches = random.Random(0), 0
    for _ in range(200):
        rule = {"pattern": "(?!zz)" + "".join(rng.sample(PIECES, 2))}
        schema, oracle = Schema(rule), jsonschema_rs.Draft202012Validator(rule)
        for _ in range(25):
            text = "".join(rng.choices(CHARACTERS, k=rng.randrange(4)))
            matches += oracle.is_valid(text)
            assert (not schema.violations(text)) == oracle.is_valid(text), (rule, text)
    assert matches > 200
