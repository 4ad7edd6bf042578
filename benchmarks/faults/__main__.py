"""python -m benchmarks.faults [--calls N] [--seed S] [--rolling]"""

import argparse
import sys

import pytest
import uvloop

from benchmarks.faults import report
from benchmarks.faults.chaos import CALLS_PER_ROUND
from benchmarks.faults.deployment import limits_for
from benchmarks.faults.rolling import run_rolling_restart
from benchmarks.faults.trial import run_faults
from callgate_gateway.config.settings import Settings

_DEFAULT_LINGER = int(Settings.model_validate({"store": "redis://unused"}).linger_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs three replicas under faults, and fails on any violation.")
    parser.add_argument("--seed", type=int, default=1)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--calls", type=int, default=20_000, help="the least number of calls")
    form.add_argument("--rolling", action="store_true", help="restart each replica under load, with no faults")
    options = parser.parse_args()
    if options.calls < CALLS_PER_ROUND:
        parser.error(f"--calls must be at least {CALLS_PER_ROUND}, to leave room for each kind of fault")
    try:
        if options.rolling:
            evidence = uvloop.run(run_rolling_restart(options.seed, _DEFAULT_LINGER))
            result = report.of_rolling_restart(evidence, _DEFAULT_LINGER)
        else:
            result = report.of_faults(uvloop.run(run_faults(options.seed, options.calls)), limits_for(options.calls))
    except pytest.skip.Exception as missing:  # How the servers, which the tests share, say what is not installed.
        sys.exit(f"Not run: {missing}")
    print(result)
    sys.exit(bool(result.failures))


if __name__ == "__main__":
    main()
