"""What no setting or real fault can arrange. Only this file and `Running` reach into the product."""

import asyncio
import threading
from contextlib import asynccontextmanager

from callgate_gateway import guards
from callgate_gateway.api.mcp.direct import Direct
from callgate_gateway.api.mcp.endpoint import McpEndpoint
from callgate_gateway.api.mcp.legacy_call import LegacyCall
from callgate_gateway.api.mcp.notifications import Notifications
from callgate_gateway.cli.demo.sales import SalesService
from callgate_gateway.core import offload
from callgate_gateway.core.call import Caller
from callgate_gateway.core.secrets import Scrubber
from callgate_gateway.pipeline import gateway as assembly

# Too high for a test to reach.
_LIMITS = {
    "calls in the implicit run's summary": "analysis.review.whole_run.IMPLICIT_CALLS",
    "names in a report": "analysis.review.report.MAX_NAMES",
    "streams for an agent": "api.mcp.changes.MAX_STREAMS_PER_AGENT",
    "waiting webhooks": "telemetry.webhooks.MAX_WAITING",
    "rows in a lookup": "audit.lookup.PAGE_ROWS",
    "seconds behind in shipping": "audit.shipping.BEHIND_SECONDS",
}
_STEPS = {
    "policy": "callgate_gateway.policy.decision.Policy.compile",
    "schema": "callgate_registry.tool.Tool.check",
    "reading a proxied request": "callgate_registry.routes.WrittenRoute.read",
}


class Internals:
    def __init__(self, monkeypatch):
        self._set = monkeypatch.setattr

    def lower_limit(self, name, value):
        self._set(f"callgate_gateway.{_LIMITS[name]}", value)

    def add_guard(self, guard):
        self._set(guards, "GUARDS", (*guards.GUARDS, guard))

    def crash(self, step):
        self._set(_STEPS[step], lambda *_, **__: 1 / 0)

    def spare_the_demo_its_outage(self):
        self._set(SalesService, "fail", lambda *_, **__: None)

    def open_store_after_first_listings(self):
        made, make_manager, open_store = [], assembly.SnapshotManager, assembly.open_store

        @asynccontextmanager
        async def open_late(*arguments):
            await made[-1].first_listings(asyncio.get_running_loop().time() + 30)
            async with open_store(*arguments) as store:
                yield store

        self._set(assembly, "SnapshotManager", lambda *given: made.append(make_manager(*given)) or made[-1])
        self._set(assembly, "open_store", open_late)

    def add_to_mcp_requests(self, name, value):
        serve = McpEndpoint.__call__

        def with_header(endpoint, scope, *streams):
            return serve(endpoint, {**scope, "headers": [*scope["headers"], (name.encode(), value.encode())]}, *streams)

        self._set(McpEndpoint, "__call__", with_header)

    def cancel_legacy_calls_between_rounds(self):
        """While the key is checked again, which waits only if a token's keys must be fetched."""
        make = LegacyCall.__init__

        def cancelling(legacy, request_id, call, read_again, reply):
            make(legacy, request_id, call, lambda: legacy.cancel() or read_again(), reply)

        self._set(LegacyCall, "__init__", cancelling)

    def direct_mcp_path(self):
        path, takes = _DirectPath(), Direct.takes

        def choose(*arguments):
            if path.closed:
                return None
            path.taken.append(bool(revision := takes(*arguments)))
            return revision

        self._set(Direct, "takes", choose)
        return path


class _DirectPath:
    def __init__(self):
        self.closed = False  # If so, the SDK serves every request.
        self.taken = []  # Whether each request took it, while it was open.


@asynccontextmanager
async def threads_taken():
    """Occupies the threads that large calls wait for. Yields what lets each go."""
    gates = [threading.Event(), threading.Event()]
    work = [offload._threads.submit(gate.wait) for gate in gates]
    try:
        yield gates
    finally:
        for gate in gates:
            gate.set()
        await asyncio.gather(*map(asyncio.wrap_future, work))


async def progress_kept_unread(messages):
    """How many wait for a caller that reads none. Over a socket, the kernel's buffers would take an unknown share."""
    read, caller = [], Caller()

    async def send(notification):
        read.append(notification)

    notifications = Notifications(Scrubber(()), "token", None, send)
    notifications.follow(caller)
    for step, message in enumerate(messages):
        await caller.on_progress(step, None, message)  # It never yields, so nothing is sent meanwhile.
    await notifications.flush()
    return len(read)
