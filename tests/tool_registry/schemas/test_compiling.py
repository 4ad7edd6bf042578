import datetime

import pytest

from callgate_registry.schemas import Schema, SchemaError


def faults(document):
    with pytest.raises(SchemaError) as raised:
        Schema(document)
    return dict(raised.value.faults)


@pytest.mark.parametrize(
    "dialect",
    ["https://json-schema.org/draft/2020-12/schema", "http://json-schema.org/draft-07/schema#"],
)
def test_every_fault_is_reported_with_its_place(dialect):
    properties = {
        "a": {"type": "strin"},
        "b": {"pattern": "("},
        "c": {"items": {"minimum": "1"}},
        "d": {"$ref": "#/definitions/usr"},
        "e": {"type": ["string", None]},
    }
    assert faults({"$schema": dialect, "properties": properties, "definitions": {"user": {}}}) == {
        ("properties", "a", "type"): '"strin" is not a type. Did you mean "string"?',
        ("properties", "b", "pattern"): '"(" is not a valid regular expression.',
        ("properties", "c", "items", "minimum"): '"1" is not a number.',
        ("properties", "d", "$ref"): '"#/definitions/usr" is not in this schema. Did you mean "#/definitions/user"?',
        ("properties", "e", "type", 1): 'null is not a type. Write "null" in quotes.',
    }


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("end", ["", "#"])
def test_draft_7_is_used_when_named(scheme, end):
    schema = Schema({"$schema": f"{scheme}://json-schema.org/draft-07/schema{end}", "items": [{"type": "string"}]})
    assert [violation.path for violation in schema.violations([1, 2])] == ["/0"]


def test_another_dialect_is_refused():
    assert "not a supported dialect" in faults({"$schema": "http://json-schema.org/draft-03/schema#"})[("$schema",)]


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    other = tmp_path / "other.json"
    other.write_text("{}")
    assert "nothing is fetched" in faults({"items": {"$ref": other.as_uri()}})[("items", "$ref")]


@pytest.mark.parametrize("document", ["{}", None, {"default": datetime.date(2024, 9, 1)}, {"properties": {1: {}}}])
def test_a_document_that_is_no_json_schema_is_refused(document):
    assert list(faults(document)) == [()]
