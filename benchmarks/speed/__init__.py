"""Callgate's speed and memory, as ratios to rivals measured in the same run.

- Each server is one process on loopback, in front of the same upstream, which alone serves over ten times the bare
  proxy's rate with 16 connections. The load comes from a raw asyncio client on the same two cores.
- No two calls have the same arguments, and a run has 50 calls. An answer counts only if it is right for its own
  arguments. Wrong ones are counted beside each figure.
- Callgate runs by `callgate serve` with its defaults, on a `read` tool with a key, a schema, a CEL rule and a limit by
  run.
- The bare proxy is Starlette and aiohttp on uvicorn, with uvloop and httptools.
- FastMCP 4.2.12 has its own environment, and the fastest of the set-ups that were tried: stateless, JSON answers,
  uvloop, httptools, no logs, no output validation, and one upstream session for all calls. With its default of a
  session for each call, its proxy is about ten times slower. Both MCP servers get the same requests, in revision
  2026-07-28.
- Flat means that resident memory ends within 5% above where it stood after the first fifth of the calls.

Rivals are compared in two ways. Each is the median of five rounds' ratios, with 1.5 s for each load.

- Rates in turns load one rival at a time, in an order that reverses. They include waits for the disk, but the machine's
  speed changes between turns, and sharing cores with the client costs a fast server more.
- Processor time is taken with both loaded at once, so both meet the same noise. Waiting is then free, and a server may
  find more work at each wake-up than it would alone.

Processor time is user and system time from `/proc`, for every thread and child process, and for Redis where it is the
store. It runs until half a second after the load, so work left to a timer counts. The client's and the upstream's time
do not. A rival's time over Callgate's is given as speed, so both measures have the same target. Rates under
simultaneous load are not reported, since they show only how the cores were shared out.

Each legacy or progress case is compared with a second gateway that gets plain calls in revision 2026-07-28, to the same
kind of tool. Its figure is its time over that of those calls. A legacy client speaks 2025-11-25: it sends `initialize`
and `notifications/initialized` once, and then its session id with every call.

`calls` runs `callgate serve` under a `sys.setprofile` hook in every thread, warms it up, and counts over 4,000 reads in
80 new runs, at 16 connections. `--by-function` lists the count for each function.

- A function is the project's if its file is under `callgate_gateway` or `callgate_registry`. Lambdas, properties and
  generator expressions count, and so do comprehensions on Python 3.11; later versions inline them.
- One figure counts a coroutine or generator once, when it starts. The other also counts each time that it is resumed,
  as cProfile does.
- Libraries' functions, and generated ones such as a dataclass's `__init__`, are totalled beside the figure.
- What calls share, such as a group commit, a timer or the start of a run, is divided among them. The hook slows the
  gateway, so that share moves a little from run to run.

`commits` sends 400 refusals of each kind through the HTTP API, one after another: as the first call of a run, and as
two later calls. A loop or a duplicate cannot be a run's first. An answer with another error code ends the benchmark.

The count is SQLite's own, read from the header of each database's write-ahead log index, so a transaction that writes
nothing is not in it. The mean has every commit until half a second after the last answer. The count before the answer
is read just before each request and just after its answer. It can include a timer's commit, so its median is judged,
and its whole spread is printed.
"""
