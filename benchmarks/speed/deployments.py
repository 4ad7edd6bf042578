"""Callgate's files. Each deployment has a key, a schema, a CEL rule and a limit by run, and otherwise the defaults."""

import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.service import MAIL_SCHEMA, SCHEMA, Json
from benchmarks.speed.traffic import KEY

ADMIN_KEY = "an-admins-key-for-the-speed-benchmark-on-loopback"

_LOOKUP = {"effect": "read", "http": {"method": "GET", "path": "/items/{item}"}}
_ORDER = {"effect": "write", "http": {"method": "POST", "path": "/orders"}}
_LIMIT = {"id": "steps", "per": "run", "calls": 100_000}


@dataclass(frozen=True)
class Deployment:
    tools: list[Json]
    rules: list[Json]
    mcp_path: str | None = None
    redis: bool = False
    limits: tuple[Json, ...] = (_LIMIT,)
    masks: tuple[Json, ...] = ()

    def write(self, folder: Path, upstream_url: str, redis_url: str | None) -> Path:
        upstream = (
            {"mcp": {"url": upstream_url + self.mcp_path}, "prefix": ""} if self.mcp_path else {"url": upstream_url}
        )
        settings = {
            "agents": {"agent": {"key": KEY, "roles": ["clerk"]}},
            "operators": {"admin": {"key": ADMIN_KEY, "role": "admin"}},
            "upstreams": {"stock": upstream},
        }
        files = {
            "callgate.yaml": settings | ({"store": redis_url} if redis_url else {}),
            "policies/stock.json": {"rules": self.rules, "limits": self.limits}
            | ({"masks": self.masks} if self.masks else {}),
            **({"tools/stock.json": self.tools} if self.tools else {}),
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=1))
        return folder / "callgate.yaml"


def _tool(name: str, route: Json, schema: Json = SCHEMA) -> Json:
    return {"name": name, "description": "Stock.", "upstream": "stock", "input_schema": schema, **route}


def _rule(number: int, tools: list[str]) -> Json:
    when = f'args.item < {10**10 + number} && args.region != "moon"'
    return {"id": f"rule-{number}", "decision": "allow", "roles": ["clerk"], "tools": tools, "when": when}


def catalogue(tools: int, rules: int) -> Deployment:
    """No two schemas or conditions are the same. Each rule allows its share of the tools: by name, or else by glob."""
    groups = [[f"lookup_{group}_{n}" for n in range(tools // rules)] for group in range(rules)]
    names = [name for group in groups for name in group]
    return Deployment(
        [_tool(name, _LOOKUP, SCHEMA | {"maxProperties": 3 + n}) for n, name in enumerate(names)],
        [_rule(n, [f"lookup_{n}_*"] if n % 2 else group) for n, group in enumerate(groups)],
    )


EMBEDDED = Deployment([_tool("lookup", _LOOKUP), _tool("order", _ORDER)], [_rule(0, ["lookup", "order"])])
WITH_REDIS = Deployment(EMBEDDED.tools, EMBEDDED.rules, redis=True)
MCP_UPSTREAM = Deployment([], [_rule(0, ["lookup"])], mcp_path="/mcp")
MCP_UPSTREAM_WITH_PROGRESS = Deployment([], MCP_UPSTREAM.rules, mcp_path="/progress/mcp")

_OTHERS = [
    _tool("supplied", _LOOKUP | {"set": {"region": '"east"'}}),
    _tool("masked", _LOOKUP),
    _tool("capped", _ORDER),
]
BESIDE_OTHERS = Deployment(
    [*EMBEDDED.tools, *_OTHERS],
    [*EMBEDDED.rules, _rule(1, [tool["name"] for tool in _OTHERS])],
    limits=(_LIMIT, {"id": "shared", "per": "all", "by": "args.region", "tools": ["capped"], "calls": 9}),
    masks=({"id": "personal", "agents": ["*"], "tools": ["masked"], "fields": ["stock"], "kinds": ["email"]},),
)

MAIL = Deployment([_tool("lookup", _LOOKUP, MAIL_SCHEMA), _tool("order", _ORDER, MAIL_SCHEMA)], EMBEDDED.rules)
# The starter policy's rule, with a threshold that no call reaches: targets are looked up, and nothing is held.
_STEERED = {"id": "steered", "decision": "require_approval", "when": "size(call.untrusted_targets) > 9"}
MARKED_MAIL = Deployment([tool | {"untrusted": ["subject", "body"]} for tool in MAIL.tools], [*MAIL.rules, _STEERED])

_BROKEN = {
    "effect": "read",
    "http": {"method": "GET", "path": "/broken"},
    "retry": {"attempts": 1},
    "breaker": {"failures": 1, "cooldown": "1h"},
}
_LOST = {"effect": "write", "http": {"method": "POST", "path": "/broken"}, "breaker": {"failures": 10**6}}
_REFUSING_TOOLS = [
    *(_tool(name, _LOOKUP) for name in ("lookup", "limited", "halted")),
    _tool("pay", _ORDER | {"effect": "irreversible"}),
    _tool("broken", _BROKEN),
    _tool("lost", _LOST),
]
REFUSING = Deployment(
    _REFUSING_TOOLS,
    [_rule(0, [tool["name"] for tool in _REFUSING_TOOLS])],
    limits=(_LIMIT, {"id": "once", "per": "agent", "tools": ["limited"], "calls": 1}),
)
