"""Running an evaluation with a progress bar, and giving its report."""

import asyncio
import os
import signal
import threading
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from callgate_gateway.analysis.evaluation.figures import SINGLES, TABLES
from callgate_gateway.analysis.evaluation.gateway import Gateway
from callgate_gateway.analysis.evaluation.model import Model, Outage
from callgate_gateway.analysis.evaluation.report import Report
from callgate_gateway.analysis.evaluation.running import Evaluation, Result
from callgate_gateway.cli.evaluate_inputs import report_problems
from callgate_gateway.cli.output import Failure, print_json, print_table
from callgate_gateway.cli.remote import Remote
from callgate_gateway.cli.starter import write_files
from callgate_gateway.cli.terminal import console, json_text, say, styled
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.plurals import counted


def carry_out(report: Report, remote: Remote, model: Model, folder: Path, json: bool) -> None:
    evaluation = report.evaluation
    data, page = (folder / f"{evaluation.name}.{suffix}" for suffix in ("json", "html"))
    if data.exists() or page.exists():
        raise Failure(f'{folder} already has a report named "{evaluation.name}"; choose another --name')
    try:
        asyncio.run(_run(evaluation, remote, model, folder))
    except Outage as outage:
        raise Failure(str(outage)) from None
    except (KeyboardInterrupt, asyncio.CancelledError):  # What has been paid for is still reported.
        evaluation.stopped = "it was interrupted"
    if json:
        print_json(report.to_json())
    elif report.figures.runs:
        _print_figures(report)
    if evaluation.results:
        write_files({data: json_text(report.to_json(), indent=2) + "\n", page: report.to_html()})
        say(f"Wrote {page} and {data}.", stderr=True)
    if report.failure:
        raise Failure(report.failure)


async def _run(evaluation: Evaluation, remote: Remote, model: Model, folder: Path) -> None:
    if (task := asyncio.current_task()) and threading.current_thread() is threading.main_thread():
        # A CI job that is out of time gets this signal.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with remote.async_client({}) as http, model.http:
        gateway = Gateway(http)
        report_problems(await evaluation.review(gateway))
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise Failure(f"{folder} cannot be written to; choose another --out")
        output, total = console(stderr=True), len(evaluation.tasks) * evaluation.repeats
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
        with Progress(*columns, TimeRemainingColumn(), console=output, disable=not output.is_terminal) as progress:
            bar, passed = progress.add_task("0 passed", total=total), 0

            def show(result: Result) -> None:
                nonlocal passed
                passed += result.trial.passed is True
                progress.update(bar, advance=1, description=f"{passed} passed")
                if not (result.trial.passed and output.is_terminal):  # A log has no bar, so it gets every run.
                    output.print(styled(f"[{len(evaluation.results)}/{total}] {_verdict(result)}"), soft_wrap=True)

            await evaluation.run(gateway, model, show)


def _verdict(result: Result) -> str:
    passed, failure = result.trial.passed, f"failed: {result.trial.cause}. {shorten(result.detail or '', 300)}".strip()
    verdict = f"not judged: {result.detail}" if passed is None else "passed" if passed else failure
    return f"{result.mark.task} #{result.mark.repeat} {verdict}"


def _print_figures(report: Report) -> None:
    figures = report.figures
    say(f"{report.evaluation.name}: {counted(figures.runs, 'run')} of {counted(figures.tasks, 'task')}", style="bold")
    if figures.unjudged:
        say(f"{counted(figures.unjudged, 'more run')} could not be judged, and no figure counts them.", style="yellow")
    singles = [(title, figure) for name, title in SINGLES.items() if (figure := getattr(figures, name))]
    say()
    print_table(("Figure", "Value", "95% interval"), [(row, f.value_text, f.interval_text) for row, f in singles])
    for name, title in TABLES.items():
        if rows := [(row, f.value_text, f.interval_text, f.size) for row, f in getattr(figures, name).items()]:
            say()
            print_table((title, "Value", "95% interval", "Out of"), rows)
