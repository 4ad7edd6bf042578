import json

import pytest
from jsonschema import Draft202012Validator

from callgate_registry.files import parse_documents
from callgate_registry.openapi import BadDocument, Options, import_openapi
from callgate_registry.openapi.document import parse
from tests.support.needs import shared_data
from tests.support.openapi import INTEGER, STRING, body, document, imported, operation, parameter, record, ref


def only_tool(schema, version="3.0.3", **schemas):
    [tool] = imported(document({"/x": {"post": operation(body=body(schema))}}, version, schemas=schemas)).tools
    return tool


@pytest.mark.parametrize(
    ("name", "operations"),
    [
        ("discord.json", 242),
        ("netlify.yaml", 174),
        ("petstore.yaml", 19),
        ("readme-circular-paths.json", 3),
        ("twilio.yaml", 197),
    ],
)
def test_every_operation_of_a_real_document_imports(name, operations):
    result = import_openapi("api", shared_data(f"openapi/{name}").read_bytes(), Options())
    assert result.set_aside == {}
    assert len({tool.name for tool in result.tools}) == operations
    for tool in result.tools[::10]:
        Draft202012Validator.check_schema(tool.schema.document)


def test_yaml_is_read_as_a_deployments_own_files_are():
    text = b"a: [no, on, 2024-09-01, 1:30, 010, 0x1F, 1e3, ~, '1', !!str 2]\n200: &b {c: true}\nd: {<<: *b, e: null}"
    assert parse(text) == {
        "a": ["no", "on", "2024-09-01", "1:30", 10, 31, 1000.0, None, "1", "2"],
        "200": {"c": True},
        "d": {"c": True, "e": None},
    }
    real = shared_data("openapi/petstore.yaml").read_bytes()
    assert parse(real) == parse_documents(real, "petstore.yaml", [])[0][0]


@pytest.mark.parametrize(
    ("content", "reason", "line"),
    [
        (b"openapi: 3.0.0\npaths: [\n", "not valid YAML", 3),
        (b"openapi: 3.0.0\nopenapi: 3.1.0", "repeats the key", 2),
        (b"a: &a [*a]", "contains itself", 1),
        (
            b"a0: &a0 [1]\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "more",
            20,
        ),
        (b"[" * 100_000, "deep|depth", 1),
        (b"\xff\xff\xff", "not valid YAML", 1),
        (b"<html></html>", "is not Swagger", 0),
        (b"", "is not Swagger", 0),
        (b"openapi: 4.0.0", '"4.0.0"', 0),
        (b"openapi: 3.0.0\npaths: 5", "paths is malformed", 0),
    ],
    ids=range(10),
)
def test_an_unusable_document_says_why_and_where(content, reason, line):
    with pytest.raises(BadDocument, match=reason) as caught:
        import_openapi("api", content, Options())
    assert caught.value.line == line


@pytest.mark.parametrize(
    ("path", "item", "reason"),
    [
        ("/b", {"post": operation(body=body({"$ref": "other.yaml#/Pet"}))}, "nothing else is fetched"),
        ("/b", {"post": operation(body=body(ref("Missing")))}, "is not in the document"),
        ("/b", {"post": operation(body=body(ref("Loop")))}, "refers only to itself"),
        ("/b", {"post": operation(body=body(record(a=STRING), "application/xml"))}, "application/xml"),
        ("/b", {"post": operation(body=body(record(a={"type": "text"})))}, "is not a type"),
        ("/b", {"post": operation(body=body({"properties": [1]}))}, "malformed"),
        ("/b", {"get": operation({"in": "query"})}, "a parameter is malformed"),
        ("/b", {"get": operation(parameter("a", style="matrix"))}, "style"),
        ("/b", {"get": operation(parameter("a\nb", "header"))}, "not a valid name"),
        ("/b", {"trace": operation()}, "echo"),
        (".elsewhere.invalid/b", {"get": operation()}, "should start with /"),
        ("/%2e%2e/b", {"get": operation()}, "dot segment"),
    ],
)
def test_an_unsupported_operation_is_set_aside_alone(path, item, reason):
    result = imported(document({"/a": {"get": operation(id="fine")}, path: item}, schemas={"Loop": ref("Loop")}))
    assert [tool.name for tool in result.tools] == ["fine"]
    assert reason in result.set_aside["op"]


