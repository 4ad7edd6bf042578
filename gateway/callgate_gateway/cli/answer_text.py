"""The gateway's answers, as a person at a terminal sees them."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.text import Text

from callgate_gateway.cli.terminal import json_text, outcome_text, styled


def answer_rows(answer: Mapping[str, Any]) -> Iterator[tuple[Text, object]]:
    """The gateway's answer to a call, as labels and values."""
    if answer["success"]:
        yield outcome_text("success"), json_text(answer["result"])
    else:
        yield outcome_text(answer["error"]["code"]), answer["error"]["message"]
        yield from ((styled(label, "dim"), value) for label, value in _particulars(answer["error"]))
    if "status" in answer:
        yield styled("status", "dim"), answer["status"]
    yield from ((styled("header", "dim"), f"{name}: {value}") for name, value in answer.get("headers", {}).items())
    yield from ((styled("note", "yellow"), note) for note in answer.get("notes", ()))


def _particulars(error: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for violation in error.get("violations", ()):
        yield violation["path"] or "/", violation["message"]
    detail = "earlier call" if error["code"] == "duplicate_call" else "tool said"
    example = "shape" if error.get("example_is_shape") else "example"
    for key, label in (("detail", detail), ("suggested_arguments", "suggestion"), ("example", example)):
        if key in error:
            yield label, error[key] if isinstance(error[key], str) else json_text(error[key])
    if "rule" in error:
        yield "rule", error["rule"]
    yield "executed", error["executed"]
    yield "next step", error["next_step"]
    for offer in error["alternatives"]:
        yield "alternative", f"{offer['tool']}: {offer['reason']}"
