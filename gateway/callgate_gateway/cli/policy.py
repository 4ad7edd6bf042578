"""callgate policy"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from callgate_gateway.cli import audit
from callgate_gateway.cli.audit_log import open_audit_log
from callgate_gateway.cli.options import Config, Json, Since, read_since
from callgate_gateway.cli.output import Failure, print_json, print_lines, print_table
from callgate_gateway.cli.terminal import json_text, say, styled
from callgate_gateway.core.hidden import visible
from callgate_gateway.core.plurals import counted

if TYPE_CHECKING:
    from callgate_gateway.analysis.policy.dry_run import Case
    from callgate_gateway.analysis.policy.explaining import Explanation
    from callgate_gateway.analysis.policy.replaying import Change, Replay
    from callgate_gateway.pipeline.snapshot import Snapshot

app = typer.Typer(help="Try the policy files before they decide anything. No tool is called.", no_args_is_help=True)

Repeated = list[str] | None

_MATCHED = {True: styled("yes", "bold"), False: styled("no", "dim"), None: styled("unknown", "yellow")}
_COLOURS = {"allow": "bold green", "require_approval": "bold yellow"}
_SHOWN_CHARS = 200


@app.command("test")
def run_tests(config: Config = None, json: Json = False) -> None:
    """Run the tests in the policy files, and list the rules that none reaches."""
    from callgate_gateway.analysis.policy import testing
    from callgate_gateway.cli.files import sound_snapshot

    report = testing.run_tests(sound_snapshot(config), time.time())
    if json:
        print_json({"ok": not report.failed, "tests": report.results, "unreached": list(report.unreached)})
    else:
        for result in report.failed:
            say(f"{result.source}: failed: {result.name}: {result.fault}", style="red")
        for rule_id, source in report.unreached.items():
            say(f"{source}: no test reaches the rule {rule_id}", style="yellow")
        failed, total = len(report.failed), len(report.results)
        style = "bold red" if failed else "green"
        say(f"{counted(total, 'test')}: {total - failed} passed, {failed} failed.", style=style)
    if report.failed:
        raise typer.Exit(1)


@app.command()
def explain(
    words: Annotated[Repeated, typer.Argument(metavar="[AGENT TOOL [ARGS]]", help="ARGS is a JSON object.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="In place of AGENT.")] = None,
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="In place of TOOL.")] = None,
    resource: Annotated[str | None, typer.Option(metavar="URI", help="A resource to read, in place of TOOL.")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="NAME", help="A prompt to get, in place of TOOL.")] = None,
    args: Annotated[str | None, typer.Option(metavar="JSON", help="In place of ARGS.")] = None,
    role: Annotated[Repeated, typer.Option(metavar="NAME", help="A role from the agent's token.")] = None,
    claims: Annotated[str | None, typer.Option(metavar="JSON", help="The claims of its token.")] = None,
    succeeded: Annotated[Repeated, typer.Option(metavar="TOOL", help="A tool that has worked in the run.")] = None,
    label: Annotated[Repeated, typer.Option(metavar="NAME", help="A label that the run has.")] = None,
    planned: Annotated[bool, typer.Option("--planned", help="The run has a plan.")] = False,
    agent_label: Annotated[Repeated, typer.Option(metavar="NAME", help="One that only the agent has.")] = None,
    target: Annotated[Repeated, typer.Option(metavar="VALUE", help="An untrusted target of the call.")] = None,
    call: Annotated[
        str | None, typer.Option(metavar="ID", help="A call in the audit log, in place of all that.")
    ] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Show which rules match a call and why, why the others do not, and its limits and masks."""
    from callgate_gateway.analysis.policy import explaining
    from callgate_gateway.analysis.policy.dry_run import Case, NoSuchAgent, call_of, find_agent, stated, worked_out
    from callgate_gateway.cli.files import sound_snapshot
    from callgate_gateway.policy.decision import run_facts
    from callgate_registry.offering import method_of

    past = succeeded, label, planned, agent_label, target
    if call is not None and any((words, agent, tool, resource, prompt, args, role, claims, *past)):
        raise Failure("--call takes the whole call from the log, so it goes alone")
    rest = list(words or ())
    if (tool, resource, prompt).count(None) < 2:
        raise Failure("give only one of --tool, --resource and --prompt")
    if resource is not None or prompt is not None:
        tool = call_of(None, resource, prompt, {})[0]
    agent, tool, args = (rest.pop(0) if given is None and rest else given for given in (agent, tool, args))
    snapshot = sound_snapshot(config)
    if call is not None:
        case = _logged_case(snapshot, config, call)
    elif agent is None or tool is None or rest:
        raise Failure("give AGENT TOOL [ARGS], or --call ID")
    else:
        try:
            token_claims = None if claims is None else _json_object("--claims", claims)
            caller = find_agent(snapshot, agent, tuple(role) if role else None, token_claims)
        except NoSuchAgent as missing:
            raise Failure(str(missing)) from None
        run = run_facts("explain", succeeded or (), label or (), planned)
        asked = call_of(tool, resource, None, _json_object("ARGS", args or "{}"))
        labels = frozenset((*(label or ()), *(agent_label or ())))
        targets = stated(target) if target else worked_out(snapshot, succeeded or ())
        case = Case(caller, *asked, run, time.time(), agent_labels=labels, targets=targets)
    explanation = explaining.explain(snapshot, case)
    if explanation.decision == "not_found" or not (case.tool_name in snapshot.tools or method_of(case.tool_name)):
        raise Failure(explanation.reason)
    return print_json(explanation) if json else _print_explanation(explanation)


