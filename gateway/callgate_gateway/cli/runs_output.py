"""Runs as people read them in a terminal. Text from agents and tools goes through `styled`, so it stays text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from rich.text import Text

from callgate_gateway.analysis.review.diagnosis import Diagnosis
from callgate_gateway.analysis.review.happenings import VERIFIED, describe
from callgate_gateway.analysis.review.plans import Plan
from callgate_gateway.analysis.review.runs import RunSummary
from callgate_gateway.analysis.review.story import Story, TimelineStep
from callgate_gateway.analysis.review.whole_run import IMPLICIT_CALLS
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.cli.origins_output import origin_lines
from callgate_gateway.cli.output import print_table
from callgate_gateway.cli.terminal import console, json_text, outcome_text, say, styled
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.plurals import counted

_STATUS_STYLES = {"completed": "green", "failed": "red", "paused": "yellow", "finished": "green"}
_EVENTS = {
    "run_opened": "opened",
    "run_ended": "reported {status}",
    "run_paused": "paused",
    "resume_run": "resumed",
    "clear_run": "cleared to repeat its writes of unknown outcome",
    "approval_requested": "{tool} waits for approval {id}",
    "approve": "{id} approved",
    "reject": "{id} rejected",
    "halt": "halt of {target}",
    "resume": "halt of {target} lifted",
}
_TIME_WIDTH = len("12:00:00")
_LINES_AT_ONCE = 50
_VALUE_CHARACTERS = 100
_MESSAGE_CHARACTERS = 300


def print_runs(runs: Sequence[RunSummary]) -> None:
    rows = (
        (
            run.last_time[:19].replace("T", " "),
            run.agent,
            run.run_id,
            _status(run.status),
            f"{run.calls}{'+' if run.has_earlier else ''}",
            run.failures,
            _trouble(run),
            run.goal and shorten(run.goal, 50),
        )
        for run in runs
    )
    print_table(["LAST ACTIVE", "AGENT", "RUN", "STATUS", "CALLS", "ERRORS", "TROUBLE", "GOAL"], rows)


def print_story(story: Story) -> None:
    length = counted(story.length or len(story.steps), "step")
    if story.has_earlier:
        length = f"the latest {len(story.steps):,} of {length}" if story.length else f"the latest {length}"
    if story.pruned:
        length += f", the first {story.pruned:,} pruned"
    say(styled(f"Run {story.run_id}", "bold"), f" of {story.agent}: ", _status(story.status), f", {length}")
    constraints = (("Constraint", each) for each in story.constraints)
    for label, value in (("Goal", story.goal), *constraints, ("Parent", story.parent)):
        if value:
            say(styled(f"{label}: ", "dim"), shorten(value, _MESSAGE_CHARACTERS))
    if story.plan:
        _print_plan(story.plan)
    branches = ((branch.run, "  " * (branch.depth - 1) + "└ " * bool(branch.depth)) for branch in story.tree)
    rows = ((indent + run.run_id, _status(run.status), run.calls, _trouble(run)) for run, indent in branches)
    _section("Parent and child runs", ["RUN", "STATUS", "CALLS", "TROUBLE"], rows)
    output, lines = console(), _timeline(story)
    while batch := list(islice(lines, _LINES_AT_ONCE)):
        output.print(Text("\n").join(batch), soft_wrap=True)
    if story.diagnosis:
        _print_diagnosis(story, story.diagnosis)
    elif story.status == "failed":
        say()
        say("No cause found. It was reported failed, but the log has no failed call that it did not get past.")


def _print_diagnosis(story: Story, found: Diagnosis) -> None:
    heading = "Why it failed" if story.status == "failed" and not found.went_on else "Not recovered from"
    if story.length is None:
        heading += f", among its latest {IMPLICIT_CALLS:,} calls"
    say()
    say(styled(f"{heading}: ", "bold"), _cause(found), f", a {found.fault}" if story.plan and found.fault else "")
    say("  ", _place(found, story.run_id), ": ", found.summary)
    for evidence in found.evidence:
        say("  ", evidence)
    if found.went_on and story.status == "failed":
        say("  Other calls succeeded afterwards, so this may not be what ended the run.")
    if found.earlier:
        say("Other failures that it never got past:", style="bold")
    for each in found.earlier:
        say("  ", _place(each, story.run_id), ": ", each.tool or "-", ", ", _cause(each))
    if found.more_earlier:
        say(f"  and {found.more_earlier:,} more")


def _place(found: Diagnosis, run_id: str) -> str:
    place = f"Step {found.step}" if found.step else f"Call {found.call_id}" if found.is_of_call else "The plan"
    return place if found.run_id == run_id else f"{place} of the child run {found.run_id}"


def _trouble(run: RunSummary) -> Text | str | None:
    if found := run.diagnosis:
        return Text.assemble(_cause(found), styled(f": {_place(found, run.run_id)}" if found.step else ""))
    return "no cause found" if run.status == "failed" else None


def _print_plan(plan: Plan) -> None:
    rows = (
        (
            name,
            _status(step.status),
            ", ".join(step.definition.get("needs") or ()),
            ", ".join(step.definition.get("tools") or ()),
            shorten(step.definition.get("goal", ""), _VALUE_CHARACTERS),
        )
        for name, step in plan.steps.items()
    )
    title = f"The {plan.set_by}'s plan: {plan.finished} of {counted(len(plan.steps), 'step')} finished"
    _section(title, ["PLAN STEP", "STATUS", "NEEDS", "TOOLS", "GOAL"], rows)


def print_report(report: dict[str, Any]) -> None:
    first, saved, people = report["first_try"], report["saved"], report["interventions"]
    unaided = "with no retry, repair or fallback"
    say(f"{counted(report['runs'], 'named run')}; {counted(report['calls'], 'call')} in all", style="bold")
    print_table(
        ["", ""],
        {
            "Unaided first tries": f"{_share(first['succeeded'], first['calls'])}, {unaided}",
            "Calls saved": "{calls}: {retry} by retry, {repair} by repair, {fallback} by a fallback".format(**saved),
            "Approvals": "{approval_requested} asked for, {approve} approved, {reject} rejected".format(**people),
            "Pauses": "{run_paused} made, {resume_run} resumed".format(**people),
            "Halts": "{halt} made, {resume} lifted".format(**people),
        }.items(),
    )
    _section(
        "Completion by length of run",
        ["CALLS", "RUNS", "COMPLETED", "FAILED", "CANCELLED", "OPEN"],
        (
            (
                f"{band['min_calls']}-{band['max_calls']}" if band["max_calls"] else f"{band['min_calls']}+",
                band["runs"],
                _share(band["completed"], band["runs"] - band["open"]),
                *(band[status] for status in ("failed", "cancelled", "open")),
            )
            for band in report["completion"]
        ),
    )
    _ranking("Top causes of failure, in runs that did not complete", report["causes"])
    if unexplained := report["unexplained_failures"]:
        say(f"{counted(unexplained, 'failed run')} had no failed call to blame.")
    _ranking("Tools that agents get wrong", report["tools"])
    _ranking("Arguments that agents get wrong", report["arguments"])
    _ranking("Tools whose results supplied untrusted targets", report["untrusted_sources"])
    _ranking("Tools that agents ask for, and that do not exist", report["unknown_tools"])
    if not report["exact"]:
        say("There were too many different names to count them all, so the rankings' counts may be low.")


def _ranking(title: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        _section(title, [name.upper().replace("_", " ") for name in rows[0]], (list(row.values()) for row in rows))


def _section(title: str, headings: list[str], rows: Iterable[Sequence[object]]) -> None:
    if rows := list(rows):
        say()
        say(title, style="bold")
        print_table(headings, rows)


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / whole:.0%})" if whole else "-"


def _status(status: str | None) -> Text:
    return styled(status or "open", _STATUS_STYLES.get(status or "", ""))


def _cause(found: Diagnosis) -> Text:
    return styled(f"{found.category} ({found.cause})", "red")


def _timeline(story: Story) -> Iterator[Text]:
    def likeness(entry: TimelineStep | EventRecord) -> object:
        """Equal for neighbours that are shown as one."""
        if isinstance(entry, TimelineStep) and entry.same_answer and not entry.children:
            return entry.repeat_of, entry.call.attempts, entry.call.approved_by, entry.call.replay_of
        return id(entry)

    numbers = {step.call.call_id: step.number for step in story.steps}
    width, day = len(str(max(numbers.values(), default=0))), None
    for _, alike in groupby(story.timeline, likeness):
        entry, *more = alike
        time = entry.call.time if isinstance(entry, TimelineStep) else entry.time
        if day != (day := time[:10]):
            yield from (Text(), styled(f"{day} UTC", "dim"))
        if not isinstance(entry, TimelineStep):
            yield Text.assemble(
                _clock(time), styled(f"{'*':>{width}}  {describe(entry) or _happening(entry)}", "yellow")
            )
            continue
        yield from _step_lines(entry, numbers, width)
        if more:
            again = f"and {counted(len(more), 'more time')}, through step {entry.number + len(more)}"
            yield Text.assemble(" " * (_TIME_WIDTH + width + 4), styled(again, "yellow"))


def _step_lines(step: TimelineStep, numbers: dict[str, int], width: int, depth: int = 0) -> Iterator[Text]:
    branch = "  " * (depth - 1) + "└ " if depth else ""
    indent = " " * (_TIME_WIDTH + width + 4 + len(branch))
    yield Text.assemble(_clock(step.call.time), f"{step.number:>{width}}  {branch}", *_headline(step))
    for label, value in _particulars(step, numbers):
        yield Text.assemble(indent, styled(f"{label:<9}", "dim"), styled(shorten(value, _MESSAGE_CHARACTERS)))
    for origin in step.origins:
        for label, line in origin_lines(origin):
            yield Text.assemble(indent, styled(f"{label:<9}", "dim"), styled(line, "yellow"))
    for child in step.children:
        yield from _step_lines(child, numbers, width, depth + 1)


def _clock(time: str) -> Text:
    return styled(f"{time[11:19]}  ", "dim")


def _headline(step: TimelineStep) -> Iterator[Text]:
    call = step.call
    if call.purpose:
        yield styled(f"{call.purpose}: ", "dim")
    yield styled(call.tool or "-", "bold")
    yield styled(f" {shorten(json_text(call.arguments), _VALUE_CHARACTERS)}  ")
    yield outcome_text(call.outcome)
    if call.repaired:
        yield styled("  repaired", "yellow")
    if step.is_undone:
        yield styled("  undone", "yellow")
    if call.attempts and call.duration_ms is not None:
        yield styled(f"  {call.duration_ms:.0f} ms", "dim")


def _particulars(step: TimelineStep, numbers: dict[str, int]) -> Iterator[tuple[str, str]]:
    def name(call_id: str) -> str:
        return f"step {numbers[call_id]}" if call_id in numbers else f"call {call_id}"

    call, error = step.call, step.call.error or {}
    if step.repeat_of:
        yield "repeats", f"step {step.repeat_of}{'; the same answer as last time' if step.same_answer else ''}"
    if call.stands_in_for:
        yield "fallback", f"for {name(call.stands_in_for)}"
    if call.replay_of:
        yield "replay", f"of {name(call.replay_of)}"
    if call.step:
        yield "plan", call.step
    if call.rule and not (call.purpose and call.verdict == "allow" and not error):
        yield "rule", call.rule
    if call.verified:
        yield "verify", VERIFIED[call.verified]
    if call.approved_by:
        yield "approved", f"by {call.approved_by} ({call.approval_id}), and allowed by {call.allowed_by}"
    if call.attempts > 1:
        yield "attempts", ", ".join(each.outcome for each in call.tries)
    if call.executed == "unknown" and call.effect != "read":
        yield "executed", "unknown"
    if step.same_answer:
        return
    if error:
        yield "error", error["message"]
    for violation in error.get("violations", ()):
        yield "", f"{violation['path'] or '/'}: {violation['message']}"
    if detail := error.get("detail"):
        yield "detail", detail if isinstance(detail, str) else json_text(detail)
    if call.result is not None:
        yield "result", shorten(json_text(call.result), _VALUE_CHARACTERS)
    yield from (("note", note) for note in call.notes)


def _happening(event: "EventRecord") -> str:
    detail = event.detail
    target = "all calls" if detail.get("scope") == "all" else f"{detail.get('scope')} {detail.get('name')}"
    what = _EVENTS.get(event.action, event.action).format_map(detail | {"target": target})
    # The record that lifts a halt carries the reason for making it.
    reason = detail.get("reason") if event.action != "resume" else None
    who = f" by {event.operator}" if event.operator else ""
    return f"{what}{who}{f': {shorten(reason, _MESSAGE_CHARACTERS)}' if reason else ''}"
