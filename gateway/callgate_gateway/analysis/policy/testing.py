"""Running the `tests` in policy files."""

from dataclasses import dataclass

from callgate_gateway.analysis.policy.dry_run import Case, NoSuchAgent, Ruling, call_of, find_agent, try_case
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.decision import applies, run_facts
from callgate_gateway.policy.files import PolicyTest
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
            ruling = try_case(snapshot, _case(snapshot, test, now))
        except NoSuchAgent as missing:
            fault: str | None = str(missing)
        else:
            fault = _stray_past(snapshot, test) or _fault(test, ruling)
            reached.add(ruling.rule)
            reached.update(rule.id for rule in ruling.rules if ruling.facts and applies(rule, ruling.facts)[0])
        results.append(Result(test.name or _title(test), str(source), fault))
    return Report(results, {rule.id: str(files.sources[rule.id]) for rule in files.rules if rule.id not in reached})


def _title(test: PolicyTest) -> str:
    verb = "calls" if test.tool else "reads" if test.resource else "gets"
    return f"{test.agent} {verb} {test.tool or test.resource or test.prompt}"


def _case(snapshot: Snapshot, test: PolicyTest, now: float) -> Case:
    agent = find_agent(snapshot, test.agent, test.roles, test.claims)
    run = run_facts(test.run.id, test.run.succeeded, test.run.labels)
    name, arguments = call_of(test.tool, test.resource, test.prompt, test.args)
    now, labels = test.now.timestamp() if test.now else now, frozenset((*test.agent_labels, *run["labels"]))
    targets = test.call.untrusted_targets if test.call else ()
    return Case(agent, name, arguments, run, now, agent_labels=labels, targets=targets)


def _stray_past(snapshot: Snapshot, test: PolicyTest) -> str | None:
    for name in test.run.succeeded:
        if name not in snapshot.tools and not snapshot.may_have("tool", name):
            return f'run.succeeded: no tool is named "{name}".{did_you_mean(name, snapshot.tools)}'
    return None


def _fault(test: PolicyTest, ruling: Ruling) -> str | None:
    """A misspelt tool or argument is never taken for a denial, or its test would pass whatever the rules said."""
    if ruling.outcome == test.expect and test.rule in (None, ruling.rule):
        return None
    expected = test.expect + (f" by {test.rule}" if test.rule else "")
    got = ruling.outcome + (f" by {ruling.rule}" if ruling.rule else "")
    return f"expected {expected}, got {got}" + (f": {ruling.reason}" if ruling.reason else "")
