"""The scripted agent: an ordinary HTTP client that, unless quiet, shows each call and its answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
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


@dataclass
class ScriptedAgent:
    http: httpx.AsyncClient
    run: str
    quiet: bool = False
    outcomes: dict[str, str] = field(default_factory=dict)  # By call id.

    async def open_run(self, goal: str, **more: Any) -> None:
        opened = await self.http.post("/v1/runs", json={"id": self.run, "goal": goal, **more})
        expect(opened.is_success, "a run could be opened")

    async def end_run(self, status: str) -> None:
        ended = await self.http.patch(f"/v1/runs/{self.run}", json={"status": status})
        expect(ended.is_success, f"the run could be reported as {status}")

    async def send(self, tool: str, arguments: dict[str, Any]) -> httpx.Response:
        return await self.http.post(f"/v1/tools/{tool}", json=arguments, headers={"X-Run-Id": self.run})

    async def call(
        self,
        tool: str,
        arguments: dict[str, Any],
        gets: str = "success",
        *,
        brief: bool = False,
        only: Sequence[str] = (),
    ) -> Any:
        """Returns the answer, or raises OffScript if its outcome is not `gets`.

        `brief` shows only its first line, and `only` those fields of its result.
        """
        if not self.quiet:
            say(styled("   → ", "cyan"), styled(tool, "bold cyan"), " ", styled(json_text(arguments), "cyan"))
        answer = (await self.send(tool, arguments)).json()
        if not self.quiet:
            part = {"result": {name: answer["result"][name] for name in only}} if only and answer["success"] else {}
            rows = list(answer_rows(answer | part))[: 1 if brief else None]
            for label, _ in rows:
                label.align("left", _LABEL_WIDTH)
            show_table(["", ""], rows)
        outcome = self.outcomes[answer["call_id"]] = "success" if answer["success"] else answer["error"]["code"]
        expect(outcome == gets, f"{tool} would end in {gets}, but it ended in {outcome}")
        return answer
