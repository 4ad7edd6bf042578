"""A simulation of long tasks against faulty tools.

Every arm gets the same tasks and faults, drawn from the seed, and a fresh tool service whose own state is the judge.
Fifty tasks run at once. Brackets are 95% intervals: Wilson's for shares, and a bootstrap for means.

What each arm puts between the agent and the tools:
- Direct: Nothing. It is a floor: its agent gives up at a bare 503 or 429.
- Blind retries: Up to four attempts after a 503, a 429 or a dropped connection, for reads and writes alike.
- Careful client: The same attempts, a schema check, and an idempotency key where one is honoured. Any other write in
  doubt is reported as unknown.
- Callgate: The HTTP API with default settings and a run for each task. Tools declare their schema, effect and
  `idempotency_header`.

- Tools. Each step calls one of two reads and two writes. One of each names the argument that it rejects, and that write
  honours `Idempotency-Key`. The other two answer a bare 400. A fifth tool, which never fails, checks a write.
- Faults, with equal chance: a 503, which for half of writes comes after the write; a 429; a dropped connection; a
  write's lost answer; mistyped arguments. The first four last one, two or three requests, in the ratio 3:2:1. A
  mistyping is a quoted number, an enum in the wrong case or misspelt, a missing argument or a wrong id.
- The agent has four tries at a step. It mends an argument that is named, resends what is `retryable`, checks a write of
  unknown outcome before it resends it, and otherwise gives up.
- Measures. A task is finished if every read was answered and every write made. Wasted calls are requests beyond one a
  step, or all those of an unfinished task. Extra agent calls are those after a step's first.

It does not measure latency or crashes, and does not exercise plans, fallbacks, checkpoints, MCP or wrong calls that a
tool accepts. Another share of writes, outages or helpful tools would give other figures.
"""
