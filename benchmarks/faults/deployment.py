"""The deployment that every replica serves.

A call's arguments hold a `ref` that names the piece of work, and its `agent` and `run`, since the upstream is told
neither and must be able to keep accounts.
"""

from dataclasses import dataclass
from typing import Any

from tests.support.gateway import tool

AGENTS = ("alice", "bob")
EFFECTS = {
    "look_up": "read",
    "note": "write",
    "pay": "irreversible",
    "grant": "write",
    "wipe": "write",
    "text": "write",
    "refund": "write",
    "mail": "write",
    "credit": "write",
    "build": "write",
    "book": "write",
    "cancel": "write",
    "is_booked": "read",
}
DENIED_TOOL = "wipe"
NEEDS_APPROVAL = "grant"
LARGEST_PAYMENT = 500
SLOW_WRITE, BOOK, CANCEL, IS_BOOKED = "build", "book", "cancel", "is_booked"

_SAME = {name: f"args.{name}" for name in ("ref", "run")}
_LONG = {"timeout": "50s"}  # The upstream holds these until their replica has been killed.
_MORE_KEYS: dict[str, dict[str, Any]] = {
    SLOW_WRITE: _LONG,
    BOOK: {
        "verify": {"tool": IS_BOOKED, "args": _SAME, "expect": "result.booked"},
        "undo": {"tool": CANCEL, "args": _SAME},
    },
    CANCEL: {**_LONG, "verify": {"tool": IS_BOOKED, "args": _SAME, "expect": "!result.booked"}},
}

_RULES = [
    {"id": "work", "decision": "allow", "agents": ["*"], "upstreams": ["api"]},
    {"id": "denied-tool", "decision": "deny", "tools": [DENIED_TOOL]},
    {"id": "denied-argument", "decision": "deny", "tools": ["pay"], "when": f"args.amount > {LARGEST_PAYMENT}"},
    {"id": "ask-first", "decision": "require_approval", "tools": [NEEDS_APPROVAL]},
]


@dataclass(frozen=True)
class Limit:
    id: str
    tool: str
    per: str
    measure: str
    most: int
    window: str | None = None

    def to_policy(self) -> dict[str, Any]:
        setting = self.most if self.measure == "calls" else {"of": "args.amount", "max": self.most}
        window = {"window": self.window} if self.window else {}
        return {"id": self.id, "tools": [self.tool], "per": self.per, self.measure: setting, **window}


def limits_for(calls: int) -> list[Limit]:
    """Those by run are raced for all the time. Those by agent are sized to last through about half of the faults."""
    return [
        Limit("texts-per-run", "text", "run", "calls", 4),
        Limit("refunds-per-run", "refund", "run", "sum", 10),
        Limit("mail-per-agent", "mail", "agent", "calls", calls // 100, "1d"),
        Limit("credit-per-agent", "credit", "agent", "sum", calls // 40),
    ]


def files(upstream_url: str, limits: list[Limit], timeout: float) -> dict[str, Any]:
    """For `write_deployment`. Waits are short, so that an upstream's bad second does not stop the next thirty."""
    return {
        "tools": [tool(name, "POST", effect=effect, **_MORE_KEYS.get(name, {})) for name, effect in EFFECTS.items()],
        "rules": _RULES,
        "policy": {"limits": [limit.to_policy() for limit in limits]},
        "upstreams": {"api": {"url": upstream_url}},
        "defaults": {"timeout": timeout, "retry": {"backoff": "20ms"}, "breaker": {"cooldown": "200ms"}},
    }
