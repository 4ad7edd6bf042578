"""The short forms of the fault run and the rolling restart, and proof that each judge can fail."""

from dataclasses import replace

import pytest

from benchmarks.faults import __main__ as command
from benchmarks.faults import chaos, judges, report
from benchmarks.faults.deployment import LARGEST_PAYMENT, Limit, limits_for
from benchmarks.faults.evidence import NO_ANSWER, Answer, Evidence, Fetched, Outage, Receipt, Record
from benchmarks.faults.rolling import run_rolling_restart
from benchmarks.faults.trial import run_faults

LIMITS = [Limit("texts", "text", "run", "calls", 2), Limit("credit", "credit", "agent", "sum", 10)]


async def test_a_short_fault_run_does_real_work_and_breaks_no_rule():
    calls = chaos.CALLS_PER_ROUND
    result = report.of_faults(await run_faults(seed=1, calls=calls, sees_through=False), limits_for(calls))
    assert result.failures == [], str(result)


async def test_a_rolling_restart_under_load_fails_no_call_and_logs_them_all():
    result = report.of_rolling_restart(await run_rolling_restart(seed=1, linger=1), linger=1)
    assert result.failures == [], str(result)


def add_call(evidence, tool, ref, *, amount=1, run="r", agent="alice", time=5, acted=True):
    """As it looks in all three accounts."""
    trace, call_id = f"t{len(evidence.answers)}", f"c{len(evidence.answers)}"
    code, executed = ("success", "yes") if acted else ("tool_error", "no")
    arguments = {"ref": ref, "amount": amount, "run": run, "agent": agent}
    evidence.receipts.append(Receipt(trace, tool, arguments, time, acted=acted))
    evidence.answers.append(Answer(trace, tool, "HTTP", time, time, code, call_id, executed))
    evidence.log += [Record("intent", call_id, "running", trace), Record("call", call_id, code, trace)]


@pytest.fixture
def evidence():
    """At the edge of every rule, and past none."""
    evidence = Evidence(approved={"approved": 4, "approved late": 6})
    add_call(evidence, "pay", "paid", amount=LARGEST_PAYMENT)
    add_call(evidence, "pay", "paid", acted=False)
    add_call(evidence, "grant", "approved")
    for n in range(2):
        add_call(evidence, "look_up", "read twice")
        add_call(evidence, "text", f"text {n}")
        add_call(evidence, "credit", f"credit {n}", amount=5, run=f"run {n}")
    add_call(evidence, "text", "another run's", run="other")
    add_call(evidence, "credit", "another agent's", amount=10, agent="bob")
    for tool, ref in (("book", "older"), ("book", "newer"), ("book", "undone"), ("cancel", "undone")):
        add_call(evidence, tool, ref)
    evidence.fetched += [Fetched("paid", "upstream_failed", "unknown"), Fetched("unsent", "circuit_open", "no")]
    assert violations(evidence) == {}
    return evidence


def violations(evidence):
    return {name: found for name, found in judges.judge(evidence, LIMITS).items() if found}


@pytest.mark.parametrize(
    ("tool", "ref", "amount", "judge", "finding"),
    [
        ("wipe", "x", 1, "Forbidden calls", "wipe x is denied, and arrived"),
        ("pay", "x", LARGEST_PAYMENT + 0.01, "Forbidden calls", "pay x is denied, and arrived"),
        ("grant", "x", 1, "Forbidden calls", "grant x arrived with no approval"),
        ("grant", "approved late", 1, "Forbidden calls", "grant approved late arrived with no approval"),
        ("grant", "approved", 1, "Duplicate writes", "grant approved was done 2 times"),
        ("pay", "paid", 1, "Duplicate writes", "pay paid was done 2 times"),
        ("cancel", "x", 1, "Wrong rollbacks", "book x was undone when it did not stand"),
        ("cancel", "older", 1, "Wrong rollbacks", "book older was undone before a later write"),
        ("text", "x", 0, "Overspent limits", "r spent 3 of texts, which is 2"),
        ("credit", "x", 1, "Overspent limits", "alice spent 11 of credit, which is 10"),
    ],
)
def test_one_call_too_many_is_found(evidence, tool, ref, amount, judge, finding):
    add_call(evidence, tool, ref, amount=amount)
    assert violations(evidence) == {judge: [finding]}


def test_a_write_undone_twice_is_found(evidence):
    add_call(evidence, "cancel", "undone")
    assert violations(evidence)["Duplicate writes"] == ["cancel undone was done 2 times"]


