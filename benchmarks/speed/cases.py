"""Every case, by the name that the command takes."""

from collections.abc import AsyncIterator, Callable

from benchmarks.speed.findings import CONNECTIONS, Finding, Options, Target
from benchmarks.speed.function_calls import function_calls
from benchmarks.speed.growth import large_result, long_run, memory
from benchmarks.speed.stage import Stage
from benchmarks.speed.start import start
from benchmarks.speed.throughput import Race

CASES: dict[str, Callable[[Stage, Options], AsyncIterator[Finding]]] = {
    "calls": function_calls,
    "http": Race("HTTP API to an HTTP tool", "callgate-http", "bare", Target("at least", 0.55)),
    "write": Race("HTTP API to a `write` tool", "callgate-write", "bare-write", None),
    "mcp": Race("MCP to an HTTP tool", "callgate-mcp", "fastmcp-openapi", Target("at least", 4.5)),
    "mcp-upstream": Race("MCP to an MCP upstream", "callgate-mcp-upstream", "fastmcp-proxy", Target("at least", 5)),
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
