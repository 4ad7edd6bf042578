"""Times each feature through each way in, checks every answer, and prints a Markdown table."""

import argparse
import secrets
import signal
import sys
from itertools import product

import httpx

from benchmarks.features.deployment import SIZES
from benchmarks.features.features import FEATURES
from benchmarks.features.scene import open_scene
from benchmarks.features.table import Cell, milliseconds, report
from benchmarks.features.ways import WAYS
from benchmarks.speed.command import at_least
from benchmarks.speed.load import BenchmarkError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    for name, choices in ("--features", FEATURES), ("--ways", WAYS), ("--sizes", SIZES):
        parser.add_argument(name, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--seconds", type=at_least(0.0), default=0.3, help="for each cell (default: 0.3)")
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10**6), help="of the records (default: a new one)"
    )
    options = parser.parse_args()
    print(f"Seed {options.seed}.", file=sys.stderr)
    times: dict[Cell, float] = {}
    for size, marked in product(options.sizes, (False, True)):
        chosen = [name for name in options.features if FEATURES[name].marked == marked]
        if cells := [(name, way) for name in chosen for way in options.ways if way in FEATURES[name].ways]:
            with open_scene(SIZES[size], options.seed, marked=marked) as scene:
                for feature, way in cells:
                    times[feature, way, size] = time = milliseconds(scene, feature, way, options.seconds)
                    print(f"{feature}, {way}, {size}: {time:.1f} ms", file=sys.stderr)
    print(*report(times), sep="\n")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    try:
        main()
    except (BenchmarkError, OSError, httpx.HTTPError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped")
