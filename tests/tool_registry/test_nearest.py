import pytest

from callgate_registry.nearest import did_you_mean, nearest

NAMES = ["east", "west", "limit", "query_sales", "query_stock", "path"]


@pytest.mark.parametrize(
    ("word", "expected"),
    [("est", ["east"]), ("LIMT", ["limit"]), ("ptah", ["path"]), ("banana", []), ("", []), ("east" * 1000, [])],
    ids=lambda value: str(value)[:10],
)
def test_only_a_good_match_is_offered(word, expected):
    assert nearest(word, NAMES) == expected


def test_the_best_match_comes_first():
    assert nearest("query_stoks", NAMES, limit=3) == ["query_stock", "query_sales"]


def test_the_sentence_is_ready_to_append():
    assert (did_you_mean("limt", NAMES), did_you_mean("banana", NAMES)) == (' Did you mean "limit"?', "")
