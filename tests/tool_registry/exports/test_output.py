"""The output schema that clients are given, against the JSON Schema Test Suite."""

import json

import jsonschema
import pytest

from callgate_registry.exports.output import output_view, with_notes
from callgate_registry.schemas import SchemaError
from tests.support.needs import shared_data


def suite(draft):
    [folder] = [path for path in shared_data("json-schema-test-suite").rglob(draft) if (path / "type.json").exists()]
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#"} if draft == "draft7" else {}
    for file in sorted(folder.glob("*.json")):
        for group in json.loads(file.read_text()):
            if isinstance(group["schema"], dict):
                yield dialect | group["schema"], [case["data"] for case in group["tests"] if case["valid"]]


@pytest.mark.parametrize("draft", ["draft2020-12", "draft7"])
def test_a_view_accepts_every_valid_value_with_notes_and_without(draft):
    checked, refused = 0, []
    for schema, values in suite(draft):
        try:
            view = output_view(schema)
        except SchemaError:
            continue
        jsonschema.Draft202012Validator.check_schema(view)
        accepts = jsonschema.Draft202012Validator(view).is_valid
        checked += len(values)
        refused += [(schema, each) for each in values if not (accepts(each) and accepts(with_notes(each, ["A note."])))]
    assert refused == []
    assert checked > 400
