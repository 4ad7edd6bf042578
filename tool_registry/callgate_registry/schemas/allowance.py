"""How large a value is, and how much work its check may still do."""

import threading
from itertools import chain
from typing import Any, NamedTuple

MOST_FAULTS = 10_000

_FEW_MEMBERS = 128
_SMALLEST_USUAL, _LARGEST_USUAL = 1e-9, 2**63
_FAULTS_OF_A_SMALL_VALUE, _BYTES_FOR_A_FAULT = 1_000, 32
_PATTERN_SECONDS, _PATTERN_SECONDS_FOR_A_BYTE, _MOST_PATTERN_SECONDS = 0.005, 0.2e-6, 0.1


def is_light(value: Any) -> bool:
    """Whether the validator's own keywords are sure to be quick: few members, and no number of an unusual size."""
    members = [value]
    for each in members:
        kind = type(each)
        if kind is dict or kind is list:
            if len(members) + len(each) > _FEW_MEMBERS:
                return False
            members += each.values() if kind is dict else each
        elif (kind is int or kind is float) and each and not _SMALLEST_USUAL < abs(each) < _LARGEST_USUAL:
            return False
    return True


class Size(NamedTuple):
    members: int
    bytes: int  # No more than it takes as JSON.
    unusual_numbers: bool = False


def size_of(value: Any) -> Size:
    containers: list[Any] = [[value]]
    members, characters, unusual = 0, 0, False
    for container in containers:
        members += len(container)
        for each in chain(container, container.values()) if type(container) is dict else container:
            kind = type(each)
            if kind is str:
                characters += len(each)
            elif kind is dict or kind is list:
                containers.append(each)
            elif (kind is int or kind is float) and each and not _SMALLEST_USUAL < abs(each) < _LARGEST_USUAL:
                unusual = True
    return Size(members, 2 * members + characters, unusual)


class Allowance(threading.local):
    """That of the check which this thread is running.

    The validator passes nothing to a custom keyword but the value, and takes any exception for "invalid", which `not`
    would turn into a pass. So a keyword that cannot finish says so here, and the check reads `exceeded` at its end.
    """

    def __init__(self) -> None:
        self.renew(Size(0, 0))

    def renew(self, size: Size) -> None:
        self.size = size
        self.items_visited = 0
        self.fault_limit = min(max(_FAULTS_OF_A_SMALL_VALUE, round(size.bytes // _BYTES_FOR_A_FAULT, -3)), MOST_FAULTS)
        self.faults_left: float = self.fault_limit
        self.pattern_limit = min(_PATTERN_SECONDS + size.bytes * _PATTERN_SECONDS_FOR_A_BYTE, _MOST_PATTERN_SECONDS)
        self.pattern_seconds_left = self.pattern_limit
        self.matches: dict[tuple[str, str], bool] = {}
        self.exceeded = ""


allowance = Allowance()
