"""The shapes of what the clients take and give."""

from typing import Any, Literal, NotRequired, Required, TypedDict

Json = dict[str, Any]
Format = Literal["openai", "openai-strict", "anthropic", "gemini"]
Status = Literal["running", "needs_input", "completed", "failed", "cancelled"]


class Reply(TypedDict):
    success: bool
    result: NotRequired[Any]
    error: NotRequired[Json]


class Answer(Reply):
    call_id: str
    run_id: str | None
    status: NotRequired[int]
    headers: NotRequired[dict[str, str]]
    notes: NotRequired[list[str]]


class Budget(TypedDict, total=False):
    calls: int
    duration: float | str
    tokens: int
    cost: float


class Check(TypedDict):
    tool: str
    args: NotRequired[Json]
    expect: NotRequired[str]


class Step(TypedDict, total=False):
    id: Required[str]
    goal: str
    input: Any
    tools: list[str]
    needs: list[str]
    attempts: int
    output_schema: Json
    check: Check


class Rollback(TypedDict):
    run_id: str
    to: str | None
    dry_run: bool
    complete: bool
    remaining: int
    undone: list[Json]
    failed: list[Json]
    cannot_undo: list[Json]
