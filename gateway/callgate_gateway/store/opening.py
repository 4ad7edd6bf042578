"""Choosing the store."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from callgate_gateway.config.store import StoreSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.store.embedded import EmbeddedStore
from callgate_gateway.store.protocol import Store


@asynccontextmanager
async def open_store(
    settings: StoreSettings | None, folder: Path, state_folder: Path, clock: Clock
) -> AsyncIterator[Store]:
    """`folder` holds the settings, and so Redis's certificates. Raises CannotStart."""
    store: Store
    if settings:
        from callgate_gateway.store.redis.store import RedisStore

        store = await RedisStore.open(settings, folder, clock)
    else:
        store = EmbeddedStore(state_folder, clock)
    try:
        yield store
    finally:
        await store.close()
