"""What telemetry adds to one call, beside the cost of encoding that call's audit record.

    python -m benchmarks.telemetry

Spans are not exported, as by default.
"""

import time
import timeit
from collections.abc import Callable

import msgspec

from callgate_gateway.audit.records import CallRecord
from callgate_gateway.core.trace import read_trace
from callgate_gateway.telemetry.metrics import Metrics

TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"
RECORD = CallRecord(
    kind="call",
    call_id="0" * 26,
    time="2027-01-01T00:00:00.000Z",
    agent="analyst",
    run_id="run",
    tool="query_sales",
    arguments={"date": "2024-09-01", "region": "east"},
    outcome="success",
    executed="yes",
    door="http",
    version="0" * 12,
    effect="read",
    attempts=1,
    duration_ms=12.5,
)


def microseconds(work: Callable[[], object], times: int = 20_000) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=times, repeat=7)) / times * 1e6


def main() -> None:
    metrics = Metrics()
    unit = microseconds(lambda: msgspec.json.encode(RECORD))
    print(f"{'encode the audit record':<28}{unit:5.2f} µs")
    for name, work in {
        "count a call": lambda: metrics.count_call(RECORD),
        "pass a caller's trace on": lambda: (trace := read_trace(TRACEPARENT)) and trace.traceparent,
    }.items():
        cost = microseconds(work)
        print(f"{name:<28}{cost:5.2f} µs  {cost / unit:.1f} times that")


if __name__ == "__main__":
    main()
