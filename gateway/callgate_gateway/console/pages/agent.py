"""What one agent did."""

from collections import Counter

from callgate_gateway.audit.activity import activity
from callgate_gateway.console.context import Context, Page
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import not_found

_PERIODS = {"1h": 3600, "24h": 86_400, "7d": 7 * 86_400, "all": None}
_PAGE_TOOLS = 100


async def show(context: Context) -> Page:
    name, period = context.exact("name"), context.exact("period") or "24h"
    if not name or period not in _PERIODS:
        raise not_found(f"This page needs an agent's name, and a period of {', '.join(_PERIODS)}.")
    since = context.gateway.clock.now() - seconds if (seconds := _PERIODS[period]) else None
    uses = await context.read(lambda log: activity(log, name, since))
    return Page(
        "agent",
        name=name,
        known=context.gateway.snapshots.snapshot.deployment.keyring.agents.get(name),
        period=period,
        periods=_PERIODS,
        since=since and timestamp(since),
        sheet=context.sheet(uses, _PAGE_TOOLS),
        whole=sum((use.calls for use in uses), Counter[str]()),
        writes=sum(use.calls["success"] for use in uses if use.effect not in ("read", "")),
    )
