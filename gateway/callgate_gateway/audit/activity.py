"""What one agent did in a period, tool by tool."""

from collections import Counter
from dataclasses import dataclass, field

from callgate_gateway.audit.filters import OUTCOME_GROUPS, Filter
from callgate_gateway.audit.index import current
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.search_index import SEARCH, indexed

_GROUP_OF = {outcome: group for group in ("failed", "refused", "waiting") for outcome in OUTCOME_GROUPS[group]}
_COUNTS = """
SELECT coalesce(tool, '') AS tool, coalesce(effect, '') AS effect, outcome, count(*) AS calls, max(id) AS latest
FROM searched_calls WHERE id > ? AND id < ? AND agent = ? GROUP BY 1, 2, 3
"""


@dataclass
class ToolUse:
    tool: str
    effect: str  # Empty for a name that is no tool's.
    calls: Counter[str] = field(default_factory=Counter)  # By "success", or by the outcome's group.
    latest: str = ""  # A call's id.


def activity(log: AuditReader, agent: str, since: float | None) -> list[ToolUse]:
    """Tools that change something come first, then the busiest. Raises CatchingUp."""
    where = Filter(agent, since=since)
    running = log.unsettled(where)
    db = current(log.source, SEARCH)
    with db.snapshot():
        rows = db.bulk(_COUNTS, *where.ids(), agent)
        ended = indexed(db, [call.call_id for call in running])
    rows += [
        (call.tool or "", call.effect or "", call.outcome, 1, call.call_id)
        for call in running
        if call.call_id not in ended
    ]
    uses: dict[tuple[str, str], ToolUse] = {}
    for tool, effect, outcome, calls, latest in rows:
        use = uses.setdefault((tool, effect), ToolUse(tool, effect))
        use.calls[_GROUP_OF.get(outcome, outcome)] += calls
        use.latest = max(use.latest, latest)
    return sorted(uses.values(), key=lambda use: (use.effect in ("read", ""), -use.calls.total(), use.tool))
