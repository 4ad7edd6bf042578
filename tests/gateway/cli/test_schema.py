import json
import re

import jsonschema
import pytest

from callgate_registry.files import parse_documents
from tests.support.needs import ROOT


def read(path):
    [(document, _)] = parse_documents(path.read_bytes(), path.name, [])
    return document


async def test_each_file_that_init_writes_for_the_gateway_names_a_schema_that_it_meets(callgate, tmp_path):
    await callgate("init")
    named = set()
    for path in set(tmp_path.rglob("*.yaml")) - {tmp_path / "suite.yaml"}:
        schema = path.parent / re.match(r"# yaml-language-server: \$schema=(.*)", path.read_text())[1]
        jsonschema.validate(read(path), json.loads(schema.read_text()))
        named.add(schema.name)
    assert len(named) == 3
    jsonschema.validate(read(ROOT / "callgate.yaml"), (await callgate("schema", "settings")).json)


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("settings", {"defaults": {"timeout": "${T}", "retry": {"attempts": "${N}"}}, "agents": None}, "attempts"),
        ("tools", {"name": "a", "inputSchema": {}, "alternatives": ["b"], "loop": False}, "alternatives"),
        ("tools", [{"name": "a", "http": {"path": "/", "method": "GET"}}], "method"),
        ("policy", {"rules": [{"id": "a", "decision": "deny", "tools": ["b"], "when": True}], "tests": None}, "tools"),
    ],
)
async def test_a_schema_accepts_what_the_loader_does_and_not_a_misspelt_key(callgate, kind, right, wrong):
    schema = (await callgate("schema", kind)).json
    jsonschema.validate(right, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(json.dumps(right).replace(wrong, wrong[:-1])), schema)