def test_names_depend_on_neither_order_nor_filters():
    paths = {
        "/pets/{id}": {"get": {}, "put": operation(id="same")},
        "/toys": {"put": operation(id="same")},
        "/a-b": {"get": {}},
        "/a/b": {"get": {}},
    }

    def names(paths, **options):
        return {(t.route.method, t.route.path): t.name for t in imported(document(paths), **options).tools}

    assert list(names(paths).values())[:3] == ["get_pets_by_id", "put_pets_by_id", "put_toys"]
    assert len(set(names(paths).values())) == 5
    assert names(dict(reversed(paths.items()))) == names(paths)
    assert names(paths, operations=["put_toys"]) == {("PUT", "/toys"): "put_toys"}


@pytest.mark.parametrize(
    ("options", "names", "warnings"),
    [
        ({"operations": ["get*"]}, ["getPet", "getUser"], 0),
        ({"tags": ["pet*"]}, ["getPet", "addPet"], 0),
        ({"operations": ["get*", "nope"], "tags": ["pets"]}, ["getPet"], 1),
        ({"operations": []}, [], 0),
    ],
)
def test_an_operation_must_pass_each_filter(options, names, warnings):
    pets = {"get": operation(id="getPet", tags=["pets"]), "post": operation(id="addPet", tags=["pets"])}
    result = imported(document({"/pets": pets, "/users": {"get": operation(id="getUser")}}), **options)
    assert ([tool.name for tool in result.tools], len(result.warnings)) == (names, warnings)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "string", "x-nullable": True, "enum": ["a"]}, None, "b"),
        ({"allOf": [ref("Count")], "nullable": True}, None, "a"),
        ({**ref("Count"), "maximum": 1}, 5, None),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
        ({"type": "number", "maximum": 1, "exclusiveMaximum": False}, 1, 1.5),
        (record(["nullable", "example"], nullable=STRING, example=STRING), {"nullable": "", "example": ""}, {}),
        ({"allOf": [ref("Stored")], "required": ["id", "name"]}, {"name": "a"}, {}),
        ({"oneOf": [record(a=STRING), record(b=STRING)], "discriminator": {"propertyName": "kind"}}, {}, 1),
    ],
)
def test_older_dialects_keep_their_meaning(schema, valid, invalid):
    stored = record(["id"], id={"type": "integer", "readOnly": True}, name=STRING)
    tool = only_tool(record(value=schema), Count=INTEGER, Stored=stored)
    assert tool.schema.violations({"value": valid}) == []
    assert tool.schema.violations({"value": invalid})


def test_keywords_beside_a_reference_count_in_3_1():
    tool = only_tool(record(value={**ref("Count"), "maximum": 1}), "3.1.0", Count=INTEGER)
    assert tool.schema.violations({"value": 5})


def test_a_schema_that_refers_to_itself_validates_and_carries_only_what_it_reaches():
    node = record(size=INTEGER, next=ref("Node"), id={"readOnly": True, "allOf": [ref("Unused")]})
    tool = only_tool(ref("Node"), Node=node, Unused=STRING)
    assert list(tool.schema.document["$defs"]) == ["Node"]
    assert list(tool.schema.properties) == ["size", "next"]
    assert tool.schema.violations({"next": {"next": {"size": 1}}}) == []
    assert [each.path for each in tool.schema.violations({"next": {"next": {"size": "x"}}})] == ["/next/next/size"]


def test_a_schema_that_inherits_from_itself_still_validates():
    tool = only_tool(record(value=ref("Odd")), Odd={"allOf": [ref("Odd"), record(size=INTEGER)]})
    assert tool.schema.violations({"value": {"size": "x"}})


def test_credentials_and_framing_are_not_arguments():
    headers = ["Host", "authorization", "Content-Length", "Transfer_Encoding", "X-HTTP-Method-Override", "x-tenant"]
    parameters = [parameter(name, "header", required=True) for name in [*headers, "X-Key", "X-Trace"]]
    parameters += [parameter("key"), parameter("version"), parameter("q"), parameter("theme", "cookie")]
    schemes = {
        "a": {"type": "apiKey", "in": "header", "name": "x-key"},
        "b": {"type": "apiKey", "in": "query", "name": "key"},
    }
    source = document({"/x": {"get": operation(*parameters)}}, securitySchemes=schemes)
    [tool] = imported(source, fixed_headers=["X-Tenant", "Cookie"], fixed_query=["version"]).tools
    assert list(tool.schema.properties) == ["X-Trace", "q"]


def test_a_body_with_rules_beyond_its_fields_stays_whole():
    tool = only_tool({**record(a=STRING), "minProperties": 1})
    assert tool.schema.violations({"body": {}})
    assert json.loads(tool.route.build({"body": {"a": "x"}}, encoded_slashes=False).body) == {"a": "x"}