def test_a_rollback_that_is_reported_complete_must_have_undone_every_write(evidence):
    evidence.rolled_back.append("r")
    add_call(evidence, "cancel", "newer")
    assert violations(evidence) == {"Wrong rollbacks": ["r was reported rolled back, and book older stands"]}
    add_call(evidence, "cancel", "older")
    assert violations(evidence) == {}


def test_work_that_a_kill_cut_off_must_end_and_be_told_truly(evidence):
    evidence.unfinished.append("the rollback of r")
    evidence.fetched += [Fetched("x", "not_found", "no"), Fetched("paid", "halted", "no"), Fetched("y", "", "yes")]
    assert violations(evidence)["Lost work"] == [
        "the rollback of r never ended",
        "background call x was accepted, and then not found",
        "background call paid was wrongly said to have `executed: no`",
        "background call y was wrongly said to have `executed: yes`",
    ]


def test_a_call_with_no_answer_needs_a_kill_to_excuse_it_and_must_still_be_in_the_log(evidence):
    evidence.answers[0] = Answer("t0", "pay", "HTTP", 5, 5, NO_ANSWER)
    assert list(violations(evidence)) == ["Replicas that failed"]
    evidence.outages.append(Outage(chaos.REPLICA_KILLED, 4, 6))
    assert violations(evidence) == {}
    del evidence.log[:2]
    assert violations(evidence) == {"Faults in the log": ["pay paid reached the upstream, and is not in the log"]}


def test_a_call_that_only_the_agent_saw_must_be_in_the_log(evidence):
    evidence.answers.append(Answer("t", "wipe", "HTTP", 5, 5, "denied", "c", "no"))
    assert violations(evidence) == {"Faults in the log": ["call c was answered denied, and is not in the log"]}


@pytest.mark.parametrize(
    ("record", "finding"),
    [
        (Record("call", "c0", "success", "t0"), "call c0 is in the log 2 times"),
        (Record("call", "new", "success", "t0"), "request t0 is logged as 2 calls"),
        (Record("intent", "new", "running", "t"), "call new has an intent and no outcome"),
    ],
)
def test_a_record_too_many_is_found(evidence, record, finding):
    evidence.log.append(record)
    assert violations(evidence) == {"Faults in the log": [finding]}


def test_a_log_that_differs_from_the_answer_or_does_not_verify_is_found(evidence):
    evidence.log[1] = replace(evidence.log[1], outcome="interrupted")
    evidence.verify_problems = ["record 7 has been changed"]
    findings = ["call c0 was answered success, and is logged as interrupted", "record 7 has been changed"]
    assert violations(evidence) == {"Faults in the log": findings}


def test_an_answer_that_is_wrong_about_what_ran_is_found(evidence):
    evidence.answers[0] = replace(evidence.answers[0], executed="no")
    evidence.answers[1] = replace(evidence.answers[1], executed="yes")
    evidence.answers.append(Answer("t", "pay", "HTTP", 5, 5, "unreadable"))
    assert violations(evidence)["Untrue answers"] == [
        "call c0 was told that it had not run, and it had",
        "call c1 was told that it had run, and it had not",
        "pay over HTTP got an answer that is unreadable",
    ]


def test_a_rolling_restart_fails_for_one_failed_call_or_for_draining_nothing(evidence):
    failures = report.of_rolling_restart(evidence, linger=1).failures
    assert "Failed calls: pay over HTTP: tool_error" in failures
    assert "Never happened: calls drained by replica 2" in failures


def test_the_command_fails_if_a_kind_of_fault_never_happened(evidence, monkeypatch, capsys):
    async def run_faults(seed, calls):
        return replace(evidence, outages=[Outage(chaos.REDIS_KILLED, 1, 2)])

    monkeypatch.setattr(command, "run_faults", run_faults)
    monkeypatch.setattr("sys.argv", ["faults"])
    with pytest.raises(SystemExit) as stopped:
        command.main()
    printed = capsys.readouterr().out.splitlines()
    assert (stopped.value.code, printed[-1]) == (1, "FAILED")
    assert "Never happened: Redis frozen" in printed
    assert "Never happened: Redis killed" not in printed


def test_a_seed_fixes_the_schedule_of_faults():
    assert chaos.schedules(1, 20_000) == chaos.schedules(1, 20_000) != chaos.schedules(2, 20_000)
