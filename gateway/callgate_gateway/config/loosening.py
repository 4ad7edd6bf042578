"""Naming the restrictions that an edit removes, or changes so that they may stop fewer calls."""

from collections.abc import Iterator
from typing import Any

from callgate_gateway.policy.conditions import Expression
from callgate_gateway.policy.files import MEASURES, Audience, Limit, PolicyFiles, Rule, Sum

_WORDING = ("id", "message", "alternatives")
_KINDS = ("tools", "resources", "prompts")
_STRICTNESS = ("allow", "require_approval", "deny")


def restrictions(policy: PolicyFiles) -> list[Audience]:
    rules = [rule for rule in policy.rules if rule.decision != "allow" and not rule.shadow]
    return [*rules, *policy.limits, *policy.masks, *policy.pauses]


def loosenings(old: PolicyFiles, new: PolicyFiles) -> Iterator[str]:
    by_id = {entry.id: entry for entry in (*new.rules, *new.limits, *new.masks, *new.pauses)}
    # A new id changes nothing, except that a limit then counts from zero.
    in_force = {repr(_terms(entry)) for entry in restrictions(new) if not isinstance(entry, Limit)}
    for before in restrictions(old):
        terms, after = _terms(before), by_id.get(before.id)
        if repr(terms) in in_force:
            continue
        if after is None or type(after) is not type(before):
            yield f"{_name(before)} was removed"
        elif keys := [key for key in _loosened(terms, _terms(after)) if getattr(before, key) != getattr(after, key)]:
            yield f"{_name(before)} may stop less, after a change to {', '.join(keys)}"


def _loosened(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [key for key, value in after.items() if not _as_strict(key, before[key], value)]


def _name(entry: Audience) -> str:
    kind = f"{entry.decision} rule" if isinstance(entry, Rule) else type(entry).__name__.lower()
    return f'the {kind} "{entry.id}"'


def _terms(entry: Audience) -> dict[str, Any]:
    terms = {key: _comparable(value) for key, value in entry if key not in _WORDING}
    if any(terms.get(kind) is not None for kind in _KINDS):  # It then binds only the kinds that it names.
        terms |= {kind: terms[kind] or () for kind in _KINDS}
    return terms


def _comparable(value: Any) -> Any:
    if isinstance(value, Sum):
        return value.of.text, value.max
    return value.text if isinstance(value, Expression) else value


def _as_strict(key: str, before: Any, after: Any) -> bool:
    """False if that cannot be shown."""
    if before == after:
        return True
    match key:
        case "agents" | "roles" | "tools" | "resources" | "prompts" | "effects" | "upstreams":
            return after is None or (before is not None and set(before) <= set(after))
        case "fields" | "kinds" | "patterns" | "regions":
            return set(before) <= set(after)
        case "when":
            return after is None
        case "decision":
            return _STRICTNESS.index(after) > _STRICTNESS.index(before)
        case "overrun":
            return bool(after)
        case "window":
            return after is None or (before is not None and after > before)
        case "sum" if before and after:
            return bool(after[0] == before[0] and after[1] < before[1])
        case _ if key in (*MEASURES, "failures", "loops"):
            return before is None or (after is not None and after < before)
    return False
