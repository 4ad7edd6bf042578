"""The heavy inputs, and the deployment that takes them."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.speed.service import ROW_BYTES, SCHEMA, Json, rows
from benchmarks.speed.traffic import KEY

HEAVY_KEY = "a-key-for-the-heavy-agent-on-loopback"
LISTED_TOOLS = 5000

_OPTIONS = [f"warehouse_{side}_{n}" for side in ("east", "west") for n in range(100)]
_LOG_LINE = 'GET https://shop.example/cart?page=2 user=ada password=hunter22 {"api_key": "k-123456", "total": 12}\n'


@dataclass(frozen=True)
class Input:
    title: str
    size: int
    arguments: Callable[[int, int], Json]
    """From a size, and a number that makes them unlike any earlier call's."""
    properties: Json = field(default_factory=dict)
    deny_when: tuple[str, ...] = ()
    outcome: str = "success"
    """Unless a limit refuses it."""
    route: Json = field(default_factory=lambda: {"method": "POST", "path": "/orders"})


def _text(size: int) -> str:
    return _LOG_LINE * (size // len(json.dumps(_LOG_LINE)))


INPUTS = {
    "unique": Input(
        "`uniqueItems` on 3,000 integers of 31 digits",
        3000,
        lambda size, _: {"ids": [10**30 + n for n in range(size)]},
        {"ids": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}},
    ),
    "lookahead": Input(
        "A pattern with lookaheads on 20 KB",
        20_000,
        lambda size, _: {"phrase": "a" * size},
        {"phrase": {"type": "string", "pattern": "(?=.*[A-Z])(?=.*[0-9]).{8,}"}},
        outcome="invalid_arguments",
    ),
    "misspelt": Input(
        "9,990 misspelt options",
        9990,
        lambda size, _: {"places": [f"warehuose_east_{n}" for n in range(size)]},
        {"places": {"type": "array", "items": {"enum": _OPTIONS}}},
        outcome="invalid_arguments",
    ),
    "sql": Input(
        "9,000 queries under `sqlReadOnly`",
        9000,
        lambda size, salt: {"queries": [f"SELECT id FROM orders WHERE id = {salt + n}" for n in range(size)]},
        {"queries": {"type": "array", "items": {"type": "string"}}},
        deny_when=("!args.queries.all(q, sqlReadOnly(q))",),
    ),
    "rules": Input(
        "20 rules on 3.8 MB",
        3_800_000,
        lambda size, _: {"text": "word " * (size // 10), "records": rows(size // 2 // ROW_BYTES)},
        {"text": {"type": "string"}, "records": {"type": "array"}},
        deny_when=tuple(f'args.text.contains("banned-{n}") || size(args.records) == {10**6 + n}' for n in range(20)),
    ),
    "redaction": Input(
        "Redaction on 3.8 MB", 3_800_000, lambda size, _: {"text": _text(size)}, {"text": {"type": "string"}}
    ),
    "values": Input(
        "3.8 MB of small values",
        3_800_000,
        lambda size, _: {"points": [{"x": n % 10, "y": "a"} for n in range(size // len('{"x":0,"y":"a"},'))]},
        {"points": {"type": "array", "items": {"properties": {"x": {"type": "integer"}, "y": {"type": "string"}}}}},
    ),
    "result": Input(
        "A JSON result of 15 MiB",
        15 * 2**20,
        lambda size, _: {"rows": size // ROW_BYTES},
        route={"method": "GET", "path": "/items/{item}"},
    ),
}


def write_deployment(folder: Path, listed_tools: int, reader_port: int, heavy_port: int) -> Path:
    """Each agent has an upstream process of its own, so that only the gateway is shared."""

    def tool(name: str, upstream: str, route: Json, schema: Json) -> Json:
        words = {"description": "Stock.", "when_not_to_use": "For prices."}
        return {"name": name, "upstream": upstream, "effect": "read", "http": route, "input_schema": schema, **words}

    lookup = INPUTS["result"].route
    tools = [tool("lookup", "light", lookup, SCHEMA)]
    rules: list[Json] = [
        {"id": "reader", "decision": "allow", "agents": ["reader"], "upstreams": ["light"]},
        {"id": "heavy", "decision": "allow", "agents": ["heavy"], "upstreams": ["heavy"]},
    ]
    for name, each in INPUTS.items():
        tools.append(tool(name, "heavy", each.route, SCHEMA | {"properties": SCHEMA["properties"] | each.properties}))
        for n, when in enumerate(each.deny_when):
            rules.append({"id": f"{name}-{n}", "decision": "deny", "tools": [name], "when": when})
    for n in range(listed_tools - len(INPUTS)):
        tools.append(tool(f"lookup_{n}", "heavy", lookup, SCHEMA | {"maxProperties": 3 + n}))
    ports = {"light": reader_port, "heavy": heavy_port}
    settings = {
        "listen": "127.0.0.1:0",
        "agents": {"reader": {"key": KEY}, "heavy": {"key": HEAVY_KEY}},
        "upstreams": {name: {"url": f"http://127.0.0.1:{port}"} for name, port in ports.items()},
    }
    files = {"callgate.yaml": settings, "tools/stock.json": tools, "policies/stock.json": {"rules": rules}}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1))
    return folder / "callgate.yaml"
