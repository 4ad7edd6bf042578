import json

import pytest

from callgate_registry.schemas import Schema
from tests.support.needs import module, shared_data

DIALECTS = {
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
    "draft7": "http://json-schema.org/draft-07/schema#",
}


def lines(name):
    return [json.loads(line) for line in shared_data(name).read_text().splitlines()]


def suite(draft):
    for file in sorted(shared_data(f"json-schema-test-suite/{draft}").glob("*.json")):
        for group in json.loads(file.read_text()):
            document = group["schema"]
            if needs_a_remote_schema(file.name, group):
                continue
            cases = [case for case in group["tests"] if "only an annotation" not in case["description"]]
            yield (
                group["description"],
                {"$schema": DIALECTS[draft]} | document if isinstance(document, dict) else document,
                cases,
            )


def needs_a_remote_schema(file, group):
    # Elsewhere, that host is only the name of a schema which the case itself defines.
    remote = ("refRemote.json", "vocabulary.json", "dynamicRef.json")
    return file == remote[0] or (file in remote and "localhost:1234" in json.dumps(group["schema"]))


@pytest.mark.parametrize("draft", DIALECTS)
def test_the_required_cases_of_the_official_suite_pass(draft):
    count = 0
    for name, document, cases in suite(draft):
        schema = Schema(document)
        example = schema.example()
        assert example is None or not schema.violations(example), name
        for case in cases:
            count += 1
            violations = schema.violations(case["data"])
            assert (not violations) == case["valid"], (name, case["description"])
            assert not any("cannot be checked" in each.message for each in violations), name
            if isinstance(case["data"], dict):
                checked = schema.check(case["data"])
                assert checked.violations or not schema.violations(checked.arguments), name
                assert schema.with_defaults(case["data"]).keys() >= case["data"].keys(), name
    print(f"{draft}: {count} cases")
    assert count > 850


def test_real_tools_compile_and_get_a_valid_example():
    jsonschema = module("jsonschema")
    documents = [entry["tool"]["inputSchema"] for entry in lines("mcp-tools.jsonl")]
    examples = [(document, Schema(document).example()) for document in documents]
    made = [(document, example) for document, example in examples if example is not None]
    for document, example in made:
        jsonschema.validate(example, document)
    print(f"{len(made)} of {len(documents)} tools have an example")
    assert len(documents) == 269 and len(made) >= 265


def test_recorded_invalid_calls_are_repaired_without_loss_or_refused_by_field():
    jsonschema = module("jsonschema")
    calls, repaired, suggested = lines("runs/invalid-calls.jsonl"), 0, 0
    for call in calls:
        tools = json.loads(shared_data(f"runs/{call['source']}.tools.json").read_text())
        document = next(tool["inputSchema"] for tool in tools if tool["name"] == call["tool"])
        given = call["arguments"]
        checked = Schema(document).check(given)
        errors = jsonschema.Draft202012Validator(document).iter_errors(checked.arguments)
        wrong = {error.path[0] for error in errors if error.path} | set(document.get("required", ())) - given.keys()
        assert {violation.path.split("/")[1] for violation in checked.violations} == wrong, call["id"]
        for name, value in given.items():
            sent = checked.arguments.get(name)
            assert sent == value or sent == json.loads(value.lower() if isinstance(sent, bool) else value), call["id"]
        repaired += not checked.violations
        suggested += checked.suggestion is not None
    print(f"{repaired} repaired, {len(calls) - repaired} refused, of which {suggested} with a suggestion")
    assert len(calls) == 69 and repaired and suggested
