"""A subscription that outlasts the session in which it began."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from callgate_gateway.core.tasks import reconnect_delays
from callgate_gateway.upstreams.mcp.channel import ChannelError
from callgate_gateway.upstreams.mcp.session import MIN_PAUSE_SECONDS, Session
from callgate_gateway.upstreams.mcp.session_pool import NoSession
from callgate_gateway.upstreams.mcp.subscriptions import NotSubscribed, OnUpdate

MAX_PAUSE_SECONDS = 15.0

SessionFor = Callable[[bool], Awaitable[Session]]  # Takes whether another session may be ended to make room.


@asynccontextmanager
async def lasting_subscription(uri: str, session_for: SessionFor, on_update: OnUpdate) -> AsyncIterator[None]:
    async with AsyncExitStack() as held:

        async def subscribe(*, displace: bool) -> Session:
            try:
                session = await session_for(displace)
            except NoSession as refusal:
                raise NotSubscribed(str(refusal)) from None
            except ChannelError:
                raise NotSubscribed("its server is down") from None
            await held.enter_async_context(session.connection.subscriptions.watch(uri, on_update))
            return session

        async def renew(session: Session) -> None:
            delays = reconnect_delays(MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
            while True:
                await asyncio.wait([session.closed])
                await held.aclose()
                if time.monotonic() - session.began > MAX_PAUSE_SECONDS:  # It is not in a crash loop.
                    delays = reconnect_delays(MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
                for delay_seconds in delays:
                    await asyncio.sleep(delay_seconds)
                    with suppress(NotSubscribed):
                        # Only a free place is taken, or subscribers would displace each other for ever.
                        session = await subscribe(displace=False)
                        break
                on_update(uri)  # It may have changed meanwhile.

        renewing = asyncio.create_task(renew(await subscribe(displace=True)))
        try:
            yield
        finally:
            renewing.cancel()
