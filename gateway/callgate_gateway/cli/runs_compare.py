"""callgate runs compare"""

import time
from json import detect_encoding
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from callgate_gateway.cli.audit_log import open_audit_log
from callgate_gateway.cli.options import Config, Json, Local
from callgate_gateway.cli.output import Failure, print_json, print_table
from callgate_gateway.cli.terminal import say, styled

if TYPE_CHECKING:
    from callgate_gateway.analysis.comparison.compare import Comparison
    from callgate_gateway.analysis.comparison.sides import Side

_SIDE = "A period such as 14d..7d or 2026-03-01.., version:HASH, eval:NAME, or an evaluation's JSON file."
_EACH_RUN = "Count each run as a task of its own: for when one goal covers different inputs."


def compare(
    first: Annotated[str | None, typer.Argument(help=_SIDE, show_default="14d..7d")] = None,
    second: Annotated[str | None, typer.Argument(help="The same.", show_default="7d..")] = None,
    config: Config = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's runs in the log.")] = None,
    each_run: Annotated[bool, typer.Option("--each-run", help=_EACH_RUN)] = False,
    local: Local = False,
    json: Json = False,
) -> None:
    """Show the figures of two periods, versions or evaluations, and whether each difference is more than noise."""
    from callgate_gateway.analysis.comparison import compare as comparing
    from callgate_gateway.analysis.comparison.sides import FORMS, LAST_WEEK, THIS_WEEK, read_selection, read_sides

    if first is not None and second is None:
        raise Failure("name two sides, such as 2d..1d 1d.., or none to compare the last two weeks")
    names, now = [LAST_WEEK if first is None else first, THIS_WEEK if second is None else second], time.time()
    files = [_read_file(name) if name.lower().endswith(".json") else None for name in names]
    try:
        logged, forms = [], f"an evaluation's .json file, {FORMS}"
        of_the_log = [name for name, file in zip(names, files, strict=True) if not file]
        if selections := [read_selection(name, now, forms) for name in of_the_log]:
            with open_audit_log(config, local=local) as log:
                logged = read_sides(log, selections, agent, by_goal=not each_run)
        found = comparing.compare(*(file or logged.pop(0) for file in files))
    except ValueError as error:
        raise Failure(str(error)) from None
    if json:
        print_json(found.to_json())
    else:
        _print(found)


def _read_file(name: str) -> "Side":
    import msgspec

    from callgate_gateway.analysis.comparison.sides import Side
    from callgate_gateway.analysis.evaluation.figures import Trial

    class Evaluation(msgspec.Struct):
        trials: list[Trial]

    try:
        content = Path(name).read_bytes()
        text = content.decode(detect_encoding(content))  # A shell may have saved it as UTF-16.
        return Side(name, msgspec.json.decode(text, type=Evaluation).trials)
    except OSError as error:
        raise Failure(f"{name} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Failure(f"{name} is not the JSON that `callgate eval` writes: {error}") from None


def _print(found: "Comparison") -> None:
    from callgate_gateway.analysis.comparison.compare import METHOD

    for name, counts in (("First", found.first), ("Second", found.second)):
        say(styled(f"{name}: {counts.label}", "bold"), f", {counts}")
    say(found.pairing)
    for title, rows in found.sections:
        say()
        cells = (
            (
                row.title,
                row.first and str(row.first),
                row.second and str(row.second),
                row.difference_text,
                styled(row.verdict_text, "bold yellow" if row.differs else "dim"),
            )
            for row in rows
        )
        say(title, style="bold")
        print_table(["FIGURE", "FIRST", "SECOND", "CHANGE", "THE SECOND IS"], cells)
    say()
    say(found.summary, style="bold")
    say(METHOD, style="dim")