@app.command(
    epilog="Agents with keys have their present roles, and those with tokens have the recorded roles and claims. "
    "A run's past is what really happened, even where a call would now be denied. Calls that were refused before "
    "policy was asked, such as invalid ones, are skipped.\n\n"
    "Limits are counted from the start of the log, whatever the filters show. A run's own budget is not replayed. "
    "A decision is unknown if it rests on a hidden value, on pruned calls, or on reported tokens or cost."
)
def replay(
    agent: audit.Agent = None,
    run: audit.Run = None,
    tool: audit.Tool = None,
    since: Since = None,
    check: Annotated[bool, typer.Option("--check", help="Fail if any decision would change, or might.")] = False,
    config: Config = None,
    json: Json = False,
) -> None:
    """Try the files on disk against the audit log, and show each call whose decision would change."""
    from callgate_gateway.analysis.policy.replaying import Replay
    from callgate_gateway.audit.filters import Filter
    from callgate_gateway.cli.files import sound_snapshot

    replaying = Replay(sound_snapshot(config))
    with open_audit_log(config) as log:
        changes = replaying.changes(log, Filter(agent, run, tool, since=read_since(since)))
        print_lines((_as_json if json else _as_lines)(changes, replaying))
    if check and not replaying.summary.replayed:
        raise Failure("no call was replayed, so nothing was checked")
    if check and (replaying.summary.changed or replaying.summary.unknown):
        raise typer.Exit(1)


@app.command(
    epilog="Each rule is an existing allow, narrowed to one agent and the tools that it used, or else is marked NEW "
    "GRANT. Tests are not copied. An argument that was seen 10 times may be held to its few values, or to its "
    "highest number rounded up. Read the draft, put it in place of your rules and limits, and run replay."
)
def learn(since: Since = None, config: Config = None, json: Json = False) -> None:
    """Print the least policy that covers what each agent did. What restricts agents now is kept."""
    from callgate_gateway.analysis.policy.learning import Draft
    from callgate_gateway.audit.filters import Filter
    from callgate_gateway.cli.files import sound_snapshot

    snapshot = sound_snapshot(config)
    with open_audit_log(config) as log:
        draft = Draft(snapshot, log, Filter(since=read_since(since)))
    if not draft.calls:
        raise Failure("the log has no call that was sent, so there is nothing to learn from")
    if json:
        print_json({"calls": draft.calls, "policy": draft.text()})
    else:
        print_lines([draft.text().rstrip()])


