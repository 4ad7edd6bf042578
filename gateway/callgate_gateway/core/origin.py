"""Where a value in a call came from, as reviewers and approvers are told."""

from typing import Literal

import msgspec


class Excerpt(msgspec.Struct, frozen=True):
    """Text that a tool returned, as the log has it: masked and redacted. Anyone may have written it."""

    before: str
    value: str
    after: str


class Origin(msgspec.Struct, kw_only=True):
    value: str
    path: str | None = None  # Of the argument.
    untrusted: bool = False  # It was among the call's untrusted targets.
    source: Literal["goal", "step", "set", "none"] = "none"
    summary: str = "no recorded source"
    run_id: str | None = None
    step: int | None = None  # The implicit run has no beginning to count from.
    call_id: str | None = None
    tool: str | None = None
    untrusted_text: Excerpt | None = None
    note: str | None = None  # Why there is no text, or why the source is uncertain.
