"""A call's place in a W3C trace."""

import re
from typing import NamedTuple

TRACEPARENT = "traceparent"

# A later version may add fields. Ids of all zeros, and the version ff, are invalid.
_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_KNOWN_FLAGS = 0b11  # Sampled, and random.


class Trace(NamedTuple):
    trace_id: str
    span_id: str
    flags: int

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-{self.flags:02x}"


def read_trace(traceparent: object) -> Trace | None:
    """Only the ids and flags are kept, so nothing else that a caller wrote can travel on."""
    found = _TRACEPARENT.fullmatch(traceparent) if isinstance(traceparent, str) else None
    if found is None or (found[1] == "00" and found[5] is not None):
        return None
    return Trace(found[2], found[3], int(found[4], 16) & _KNOWN_FLAGS)
