"""The replicas, the calls that are running on them, and whether the log is as it was written."""

from callgate_gateway.api.replicas import fleet
from callgate_gateway.audit.filters import Filter
from callgate_gateway.console.actions import Done
from callgate_gateway.console.browser import link
from callgate_gateway.console.context import Context, Page

_LONGEST_RUNNING = 20
_VERIFY_SECONDS = 5  # A longer check goes on behind the page.


async def show(context: Context) -> Page:
    gateway = context.gateway
    replicas = await fleet(gateway)
    running = await context.read_if_possible(lambda log: log.unsettled(Filter(outcome="running")))
    return Page(
        "health",
        replicas=replicas,
        versions={replica.version for replica in replicas if not replica.silent},
        running=running and sorted(running, key=lambda call: call.call_id)[:_LONGEST_RUNNING],
        running_total=len(running or ()),
        check=await gateway.verifier.latest(),
        own_log_only=gateway.store.shared and not gateway.shipper,
    )


async def verify(context: Context) -> Done:
    await context.gateway.verifier.start(context.operator.name, _VERIFY_SECONDS)
    return Done(link("/health"), "You asked for a check of the audit log. Its result is under Audit log.")
