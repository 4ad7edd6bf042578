"""The two sizes of input, and a deployment with one tool for each feature."""

from dataclasses import dataclass

from benchmarks.speed.deployments import Deployment
from benchmarks.speed.service import Json

PREVIEW_CHARS = 100
TOO_MANY = 10**9
"""A quantity that the condition and the limit both refuse."""


@dataclass(frozen=True)
class Size:
    records: int
    """In a write's arguments, or a read's result."""
    tools: int
    steps: int
    """Of a plan, a rollback, or a run that is reviewed or searched."""


SIZES = {"small": Size(records=2, tools=10, steps=2), "large": Size(records=1000, tools=1000, steps=100)}

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


_OWNER = _object([], email=_TEXT, salary=_INTEGER)
_LINE = _object(["sku", "quantity"], sku=_TEXT, quantity=_INTEGER, price={"type": "number"}, owner=_OWNER, note=_TEXT)
_READ = _object(["id"], id=_TEXT, seed=_INTEGER, count=_INTEGER)
_WRITE = _object(["id"], id=_TEXT, lines={"type": "array", "items": _LINE}, currency=_TEXT, total=_INTEGER)
_STORED = {"tool": "stored", "args": {"id": "args.id"}}


def _tool(name: str, effect: str, **more: object) -> Json:
    method, schema = ("GET", _READ) if effect == "read" else ("POST", _WRITE)
    route = {"upstream": "stock", "http": {"method": method, "path": f"/{name}/{{id}}"}}
    return {"name": name, "description": "Orders.", "effect": effect, "input_schema": schema, **route, **more}


_TOOLS = [
    *(_tool(name, "read") for name in ("read", "masked", "stored")),
    *(_tool(name, "write") for name in ("write", "conditional", "limited", "held", "restore")),
    _tool("long", "read", inline_limit=PREVIEW_CHARS),
    _tool("background", "write", background=True),
    _tool("supplied", "write", set={"currency": '"EUR"'}),
    _tool(
        "verified",
        "write",
        before=_STORED,
        verify=_STORED | {"expect": "result.total == written.total"},
        undo={"tool": "restore", "args": {"id": "args.id", "total": "before.total"}},
    ),
]
_RULES: list[Json] = [
    {"id": "clerks", "decision": "allow", "roles": ["clerk"], "tools": ["*", "gate_*", "gate_rollback"]},
    {"id": "bulk", "decision": "deny", "tools": ["conditional"], "when": "args.lines.exists(l, l.quantity > 99)"},
    {"id": "held", "decision": "require_approval", "tools": ["held"]},
]
_MARKED_TOOLS = [_tool("untrusted", "read", untrusted=["owner", "note"]), _tool("write", "write")]
_STEERED = {"id": "steered", "decision": "deny", "tools": ["write"], "when": "size(call.untrusted_targets) > 0"}
_SUM = {"of": "args.lines[0].quantity", "max": TOO_MANY - 1}
_LIMIT = {"id": "quantity", "per": "agent", "tools": ["limited"], "sum": _SUM, "window": "1d"}
_MASK = {"id": "personal", "agents": ["*"], "tools": ["masked"], "fields": ["salary"], "kinds": ["email", "card"]}


def catalogue(size: Size) -> dict[str, str]:
    """The tools that are only listed and searched, with their descriptions."""
    return {f"depot_{n}": f"Counts the parts in warehouse w{n}x." for n in range(size.tools)}


def deployment(size: Size, *, marked: bool) -> Deployment:
    """Provenance has its own, since one marked tool makes the gateway remember what every other tool returns."""
    if marked:
        return Deployment(_MARKED_TOOLS, [_RULES[0] | {"tools": ["*"]}, _STEERED], limits=())
    listed = [_tool(name, "read", description=description) for name, description in catalogue(size).items()]
    return Deployment([*_TOOLS, *listed], _RULES, limits=(_LIMIT,), masks=(_MASK,))
