"""The scripted agent: an ordinary HTTP client that shows each call and its answer."""

from collections.abc import Iterable, Sequence
from typing import Any

import httpx
from rich.padding import Padding

from callgate_gateway.cli.answer_text import answer_rows
from callgate_gateway.cli.terminal import console, json_text, say, styled, table

_LABEL_WIDTH = len("invalid_arguments")


class OffScript(Exception):
    pass


def expect(holds: object, claim: str) -> None:
    if not holds:
        raise OffScript(f"expected that {claim}")


def narrate(text: str) -> None:
    console().print(Padding(styled(text), (0, 0, 0, 3), expand=False))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    console().print(Padding(table(headings, rows), (0, 0, 0, 5), expand=False))


class ScriptedAgent:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http
        self.outcomes: dict[str, str] = {}  # By call id.

    async def call(self, tool: str, arguments: dict[str, Any], gets: str = "success", *, brief: bool = False) -> Any:
        """Returns the answer, or raises OffScript if its outcome is not `gets`. `brief` shows only its first line."""
        say(styled("   → ", "cyan"), styled(tool, "bold cyan"), " ", styled(json_text(arguments), "cyan"))
        answer = (await self._http.post(f"/v1/tools/{tool}", json=arguments)).json()
        rows = list(answer_rows(answer))[: 1 if brief else None]
        for label, _ in rows:
            label.align("left", _LABEL_WIDTH)
        show_table(["", ""], rows)
        outcome = self.outcomes[answer["call_id"]] = "success" if answer["success"] else answer["error"]["code"]
        expect(outcome == gets, f"{tool} would end in {gets}, but it ended in {outcome}")
        return answer
