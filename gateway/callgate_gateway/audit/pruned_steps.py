"""How many calls of each named run have been pruned, so that the rest keep their numbers.

It cannot be worked out again, so it is kept beside the records, and not with the indexes.
"""

from callgate_gateway.audit.index import portable
from callgate_gateway.audit.sources import Source
from callgate_gateway.core.call import IMPLICIT_RUN, id_prefix, seconds_of
from callgate_gateway.core.run import KEEP_SECONDS

_SCHEMA = portable("""
CREATE TABLE IF NOT EXISTS pruned_steps (
    run_id TEXT NOT NULL, agent TEXT NOT NULL, steps BIGINT NOT NULL, last_id TEXT NOT NULL, PRIMARY KEY (run_id, agent)
);
CREATE INDEX IF NOT EXISTS pruned_steps_by_time ON pruned_steps (last_id)
""")
# A call that outlasts a prune may have begun before some that went, so the count alone would number it too high.
_KEPT_SCHEMA = portable("""
CREATE TABLE IF NOT EXISTS kept_steps (
    run_id TEXT NOT NULL, id TEXT NOT NULL, step BIGINT NOT NULL, PRIMARY KEY (run_id, id)
)
""")
_DROP_KEPT = """
DELETE FROM kept_steps WHERE (run_id, id) IN (
    SELECT run_id, id FROM records WHERE chain = ? AND seq <= ? AND kind || '' = 'call'
)
"""
_COUNT = """
INSERT INTO pruned_steps SELECT run_id, agent, count(*), max(id) FROM records
WHERE chain = ? AND seq <= ? AND kind || '' = 'call' AND run_id <> ? AND agent IS NOT NULL GROUP BY run_id, agent
ON CONFLICT (run_id, agent) DO UPDATE SET steps = pruned_steps.steps + excluded.steps, last_id = excluded.last_id
RETURNING last_id
"""
_EXPIRE = """
DELETE FROM pruned_steps WHERE last_id < ? AND NOT EXISTS (
    SELECT 1 FROM records WHERE kind = 'call' AND run_id = pruned_steps.run_id AND agent || '' = pruned_steps.agent
)
"""


def count_pruned(source: Source, chain: str, through: int) -> None:
    """In the transaction that then deletes those records."""
    if not source.has_table("pruned_steps"):
        source.create(_SCHEMA[source.dialect])
    if source.has_table("kept_steps"):
        source.query(_DROP_KEPT, chain, through)
    if counted := source.query(_COUNT, chain, through, IMPLICIT_RUN):
        # A run with no call left may still make another, until the store forgets it.
        source.query(_EXPIRE, id_prefix(seconds_of(min(counted)[0]) - KEEP_SECONDS))


def pruned_steps(source: Source, agent: str, run_id: str) -> int:
    query = "SELECT steps FROM pruned_steps WHERE run_id = ? AND agent = ?"
    rows = source.query(query, run_id, agent) if source.has_table("pruned_steps") else []
    return int(rows[0][0]) if rows else 0


def keep_steps(source: Source, run_id: str, steps: dict[str, int]) -> None:
    source.create(_KEPT_SCHEMA[source.dialect])
    source.insert("kept_steps", [(run_id, *each) for each in steps.items()], "ON CONFLICT DO NOTHING")


def kept_steps(source: Source, run_id: str) -> dict[str, int]:
    """By call id."""
    query = "SELECT id, step FROM kept_steps WHERE run_id = ?"
    return dict(source.bulk(query, run_id)) if source.has_table("kept_steps") else {}
