"""Running the `tests` in policy files."""

from dataclasses import dataclass
from typing import Any

import msgspec

from callgate_gateway.analysis.policy.dry_run import (
    Case,
    NoSuchAgent,
    Ruling,
    call_of,
    find_agent,
    stated,
    try_case,
    worked_out,
)
from callgate_gateway.analysis.policy.spending import within_limits
from callgate_gateway.masking.masker import Masker, Unexaminable
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.decision import applies, run_facts
from callgate_gateway.policy.files import PolicyTest
from callgate_gateway.policy.inputs import cel_view
from callgate_gateway.runs.provenance import Trail
from callgate_registry.nearest import did_you_mean


@dataclass(frozen=True)
class Result:
    name: str
    source: str
    fault: str | None


@dataclass(frozen=True)
class Report:
    results: list[Result]
    unreached: dict[str, str]  # Where each rule is that neither matched a test's call nor was named in its decision.

    @property
    def failed(self) -> list[Result]:
        return [result for result in self.results if result.fault]


def run_tests(snapshot: Snapshot, now: float) -> Report:
    files = snapshot.deployment.policy
    results, reached = [], set[str | None]()
    for test, source in files.tests:
        try:
            case = _case(snapshot, test, now)
            ruling = within_limits(case, try_case(snapshot, case))
        except NoSuchAgent as missing:
            fault: str | None = str(missing)
        else:
            fault = _stray_past(snapshot, test) or _fault(test, ruling)
            fault = fault or _wrongly_sent(test, ruling) or _wrongly_shown(snapshot, test, case, ruling)
            reached.add(ruling.rule)
            reached.update(rule.id for rule in ruling.rules if ruling.facts and applies(rule, ruling.facts)[0])
        results.append(Result(test.name or _title(test), str(source), fault))
    return Report(results, {rule.id: str(files.sources[rule.id]) for rule in files.rules if rule.id not in reached})


def _title(test: PolicyTest) -> str:
    verb = "calls" if test.tool else "reads" if test.resource else "gets"
    return f"{test.agent} {verb} {test.tool or test.resource or test.prompt}"


def _case(snapshot: Snapshot, test: PolicyTest, now: float) -> Case:
    agent, past = find_agent(snapshot, test.agent, test.roles, test.claims), test.run
    trail, succeeded, labels = Trail(), set(past.succeeded), set(past.labels)
    trail.trust(past.goal or "")
    for number, earlier in enumerate(past.results):
        if tool := snapshot.tools.get(earlier.tool):
            succeeded.update(tool.names)
            labels |= tool.labels
            trail.read(f"{number:06}", tool, earlier.args, earlier.result)
    return Case(
        agent,
        *call_of(test.tool, test.resource, test.prompt, test.args),
        run_facts(past.id, succeeded, labels, past.planned),
        test.now.timestamp() if test.now else now,
        agent_labels=frozenset((*test.agent_labels, *labels)),
        targets=stated(test.call.untrusted_targets) if test.call else worked_out(snapshot, past.succeeded, trail),
    )


def _stray_past(snapshot: Snapshot, test: PolicyTest) -> str | None:
    for name in test.run.succeeded:
        if name not in snapshot.tools and not snapshot.may_have("tool", name):
            return f'run.succeeded: no tool is named "{name}".{did_you_mean(name, snapshot.tools)}'
    for name in (each.tool for each in test.run.results):
        if name not in snapshot.tools:  # Its marks are needed.
            return f'run.results: no tool is named "{name}".{did_you_mean(name, snapshot.tools)}'
    return None


def _wrongly_sent(test: PolicyTest, ruling: Ruling) -> str | None:
    sent = {name: ruling.arguments[name] for name in test.sends if name in ruling.arguments}
    return None if sent == cel_view(test.sends) else f"expected it to send {_json(test.sends)}, got {_json(sent)}"


def _wrongly_shown(snapshot: Snapshot, test: PolicyTest, case: Case, ruling: Ruling) -> str | None:
    if test.result is None or ruling.tool is None:
        return None
    try:
        shown = Masker(snapshot.policy.masks.select(case.agent, ruling.tool)).value(test.result)
    except Unexaminable as reason:
        return f"its result would be withheld, because {reason}"
    return None if shown == test.shows else f"expected it to show {_json(test.shows)}, got {_json(shown)}"


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _fault(test: PolicyTest, ruling: Ruling) -> str | None:
    """A misspelt tool or argument is never taken for a denial, or its test would pass whatever the rules said."""
    if ruling.outcome == test.expect and test.rule in (None, ruling.rule):
        return None
    expected = test.expect + (f" by {test.rule}" if test.rule else "")
    got = ruling.outcome + (f" by {ruling.rule}" if ruling.rule else "")
    return f"expected {expected}, got {got}" + (f": {ruling.reason}" if ruling.reason else "")
