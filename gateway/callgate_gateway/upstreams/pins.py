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

Entry = dict[str, Any]  # In an MCP listing.

# Each kind has pins of its own, so one that an earlier release did not pin is trusted when it is first seen.
TOOL, PROMPT, TEMPLATE, INSTRUCTIONS = "tool", "prompt", "template", "instructions"


def identity(kind: str, entry: Entry) -> str:
    return str(entry["uriTemplate" if kind == TEMPLATE else "name"])


@dataclass(frozen=True)
class Change:
    upstream: str
    pinned: Entry | None  # None for a new one.
    offered: Entry
    kind: str = TOOL

    @property
    def name(self) -> str:
        return identity(self.kind, self.offered)

    @property
    def subject(self) -> str:
        return "its text of instructions" if self.kind == INSTRUCTIONS else f"the {self.kind} {self.name}"

    def handle(self, prefixed_name: str) -> str:
        """What operators call it. Only a tool goes by its name alone."""
        if self.kind == INSTRUCTIONS:
            return f"{INSTRUCTIONS}:{self.upstream}"
        return {TOOL: prefixed_name, PROMPT: f"{PROMPT}:{prefixed_name}"}.get(self.kind, f"{self.kind}:{self.name}")

    @property
    def digest(self) -> str:
        return sha256(_owner(self.upstream, self.kind).encode() + canonical(self.offered)).hexdigest()[:12]


class Pins:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pinned: dict[str, dict[str, Entry]] = {}
        self._stored: dict[str, bytes] = {}

    def review(
        self, upstream: str, listing: Iterable[Entry], kind: str = TOOL
    ) -> tuple[list[Entry], list[Change]] | None:
        """The pinned form of each listed entry, and what differs from it. None until `load` has run."""
        pinned = self._pinned.get(_owner(upstream, kind))
        if pinned is None:
            return None
        offered = _by_name(listing, kind)
        changes = [
            Change(upstream, pinned.get(name), entry, kind)
            for name, entry in offered.items()
            if name not in pinned or canonical(pinned[name]) != canonical(entry)
        ]
        return [pinned[name] for name in offered if name in pinned], changes

    async def load(self, upstream: str, listing: Iterable[Entry], kind: str = TOOL) -> None:
        """Reads an upstream's pins. If it has none, this listing becomes them."""
        await self._update(_owner(upstream, kind), _by_name(listing, kind), {})

    async def accept(self, change: Change) -> None:
        await self._update(_owner(change.upstream, change.kind), {}, {change.name: change.offered})

    async def refresh(self) -> bool:
        """True if another replica has accepted something."""
        before = dict(self._stored)
        await asyncio.gather(*(self._update(owner, pinned, {}) for owner, pinned in self._pinned.items()))
        return self._stored != before

    async def _update(self, owner: str, if_unseen: Mapping[str, Entry], accepted: Mapping[str, Entry]) -> None:
        def body(txn: Transaction) -> bytes:
            stored = txn.get(f"pins:{owner}")
            if stored is None or accepted:
                pinned = {**(if_unseen if stored is None else msgspec.json.decode(stored)), **accepted}
                txn.put(f"pins:{owner}", stored := msgspec.json.encode(pinned), FOREVER)
            return stored

        stored = await self._store.transact(GLOBAL, body, sync=True)
        if stored != self._stored.get(owner):
            self._stored[owner], self._pinned[owner] = stored, msgspec.json.decode(stored)


def _owner(upstream: str, kind: str) -> str:
    return upstream if kind == TOOL else f"{upstream}/{kind}"


def _by_name(listing: Iterable[Entry], kind: str) -> dict[str, Entry]:
    return {identity(kind, entry): entry for entry in listing}
