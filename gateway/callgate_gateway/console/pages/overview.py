"""What is happening, and what needs a person."""

from collections import Counter

from callgate_gateway.analysis.review.runs import open_pauses
from callgate_gateway.api.monitoring import status
from callgate_gateway.console.context import Context, Page
from callgate_gateway.console.traffic import read_traffic

_PERIODS = {"15m": 900, "1h": 3600, "24h": 86_400, "7d": 7 * 86_400}


async def show(context: Context) -> Page:
    period = asked if (asked := context.exact("period")) in _PERIODS else "24h"
    now = context.gateway.clock.now()
    since = now - _PERIODS[period]
    read = await context.read_if_possible(lambda log: (read_traffic(log, since, now), open_pauses(log, since)))
    traffic, pauses = read or (None, [])
    snapshot, state = context.gateway.snapshots.snapshot, await status(context.gateway)
    upstreams = snapshot.deployment.settings.upstreams
    return Page(
        "overview",
        state=state,
        pauses=pauses,
        open_circuits=Counter(tool.upstream for name in state["circuits"] if (tool := snapshot.entries.get(name))),
        unprobed={name for name, settings in upstreams.items() if not settings.imports},  # Their state is always up.
        traffic=traffic,
        period=period,
        periods=_PERIODS,
    )
