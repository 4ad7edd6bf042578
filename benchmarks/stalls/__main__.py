"""Measures how long one agent's heavy input makes another agent wait, and prints Markdown."""

import argparse

from benchmarks.speed.command import run
from benchmarks.speed.report import hardware
from benchmarks.stalls import report
from benchmarks.stalls.trials import PROTOCOLS, READS_A_SECOND, TITLES, open_gateways


async def measure(names: list[str]) -> None:
    async with open_gateways([1, 0.1]) as (whole, tenth):
        machine = hardware()
        print(report.HEADING)
        for name in names:
            for protocol in PROTOCOLS:
                trials = await whole.trial(name, protocol), await tenth.trial(name, protocol)
                print(report.row(TITLES[name], protocol, *trials), flush=True)
        print(f"\nThe other agent makes {READS_A_SECOND} reads a second. {machine}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.stalls", description=__doc__)
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=f"any of {', '.join(TITLES)}; by default all")
    names = parser.parse_args().inputs
    if unknown := [name for name in names if name not in TITLES]:
        parser.error(f"no input is named {unknown[0]}: choose from {', '.join(TITLES)}")
    run(measure(names or list(TITLES)))


if __name__ == "__main__":
    main()
