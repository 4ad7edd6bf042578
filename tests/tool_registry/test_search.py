from dataclasses import replace

import pytest

from callgate_registry.definition import Effect
from callgate_registry.search import MAX_QUERY_WORDS, SearchIndex
from tests.support.catalogue import make_tool, real_tools
from tests.support.gateway import schema


def anything(_):
    return True


def found(tools, query, among=anything, limit=10):
    return [tool.name for tool in SearchIndex(tools).rank(query, among, limit)]


def offered(first, *others):
    return [tool.name for tool in SearchIndex([first, *others]).similar(first, anything, 5)]


@pytest.fixture(scope="module")
def real():
    return real_tools()


def test_a_name_counts_for_more_than_a_description():
    tools = [make_tool("notes", "Mentions an invoice."), make_tool("sendInvoice", "Mails a bill."), make_tool("other")]

    assert found(tools, "invoices") == ["sendInvoice", "notes"]
    assert found(tools, "invoices", limit=1) == ["sendInvoice"]
    assert found(tools, "invoices", lambda tool: tool.name == "notes", 1) == ["notes"]


def test_when_to_use_is_searched_and_when_not_to_use_is_not():
    tools = [make_tool("a1", when_not_to_use="For refunds."), make_tool("b1", when_to_use="For refunds.")]

    assert found(tools, "refund") == ["b1"]


def test_case_endings_and_scripts_do_not_hide_a_tool():
    tools = [make_tool("getHTTPStatus"), make_tool("list_policies"), make_tool("w", "查询天气"), make_tool("the")]

    assert found(tools, "http status") == ["getHTTPStatus"]
    assert found(tools, "POLICY") == ["list_policies"]
    assert found(tools, "天气") == ["w"]
    assert found(tools, "the") == ["the"]
    assert found(tools, "?!") == found([], "anything") == []


def test_only_the_start_of_a_huge_query_is_read():
    padding = " ".join(f"word{n}" for n in range(MAX_QUERY_WORDS))

    assert found([make_tool("first"), make_tool("last")], f"first {padding} " + "last " * 1_000_000) == ["first"]


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("merge a pull request", "github_merge_pull_request"),
        ("remove a user from a group", "okta-mcp-server_remove_user_from_group"),
        ("contents of a file", "github_get_file_contents"),
    ],
)
def test_plain_words_find_a_real_tool(real, query, name):
    assert found(real, query, limit=1) == [name]


def test_a_real_tool_is_offered_its_copy_on_another_upstream(real):
    copies = [replace(tool, name=tool.name.replace(tool.upstream, "copy", 1), upstream="copy") for tool in real]
    index = SearchIndex(real + copies)

    hits = sum(copy in index.similar(tool, anything, 3) for tool, copy in zip(real, copies, strict=True))

    assert hits >= 0.95 * len(real)


def test_real_tools_that_only_sound_alike_are_not_offered(real):
    index = SearchIndex(real)

    offers = {(tool.name, other.name) for tool in real for other in index.similar(tool, anything, 5)}

    assert offers == set()


def test_a_reader_may_be_replaced_under_another_name_but_not_by_one_that_needs_more():
    city, said = schema(["city"], city={}), "Current weather for a city."
    backup = make_tool("weather_backup", "Current weather for a city, from a mirror.", city)
    by_day = make_tool("weather_by_day", said, schema(["city", "day"], city={}, day={}))
    traffic = make_tool("get_traffic", "Current traffic and weather for a city.", city)

    assert offered(make_tool("get_weather", said, city), backup, by_day, traffic) == ["weather_backup"]


def test_a_writer_is_only_replaced_by_one_of_the_same_name():
    def writer(name):
        return make_tool(name, "Moves a user.", upstream=name.partition("_")[0], effect=Effect.WRITE)

    assert offered(*map(writer, ["a_user_in", "a_user_out", "b_user_in", "b_users_in"])) == ["b_user_in"]
