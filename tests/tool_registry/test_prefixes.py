import pytest

from callgate_registry.prefixes import prefixed


@pytest.mark.parametrize(
    ("prefix", "name", "expected"),
    [
        ("git_", "git_log", "git_log"),
        ("git_", "log", "git_log"),
        ("git_", "github_login", "git_github_login"),
        ("notion_", "Notion-search", "notion_search"),
        ("my-db_", "my_db_query", "my-db_query"),
        ("fetch_", "fetch", "fetch"),
        ("", "git_log", "git_log"),
    ],
)
def test_a_prefix_is_repeated_unless_told_otherwise(prefix, name, expected):
    assert prefixed(prefix, name, repeat=False) == expected
    assert prefixed(prefix, name) == prefix + name
