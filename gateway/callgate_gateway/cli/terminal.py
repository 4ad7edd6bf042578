"""Writing to a terminal. What agents and tools wrote passes through here, so that it stays text."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from callgate_gateway.core.hidden import has_right_to_left, visible

_UNLIMITED_WIDTH = 100_000


def styled(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    text = visible(str(value))
    if has_right_to_left(text) and sys.stdout.isatty():  # What reads a pipe wants the value alone.
        text = f"\N{FIRST STRONG ISOLATE}{text}\N{POP DIRECTIONAL ISOLATE}"
    return Text(text, style)


def outcome_text(outcome: str) -> Text:
    return styled(outcome, "green" if outcome == "success" else "red")


def json_text(value: Any, *, indent: int = 0) -> str:
    """An indent of 0 gives one line, and -1 one line with no spaces."""
    encoded = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    return "\n".join(map(visible, encoded.split("\n")))


def console(*, stderr: bool = False, unlimited: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if unlimited or not made.is_terminal:
        made.width = _UNLIMITED_WIDTH  # What reads a pipe wants whole lines.
    return made


def say(*parts: object, style: str = "", stderr: bool = False) -> None:
    """One line. Only the terminal wraps it, so it can be copied whole."""
    console(stderr=stderr).print(Text.assemble(*map(styled, parts), style=style), soft_wrap=True)


def say_lines(text: str, style: str = "") -> None:
    for line in text.splitlines():
        say(line.expandtabs(4), style=style)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """With blank headings it has no header, which suits labels beside their values."""
    made = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headings))
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*(styled("-" if cell is None else cell) for cell in row))
    return made
