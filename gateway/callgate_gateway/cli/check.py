"""callgate check and callgate schema"""

from dataclasses import asdict
from typing import Annotated, Literal

import typer

from callgate_gateway.cli.options import Config, Json, UnreadConfig
from callgate_gateway.cli.output import print_json
from callgate_gateway.cli.terminal import say
from callgate_gateway.core.plurals import counted


def check(config: Config = None, json: Json = False) -> None:
    """Report every fault in the deployment's files, and what of a server is left out. Only errors make it fail."""
    from callgate_gateway.analysis.left_out import left_out
    from callgate_gateway.cli.files import count_problems, print_problems, read_snapshot, with_metaschema_problems
    from callgate_registry.files import has_errors

    snapshot = read_snapshot(config)
    problems = sorted([*with_metaschema_problems(snapshot), *left_out(snapshot)])
    sound = not has_errors(problems)
    tools, rules = len(snapshot.tools), len(snapshot.deployment.policy.rules)
    if json:
        print_json({"ok": sound, "tools": tools, "rules": rules, "problems": list(map(asdict, problems))})
    else:
        print_problems(problems)
        found = count_problems(problems) if problems else "no problems"
        say(f"{counted(tools, 'tool')}, {counted(rules, 'rule')}: {found}.", style="green" if sound else "bold red")
    if not sound:
        raise typer.Exit(1)


def schema(
    kind: Annotated[Literal["settings", "tools", "policy"], typer.Argument(help="The type of file.")],
    config: UnreadConfig = None,
    json: Annotated[bool, typer.Option("--json", help="A schema is always JSON.")] = True,
) -> None:
    """Print the JSON Schema of a type of file, for an editor's completion."""
    from callgate_gateway.config.file_schemas import file_schema

    print_json(file_schema(kind))
