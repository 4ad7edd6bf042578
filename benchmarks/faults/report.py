"""The figures of a run. One that broke no rule because it did nothing fails too."""

from collections import Counter
from dataclasses import dataclass, field

from benchmarks.faults import chaos, judges, long_work, upstream
from benchmarks.faults.deployment import CANCEL, NEEDS_APPROVAL, Limit
from benchmarks.faults.evidence import NO_ANSWER, SUCCESS, Evidence
from benchmarks.faults.fleet import REPLICAS
from benchmarks.faults.rolling import KINDS_OF_CALL

_SHOWN_VIOLATIONS = 5
_REDIS_OUT = (chaos.REDIS_KILLED, chaos.REDIS_FROZEN)


@dataclass
class Report:
    violations: dict[str, list[str]]
    required: dict[str, int] = field(default_factory=dict)  # None of these may be zero.
    figures: dict[str, object] = field(default_factory=dict)

    @property
    def failures(self) -> list[str]:
        broken = [f"{name}: {each}" for name, found in self.violations.items() for each in found[:_SHOWN_VIOLATIONS]]
        return broken + [f"Never happened: {name}" for name, times in self.required.items() if not times]

    def __str__(self) -> str:
        tables = [{name: len(found) for name, found in self.violations.items()}, self.required, self.figures]
        blocks = ["\n".join(f"{name:<64}{value:>8}" for name, value in table.items()) for table in tables]
        return "\n\n".join([*blocks, "\n".join([*self.failures, "FAILED" if self.failures else "Passed"])])


def of_faults(evidence: Evidence, limits: list[Limit]) -> Report:
    report, answers = Report(judges.judge(evidence, limits)), evidence.answers
    codes, rules = Counter(each.code for each in answers), Counter(each.rule for each in answers)
    faults = Counter([*(each.kind for each in evidence.outages), *(each.fault for each in evidence.receipts)])
    successes = Counter(each.tool for each in answers if each.code == SUCCESS and not each.replayed)
    report.required = {
        **{kind: faults[kind] for kind in (*chaos.OUTAGES, *upstream.FAULTS)},
        "calls cut off by a kill": codes[NO_ANSWER],
        **{f"{kind}s cut off by a kill": evidence.cut_off.count(kind) for kind in long_work.KINDS},
        "reads done": successes["look_up"],
        "payments done": successes["pay"],
        "approved calls done": successes[NEEDS_APPROVAL],
        "repeats answered from their key": sum(each.replayed for each in answers),
        "repeats refused as duplicates": codes["duplicate_call"],
        **{f"refused by {rule}": rules[rule] for rule in ("denied-tool", "denied-argument", "ask-first")},
    }
    for limit in limits:
        report.required[f"refused by {limit.id}"] = rules[limit.id]
        spent = judges.spending(evidence, limit).values()
        report.figures[f"{limit.id}: most spent, of {limit.most}"] = max(spent, default=0)
        if limit.per == "run":
            report.required[f"runs that spent exactly {limit.id}"] = sum(each == limit.most for each in spent)
    for kind in _REDIS_OUT:
        waits = [
            each.ended - each.began for each in evidence.answers_during(kind) if each.code == "gateway_unavailable"
        ]
        report.required[f"gateway_unavailable, {kind}"] = len(waits)
        report.figures[f"slowest gateway_unavailable, {kind} (s)"] = f"{max(waits, default=0):.2f}"
    explained = sum(each.code == "gateway_unavailable" for each in evidence.answers_during(*_REDIS_OUT))
    report.figures["gateway_unavailable, Redis up"] = codes["gateway_unavailable"] - explained
    report.figures[f"successes, {chaos.POSTGRES_STOPPED}"] = sum(
        each.code == SUCCESS for each in evidence.answers_during(chaos.POSTGRES_STOPPED)
    )
    report.figures["background calls fetched as unknown"] = sum(each.executed == "unknown" for each in evidence.fetched)
    report.figures["rollbacks completed"] = len(evidence.rolled_back)
    report.figures["writes undone"] = sum(each.tool == CANCEL and each.acted for each in evidence.receipts)
    report.figures |= _totals(evidence)
    return report


def of_rolling_restart(evidence: Evidence, linger: int) -> Report:
    report = Report({"Failed calls": list(judges.failed_calls(evidence)), **judges.judge(evidence, [])})
    drained = [
        answer
        for stop in evidence.outages
        for answer in evidence.answers
        if answer.replica == stop.kind and answer.began < stop.began and answer.ended > stop.began + linger
    ]
    for number in range(REPLICAS):
        report.required[f"calls drained by replica {number}"] = sum(each.replica == str(number) for each in drained)
    for protocol, tool in KINDS_OF_CALL:
        report.required[f"{tool} drained over {protocol}"] = sum(
            (each.protocol, each.tool) == (protocol, tool) for each in drained
        )
    longest = max((stop.ended - stop.began for stop in evidence.outages), default=0)
    report.figures = {"longest stop (s)": f"{longest:.1f}", **_totals(evidence)}
    return report


def _totals(evidence: Evidence) -> dict[str, object]:
    answers = evidence.answers
    seconds = answers[-1].ended - answers[0].began if answers else 0
    return {
        "calls": len(answers),
        **{f"  {code[:60]}": times for code, times in Counter(each.code for each in answers).most_common()},
        "requests that reached the upstream": len(evidence.receipts),
        "records in PostgreSQL": len(evidence.log),
        "calls logged as interrupted": sum(each.outcome == "interrupted" for each in evidence.log),
        "seconds of load": round(seconds),
    }
