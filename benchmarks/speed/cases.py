"""Every case, by the name that the command takes."""

from collections.abc import AsyncIterator, Callable

from benchmarks.speed.commits import commits
from benchmarks.speed.findings import CONNECTIONS, Finding, Options, Target
from benchmarks.speed.function_calls import function_calls, provenance_calls, unused_features
from benchmarks.speed.growth import large_result, long_run, memory
from benchmarks.speed.stage import Stage
from benchmarks.speed.start import start
from benchmarks.speed.throughput import Race


def _against_direct(work: str, name: str, direct: str = "callgate-mcp-upstream") -> Race:
    return Race(work, name, direct, Target("at most", 1.5))


CASES: dict[str, Callable[[Stage, Options], AsyncIterator[Finding]]] = {
    "calls": function_calls,
    "unused": unused_features,
    "http": Race("HTTP API to an HTTP tool", "callgate-http", "bare", Target("at least", 0.55)),
    "write": Race("HTTP API to a `write` tool", "callgate-write", "bare-write", None),
    "mcp": Race("MCP to an HTTP tool", "callgate-mcp", "fastmcp-openapi", Target("at least", 4.5)),
    "mcp-upstream": Race("MCP to an MCP upstream", "callgate-mcp-upstream", "fastmcp-proxy", Target("at least", 5)),
    "legacy": _against_direct("Legacy MCP to an HTTP tool", "callgate-legacy", "callgate-mcp"),
    "legacy-upstream": _against_direct("Legacy MCP to an MCP upstream", "callgate-legacy-upstream"),
    "legacy-elicitation": _against_direct(
        "Legacy MCP with elicitation, to an MCP upstream", "callgate-legacy-elicitation"
    ),
    "progress": _against_direct("MCP with two progress notifications", "callgate-progress"),
    "legacy-progress": _against_direct("Legacy MCP with two progress notifications", "callgate-legacy-progress"),
    "token": _against_direct("MCP with an unused progress token, to an HTTP tool", "callgate-token", "callgate-mcp"),
    "token-upstream": _against_direct(
        "MCP with an unused progress token, to an MCP upstream", "callgate-token-upstream"
    ),
    "legacy-token-upstream": _against_direct(
        "Legacy MCP with an unused progress token, to an MCP upstream", "callgate-legacy-token-upstream"
    ),
    "provenance-calls": provenance_calls,
    "provenance": Race(
        "Provenance, on a read with a 2 KB result", "callgate-marked-mail", "callgate-mail", Target("at most", 1.25)
    ),
    "provenance-write": Race(
        "Provenance, on a write with a 2 KB result",
        "callgate-marked-mail-write",
        "callgate-mail-write",
        Target("at most", 1.25),
    ),
    "commits": commits,
    "redis": Race("With Redis", "callgate-redis", "callgate-http", Target("at least", 0.6), (1, CONNECTIONS)),
    "catalogue": Race(
        "5,000 tools and 1,000 rules",
        "callgate-5000-tools",
        "callgate-10-tools",
        Target("at least", 0.8),
        (1, CONNECTIONS),
    ),
    "long-run": long_run,
    "large-result": large_result,
    "memory": memory,
    "start": start,
}
