"""Deciding on a call of which the log kept only part.

Each read of a hidden value is replaced by an error. CEL's `&&` and `||` absorb an error exactly when the other side
settles the answer, so a condition that still gives true or false gives it for every value that may have been hidden.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from callgate_gateway.audit.records import CUT
from callgate_gateway.core.secrets import REDACTED
from callgate_gateway.policy.conditions import STRING_OR_COMMENT, Expression, Failure
from callgate_gateway.policy.decision import Facts
from callgate_gateway.policy.files import Rule

_PATH = r"(?:args|agent|run|call)\b(?:\s*\.\s*\w+\b(?!\s*\())*"
_READ = re.compile(rf"{STRING_OR_COMMENT.pattern}|(?<![\w.])(?:has\s*\(\s*(?P<probed>{_PATH})\s*\)|(?P<read>{_PATH}))")
_TARGETS = "call.untrusted_targets"
_UNKNOWN = "dyn(1 / 0)"

_compiled = lru_cache(maxsize=4096)(Expression)


def holds_hidden(value: Any) -> bool:
    """Whether any of it was redacted or cut."""
    if isinstance(value, dict):
        return any(map(holds_hidden, value)) or any(map(holds_hidden, value.values()))
    if isinstance(value, list):
        return any(map(holds_hidden, value))
    return isinstance(value, str) and (REDACTED in value or CUT in value)


def hidden_at(value: Any, path: Iterable[str], *, presence_only: bool = False) -> bool:
    for step in path:
        if not isinstance(value, dict):
            return holds_hidden(value)
        if any(map(holds_hidden, value)):
            return True
        value = value.get(step)
    return not presence_only and holds_hidden(value)


def split_rules(rules: Iterable[Rule], facts: Facts) -> tuple[list[Rule], dict[str, list[str]]]:
    """The rules as they can be tried on these facts, and for each one that cannot be, the hidden things it reads.

    A rule that cannot be tried is given with no condition, so the caller can ask what follows if it matches.
    """
    usable, blind = [], {}
    for rule in rules:
        masked, reads = _mask(rule.when.text, facts) if rule.when else ("", [])
        if reads and isinstance(_compiled(masked).test(facts), Failure):
            blind[rule.id] = reads
        usable.append(
            rule.model_copy(update={"when": None if rule.id in blind else _compiled(masked)}) if reads else rule
        )
    return usable, blind


def hidden_reads(expression: Expression, facts: Facts) -> list[str]:
    return _mask(expression.text, facts)[1]


def _mask(text: str, facts: Facts) -> tuple[str, list[str]]:
    reads: list[str] = []

    def replace(found: re.Match[str]) -> str:
        path = "".join((found["probed"] or found["read"] or "").split())
        if not path or not hidden_at(facts, path.split("."), presence_only=bool(found["probed"])):
            return found[0]
        if path == _TARGETS and isinstance(facts["call"]["untrusted_targets"], list) and _is_sized(found):
            return found[0]  # A target that is a secret still counts.
        reads.append(path)
        return _UNKNOWN

    return _READ.sub(replace, text), reads


def _is_sized(read: re.Match[str]) -> bool:
    before, after = "".join(read.string[: read.start()].split()), "".join(read.string[read.end() :].split())
    return after.startswith(".size()") or (before.endswith("size(") and after.startswith(")"))
