"""Seeded arguments for a tool, made from its published schema, with text that is awkward on the wire."""

import jsonschema_rs

FORMATS = {
    "date": "2024-09-01",
    "date-time": "2024-09-01T09:30:00+02:00",
    "uuid": "3f2b8c1e-5d4a-4e7b-9c60-1a2b3c4d5e6f",
    "email": "a+b@example.com",
    "uri": "https://example.com/a?b=c&d",
    "url": "https://example.com/a?b=c&d",
    "hostname": "example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "byte": "aGk=",
}
AWKWARD = ("a b&c=d", "50%+1", "x?y#z", "plain")
TRIES, DEEPEST = 40, 4


def generate(schema, random):
    """None if no try met the schema."""
    validator = jsonschema_rs.Draft202012Validator(schema, validate_formats=True)
    for attempt in range(TRIES):
        arguments = _Generator(schema, random, 0.6 * (1 - attempt / TRIES)).value(schema, 0)
        if validator.is_valid(arguments):
            return arguments
    return None


class _Generator:
    def __init__(self, root, random, optional):
        self.root, self.random, self.optional = root, random, optional

    def merged(self, schema):
        """With its reference, all of its allOf and one branch of each union."""
        merged, parts = {"properties": {}, "required": []}, [schema]
        for part in parts:
            if isinstance(part, dict):
                parts += [self.root["$defs"][part["$ref"].rpartition("/")[2]]] if "$ref" in part else []
                parts += part.get("allOf", [])
                parts += [self.random.choice(part[key]) for key in ("anyOf", "oneOf") if key in part]
                for name, each in part.get("properties", {}).items():
                    merged["properties"][name] = {"allOf": [merged["properties"].get(name, {}), each]}
                merged["required"] += part.get("required", [])
                merged = part | merged
        return merged

    def value(self, schema, depth):
        schema = self.merged(schema)
        if choices := [each for each in schema.get("enum", ()) if each is not None]:
            return self.random.choice(choices)
        types = schema.get("type") or ("object" if schema["properties"] else "array" if "items" in schema else "string")
        match types if isinstance(types, str) else types[0]:
            case "object":
                return self.members(schema, depth)
            case "array":
                count = max(schema.get("minItems", 1), min(schema.get("maxItems", 2), self.random.randint(1, 2)))
                return [self.value(schema.get("items", {}), depth + 1) for _ in range(count)]
            case "integer" | "number":
                return min(schema.get("maximum", 1e18), max(schema.get("minimum", 0), self.random.randint(1, 9)))
            case "boolean":
                return self.random.random() < 0.5
            case "null":
                return None
        return self.text(schema)

    def members(self, schema, depth):
        chance = self.optional if depth < DEEPEST else 0
        names = [name for name in schema["properties"] if self.random.random() < chance] + schema["required"]
        if depth and not names:  # A form has no way to write an empty object.
            names = list(schema["properties"])[:1] if depth < 2 * DEEPEST else []
            if not schema["properties"] and schema.get("additionalProperties") is not False:
                return {"key": self.value(schema.get("additionalProperties", {}), depth + 1)}
        return {name: self.value(schema["properties"].get(name, {}), depth + 1) for name in dict.fromkeys(names)}

    def text(self, schema):
        if schema.get("contentEncoding") == "base64":
            return FORMATS["byte"]
        if schema.get("format") in FORMATS:
            return FORMATS[schema["format"]]
        if "pattern" in schema:
            return self.random.choice([*schema.get("examples", ()), "plain"])
        return self.random.choice(AWKWARD).ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
