"""One use of each feature, with the checks that it took effect, and the ways in that have it."""

import json
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.features.deployment import PREVIEW_CHARS, TOO_MANY, catalogue
from benchmarks.features.scene import Trial, expect, expect_in
from benchmarks.features.service import total
from benchmarks.features.ways import WAYS, Console

_EXCESS = [{"sku": "A-1", "quantity": TOO_MANY}]


def read(trial: Trial) -> None:
    expect(trial.read("read").value, {"id": trial.run, "lines": trial.lines})


def write(trial: Trial) -> None:
    trial.write("write")


def refusal(trial: Trial) -> None:
    lines = [*trial.lines[:-1], trial.lines[-1] | {"quantity": "many"}]
    error = trial.call("write", {"id": trial.run, "lines": lines}, "invalid_arguments").value
    expect([each["path"] for each in error["violations"]], [f"/lines/{len(lines) - 1}/quantity"])


def repair(trial: Trial) -> None:
    trial.write("write", [line | {"quantity": str(line["quantity"])} for line in trial.lines])


def condition(trial: Trial) -> None:
    trial.write("conditional")
    trial.aside("conditional", _EXCESS, "denied")


def limit(trial: Trial) -> None:
    trial.write("limited")
    expect_in(str(trial.aside("limited", _EXCESS, "rate_limited").value), "quantity")


def supplied(trial: Trial) -> None:
    expect(trial.write("supplied")["currency"], "EUR")


def mask(trial: Trial) -> None:
    hidden = {"owner": {"email": "[masked]", "salary": "[masked]"}}
    expect(trial.read("masked").value["lines"], [line | hidden for line in trial.lines])


def provenance(trial: Trial) -> None:
    """An untrusted read, and a write that is refused for the addresses that it took from it."""
    lines = trial.read("untrusted").value["lines"]
    error = trial.call("write", {"id": trial.run, "lines": lines}, "denied").value
    expect(error["rule"], "steered")
    expect_in(error["message"], lines[0]["owner"]["email"])


def replay(trial: Trial) -> None:
    first = trial.aside("write", trial.lines, key=trial.run)
    expect(trial.write("write", key=trial.run), first.value)


def long_result(trial: Trial) -> None:
    """The preview, and the next page."""
    start = trial.read("long").value
    page = trial.call("gate_read_result", {"result_id": start["result_id"], "offset": start["next_offset"]}).value
    whole = json.dumps({"id": trial.run, "lines": trial.lines}, separators=(",", ":"), ensure_ascii=False)
    expect(start["preview"] + page["text"], whole[: 2 * PREVIEW_CHARS])


def verify(trial: Trial) -> None:
    """A write with `before`, `verify` and `undo`. The rollback that proves its undo is not timed."""
    trial.write("verified")
    trial.scene.http.roll_back(trial.run)
    expect(trial.stored(trial.run), 0)


def planned(trial: Trial) -> None:
    plan = [{"id": f"step{n}", "tools": ["write"]} for n in range(trial.scene.size.steps)]
    trial.scene.http.http.post("/v1/runs", json={"id": trial.run, "plan": plan}).raise_for_status()
    trial.write("write")
    trial.aside("supplied", _EXCESS, "denied")


def background(trial: Trial) -> None:
    """A quick write by a background tool, and the fetch of its kept answer."""
    call_id = trial.call("background", {"id": trial.run, "lines": trial.lines}).call_id
    expect(trial.call("gate_wait", {"id": call_id}).value["total"], total(trial.lines))


def approval(trial: Trial) -> None:
    """The held call, the decision and the call again. Where a way has no decisions, the HTTP API takes them."""
    error = trial.call("held", {"id": trial.run, "lines": trial.lines}, "approval_required").value
    with trial.timed():
        (trial.way if hasattr(trial.way, "approve") else trial.scene.http).approve(error["approval_id"])
    trial.write("held")


def listing(trial: Trial) -> None:
    with trial.timed():
        listed = trial.way.tools()
    names = sorted(catalogue(trial.scene.size))
    expect_in(listed, *(names[:10] if isinstance(trial.way, Console) else names))  # It shows a page at a time.


def tool_search(trial: Trial) -> None:
    number = trial.scene.seed % trial.scene.size.tools
    with trial.timed():
        found = trial.way.find_tools(trial.run, f"warehouse w{number}x")
    expect_in(found, f"depot_{number}")


def rollback(trial: Trial) -> None:
    orders = _take_steps(trial, "verified")
    expect(trial.stored(orders[0]), total(trial.lines[:1]))
    with trial.timed():
        trial.way.roll_back(trial.run)
    expect({trial.stored(order) for order in orders}, {0})


def log_search(trial: Trial) -> None:
    """For the arguments of a run's calls, in all that the benchmark has logged so far."""
    _take_steps(trial, "write")
    with trial.timed():
        found = trial.way.search(trial.run[1:])
    expect_in(found, trial.run)


def review(trial: Trial) -> None:
    _take_steps(trial, "write")
    trial.aside("conditional", _EXCESS, "denied")
    with trial.timed():
        shown = trial.way.review(trial.run)
    expect_in(shown, "conditional", "denied")


def _take_steps(trial: Trial, tool: str) -> list[str]:
    orders = [f"{trial.run}-{n}" for n in range(trial.scene.size.steps)]
    for order in orders:
        trial.aside(tool, trial.lines[:1], order=order)
    return orders


class Feature(NamedTuple):
    title: str
    use: Callable[[Trial], None]
    ways: frozenset[str]
    marked: bool = False


_ALL = frozenset(WAYS)
_CALLERS = _ALL - {"console"}
_OPERATORS = frozenset({"http", "command", "console"})

FEATURES = {
    "read": Feature("Read", read, _CALLERS),
    "write": Feature("Write", write, _CALLERS),
    "refusal": Feature("Schema refusal", refusal, _CALLERS),
    "repair": Feature("Repair", repair, _CALLERS),
    "condition": Feature("Condition", condition, _CALLERS),
    "limit": Feature("Limit", limit, _CALLERS),
    "set": Feature("`set`", supplied, _CALLERS),
    "mask": Feature("Mask", mask, _CALLERS),
    "provenance": Feature("Provenance", provenance, _CALLERS, marked=True),
    "replay": Feature("Replay", replay, _CALLERS - {"command"}),
    "long": Feature("Long result", long_result, _CALLERS - {"proxy"}),
    "verify": Feature("Verify, undo", verify, _CALLERS),
    "planned": Feature("Planned write", planned, _CALLERS),
    "background": Feature("Background", background, _CALLERS - {"proxy"}),
    "approval": Feature("Approval", approval, _ALL),
    "listing": Feature("Listing", listing, _ALL - {"proxy"}),
    "find": Feature("Tool search", tool_search, _ALL - {"proxy"}),
    "rollback": Feature("Rollback", rollback, _ALL - {"proxy"}),
    "search": Feature("Log search", log_search, _OPERATORS),
    "review": Feature("Run's review", review, _OPERATORS),
}
