"""Trials against their targets, as Markdown."""

import re

from benchmarks.stalls.trials import Trial

P99_SECONDS = 0.1
RATIO = 12
QUICK_SECONDS = 0.25

HEADING = (
    "| Input | Protocol | Other agent's p99, ms | Under 100 | ms | At a tenth, ms | Ratio | At most 12 | Outcome |\n"
    "|---|---|---|---|---|---|---|---|---|"
)


def row(title: str, protocol: str, whole: Trial, tenth: Trial) -> str:
    p99 = max(trial.reads.percentile(99) for trial in (whole, tenth))
    waiting = f"{p99 * 1e3:,.0f} | {'met' if p99 < P99_SECONDS else 'MISSED'}"
    times = f"{whole.seconds * 1e3:,.1f} | {tenth.seconds * 1e3:,.1f} | {whole.seconds / tenth.seconds:.1f}"
    said = "" if whole.as_expected else ": " + " ".join(whole.message.split()).replace("|", r"\|")[:200]
    return f"| {title} | {protocol} | {waiting} | {times} | {growth(whole, tenth)} | `{whole.outcome}`{said} |"


def growth(whole: Trial, tenth: Trial) -> str:
    """A ratio means nothing unless both sizes got the answer that the input calls for."""
    if whole.as_expected:
        return "met" if tenth.as_expected and whole.seconds <= RATIO * tenth.seconds else "MISSED"
    names_a_limit = re.search(r"\b(limit|at most|more than|over)\b.*\d", whole.message)
    return "refused quickly" if names_a_limit and whole.seconds < QUICK_SECONDS else "MISSED"
