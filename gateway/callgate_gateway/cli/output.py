"""How commands print data and fail. Text for people goes through `terminal`."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from callgate_gateway.cli.terminal import console, json_text, say, table


class Failure(Exception):
    """Ends a command with this one line on standard error, and status 1."""


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A row of a listing is one line, which only the terminal wraps. Values beside labels wrap in their column."""
    output = console(unlimited=any(headings))
    with output.capture() as captured:
        output.print(table(headings, rows))
    print_lines(line.rstrip(" ") for line in captured.get().splitlines())


def print_json(value: Any) -> None:
    print_lines([json_text(value, indent=2)])


def print_answer(json: bool, value: Any, *lines: object, style: str = "") -> None:
    """The value for a program, or the lines for a person."""
    if json:
        print_json(value)
        return
    for line in lines:
        say(line, style=style)


def print_lines(lines: Iterable[str]) -> None:
    """As they come, and as they are: the caller has made them safe for a terminal."""
    try:
        for line in lines:
            sys.stdout.buffer.write(line.encode() + b"\n")  # JSON is UTF-8 whatever the locale.
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader has all it wants. Python flushes once more at exit, so give that somewhere to go.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