def _print_explanation(told: "Explanation") -> None:
    say(f"{told.agent} calls {told.tool} {json_text(told.arguments)}")
    say(styled(told.decision, _COLOURS.get(told.decision, "bold red")), _grounds(told.rule, told.reason))
    if told.original:
        say(f"It is another name for {told.original}, and is bound by all that restricts that.")
    for name, expression in told.supplied.items():
        say(f"The gateway sets {name} to {expression}.")
    if told.untrusted_targets is not None:
        say(f"Untrusted targets: {json_text(told.untrusted_targets) if told.untrusted_targets else 'none'}.")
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
    if told.masks:
        say()
        print_table(["MASK", "HIDES", "WHERE"], ((each.id, each.hides, each.source) for each in told.masks))


def _as_lines(changes: Iterator["Change"], replaying: "Replay") -> Iterator[str]:
    for change in changes:
        arguments = json_text(change.arguments)
        shown = arguments if len(arguments) <= _SHOWN_CHARS else arguments[:_SHOWN_CHARS] + "…"
        yield visible(f"{change.time}  {change.call_id}  {change.agent}  {change.tool} {shown}")
        yield visible(f"    {change.before} -> {change.after}{_grounds(change.rule, change.reason)}")
    summary = replaying.summary
    yield f"{counted(summary.replayed, 'call')} replayed: {summary.changed} would change, {summary.unknown} unknown."
    if summary.skipped:
        yield f"{counted(summary.skipped, 'call')} skipped: refused before policy was asked, or no longer needed."
    for rule_id, counts in summary.shadow.items():
        yield (
            f"The shadow rule {rule_id} matches {counted(counts.matched, 'call')}; "
            f"live, it would change {counts.would_change}, with {counts.unknown} unknown."
        )
    if summary.limits_not_replayed:
        yield f"Tokens and cost are not in the log, and so not replayed: {', '.join(summary.limits_not_replayed)}."
    for limit_id, calls in summary.partial_windows.items():
        yield (
            f"The log begins at {summary.log_begins}, inside the window of {limit_id} for {counted(calls, 'call')}. "
            "Anything spent before then is not counted."
        )


def _grounds(rule: str | None, reason: str | None) -> str:
    return (f" ({rule})" if rule else "") + (f": {reason}" if reason else "")


def _as_json(changes: Iterator["Change"], replaying: "Replay") -> Iterator[str]:
    """One document, written as the log is read."""
    yield '{"changes": ['
    for index, change in enumerate(changes):
        yield f"{',' if index else ' '} {json_text(change)}"
    yield f'], "summary": {json_text(replaying.summary)}}}'


def _logged_case(snapshot: "Snapshot", config: Path | None, call_id: str) -> "Case":
    from callgate_gateway.analysis.policy.history import logged_case
    from callgate_gateway.analysis.policy.spending import refusing_limit

    with open_audit_log(config) as log:
        if (record := log.call(call_id)) is None:
            raise Failure(f'the audit log has no call "{call_id}"')
        case = logged_case(snapshot, log, record)
    if case is None:
        raise Failure(f"the call {call_id} was not made by an agent that can sign in now")
    then = f"{record.verdict or 'not asked'}{f' ({record.rule})' if record.rule else ''}"
    if limit_id := refusing_limit(record):
        then = f"{record.verdict}, but the limit {limit_id} refused it ({record.outcome})"
    say(f"At {record.time}, policy was: {then}. This is what the files on disk say.", style="dim", stderr=True)
    return case


def _json_object(what: str, text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(sys.stdin.buffer.read() if text == "-" else os.fsencode(text), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise Failure(f"{what} should be a JSON object: {error}") from None
