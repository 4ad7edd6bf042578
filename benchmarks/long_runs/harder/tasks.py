"""The tools, and seeded tasks with their faults. Nothing here depends on the arm.

Each step has a record of its own. One write overwrites its region, and the other adds a note to it.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from random import Random
from typing import Any

from benchmarks.long_runs.tasks import FAULT_RATE, ITEMS_PER_TASK, REGIONS, TOOLS, Tool, draw_length, mistypings

SET_REGION = Tool("set_region", writes=True, modern=True)
ADD_NOTE = Tool("add_note", writes=True, modern=False)
RESTORE_REGION = Tool("restore_region", writes=True, modern=True)
REMOVE_NOTE = Tool("remove_note", writes=True, modern=False)
GET_RECORD = Tool("get_record", writes=False, modern=True)
STEP_TOOLS = [*(tool for tool in TOOLS if not tool.writes), SET_REGION, ADD_NOTE]
UNDO = {SET_REGION: RESTORE_REGION, ADD_NOTE: REMOVE_NOTE}
BY_NAME = {tool.name: tool for tool in (*STEP_TOOLS, *UNDO.values(), GET_RECORD)}

UNTOUCHED = {"region": "central", "notes": 0}
OTHERS_REGION = "overseas"
FOR_GOOD = 10**6


class Kind(Enum):
    ERROR_BEFORE = auto()  # 503, and nothing was done.
    ERROR_AFTER = auto()  # 503, after the write.
    THROTTLED = auto()
    DROPPED = auto()  # The connection ends, and nothing was done.
    ANSWER_LOST = auto()  # The connection ends, after the write.
    MISTYPED = auto()
    IGNORED = auto()  # 200, and nothing was done.
    OUTAGE = auto()  # 503 for longer than the retries last, and nothing was done.
    BLACKOUT = auto()  # One write ends in 503, made or not. Then its record cannot be read for as long.
    OTHER_WRITER = auto()  # Someone else changes a region that this task has set.


@dataclass(frozen=True)
class Fault:
    kind: Kind | None = None
    lasts: int = 0  # How many requests in a row meet it.
    made: bool = False  # Whether a blackout's write is.
    item: int | None = None  # What the other writer changes.


@dataclass(frozen=True)
class Step:
    tool: Tool
    meant: dict[str, Any]
    typed: dict[str, Any]
    fault: Fault = Fault()
    undo_fault: Fault = Fault()


Task = list[Step]


def draw_tasks(seed: int, count: int, length: int) -> list[Task]:
    random = Random(f"{seed}/{length}/harder")
    return [_draw_task(random, number * ITEMS_PER_TASK, length) for number in range(count)]


def _draw_task(random: Random, first: int, length: int) -> Task:
    task, regions_set = [], []
    for item in range(first, first + length):
        tool, meant = random.choice(STEP_TOOLS), {"item": item, "region": random.choice(REGIONS)}
        step = Step(tool, meant, meant)
        if tool is SET_REGION:
            regions_set.append(item)
        if random.random() < FAULT_RATE:
            step = _faulted(random, step, regions_set)
        if tool.writes and random.random() < FAULT_RATE:
            step = replace(step, undo_fault=Fault(random.choice(_short_kinds(random, tool)), draw_length(random)))
        task.append(step)
    return task


def _faulted(random: Random, step: Step, regions_set: list[int]) -> Step:
    kinds = [*_short_kinds(random, step.tool), Kind.MISTYPED, Kind.OUTAGE]
    kinds += [Kind.BLACKOUT] * step.tool.writes + [Kind.OTHER_WRITER] * bool(regions_set)
    match kind := random.choice(kinds):
        case Kind.MISTYPED:
            return replace(step, typed=random.choice(mistypings(step.meant)), fault=Fault(kind))
        case Kind.OUTAGE:
            fault = Fault(kind, FOR_GOOD if random.random() < 1 / 4 else random.randint(5, 8))
        case Kind.BLACKOUT:
            fault = Fault(kind, random.randint(5, 8), made=random.random() < 1 / 2)
        case Kind.OTHER_WRITER:
            fault = Fault(kind, 1, item=random.choice(regions_set))
        case _:
            fault = Fault(kind, draw_length(random))
    return replace(step, fault=fault)


def _short_kinds(random: Random, tool: Tool) -> list[Kind]:
    if not tool.writes:
        return [Kind.ERROR_BEFORE, Kind.THROTTLED, Kind.DROPPED]
    error = random.choice([Kind.ERROR_BEFORE, Kind.ERROR_AFTER])
    return [error, Kind.THROTTLED, Kind.DROPPED, Kind.ANSWER_LOST, Kind.IGNORED]
