"""What `callgate policy` prints for people."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from callgate_gateway.cli.output import counted, print_table
from callgate_gateway.cli.terminal import json_text, say, styled, visible

if TYPE_CHECKING:
    from callgate_gateway.analysis.policy.explaining import Explanation
    from callgate_gateway.analysis.policy.replaying import Change, Replay
    from callgate_gateway.analysis.policy.testing import Report

_MATCHED = {True: styled("yes", "bold"), False: styled("no", "dim"), None: styled("unknown", "yellow")}
_COLOURS = {"allow": "bold green", "require_approval": "bold yellow"}
_SHOWN_CHARS = 200


def print_report(report: "Report") -> None:
    for result in report.failed:
        say(f"{result.source}: failed: {result.name}: {result.fault}", style="red")
    for rule_id, source in report.unreached.items():
        say(f"{source}: no test reaches the rule {rule_id}", style="yellow")
    failed, total = len(report.failed), len(report.results)
    say(f"{counted(total, 'test')}: {total - failed} passed, {failed} failed.", style="bold red" if failed else "green")


def print_explanation(told: "Explanation") -> None:
    say(f"{told.agent} calls {told.tool} {json_text(told.arguments)}")
    say(styled(told.decision, _COLOURS.get(told.decision, "bold red")), _grounds(told.rule, told.reason))
    if told.rules:
        say()
        rows = (
            (each.id, each.decision + " (shadow)" * each.shadow, _MATCHED[each.matched], each.why, each.source)
            for each in told.rules
        )
        print_table(["RULE", "DECISION", "MATCHED", "WHY", "WHERE"], rows)
    if told.limits:
        say()
        print_table(["LIMIT", "ALLOWS", "WHERE"], ((each.id, each.allows, each.source) for each in told.limits))


def replay_lines(changes: Iterator["Change"], replaying: "Replay") -> Iterator[str]:
    for change in changes:
        arguments = json_text(change.arguments)
        shown = arguments if len(arguments) <= _SHOWN_CHARS else arguments[:_SHOWN_CHARS] + "…"
        yield visible(f"{change.time}  {change.call_id}  {change.agent}  {change.tool} {shown}")
        yield visible(f"    {change.before} -> {change.after}{_grounds(change.rule, change.reason)}")
    summary = replaying.summary
    yield f"{counted(summary.replayed, 'call')} replayed: {summary.changed} would change, {summary.unknown} unknown."
    if summary.skipped:
        yield f"{counted(summary.skipped, 'call')} skipped: refused before policy was asked."
    for rule_id, counts in summary.shadow.items():
        yield (
            f"The shadow rule {rule_id} matches {counted(counts.matched, 'call')}; "
            f"live, it would change {counts.would_change}, with {counts.unknown} unknown."
        )
    if summary.limits_not_replayed:
        yield f"Limits are not replayed: {', '.join(summary.limits_not_replayed)}."


def _grounds(rule: str | None, reason: str | None) -> str:
    return (f" ({rule})" if rule else "") + (f": {reason}" if reason else "")
