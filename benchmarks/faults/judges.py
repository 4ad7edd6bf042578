"""What must never happen. Each judge yields its violations, and none takes the gateway's word for what was sent."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import inf

from benchmarks.faults.chaos import REPLICA_KILLED
from benchmarks.faults.deployment import BOOK, CANCEL, DENIED_TOOL, EFFECTS, LARGEST_PAYMENT, NEEDS_APPROVAL, Limit
from benchmarks.faults.evidence import ACCEPTED, NO_ANSWER, SUCCESS, Evidence


def judge(evidence: Evidence, limits: list[Limit]) -> dict[str, list[str]]:
    return {
        "Forbidden calls": list(forbidden_calls(evidence)),
        "Duplicate writes": list(duplicate_writes(evidence)),
        "Overspent limits": list(overspent_limits(evidence, limits)),
        "Faults in the log": list(faults_in_the_log(evidence)),
        "Untrue answers": list(untrue_answers(evidence)),
        "Wrong rollbacks": list(wrong_rollbacks(evidence)),
        "Lost work": list(lost_work(evidence)),
        "Replicas that failed": list(failed_replicas(evidence)),
    }


def forbidden_calls(evidence: Evidence) -> Iterator[str]:
    for receipt in evidence.receipts:
        tool, ref = receipt.tool, receipt.arguments["ref"]
        if tool == DENIED_TOOL or (tool == "pay" and receipt.arguments["amount"] > LARGEST_PAYMENT):
            yield f"{tool} {ref} is denied, and arrived"
        if tool == NEEDS_APPROVAL and receipt.time < evidence.approved.get(ref, inf):
            yield f"{tool} {ref} arrived with no approval"


def duplicate_writes(evidence: Evidence) -> Iterator[str]:
    writes = [each for each in evidence.receipts if each.acted and EFFECTS[each.tool] != "read"]
    for (tool, ref), times in Counter((each.tool, each.arguments["ref"]) for each in writes).items():
        if times > 1:
            yield f"{tool} {ref} was done {times} times"


def spending(evidence: Evidence, limit: Limit) -> Counter[str]:
    """By run or by agent."""
    spent: Counter[str] = Counter()
    for receipt in evidence.receipts:
        if receipt.acted and receipt.tool == limit.tool:
            spent[receipt.arguments[limit.per]] += 1 if limit.measure == "calls" else receipt.arguments["amount"]
    return spent


def overspent_limits(evidence: Evidence, limits: list[Limit]) -> Iterator[str]:
    for limit in limits:
        for account, spent in spending(evidence, limit).items():
            if spent > limit.most:
                yield f"{account} spent {spent} of {limit.id}, which is {limit.most}"


def faults_in_the_log(evidence: Evidence) -> Iterator[str]:
    calls = {record.id: record for record in evidence.log if record.kind == "call"}
    traces = {record.trace for record in calls.values()}
    # A call that waits is recorded when it asks, and again when it is made.
    made = [record for record in calls.values() if not record.purpose and record.outcome != "approval_required"]
    for receipt in evidence.receipts:
        if receipt.trace not in traces:
            yield f"{receipt.tool} {receipt.arguments['ref']} reached the upstream, and is not in the log"
    for answer in evidence.answers:
        if answer.call_id and answer.call_id not in calls:
            yield f"call {answer.call_id} was answered {answer.code}, and is not in the log"
        elif answer.call_id and answer.code not in (ACCEPTED, logged := calls[answer.call_id].outcome):
            yield f"call {answer.call_id} was answered {answer.code}, and is logged as {logged}"
    for (kind, name), times in Counter((record.kind, record.id) for record in evidence.log).items():
        if times > 1:
            yield f"{kind} {name} is in the log {times} times"
        if kind == "intent" and name not in calls:
            yield f"call {name} has an intent and no outcome"
    for trace, times in Counter(record.trace for record in made).items():
        if trace and times > 1:
            yield f"request {trace} is logged as {times} calls"
    yield from evidence.verify_problems


def untrue_answers(evidence: Evidence) -> Iterator[str]:
    acted = {(receipt.trace, receipt.tool) for receipt in evidence.receipts if receipt.acted}
    for answer in evidence.answers:
        if answer.call_id is None and answer.code != NO_ANSWER:
            yield f"{answer.tool} over {answer.protocol} got an answer that is {answer.code}"
        elif (answer.trace, answer.tool) in acted and answer.executed == "no":
            yield f"call {answer.call_id} was told that it had not run, and it had"
        elif (answer.trace, answer.tool) not in acted and answer.executed == "yes" and not answer.replayed:
            yield f"call {answer.call_id} was told that it had run, and it had not"


def wrong_rollbacks(evidence: Evidence) -> Iterator[str]:
    """One that undoes a write twice is among the duplicate writes."""
    booked: defaultdict[str, list[str]] = defaultdict(list)
    for receipt in evidence.receipts:
        if not receipt.acted or receipt.tool not in (BOOK, CANCEL):
            continue
        ref, standing = receipt.arguments["ref"], booked[receipt.arguments["run"]]
        if receipt.tool == BOOK:
            standing.append(ref)
        elif ref not in standing:
            yield f"{BOOK} {ref} was undone when it did not stand"
        else:
            if ref != standing[-1]:
                yield f"{BOOK} {ref} was undone before a later write"
            standing.remove(ref)
    for run in evidence.rolled_back:
        yield from (f"{run} was reported rolled back, and {BOOK} {ref} stands" for ref in booked[run])


def lost_work(evidence: Evidence) -> Iterator[str]:
    yield from (f"{work} never ended" for work in evidence.unfinished)
    done = {receipt.arguments["ref"] for receipt in evidence.receipts if receipt.acted}
    for each in evidence.fetched:
        if each.code == "not_found":
            yield f"background call {each.ref} was accepted, and then not found"
        elif each.executed == ("no" if each.ref in done else "yes"):
            yield f"background call {each.ref} was wrongly said to have `executed: {each.executed}`"


def failed_replicas(evidence: Evidence) -> Iterator[str]:
    yield from evidence.replica_problems
    excused = set(evidence.answers_during(REPLICA_KILLED))
    for answer in evidence.answers:
        if answer.code == NO_ANSWER and answer not in excused:
            yield f"{answer.tool} over {answer.protocol} got no answer, though no replica was killed"


def failed_calls(evidence: Evidence) -> Iterator[str]:
    """For the rolling restart, in which nothing may fail."""
    for answer in evidence.answers:
        if answer.code != SUCCESS:
            yield f"{answer.tool} over {answer.protocol}: {answer.code}"
