"""callgate check"""

from dataclasses import asdict

import typer

from callgate_gateway.cli.options import Config, Json
from callgate_gateway.cli.output import counted, print_json
from callgate_gateway.cli.terminal import say


def check(config: Config = None, json: Json = False) -> None:
    """Report every fault in the deployment's files. Only errors make it fail."""
    from callgate_gateway.cli.files import count_problems, print_problems, read_snapshot, with_metaschema_problems
    from callgate_registry.files import has_errors

    snapshot = read_snapshot(config)
    problems = with_metaschema_problems(snapshot)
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
