"""Findings as Markdown and as JSON."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.speed.findings import Figure, Finding, Options, Table, Throughput


def hardware() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {models[0]}, {gibibytes:.0f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}; load average {os.getloadavg()[0]:.1f} at the start"
    )


def markdown(findings: Sequence[Finding], options: Options, machine: str) -> str:
    figures = [_figure(each) for each in findings if isinstance(each, Figure)]
    parts = [_table("Work | Measured | Target | Verdict | From | Wrong answers", figures)]
    if rates := [_throughput(each) for each in findings if isinstance(each, Throughput)]:
        heading = "Contender | Connections | Calls/s | Added p50 ms | Added p99 ms | CPU µs a call | MiB"
        parts.append(_table(f"{heading} | Upstream alone, calls/s | Wrong answers", rates))
    tables = [each for each in findings if isinstance(each, Table)]
    parts += [_table(" | ".join(each.heading), map(" | ".join, each.rows)) for each in tables]
    method = f"Timed figures are medians of {options.rounds} rounds, with {options.seconds:g} s for each load."
    return "\n\n".join([*parts, f"{method} {machine}."])


def as_json(findings: Sequence[Finding], options: Options, machine: str) -> dict[str, Any]:
    return {
        "hardware": machine,
        "options": asdict(options),
        "figures": [asdict(each) | {"verdict": each.verdict} for each in findings if isinstance(each, Figure)],
        "throughput": [asdict(each) for each in findings if isinstance(each, Throughput)],
        "tables": [asdict(each) for each in findings if isinstance(each, Table)],
    }


def _figure(figure: Figure) -> str:
    target = f"{figure.target.side} {figure.target.bound:g}" if figure.target else "none"
    value = figure.value if isinstance(figure.value, int) else f"{figure.value:.3f}"
    return f"{figure.work} | {value} | {target} | {figure.verdict} | {figure.basis} | {figure.wrong}"


def _throughput(row: Throughput) -> str:
    return (
        f"{row.contender} | {row.connections} | {row.calls_a_second:,.0f} | {row.added_p50_ms:.2f} | "
        f"{row.added_p99_ms:.2f} | {row.cpu_us_a_call:,.0f} | {row.resident_mib:.0f} | "
        f"{row.upstream_calls_a_second:,.0f} | {row.wrong}"
    )


def _table(heading: str, rows: Iterable[str]) -> str:
    rule = "|---" * (heading.count("|") + 1) + "|"
    return "\n".join([f"| {heading} |", rule, *(f"| {row} |" for row in rows)])
