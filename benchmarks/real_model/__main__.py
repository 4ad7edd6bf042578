"""python -m benchmarks.real_model {faults,errors,choice} --model-url URL --model NAME"""

import argparse
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.real_model import choice, errors, faults
from benchmarks.real_model.bfcl import read_cases
from benchmarks.real_model.model import Model


async def measure(options: argparse.Namespace) -> str:
    options.cache.mkdir(parents=True, exist_ok=True)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http:
        model = Model(http, options.model_url.rstrip("/"), options.model, options.cache)
        if options.experiment == "faults":
            return await faults.measure(model, faults.draw_tasks(options.seed, options.tasks))
        if options.experiment == "choice":
            return await choice.measure(model, choice.PAIRS)
        cases = read_cases(options.bfcl, options.category)
        halves = {"tuning": [False], "held-out": [True], "both": [False, True]}
        return await errors.measure(model, [case for case in cases if case.held_out in halves[options.half]])


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--model-url", required=True, help="such as http://127.0.0.1:8081/v1")
    shared.add_argument("--model", required=True, help="its name, under which completions are cached")
    shared.add_argument("--cache", type=Path, default=Path.home() / ".cache/callgate/completions")
    parser = argparse.ArgumentParser(description="Runs one experiment with a real model, and prints a table.")
    experiments = parser.add_subparsers(dest="experiment", required=True)
    tasks = experiments.add_parser("faults", parents=[shared], help=faults.__doc__)
    tasks.add_argument("--seed", type=int, default=1)
    tasks.add_argument("--tasks", type=int, default=60)
    cases = experiments.add_parser("errors", parents=[shared], help=errors.__doc__)
    cases.add_argument("--bfcl", type=Path, required=True, help="the wheel of bfcl-eval")
    cases.add_argument("--category", choices=["live_simple", "simple_python"], default="live_simple")
    cases.add_argument("--half", choices=["tuning", "held-out", "both"], default="held-out")
    experiments.add_parser("choice", parents=[shared], help=choice.__doc__)
    print(uvloop.run(measure(parser.parse_args())))


if __name__ == "__main__":
    main()
