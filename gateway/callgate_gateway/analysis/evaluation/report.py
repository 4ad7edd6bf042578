"""An evaluation's report, as JSON and as a page that needs no other file."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined

from callgate_gateway.analysis.evaluation.figures import SINGLES, TABLES, Figures, figures
from callgate_gateway.analysis.evaluation.model import Json
from callgate_gateway.analysis.evaluation.running import Evaluation, Result
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.hidden import visible
from callgate_gateway.core.plurals import counted


@dataclass
class Report:
    evaluation: Evaluation
    suite: str
    settings: Json  # The model's name, and how it was asked.
    started: str
    min_completion: float | None

    @cached_property
    def figures(self) -> Figures:
        return figures([result.trial for result in self.evaluation.results])

    @cached_property
    def by_task(self) -> dict[str, list[Result]]:
        found = defaultdict(list)
        for result in sorted(self.evaluation.results, key=lambda result: result.mark.repeat):
            found[result.mark.task].append(result)
        return {task.id: found[task.id] for task in self.evaluation.tasks}

    @cached_property
    def failure(self) -> str | None:
        """Why a job that ran this should fail."""
        completion, least = self.figures.completion, self.min_completion
        if self.evaluation.stopped:
            return f"the evaluation stopped early: {self.evaluation.stopped}"
        if completion is None:
            return f"no run could be judged: {self.evaluation.results[-1].detail}"
        if least is None:
            return None
        if missing := len(self.evaluation.tasks) - self.figures.tasks:
            return f"{counted(missing, 'task')} had no run that could be judged, so --min-completion cannot be met"
        if (value := completion.estimate.value) < least:
            return f"completion is {100 * value:.4g}%, which is below {100 * least:.4g}%"
        return None

    def to_json(self) -> Json:
        evaluation = self.evaluation
        return {
            "name": evaluation.name,
            "suite": self.suite,
            "started": self.started,
            **self.settings,
            "seed": evaluation.seed,
            "repeats": evaluation.repeats,
            "min_completion": self.min_completion,
            "failure": self.failure,
            **self.figures.to_json(),
            "trials": [_result_json(result) for results in self.by_task.values() for result in results],
        }

    def to_html(self) -> str:
        environment = Environment(
            loader=PackageLoader(__package__),
            autoescape=True,
            finalize=lambda value: visible(value) if type(value) is str else value,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["json"] = lambda value: shorten(msgspec.json.encode(value).decode(), 300)
        template = environment.get_template("report.html")
        return template.render(report=self, figures=self.figures, singles=SINGLES, tables=TABLES, counted=counted)


def _result_json(result: Result) -> Json:
    place = {"run_id": result.mark.run_id, "repeat": result.mark.repeat}
    told = {"detail": result.detail, "answer": result.answer, "transcript": result.calls}
    trial: Json = msgspec.to_builtins(result.trial)
    return place | trial | told
