"""callgate eval"""

from pathlib import Path
from typing import Annotated

import typer

from callgate_gateway.cli.options import Config, Json


def evaluate(
    suite: Annotated[Path, typer.Argument(metavar="SUITE", help="YAML or JSON: {tasks: [{id, goal, expect}]}.")],
    model_url: Annotated[
        str,
        typer.Option(
            metavar="URL", help="An OpenAI-compatible API, usually ending in /v1. Its key is in CALLGATE_MODEL_KEY."
        ),
    ],
    model: Annotated[str, typer.Option(metavar="NAME", help="The model to ask for.")],
    repeats: Annotated[int, typer.Option(metavar="K", min=1, help="How often to run each task.")] = 1,
    allow_writes: Annotated[bool, typer.Option("--allow-writes", help="Make real writes without asking.")] = False,
    min_completion: Annotated[
        str | None, typer.Option(metavar="SHARE", help="Exit with status 1 below this, such as 0.8 or 80%.")
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Names the reports and the runs.", show_default="the time"),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For NAME.json and NAME.html.")] = Path("evaluations"),
    parallel: Annotated[int, typer.Option(metavar="N", min=1, max=64, help="How many runs go at once.")] = 1,
    max_turns: Annotated[int, typer.Option(metavar="N", min=1, help="A run that needs more replies fails.")] = 30,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", min=1, help="The most for one reply.")] = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", min=0, max=2, help="Sent to the model.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="For the first repeat; each later one adds 1.")] = None,
    model_timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long one reply may take.")] = "10m",
    config: Config = None,
    json: Json = False,
) -> None:
    """Run a suite of tasks with a model, through the gateway, and report how well it did. The calls are real."""
    from callgate_gateway.analysis.evaluation.report import Report
    from callgate_gateway.analysis.evaluation.running import Evaluation
    from callgate_gateway.cli import evaluate_inputs as inputs
    from callgate_gateway.cli import evaluate_run as run
    from callgate_gateway.cli.remote import Remote

    settings = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    least, name = inputs.read_share(min_completion), inputs.read_name(name)
    tasks = inputs.read_tasks(suite)
    asked, remote = inputs.model_at(model_url, settings, model_timeout), Remote(config)
    tools = inputs.read_tools(remote, tasks)
    if not allow_writes:
        inputs.confirm_writes(tools)
    evaluation = Evaluation(name, tasks, tools, repeats, parallel, max_turns, seed)
    run.carry_out(Report(evaluation, str(suite), settings, inputs.now(), least), remote, asked, out, json)
