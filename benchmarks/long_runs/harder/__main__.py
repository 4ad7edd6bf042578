"""python -m benchmarks.long_runs.harder [--seed N] [--tasks N] [--arm NAME]"""

import argparse
from statistics import fmean

import uvloop

from benchmarks.long_runs.harder.judge import End, Outcome
from benchmarks.long_runs.harder.tasks import draw_tasks
from benchmarks.long_runs.harder.trial import ARMS, run_trial
from benchmarks.long_runs.intervals import percent

STEPS = 100


def row(arm: str, outcomes: list[Outcome]) -> str:
    shares = [f"{percent([each.end is end for each in outcomes]):.1f}" for end in End]
    sound = percent([each.end in (End.FINISHED, End.ROLLED_BACK) for each in outcomes])
    duplicates, requests = sum(each.duplicates for each in outcomes), fmean(each.requests for each in outcomes)
    return f"| {arm} | {' | '.join(shares)} | {sound:.1f} | {duplicates} | {requests:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulates long tasks on the harder mix, and prints a table.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tasks", type=int, default=300)
    parser.add_argument("--arm", action="append", choices=ARMS, help="only this arm; may be repeated")
    options = parser.parse_args()
    if options.tasks < 1:
        parser.error("--tasks must be at least 1")
    tasks = draw_tasks(options.seed, options.tasks, STEPS)
    shares = "".join(f" {name}, % |" for name in (*End, "Finished or rolled back"))
    print(f"| Arm |{shares} Duplicate writes | Requests a task |\n|---|{'--:|' * (len(End) + 3)}")
    for arm in options.arm or ARMS:
        print(row(arm, uvloop.run(run_trial(ARMS[arm], tasks))), flush=True)


if __name__ == "__main__":
    main()
