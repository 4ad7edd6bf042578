"""The MCP definitions that an operator trusts: those first seen, and those accepted since.

A definition is an instruction to the model and a claim about what is safe to resend, so a server that changes one must
not be believed unreviewed.
"""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec

from callgate_gateway.store.protocol import FOREVER, GLOBAL, Store, Transaction
from callgate_registry.mcp_import import canonical

Entry = dict[str, Any]  # A tool in an MCP listing.


@dataclass(frozen=True)
class Change:
    upstream: str
    pinned: Entry | None  # None for a new tool.
    offered: Entry

    @property
    def name(self) -> str:
        return str(self.offered["name"])

    @property
    def digest(self) -> str:
        return sha256(self.upstream.encode() + canonical(self.offered)).hexdigest()[:12]


class Pins:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pinned: dict[str, dict[str, Entry]] = {}
        self._stored: dict[str, bytes] = {}

    def review(self, upstream: str, listing: Iterable[Entry]) -> tuple[list[Entry], list[Change]] | None:
        """The pinned form of each listed tool, and what differs from it. None until `load` has run."""
        pinned = self._pinned.get(upstream)
        if pinned is None:
            return None
        offered = _by_name(listing)
        changes = [
            Change(upstream, pinned.get(name), entry)
            for name, entry in offered.items()
            if name not in pinned or canonical(pinned[name]) != canonical(entry)
        ]
        return [pinned[name] for name in offered if name in pinned], changes

    async def load(self, upstream: str, listing: Iterable[Entry]) -> None:
        """Reads an upstream's pins. If it has none, this listing becomes them."""
        await self._update(upstream, _by_name(listing), {})

    async def accept(self, change: Change) -> None:
        await self._update(change.upstream, {}, {change.name: change.offered})

    async def refresh(self) -> bool:
        """True if another replica has accepted something."""
        before = dict(self._stored)
        await asyncio.gather(*(self._update(upstream, pinned, {}) for upstream, pinned in self._pinned.items()))
        return self._stored != before

    async def _update(self, upstream: str, if_unseen: Mapping[str, Entry], accepted: Mapping[str, Entry]) -> None:
        def body(txn: Transaction) -> bytes:
            stored = txn.get(f"pins:{upstream}")
            if stored is None or accepted:
                pinned = {**(if_unseen if stored is None else msgspec.json.decode(stored)), **accepted}
                txn.put(f"pins:{upstream}", stored := msgspec.json.encode(pinned), FOREVER)
            return stored

        stored = await self._store.transact(GLOBAL, body, sync=True)
        if stored != self._stored.get(upstream):
            self._stored[upstream], self._pinned[upstream] = stored, msgspec.json.decode(stored)


def _by_name(listing: Iterable[Entry]) -> dict[str, Entry]:
    return {entry["name"]: entry for entry in listing}
