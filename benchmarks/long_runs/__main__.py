"""python -m benchmarks.long_runs [--seed N] [--tasks N] [--plot FILE]"""

import argparse
from pathlib import Path

import uvloop

from benchmarks.long_runs import report
from benchmarks.long_runs.arms import ARMS
from benchmarks.long_runs.tasks import FAULT_RATE, draw_tasks
from benchmarks.long_runs.trial import run_trial

LENGTHS = (10, 30, 100)


async def simulate(seed: int, count: int) -> report.Results:
    results = {}
    for length in LENGTHS:
        tasks = draw_tasks(seed, count, length)
        results[length] = {name: await run_trial(arm, tasks) for name, arm in ARMS.items()}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulates long tasks against faulty tools, and prints a table.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tasks", type=int, default=500, help="tasks of each length")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    if options.tasks < 1:
        parser.error("--tasks must be at least 1")
    results = uvloop.run(simulate(options.seed, options.tasks))
    print(report.table(results))
    if options.plot:
        caption = (
            f"A simulation: a scripted agent, {FAULT_RATE:.0%} of steps faulted, {options.tasks} tasks for each bar. "
            "Whiskers are 95% intervals."
        )
        options.plot.write_text(report.plot(results, caption))


if __name__ == "__main__":
    main()
