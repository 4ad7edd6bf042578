"""The harder mix: tools with state, faults that retries cannot mend, and tasks that may have to be rolled back.

Tools. Each step has a record. One write overwrites its region and honours a key; the other adds a note and does not.
Each has a tool that reverses it, and a read gives the record.

Faults. A faulted step draws, with equal chance, one of the short faults or one of these. Reversing calls meet short
faults and ignored writes at 3% too.

What the service does in each fault:
- Ignored write: Answers 200 and does nothing, for one to three requests.
- Outage: Answers the step's tool 503 for five to eight requests or, one time in four, for good.
- Blackout: Answers a write 503, having made it or not, and then fails five to eight reads of its record.
- Another writer: Changes a region that the task has already set.

The agent repeats a write in doubt without checking. It reads the record only after `duplicate_call` or
`invalid_output`. When it gives up a step it asks for a rollback, up to four times, and leaves any write in conflict.

What each arm puts between the agent and the tools:
- Blind retries: As in the short mix. It cannot roll back.
- Careful client: A schema check, a journal with a snapshot and a key for each write, a read-back after each write and
  before each resend, and a rollback that checks for other writers.
- Careful, but trusts a 200: The same, with no read-back after a success.
- Callgate: Default settings, and tools with `before`, `verify` and `undo`. Only the check of a note is `conclusive`,
  since others may change a region.

A task's end is judged by the agent's report and the service's state:
- Finished: Complete, and every record is right. Another writer's change is kept.
- Rolled back: Rolled back, and every record is as it began.
- Stopped at a reported conflict: A conflict. Another writer's change is kept, and all else is as it began.
- Undone, but reported in doubt: An incomplete rollback, though every record is as it began.

The mix and the clients were fixed before Callgate was measured. The gateway was changed after seeds 1 and 2, so use
another seed for a fair figure. It now tries an undo or a check more often than the careful client, which has four
attempts at each call.

Reads never lag and no write lands late. That favours the careful client, which takes an unchanged record as proof.
Outages are counted in requests and circuits in seconds, so Callgate's row can vary a little between runs of one seed.
"""
