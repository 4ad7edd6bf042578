"""Drafting the least policy that covers what agents did.

A drafted rule is an existing `allow` narrowed to one agent, the tools that it used and the arguments that it gave.
So the draft keeps that rule's roles and condition, which the log alone could never suggest.
"""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from callgate_gateway.analysis.policy.dry_run import Ruling, try_case
from callgate_gateway.analysis.policy.evidence import Evidence
from callgate_gateway.analysis.policy.history import is_operators, logged_cases, was_sent, without
from callgate_gateway.analysis.policy.writing import cel_literal, comment, list_item
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy import uris
from callgate_gateway.policy.decision import applies
from callgate_gateway.policy.files import PolicyFile, Rule
from callgate_gateway.policy.matching import is_glob
from callgate_registry.offering import COMPLETE, Offering, method_of
from callgate_registry.tool import Tool

Entry = dict[str, Any]

_SECTIONS = [name for name in PolicyFile.model_fields if name != "tests"]


@dataclass
class _Use:
    """One agent's calls of one tool."""

    tool: Tool
    evidence: list[Evidence]
    calls: int = 0
    grants: set[str | None] = field(default_factory=set)  # The allows that matched. None: no allow is about it now.


class Draft:
    def __init__(self, snapshot: Snapshot, log: AuditReader, where: Filter) -> None:
        self._snapshot = snapshot
        self._files = snapshot.deployment.policy
        self._written = _as_written(snapshot)
        self._uses: dict[str, dict[str, _Use]] = defaultdict(dict)
        # By agent and allow: the patterns of resources, and the prompts, that were used.
        self._offerings: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._left_out: Counter[tuple[str, str]] = Counter()
        self.calls = 0
        for record, case in logged_cases(snapshot, log, where):
            # What is granted for a read or prompt covers its completions.
            if not was_sent(record) or is_operators(record) or method_of(record.tool or "") == COMPLETE:
                continue
            self.calls += 1
            if case and (tool := snapshot.tools.get(case.tool_name)):  # What `set` supplies now, agents will not send.
                case = replace(case, arguments=without(case.arguments, tool.supplied))
            ruling = try_case(snapshot, case) if case else None
            if not (case and ruling and self._learn(case.agent.name, case.tool_name, case.run["id"], ruling)):
                self._left_out[str(record.agent), str(record.tool)] += 1

    def text(self) -> str:
        kept = [rule.id for rule in self._files.rules if rule.shadow or rule.decision != "allow"]
        head = [
            f"Drafted by `callgate policy learn`. Calls that were sent, and so counted: {self.calls}.",
            "It replaces everything in the policy files but their tests, which are not copied.",
            "Read it first: what an agent did is not always what it should do.",
        ]
        parts = ["".join(f"{comment(line)}\n" for line in head) + "rules:"]
        parts += [*self._allows(), *map(self._kept, kept)]
        for section in _SECTIONS:
            if section != "rules" and (entries := getattr(self._files, section)):
                parts += [f"{section}:", *(self._kept(entry.id) for entry in entries)]
        parts += ["".join(f"{comment(line)}\n" for line in self._remarks())]
        return "\n".join(parts).rstrip() + "\n"

    def _learn(self, agent: str, tool_name: str, run_id: str, ruling: Ruling) -> bool:
        if ruling.facts is None:
            return False
        live = [rule for rule in ruling.rules if not rule.shadow]
        matched = [rule for rule in live if applies(rule, ruling.facts)[0]]
        grants: set[str | None] = {rule.id for rule in matched if rule.decision == "allow"}
        denied = any(rule.decision == "deny" and rule.id not in ruling.blind for rule in matched)
        if denied or (not grants and any(rule.decision == "allow" for rule in live)):
            return False
        if isinstance(ruling.tool, Offering):
            allows = [rule for rule in matched if rule.grants]
            for rule in allows:
                self._offerings[agent, rule.id][ruling.tool.kind] |= _used(rule, ruling.tool, ruling.arguments)
            return bool(allows)
        if tool_name not in self._uses[agent]:
            tool = self._snapshot.tools[tool_name]
            self._uses[agent][tool_name] = _Use(tool, [Evidence(name) for name in tool.shown.properties])
        use = self._uses[agent][tool_name]
        use.calls += 1
        use.grants |= grants or {None}
        for evidence in use.evidence:
            evidence.add(ruling.arguments, run_id)
        return True

    def _allows(self) -> Iterator[str]:
        taken = set(self._files.sources)
        for agent, uses in sorted(self._uses.items()):
            groups: dict[tuple[str | None, tuple[tuple[str, str], ...]], list[_Use]] = defaultdict(list)
            for _, use in sorted(uses.items()):
                learnt = tuple((each.name, test) for each in use.evidence if (test := each.condition(use.tool)))
                for grant in self._needed(use.grants):
                    groups[grant, learnt].append(use)
            for (grant, learnt), group in groups.items():
                tools = [use.tool.name for use in group]
                rule_id = _new_id(f"{agent}-{tools[0] if len(tools) == 1 else 'tools'}", taken)
                rule = _narrowed(self._written[grant] if grant else {}, rule_id, agent, {"tools": tools}, dict(learnt))
                origin = f"Narrows {grant}." if grant else "NEW GRANT: no rule allows this now."
                yield list_item(rule, f"{origin} Calls: {sum(use.calls for use in group)}.")
        for (agent, grant), used in sorted(self._offerings.items()):
            what = {kind: sorted(names) for kind, names in sorted(used.items())}
            rule = _narrowed(self._written[grant], _new_id(f"{agent}-{'-'.join(what)}", taken), agent, what, {})
            yield list_item(rule, f"Narrows {grant}.")

    def _needed(self, grants: set[str | None]) -> list[str | None]:
        """One grant with no condition covers all that the others do."""
        ordered = sorted(grants, key=str)
        return next(([grant] for grant in ordered if grant and "when" not in self._written[grant]), ordered)

    def _kept(self, entry_id: str) -> str:
        return list_item(self._written[entry_id], f"Kept from {self._files.sources[entry_id]}.")

    def _remarks(self) -> Iterator[str]:
        used = {grant for uses in self._uses.values() for use in uses.values() for grant in use.grants}
        used |= {grant for _, grant in self._offerings}
        for rule in self._files.rules:
            if rule.decision == "allow" and not rule.shadow and rule.id not in used:
                yield f"Never used: the rule {rule.id} ({self._files.sources[rule.id]})."
        for name, agent in sorted(self._snapshot.deployment.keyring.agents.items()):
            offered = {tool.name for tool in self._snapshot.tools_for(agent)}
            if unused := sorted(offered - self._uses.get(name, {}).keys()):
                yield f"Never used by {name}: {', '.join(unused)}."
        for (name, tool), calls in sorted(self._left_out.items()):
            yield f"Not covered, since the present files refuse them: {calls} of {name}'s calls of {tool}."


