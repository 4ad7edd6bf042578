"""The tools of MCP servers as they were pinned, for when no server may be started to ask it."""

from contextlib import closing
from pathlib import Path

import msgspec

from callgate_gateway.config.deployment import Deployment
from callgate_gateway.core.clock import Clock
from callgate_gateway.store.opening import open_store
from callgate_gateway.store.protocol import GLOBAL
from callgate_gateway.store.sqlite import connect
from callgate_gateway.upstreams.pins import Entry


async def pinned_tools(deployment: Deployment, state_folder: Path) -> dict[str, list[Entry]]:
    """By upstream. It writes nothing, and works while a gateway holds the store."""
    settings, file = deployment.settings, state_folder / "state.db"
    keys = {name: f"pins:{name}" for name, each in settings.upstreams.items() if each.mcp and each.pin}
    stored: dict[str, bytes | None] = {}
    if keys and settings.store:
        async with open_store(settings.store, deployment.folder, state_folder, Clock()) as store:
            stored = await store.transact(GLOBAL, lambda txn: {name: txn.get(key) for name, key in keys.items()})
    elif keys and file.exists():
        with closing(connect(file, busy_seconds=5, writable=False)) as database:
            query = "SELECT value FROM entries WHERE key = ?"
            stored = {name: database.execute(query, (f"{GLOBAL}\n{key}",)).get for name, key in keys.items()}
    return {name: list(msgspec.json.decode(value).values()) for name, value in stored.items() if value}
