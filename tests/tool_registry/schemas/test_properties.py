"""Random schemas and arguments, judged by an independent validator."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from callgate_registry.schemas import Schema

KEYS = ["a", "b", "path"]
SCALARS = [None, True, 0, 3, 3.0, 2.5, "", "3", "2.5", "007", "true", "east", "EAST", "a,b", "[1]", '{"a": "3"}']
LEAVES = [
    *({"type": name} for name in ("string", "integer", "number", "boolean", "null")),
    {"type": ["integer", "null"], "minimum": 1},
    {"type": "string", "maxLength": 2, "writeOnly": True},
    {"enum": ["east", "west", 3], "default": "west"},
    {"const": "east"},
    True,
    False,
]


def random_object_schema(rng, depth):
    def member():
        return {"$ref": "#"} if rng.random() < 0.1 else random_schema(rng, depth - 1)

    schema = {"type": "object", "properties": {key: member() for key in KEYS if rng.random() < 0.8}}
    schema["required"] = rng.sample(KEYS, rng.choice([0, 0, 1]))
    if rng.random() < 0.3:
        schema[rng.choice(["additionalProperties", "unevaluatedProperties"])] = rng.choice([False, member()])
    return schema


def random_schema(rng, depth):
    form = rng.randrange(10) if depth > 0 else None
    if form == 0:
        return random_object_schema(rng, depth)
    if form == 1:
        return {"type": "array", rng.choice(["items", "items", "contains"]): random_schema(rng, depth - 1)}
    if form in (2, 3):
        return {rng.choice(["anyOf", "oneOf", "allOf"]): [random_schema(rng, depth - 1) for _ in range(2)]}
    if form == 4:
        return {key: random_schema(rng, depth - 1) for key in rng.choice([("not",), ("if", "then", "else")])}
    return rng.choice(LEAVES)


def random_object(rng, depth):
    return {key: random_value(rng, depth - 1) for key in rng.sample([*KEYS, *KEYS, "Path", "pth"], rng.randrange(3))}


def random_value(rng, depth):
    form = rng.randrange(6) if depth > 0 else None
    if form == 0:
        return random_object(rng, depth)
    return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))] if form == 1 else rng.choice(SCALARS)


@pytest.mark.parametrize("seed", range(3))
def test_what_is_let_through_is_valid_and_needs_no_second_repair(seed):
    rng, repairs, refusals = random.Random(seed), 0, 0
    for _ in range(150):
        document = random_object_schema(rng, 4)
        schema, oracle = Schema(document), Draft202012Validator(document)
        assert schema.example() is None or oracle.is_valid(schema.example()), document
        for _ in range(20):
            given = random_object(rng, 3)
            before = json.dumps(given)
            checked, case = schema.check(given), (document, before)
            schema.with_defaults(given)
            schema.secret_locations(given)
            assert json.dumps(given) == before, case
            assert (not schema.violations(given)) == oracle.is_valid(given), case
            assert not any("cannot be checked" in each.message for each in checked.violations), case
            assert checked.repaired == (checked.arguments is not given), case
            assert not oracle.is_valid(given) or checked.arguments == given, case
            if checked.suggestion is not None:
                assert oracle.is_valid(checked.suggestion) and not schema.check(checked.suggestion).violations, case
            if checked.violations:
                refusals += 1
                continue
            repairs += checked.repaired
            again = schema.check(checked.arguments)
            assert oracle.is_valid(checked.arguments), case
            assert again.arguments is checked.arguments and not again.violations, case
    assert repairs > 20 and refusals > 20
