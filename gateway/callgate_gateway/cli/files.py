"""For commands that read a deployment's files. This loads server code, so import it inside the command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import uvloop

from callgate_gateway.cli.options import config_path
from callgate_gateway.cli.output import Failure
from callgate_gateway.cli.terminal import say
from callgate_gateway.config.deployment import Deployment, load_deployment
from callgate_gateway.core.plurals import counted
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.snapshot_manager import inspect
from callgate_gateway.telemetry.logs import configure_logging
from callgate_registry.files import Problem, has_errors


def read_snapshot(config: Path | None) -> Snapshot:
    """What the files would serve, faults and all. MCP upstreams are asked for their tools."""
    deployment = load_deployment(config_path(config))
    configure_logging(lambda: deployment.secrets.elsewhere)
    snapshot = uvloop.run(inspect(deployment))
    return replace(snapshot, problems=without_secrets(snapshot.problems, deployment))


def with_metaschema_problems(snapshot: Snapshot) -> list[Problem]:
    from callgate_registry.metaschema import metaschema_problems

    found = {problem for written in snapshot.deployment.schemas for problem in metaschema_problems(*written)}
    # Where the schema could be compiled, its faults have been reported already, with advice.
    reported = {(each.file, each.line) for each in snapshot.problems if each.message.startswith("bad schema")}
    more = [problem for problem in found if (problem.file, problem.line) not in reported]
    return sorted(snapshot.problems + without_secrets(more, snapshot.deployment))


def sound_snapshot(config: Path | None) -> Snapshot:
    snapshot = read_snapshot(config)
    print_problems(snapshot.problems, stderr=True)
    if has_errors(snapshot.problems):
        raise Failure(f"the deployment has {count_problems(snapshot.problems)}")
    return snapshot


def without_secrets(problems: Sequence[Problem], deployment: Deployment) -> list[Problem]:
    return [replace(problem, message=deployment.secrets.elsewhere.text(problem.message)) for problem in problems]


def print_problems(problems: Sequence[Problem], *, stderr: bool = False) -> None:
    for problem in problems:
        say(problem, style="yellow" if problem.warning else "red", stderr=stderr)


def count_problems(problems: Sequence[Problem]) -> str:
    warnings = sum(problem.warning for problem in problems)
    return f"{counted(len(problems) - warnings, 'error')} and {counted(warnings, 'warning')}"
