"""Each case goes both ways: arguments become this request, and this request is read as those arguments."""

from urllib.parse import unquote

import pytest

from callgate_registry.catalog import Origin, build_catalog
from callgate_registry.files import Source
from callgate_registry.incoming import Incoming, read_pairs, shape_of
from callgate_registry.routes import Unsendable, WrittenRoute
from callgate_registry.sending import build_request
from callgate_registry.settings import CallSettings
from tests.support.openapi import (
    BOOLEAN,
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
)

POINT = record(x=INTEGER, y=INTEGER)


def tool_for(path, *parameters, body=None, siblings=()):
    paths = {path: {"post": operation(*parameters, body=body)}, **{each: {} for each in siblings}}
    origin = Origin("api", Source(""), CallSettings(), True, "", imported(document(paths)))
    [tool] = build_catalog([], {"api": origin}, set()).tools.values()
    return tool


def both_ways(tool, arguments):
    assert tool.schema.violations(arguments) == []
    request = build_request(tool, tool.route, arguments)
    values = tool.route.template.values([unquote(segment) for segment in request.path.split("/")])
    headers = {name.lower(): [value] for name, value in request.headers.items()}
    incoming = Incoming(values, read_pairs(request.query.encode()), headers, request.body or b"")
    assert tool.route.read(incoming, shape_of(tool.schema)) == arguments
    return request


def refusal(tool, arguments):
    with pytest.raises(Unsendable) as caught:
        build_request(tool, tool.route, arguments)
    return caught.value.violation.path


@pytest.mark.parametrize(
    ("schema", "style", "value", "query"),
    [
        (STRING, {}, "a b&c=é#", "v=a%20b%26c%3D%C3%A9%23"),
        (STRING, {}, "5", "v=5"),
        (BOOLEAN, {}, False, "v=false"),
        ({"type": "number"}, {}, 1.5, "v=1.5"),
        (array(INTEGER), {}, [1, 2], "v=1&v=2"),
        (array(STRING), {}, ["a,b"], "v=a%2Cb"),
        (array(STRING), {"explode": False}, ["s", "m"], "v=s,m"),
        (array(STRING), {"explode": False}, [], "v="),
        (array(STRING), {"style": "pipeDelimited"}, ["s", "m"], "v=s%7Cm"),
        (array(STRING), {"style": "spaceDelimited"}, ["s", "m"], "v=s%20m"),
        (POINT, {}, {"x": 1, "y": 2}, "x=1&y=2"),
        (POINT, {"explode": False}, {"x": 1, "y": 2}, "v=x,1,y,2"),
        (POINT, {"style": "deepObject"}, {"x": 1}, "v%5Bx%5D=1"),
        (record(a=array(POINT)), {"style": "deepObject"}, {"a": [{"x": 1}]}, "v%5Ba%5D%5B0%5D%5Bx%5D=1"),
        (None, {"content": {"application/json": {"schema": POINT}}}, {"x": 1}, "v=%7B%22x%22%3A1%7D"),
    ],
)
def test_query_styles(schema, style, value, query):
    assert both_ways(tool_for("/x", parameter("v", schema=schema, **style)), {"v": value}).query == query


@pytest.mark.parametrize(
    ("schema", "style", "value", "path"),
    [
        (STRING, {}, "a b?c#%", "/x/a%20b%3Fc%23%25"),
        (array(INTEGER), {}, [1, 2], "/x/1,2"),
        (POINT, {"explode": True}, {"x": 1, "y": 2}, "/x/x=1,y=2"),
        (array(INTEGER), {"style": "label", "explode": True}, [1, 2], "/x/.1.2"),
        (INTEGER, {"style": "matrix"}, 5, "/x/;v=5"),
        (array(INTEGER), {"style": "matrix", "explode": True}, [1, 2], "/x/;v=1;v=2"),
        (POINT, {"style": "matrix", "explode": True}, {"x": 1, "y": 2}, "/x/;x=1;y=2"),
    ],
)
def test_path_styles(schema, style, value, path):
    assert both_ways(tool_for("/x/{v}", parameter("v", "path", schema, **style)), {"v": value}).path == path


def test_headers_and_cookies():
    tool = tool_for("/x", parameter("X-Ids", "header", array(INTEGER)), parameter("a", "cookie"))
    assert both_ways(tool, {"X-Ids": [1, 2], "a": "b=="}).headers == {"X-Ids": "1,2", "Cookie": "a=b=="}
    assert refusal(tool, {"X-Ids": ["1\r\nHost: other"]}) == "/X-Ids"
    assert refusal(tool, {"a": "b; admin=1"}) == "/a"


def test_a_form_follows_its_encodings():
    schema = record(to=STRING, urls=array(STRING), sizes=array(INTEGER), meta=POINT, at=POINT)
    encoding = {"sizes": {"explode": False}, "meta": {"style": "deepObject"}}
    arguments = {"to": "+1 5", "urls": ["a", "b"], "sizes": [1, 2], "meta": {"x": 1}, "at": {"y": 2}}
    request = both_ways(tool_for("/x", body=body(schema, FORM, encoding=encoding)), arguments)
    assert request.body == b"to=%2B1%205&urls=a&urls=b&sizes=1,2&meta%5Bx%5D=1&at=%7B%22y%22%3A2%7D"


