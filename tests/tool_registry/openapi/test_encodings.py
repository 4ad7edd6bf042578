"""Encodings beyond the plain styles. Each goes both ways, as in test_wire."""

import pytest
from python_multipart import MultipartParser

from tests.support.openapi import (
    FORM,
    INTEGER,
    MULTIPART,
    STRING,
    array,
    body,
    document,
    imported,
    operation,
    parameter,
    record,
    ref,
)
from tests.tool_registry.openapi.test_wire import POINT, both_ways, refusal, tool_for

BINARY = {"type": "string", "format": "binary"}
FILE = {"base64": "aGk=", "filename": "a.png", "content_type": "image/png"}


def content(name, place, schema, media="application/json", **more):
    return {"name": name, "in": place, "content": {media: {"schema": schema, **more}}}


def parts(request):
    """Each part's header lines, as another parser reads them."""
    found = []
    callbacks = {
        "on_part_begin": lambda: found.append(""),
        "on_header_field": lambda data, start, end: found.append(f"{found.pop()}{data[start:end].decode()}: "),
        "on_header_value": lambda data, start, end: found.append(f"{found.pop()}{data[start:end].decode()}|"),
    }
    MultipartParser(request.headers["Content-Type"].partition("boundary=")[2], callbacks).write(request.body)
    return [head.removeprefix("Content-Disposition: form-data; name=").strip("|") for head in found]


def test_reserved_characters_are_kept_but_add_no_parameter():
    tool = tool_for("/x", parameter("v", allowReserved=True))
    assert both_ways(tool, {"v": "a/b:c?d,e@f"}).query == "v=a/b:c?d,e@f"
    assert both_ways(tool, {"v": "&a=1;b#+%2F"}).query == "v=%26a%3D1%3Bb%23%2B%252F"
    form = tool_for("/x", body=body(record(v=STRING), FORM, encoding={"v": {"allowReserved": True}}))
    assert both_ways(form, {"v": "a/b&"}).body == b"v=a/b%26"


def test_json_content_in_a_path_a_header_and_a_cookie():
    named = record(a=STRING)
    tool = tool_for("/x/{p}", content("p", "path", named), content("h", "header", named), content("c", "cookie", named))
    request = both_ways(tool, {"p": {"a": "b"}, "h": {"a": "é😀"}, "c": {"a": "; b"}})
    assert request.path == "/x/%7B%22a%22%3A%22b%22%7D"
    assert request.headers == {"h": r'{"a":"\u00e9\ud83d\ude00"}', "Cookie": "c=%7B%22a%22%3A%22%3B%20b%22%7D"}


def test_the_cookie_style():
    tool = tool_for(
        "/x", parameter("a", "cookie", array(INTEGER), style="cookie"), parameter("p", "cookie", POINT, style="cookie")
    )
    assert both_ways(tool, {"a": [1, 2], "p": {"x": 3, "y": 4}}).headers == {"Cookie": "a=1; a=2; x=3; y=4"}
    assert refusal(tool, {"p": {"session": "other"}}) == "/p"


def test_a_parameter_that_is_the_whole_query():
    whole = content("q", "querystring", record(a=STRING, at=POINT), FORM, encoding={"at": {"style": "deepObject"}})
    tool = tool_for("/x", whole)
    assert both_ways(tool, {"q": {"a": "&", "at": {"x": 1}, "b": "c"}}).query == "a=%26&at%5Bx%5D=1&b=c"
    assert refusal(tool, {"q": {"_method": "DELETE"}}) == refusal(tool, {"q": {"A": "x"}}) == "/q"
    assert both_ways(tool_for("/x", content("q", "querystring", POINT)), {"q": {"x": 1}}).query == "%7B%22x%22%3A1%7D"
    keys = {"key": {"type": "apiKey", "in": "query", "name": "key"}}
    [tool] = imported(document({"/x": {"get": operation(whole)}}, "3.2.0", securitySchemes=keys)).tools
    assert refusal(tool, {"q": {"key": "mine"}}) == "/q"


@pytest.mark.parametrize(
    ("media", "data"),
    [("application/jsonl", b'{"x":1}\n{"y":2}\n'), ("application/json-seq", b'\x1e{"x":1}\n\x1e{"y":2}\n')],
)
def test_a_sequence_is_an_array_of_its_items(media, data):
    tool = tool_for("/x", body=body(None, media, itemSchema=POINT))
    request = both_ways(tool, {"body": [{"x": 1}, {"y": 2}]})
    assert (request.headers["Content-Type"], request.body) == (media, data)
    assert tool.schema.violations({"body": [{"x": "a"}]})


def test_parts_follow_the_schemas_order_and_their_encodings():
    headers = {"X-Sum": {"required": True, "schema": INTEGER}, "X-V": {"required": True, "schema": {"enum": ["1"]}}}
    encoding = {
        "note": {"contentType": "text/csv"},
        "at": {"contentType": "application/geo+json"},
        "file": {"headers": headers},
    }
    tool = tool_for("/x", body=body(record(at=POINT, note=STRING, file=BINARY), MULTIPART, encoding=encoding))
    arguments = {"file": FILE, "extra": "e", "note": "a,b", "at": {"x": 1}, "file_X-Sum": 7}
    both_ways(tool, arguments | {"file_X-V": "1"})
    assert parts(tool.route.build(arguments, encoded_slashes=False)) == [
        '"at"|Content-Type: application/geo+json',
        '"note"|Content-Type: text/csv',
        '"extra"',
        '"file"; filename="a.png"|Content-Type: image/png|X-Sum: 7|X-V: 1',
    ]
    assert refusal(tool, {"file": FILE}) == refusal(tool, {"file": FILE, "file_X-Sum": "1\r\nA: b"}) == "/file_X-Sum"


def test_a_file_in_a_union_is_a_file():
    tool = tool_for("/x", body=body({"oneOf": [record(["file"], file=BINARY), record(["url"], url=STRING)]}, MULTIPART))
    assert parts(both_ways(tool, {"body": {"file": FILE}})) == ['"file"; filename="a.png"|Content-Type: image/png']


def test_media_types_that_mean_the_same_give_no_choice():
    names = ["application/json-patch+json", "application/json", "text/json", "application/*+json", FORM, "text/yaml"]
    tool = tool_for("/x", body={"content": {name: {"schema": POINT} for name in names}})
    assert list(tool.schema.properties) == ["x", "y"]
    assert both_ways(tool, {"x": 1}).headers == {"Content-Type": "application/json"}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [ref("Stored"), {"required": ["id"]}]},
        {"allOf": [ref("Plain"), {"properties": {"id": {"readOnly": True}}}]},
        record(["id"], id={"allOf": [STRING, {"readOnly": True}]}, name=STRING),
    ],
)
def test_a_read_only_field_is_not_asked_for_whichever_part_says_so(schema):
    schemas = {
        "Stored": record(id=STRING | {"readOnly": True}, name=STRING),
        "Plain": record(["id"], id=STRING, name=STRING),
    }
    [tool] = imported(document({"/x": {"post": operation(body=body(schema))}}, schemas=schemas)).tools
    assert list(tool.schema.properties) == ["name"]
    assert both_ways(tool, {"name": "a"}).body == b'{"name":"a"}'


def test_long_names_that_clash_stay_within_what_providers_accept():
    tool = tool_for("/x", *(parameter(f"filter[{'a' * 70}][{count}]") for count in range(12)))
    assert len(tool.schema.properties) == 12
    assert max(map(len, tool.schema.properties)) == 64
