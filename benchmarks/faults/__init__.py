"""Three replicas on a real Redis and PostgreSQL, under faults and through a rolling restart.

deployment.py   the tools, rules and limits
fleet.py        the servers, and the log that they leave
upstream.py     the service behind the gateway, which keeps its own record
client.py       one call through the HTTP API or MCP
agents.py       what the agents of the fault run do
long_work.py    the waits, background calls and rollbacks that a kill cuts off
chaos.py        what is broken, and when
trial.py        the fault run
rolling.py      the rolling restart, behind balancer.py
evidence.py     what a run leaves
judges.py       what must never happen
report.py       what must have happened, and the figures

Redis runs with `appendfsync always`. Twenty-four scripts work at once, as two agents. Each request goes to any replica
that is running, and one in five goes over MCP. The scripts:

- read, and make writes with no key;
- call a denied tool, and pay more than a rule allows;
- race a payment or a write under one idempotency key, and send it again after any failure;
- race and repeat an irreversible payment with no key;
- ask for an approval, have it approved or rejected, and race three copies of the call;
- overspend four limits: calls and a sum, by run and by agent.

Each fault comes once in every 2,000 calls. Replicas, Redis, PostgreSQL and the upstream have separate schedules, so
faults overlap.

How long each fault lasts:
- A replica gets SIGKILL: Up to 1 s, then it starts on the same folder.
- Redis gets SIGKILL: 0.2 to 1.5 s, then it starts and loads its file.
- Redis gets SIGSTOP: 1 to 3 s.
- PostgreSQL shuts down as in a crash: 1 to 4 s, then it recovers.
- The upstream answers 5xx, answers 429, drops connections, or never answers writes: 0.1 to 0.4 s each, for 30% of
  requests.

Each kill is aimed. It waits until three pieces of work are under way on its replica, and they are then taken up on the
others.

What a kill cuts off, and what follows:
- A call held by `Prefer: wait`: Three copies wait while it is approved once.
- A `respond-async` write that the upstream has done and not answered: It is repeated under its key, and its answer is
  fetched.
- A rollback of four writes, with one undo done and not answered: Two requests at a time resume it until it is complete.

Other tools have a 2 s timeout, a 20 ms backoff and a 200 ms breaker cooldown, so that work goes on between faults.

Each request has its own trace id, which joins what the agent heard, what the upstream received and what PostgreSQL
holds once the replicas have stopped. Every request that reaches the upstream counts as done, unless it got 429.

What each judge counts as a violation:
- Forbidden calls: The upstream received a denied call, or one that nobody had yet approved.
- Duplicate writes: It received the same write, or the same undo, twice.
- Overspent limits: What it received adds up to more than a limit.
- Faults in the log: A call that it received, or that an agent was answered, is missing; the logged outcome is not the
  answer; a record is there twice; an intent has no outcome; `audit verify` fails.
- Untrue answers: `executed` was `no` for a call that ran, or `yes` for one that did not.
- Wrong rollbacks: A write was undone out of order or when it did not stand; one stands after a rollback that was
  reported complete.
- Lost work: A background call was not found, or its `executed` was untrue; it or a rollback had not ended two minutes
  after the load.
- Replicas that failed: One crashed, left a call unanswered with no kill to explain it, or did not serve again after the
  faults.

A run also fails if a kind of fault never happened, a limit was never reached, or a kind of work never succeeded.
`tests/benchmarks/test_faults.py` shows each judge failing on a doctored record.

The rolling restart uses the same fleet. A round-robin balancer checks `/readyz` ten times a second and never retries.
Eight scripts send quick reads and writes through it, over HTTP and MCP revisions 2026-07-28 and 2025-11-25. Each
replica in turn gets SIGTERM and is started again. Just before each signal, 36 slow calls go out that last a second
longer than `linger`, which has its default.

The run fails if any call fails, on any of the judges above, or unless slow reads and writes through each API were still
running when their replica stopped listening.

What the runs do not show:

- A seed does not replay a run. It fixes the schedule of faults and seeds the scripts. How calls interleave is up to the
  machine, so counts differ between runs, and a rare race can be missed.
- Loss of power or of a disk. Only processes die, so what they wrote survives in the kernel, synced or not. A killed
  replica gets its folder back; one that did not would lose the records that it had not yet shipped.
- Failover, Redis Cluster, partitions and skewed clocks. Everything is on one machine's loopback.
- That a limit can always be spent in full. A call that dies with its replica keeps its share, sent or not.
- A fleet short of CPU. A replica that is kept from running for most of a second cannot tell that from a silent Redis,
  and answers `gateway_unavailable`. That fails the rolling restart.
- MCP upstreams, the reverse proxy, halts and loops. Neither run tests them.
"""