def test_multipart_keeps_a_files_name_type_and_bytes():
    tool = tool_for("/x", body=body(record(n=INTEGER, files=array({"type": "string", "format": "binary"})), MULTIPART))
    file = {"filename": "é.png", "content_type": "image/png", "base64": "/w0KLS0NCg=="}
    assert b"image/png\r\n\r\n\xff\r\n--\r\n\r\n--" in both_ways(tool, {"n": 1, "files": [file]}).body
    request = tool.route.build({"files": [{**file, "filename": 'a"\r\nX: y'}]}, encoded_slashes=False)
    assert b'filename="a%22%0D%0AX: y"' in request.body


@pytest.mark.parametrize(
    ("media", "schema", "arguments", "content_type", "data"),
    [
        ("text/csv", STRING, {"body": "a,é"}, "text/csv", "a,é".encode()),
        ("application/octet-stream", None, {"body": "/wA="}, "application/octet-stream", b"\xff\0"),
        ("image/*", None, {"body": "/wA=", "content_type": "image/png"}, "image/png", b"\xff\0"),
        ("*/*", POINT, {"x": 1}, "application/json", b'{"x":1}'),
        ("application/merge-patch+json", POINT, {"x": 1, "z": None}, None, b'{"x":1,"z":null}'),
    ],
)
def test_other_bodies(media, schema, arguments, content_type, data):
    request = both_ways(tool_for("/x", body=body(schema, media)), arguments)
    assert (request.headers["Content-Type"], request.body) == (content_type or media, data)


def test_names_that_providers_reject_are_changed_only_for_the_model():
    tool = tool_for("/x", *map(parameter, ["Date", "Date<", "$top", "ids[]"]), body=body(record(**{"@n": INTEGER})))
    request = both_ways(tool, {"Date": "a", "Date_lt": "b", "top": "c", "ids": "d", "n": 1})
    assert (request.query, request.body) == ("Date=a&Date%3C=b&%24top=c&ids%5B%5D=d", b'{"@n":1}')
    assert refusal(tool, {"@n": "unchecked"}) == "/@n"


def test_an_optional_body_is_left_out_or_complete():
    tool = tool_for("/x", body=body(record(["a"], a=STRING, b=STRING), required=False))
    assert both_ways(tool, {}).body is None
    assert refusal(tool, {"b": "x"}) == "/a"


def test_no_value_passes_for_another_parameter_or_item():
    free_form, sizes = (
        parameter("filter", schema={"type": "object"}),
        parameter("v", schema=array(STRING), explode=False),
    )
    tool = tool_for("/x", free_form, sizes, parameter("owner"))
    assert refusal(tool, {"filter": {"OWNER": "x"}}) == refusal(tool, {"filter": {"owner[]": "x"}}) == "/filter"
    assert refusal(tool, {"v": ["a,b"]}) == "/v"
    assert refusal(tool, {"unknown": 1}) == "/unknown"
    assert refusal(tool_for("/x", body=body(POINT, FORM)), {"_method": "DELETE"}) == "/_method"


@pytest.mark.parametrize("value", ["findByStatus", "FINDBYSTATUS", "findByStatus;x", "1:adopt", "..", "a/b", "", []])
def test_an_argument_cannot_change_the_route(value):
    tool = tool_for("/pet/{id}", siblings=["/pet/findByStatus", "/pet/{id}:adopt", "/{kind}/{id}"])
    assert refusal(tool, {"id": value}) == "/id"
    assert both_ways(tool, {"id": "find"}).path == "/pet/find"


def test_placeholders_that_share_a_segment_cannot_trade_text():
    tool = tool_for("/{name}.{ext}")
    assert both_ways(tool, {"name": "a", "ext": "b"}).path == "/a.b"
    assert refusal(tool, {"name": "a.b", "ext": "c"}) == "/name"
    assert refusal(tool, {"name": "a", "ext": "b.c"}) == "/ext"
    with pytest.raises(Unsendable):
        WrittenRoute("GET", "/{name}.{ext}").build({"name": "a", "ext": "b.c"}, encoded_slashes=False)


def test_swagger_2_parameters_bodies_and_forms():
    ids = {"name": "ids", "in": "query", **array(INTEGER)}
    paths = {
        "/a": {
            "parameters": [{"$ref": "#/parameters/ids"}],
            "post": operation(
                {**ids, "name": "all", "collectionFormat": "multi"},
                {"name": "pet", "in": "body", "schema": {"$ref": "#/definitions/Point"}},
            ),
            "put": operation({**ids, "name": "n", "in": "formData", "collectionFormat": "pipes"}, id="form"),
            "patch": operation({"name": "f", "in": "formData", "type": "file", "required": True}, id="upload"),
        }
    }
    source = {"swagger": "2.0", "paths": paths, "parameters": {"ids": ids}, "definitions": {"Point": POINT}}
    post, put, patch = imported(source).tools
    request = both_ways(post, {"ids": [1, 2], "all": [3, 4], "x": 5})
    assert (request.query, request.body) == ("ids=1,2&all=3&all=4", b'{"x":5}')
    assert both_ways(put, {"n": [1, 2]}).body == b"n=1%7C2"
    file = {"base64": "aGk=", "filename": "a.txt", "content_type": "text/plain"}
    assert both_ways(patch, {"f": file}).headers["Content-Type"].startswith(MULTIPART)
