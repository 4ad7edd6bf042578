"""What is happening, and what needs a person."""

from collections import Counter

from callgate_gateway.analysis.review.runs import open_pauses
from callgate_gateway.api.monitoring import status
from callgate_gateway.audit.index import CatchingUp
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.audit.rollups import MINUTE
from callgate_gateway.audit.summary import Summary, open_period, read_period, summarize
from callgate_gateway.console.context import Context, Page
from callgate_gateway.console.traffic import Traffic
from callgate_gateway.core.errors import Unavailable

_PERIODS = "15m", "1h", "24h", "7d"
_MOST_TOOLS = 20


async def show(context: Context) -> Page:
    now, typed = context.gateway.clock.now(), {name: context.exact(name) for name in ("since", "until")}
    period = None if any(typed.values()) else asked if (asked := context.exact("period")) in _PERIODS else "24h"
    summary, traffic, problem, pauses = None, None, None, list[EventRecord]()
    try:
        since, until = read_period(period or typed["since"], typed["until"], now)
        if period:  # From a whole minute, so that no record has to be read.
            since -= since % MINUTE
        summary, traffic = await context.read(lambda log: _read(log, since, until))
        pauses = await context.read(lambda log: open_pauses(log, since / 1000))
    except ValueError as error:
        problem = str(error)
    except Unavailable as error:
        problem = f"{str(error).capitalize()}. Reload in a moment" if isinstance(error, CatchingUp) else None
    snapshot, state = context.gateway.snapshots.snapshot, await status(context.gateway)
    upstreams = snapshot.deployment.settings.upstreams
    return Page(
        "overview",
        state=state,
        pauses=pauses,
        open_circuits=Counter(tool.upstream for name in state["circuits"] if (tool := snapshot.entries.get(name))),
        unprobed={name for name, settings in upstreams.items() if not settings.imports},  # Their state is always up.
        summary=summary,
        traffic=traffic,
        problem=problem,
        typed=typed,
        period=period,
        periods=_PERIODS,
    )


def _read(log: AuditReader, since: int, until: int) -> tuple[Summary, Traffic]:
    with open_period(log, since, until) as period:
        summary = summarize(log, period, _MOST_TOOLS)
        return summary, Traffic(period, summary.total.calls)
