"""Whether one agent's heavy input makes another agent wait.

One agent sends a heavy input while another makes 100 small reads a second, on 8 connections. The targets are that the
reader's p99 stays under 100 ms, and that ten times the input takes at most twelve times as long, or is refused within
250 ms by a message that names its limit.

- Each input goes through the HTTP API and MCP, at its size and at a tenth of it. Each size has its own `callgate serve`
  process with default settings, left to come to rest, and each agent has its own upstream process.
- A call is sent three times, or until it has taken a second, and its time is the median. No two have the same
  arguments.
- Reads run from the first heavy request until 100 ms after the last answer, and any wrong answer ends the benchmark.
  Each is timed from when it was due, so a stall counts against every read that it delays.
- The p99 is the worse of the two sizes'. With fewer than 100 reads, it is the slowest read.
"""
