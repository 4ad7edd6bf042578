"""What an argument's past values say about its future ones, as a CEL condition.

Only two patterns count as evidence: a few values that each keep coming back, and the size of a number given to a
tool that changes something. A value repeated within one run counts once, so that a loop proves nothing.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from math import floor, log10
from typing import Any

from callgate_gateway.analysis.policy.hidden import hidden_at
from callgate_gateway.analysis.policy.writing import cel_argument, cel_literal
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

MIN_SIGHTINGS = 10
MIN_SIGHTINGS_OF_EACH = 3
MAX_CHOICES = 8
_MAX_CHOICE_CHARS = 80
_MAX_BOUND = 10**15
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d-\d\d|\d\d?:\d\d")
_IDENTIFIER_NAME = re.compile(r"(?i:(?:^|[_-])(?:id|number))$|[a-z](?:Id|ID|Number)$")


@dataclass(slots=True)
class Evidence:
    """Of one argument, in one agent's calls of one tool. It takes the same room however many calls there are."""

    name: str
    kinds: set[type] = field(default_factory=set)
    omitted: bool = False
    null: bool = False
    unusable: bool = False  # Some value was hidden, or was not of a kind that can be listed.
    sightings: int = 0
    choices: Counter[str | bool] = field(default_factory=Counter)
    lowest: float = 0
    highest: float = 0
    last_run: dict[str | bool | None, str] = field(default_factory=dict)  # For each choice, and for any value.

    def add(self, arguments: dict[str, Any], run_id: str) -> None:
        value = arguments.get(self.name)
        if self.unusable or hidden_at(arguments, [self.name]):
            self.unusable = True
        elif value is None:
            self.omitted |= self.name not in arguments
            self.null |= self.name in arguments
        else:
            self.sightings += self._is_news(None, run_id)
            self.kinds.add(float if type(value) is int else type(value))
            if type(value) in (int, float):
                self.lowest, self.highest = min(self.lowest, value), max(self.highest, value)
            else:
                self._add_choices(value if isinstance(value, list) else [value], run_id)

    def condition(self, tool: Tool) -> str | None:
        if self.unusable or len(self.kinds) != 1 or self.sightings < MIN_SIGHTINGS:
            return None
        value, is_given = cel_argument(self.name)
        test = self._range(value, tool) if float in self.kinds else self._choice(value, tool)
        if test is None:
            return None
        ways = [f"!{is_given}"] * self.omitted + [f"{value} == null"] * self.null + [test]
        test = f"({' || '.join(ways)})" if len(ways) > 1 else test
        always_there = self.name in tool.schema.required or "default" in tool.schema.properties[self.name]
        return test if always_there or self.omitted else f"{is_given} && {test}"

    def _add_choices(self, values: list[Any], run_id: str) -> None:
        for value in values:
            plain = isinstance(value, str) and len(value) <= _MAX_CHOICE_CHARS and not _DATE_OR_TIME.match(value)
            if not (plain or isinstance(value, bool)) or len(self.choices) > MAX_CHOICES:
                self.unusable = True
                return
            self.choices[value] += self._is_news(value, run_id)

    def _is_news(self, choice: str | bool | None, run_id: str) -> bool:
        before, self.last_run[choice] = self.last_run.get(choice), run_id
        return run_id == IMPLICIT_RUN or before != run_id

    def _range(self, value: str, tool: Tool) -> str | None:
        is_amount = tool.effect is not Effect.READ and not _IDENTIFIER_NAME.search(self.name)
        if not is_amount or self.lowest < 0 or not 0 < self.highest <= _MAX_BOUND:
            return None
        return f"{value} >= 0 && {value} <= {_rounded_up(self.highest)}"

    def _choice(self, value: str, tool: Tool) -> str | None:
        if not 0 < len(self.choices) <= MAX_CHOICES or min(self.choices.values()) < MIN_SIGHTINGS_OF_EACH:
            return None
        possible = tool.schema.properties[self.name].get("enum", (True, False) if bool in self.kinds else ())
        if len(possible) == len(self.choices):
            return None  # The schema says as much.
        listed = f"[{', '.join(sorted(map(cel_literal, self.choices)))}]"
        return f"{value}.all(each, each in {listed})" if list in self.kinds else f"{value} in {listed}"


def _rounded_up(number: float) -> int:
    """To the next of 1, 2, 5, 10, 20, 50 and so on."""
    scale: int = 10 ** max(0, floor(log10(number)))
    return next(step * scale for step in (1, 2, 5, 10) if step * scale >= number)
