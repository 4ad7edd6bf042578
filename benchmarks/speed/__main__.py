"""Measures Callgate against its targets, and prints Markdown. To profile, see benchmarks.speed.profiling."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.speed import report
from benchmarks.speed.cases import CASES
from benchmarks.speed.command import at_least, run
from benchmarks.speed.findings import Finding, Options
from benchmarks.speed.stage import open_stage


async def measure(cases: list[str], options: Options, json_file: Path | None) -> None:
    findings: list[Finding] = []
    async with open_stage() as stage:
        machine = report.hardware()
        try:
            for name in cases:
                print(f"{name} ...", file=sys.stderr)
                findings += [finding async for finding in CASES[name](stage, options)]
        finally:  # A case that fails does not cost those before it.
            if findings:
                print(report.markdown(findings, options, machine))
                if json_file:
                    json_file.write_text(json.dumps(report.as_json(findings, options, machine), indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    add("--rounds", type=at_least(1), default=Options.rounds, metavar="N")
    add("--seconds", type=at_least(0.1), default=Options.seconds, metavar="S", help="for each load in each round")
    add("--connections", type=at_least(1), metavar="N", help="in place of 1 and 16")
    add("--memory-calls", type=at_least(50), default=Options.memory_calls, metavar="N", help="for the memory case")
    add("--by-function", action="store_true", help="for the calls case, list the count for each function")
    add("--json", type=Path, metavar="FILE", help="also write the figures here, with their rounds and samples")
    given = parser.parse_args()
    if unknown := [name for name in given.cases if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}: choose from {', '.join(CASES)}")
    connections = (given.connections,) if given.connections else Options.connections
    options = Options(given.rounds, given.seconds, connections, given.memory_calls, by_function=given.by_function)
    run(measure(given.cases or list(CASES), options, given.json))


if __name__ == "__main__":
    main()
