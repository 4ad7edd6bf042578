"""callgate runs replay"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from callgate_gateway.cli.audit_log import as_failure, audit_place, open_audit_log, run_owner
from callgate_gateway.cli.options import Config, Json, Local, config_path
from callgate_gateway.cli.output import Failure, print_json
from callgate_gateway.cli.terminal import json_text, say, styled

if TYPE_CHECKING:
    from callgate_gateway.analysis.replay.run import Finding, Replayed

_UNKNOWN_SHOWN = 10


def replay(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    config: Config = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Whose run, if several use that id.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Fail if a step would differ, or might.")] = False,
    local: Local = False,
    json: Json = False,
) -> None:
    """Put a recorded run through the files on disk, and show the first step that would differ. No tool is called."""
    found = _replayed(run, config, agent, local=local)
    if json:
        print_json(asdict(found))
    else:
        _print(found)
    if check and (found.first_difference or found.unknown):
        raise typer.Exit(1)


def _replayed(run: str, config: Config, agent: str | None, *, local: bool) -> "Replayed":
    import uvloop

    from callgate_gateway.analysis.replay.pinned import pinned_tools
    from callgate_gateway.analysis.replay.recording import read_recording
    from callgate_gateway.analysis.replay.run import replay_run
    from callgate_gateway.cli.files import count_problems, print_problems, without_secrets
    from callgate_gateway.config.deployment import InvalidDeployment, load_deployment
    from callgate_gateway.core.call import IMPLICIT_RUN
    from callgate_gateway.core.errors import shorten

    if run == IMPLICIT_RUN:
        raise Failure("the implicit run is many tasks; `callgate policy replay` tries its calls one by one")
    with open_audit_log(config, local=local) as log:
        owner = run_owner(log, run, agent)
        recording = read_recording(log, owner, run) if owner and owner in log.owners(run) else None
    if not (owner and recording):
        raise Failure(f'the log has no calls of a run "{shorten(run)}"; `callgate runs list` shows the latest')
    deployment = load_deployment(config_path(config))
    try:
        with as_failure():
            pinned = uvloop.run(pinned_tools(deployment, audit_place(config, local=local)[0]))
            return uvloop.run(replay_run(deployment, pinned, owner, run, recording))
    except InvalidDeployment as invalid:
        print_problems(without_secrets(invalid.problems, deployment), stderr=True)
        raise Failure(f"the deployment has {count_problems(invalid.problems)}") from None


def _print(found: "Replayed") -> None:
    from callgate_gateway.core.plurals import counted

    versions = f"recorded under {', '.join(found.recorded_versions)}, replayed under {found.version}"
    say(styled(f"Run {found.run_id}", "bold"), f" of {found.agent}: {counted(found.steps, 'call')}, {versions}")
    for each in found.unknown[:_UNKNOWN_SHOWN]:
        _print_finding(each, found.run_id, "is unknown", "yellow")
    if len(found.unknown) > _UNKNOWN_SHOWN:
        say(f"{len(found.unknown) - _UNKNOWN_SHOWN:,} more are unknown; --json lists them.")
    if found.first_difference:
        _print_finding(found.first_difference, found.run_id, "would differ", "red")
        before = f"{counted(found.same, 'call')} before it would go the same way. " * bool(found.same)
        say(f"{before}What the agent would do next is unknown.")
    elif found.unknown:
        say(f"No difference was found: {found.same:,} would go the same way, and {len(found.unknown):,} unknown.")
    else:
        say("Every step would go the same way.", style="green")
    for note in found.notes:
        say(note, style="dim")


def _print_finding(finding: "Finding", run_id: str, verdict: str, style: str) -> None:
    from callgate_gateway.core.errors import shorten

    place = f"Step {finding.step}" if finding.step else "The plan"
    place += f" of the run {finding.run_id}" if finding.run_id != run_id else ""
    call = f" {finding.tool} {shorten(json_text(finding.arguments), 100)}" if finding.tool else ""
    say(styled(f"{place} {verdict}:", style), call)
    for reason in finding.reasons:
        say("  ", shorten(reason, 600))
