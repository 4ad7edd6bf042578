"""The tools, and seeded tasks with their faults. Nothing here depends on the arm."""

from dataclasses import dataclass
from enum import Enum, auto
from random import Random
from typing import Any

FAULT_RATE = 0.03
REGIONS = ["east", "west", "north", "south"]
ITEMS_PER_TASK = 1000  # An item's number is its task's, then its step's. The rest belong to nothing.


@dataclass(frozen=True)
class Tool:
    name: str
    writes: bool
    modern: bool  # It names the argument that it rejects, and if it writes it honours Idempotency-Key.


TOOLS = [
    Tool("get_account", writes=False, modern=True),
    Tool("get_contact", writes=False, modern=False),
    Tool("post_entry", writes=True, modern=True),
    Tool("send_notice", writes=True, modern=False),
]
CHECK = Tool("was_written", writes=False, modern=True)
BY_NAME = {tool.name: tool for tool in (*TOOLS, CHECK)}


class Fault(Enum):
    ERROR_BEFORE = auto()  # 503, and nothing was done.
    ERROR_AFTER = auto()  # 503, after the write.
    THROTTLED = auto()
    DROPPED = auto()  # The connection ends, and nothing was done.
    ANSWER_LOST = auto()  # The connection ends, after the write.
    MISTYPED = auto()


@dataclass(frozen=True)
class Step:
    tool: Tool
    meant: dict[str, Any]
    typed: dict[str, Any]
    fault: Fault | None = None
    lasts: int = 0  # How many requests in a row meet the fault.


Task = list[Step]


def draw_tasks(seed: int, count: int, length: int) -> list[Task]:
    random = Random(f"{seed}/{length}")
    return [[_draw_step(random, task * ITEMS_PER_TASK + step) for step in range(length)] for task in range(count)]


def _draw_step(random: Random, item: int) -> Step:
    tool = random.choice(TOOLS)
    meant = {"item": item, "region": random.choice(REGIONS)}
    if random.random() >= FAULT_RATE:
        return Step(tool, meant, meant)
    faults = [Fault.ERROR_BEFORE, Fault.THROTTLED, Fault.DROPPED, Fault.MISTYPED]
    if tool.writes:
        faults[0] = random.choice([Fault.ERROR_BEFORE, Fault.ERROR_AFTER])
        faults.append(Fault.ANSWER_LOST)
    fault = random.choice(faults)
    if fault is Fault.MISTYPED:
        return Step(tool, meant, random.choice(mistypings(meant)), fault)
    return Step(tool, meant, meant, fault, lasts=draw_length(random))


def draw_length(random: Random) -> int:
    return random.choices([1, 2, 3], weights=[3, 2, 1])[0]


def mistypings(meant: dict[str, Any]) -> list[dict[str, Any]]:
    """Two that can be repaired, two that a schema can only point at, and one that it cannot see."""
    item, region = meant["item"], meant["region"]
    return [
        {"item": str(item), "region": region},
        {"item": item, "region": region.title()},
        {"item": item, "region": region[0] + region[2:]},
        {"item": item},
        {"item": item + ITEMS_PER_TASK // 2, "region": region},
    ]
