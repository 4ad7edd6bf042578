"""Which session each caller used last. It is kept in the store, so that it outlasts a reload and a restart."""

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.protocol import Store, Transaction

KEEP_SECONDS = 7 * 86_400


class SessionHistory:
    def __init__(self) -> None:
        self.store: Store | None = None  # Upstreams connect while it opens.

    async def record(self, agent: str, keys: list[str], session_id: str) -> bool | None:
        """Whether any key had another session before. None if the store cannot say now."""

        def swap(txn: Transaction) -> bool:
            before = {txn.get(key) for key in keys}
            for key in keys:
                txn.put(key, session_id.encode(), KEEP_SECONDS)
            return not before <= {None, session_id.encode()}

        try:
            return await self.store.transact(agent, swap) if self.store else None
        except Unavailable:
            return None
