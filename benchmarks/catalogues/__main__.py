"""Measures what a large catalogue costs to start, list and call, and prints Markdown."""

import argparse
from pathlib import Path

from benchmarks.catalogues.sources import DOCUMENTS, GENERATED, generated, unpacked
from benchmarks.catalogues.trial import Trial, run_trial
from benchmarks.speed.command import at_least, run
from benchmarks.speed.report import hardware
from benchmarks.speed.stage import open_stage

NAMES = (*DOCUMENTS, *GENERATED)


async def measure(names: list[str], documents: Path, count: int) -> None:
    trials: dict[str, Trial] = {}
    print("| Catalogue | Tools | Start, CPU s | Start, peak MiB | Peak MiB | Final MiB | Calls |\n" + "|---" * 7 + "|")
    async with open_stage() as stage:
        for name in names:
            (folder := stage.folder / name).mkdir()
            is_real = name in DOCUMENTS
            catalogue = unpacked(documents / DOCUMENTS[name], folder) if is_real else generated(name, count, folder)
            trial = trials[name] = await run_trial(stage, catalogue, folder / "gateway")
            outcomes = ", ".join(f"{number:,} {code}" for code, number in trial.outcomes.most_common())
            memory = f"{trial.start_mib:.0f} | {trial.peak_mib:.0f} | {trial.final_mib:.0f}"
            print(f"| {name} | {trial.tools:,} | {trial.start_cpu_seconds:.1f} | {memory} | {outcomes} |", flush=True)
    print("\n| Catalogue | First list | MiB | CPU s | Other agent's longest wait, ms |\n" + "|---" * 5 + "|")
    for name, trial in trials.items():
        for form, each in trial.lists.items():
            print(f"| {name} | {form} | {each.mib:.1f} | {each.cpu_seconds:.1f} | {each.longest_wait * 1000:.0f} |")
    print(f"\n{hardware()}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.catalogues", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--documents", type=Path, help=f"the folder of {', '.join(DOCUMENTS.values())}")
    parser.add_argument("--tools", type=at_least(1), default=5000, help="how many are generated")
    options = parser.parse_args()
    names = options.names or list(NAMES if options.documents else GENERATED)
    for name in names:
        if name not in NAMES:
            parser.error(f"no catalogue is named {name}: choose from {', '.join(NAMES)}")
        if name in DOCUMENTS and not options.documents:
            parser.error(f"{name} needs --documents")
    run(measure(names, options.documents, options.tools))


if __name__ == "__main__":
    main()