def _used(rule: Rule, offering: Offering, arguments: dict[str, Any]) -> set[str]:
    """A resource keeps the pattern that granted it: the next one that is read is unlikely to be the same."""
    if offering.kind == "prompts":
        return {re.sub(r"[\s,;]", "?", glob.escape(offering.name.partition(":")[2]))}
    return {pattern for pattern in rule.resources or () if uris.grants(pattern, uris.readings(arguments["uri"]))}


def _narrowed(grant: Entry, rule_id: str, agent: str, what: dict[str, list[str]], learnt: dict[str, str]) -> Entry:
    rule: Entry = {"id": rule_id, "decision": "allow", "agents": [glob.escape(agent)], **what}
    rule |= {key: value for key, value in grant.items() if key not in (*rule, "tools", "resources", "prompts")}
    # An escaped glob also matches an agent that is named just like it.
    tests = [f"agent.name == {cel_literal(agent)}"] * is_glob(agent) + list(learnt.values())
    if tests and "when" in grant:
        own = grant["when"] if isinstance(grant["when"], str) else cel_literal(grant["when"])
        tests.insert(0, f"({own}\n)" if "//" in own else f"({own})")
    if tests:
        rule["when"] = " && ".join(tests)
    if learnt:
        usual = f"Only the usual values are permitted for: {', '.join(learnt)}."
        rule["message"] = f"{grant.get('message') or ''} {usual}".strip()
    return rule


def _new_id(wish: str, taken: set[str]) -> str:
    stem = re.sub(r"[^\w.@-]+", "_", wish, flags=re.ASCII)[:90]
    rule_id = next(name for number in count(1) if (name := f"{stem}-{number}" if number > 1 else stem) not in taken)
    taken.add(rule_id)
    return rule_id


def _as_written(snapshot: Snapshot) -> dict[str, Entry]:
    """Each rule, limit, pause and mask by its id, with the spelling that it has in its file."""
    documents = (document for parsed in snapshot.deployment.parsed.values() for document, _ in parsed)
    return {
        entry["id"]: entry
        for document in documents
        if isinstance(document, dict)
        for section in _SECTIONS
        for entry in document.get(section) or ()
    }
