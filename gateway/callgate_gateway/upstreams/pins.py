"""The definitions that an operator trusts: those first seen, and those accepted since.

A definition is an instruction to the model and a claim about what is safe to resend, so a server that changes one must
not be believed unreviewed.

The pin of an OpenAPI operation is only its route and a digest, since every replica polls the pins. The text that a
review shows is stored apart, compressed, once for each version of the document that some pin came from.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any

import msgspec

from callgate_gateway.store.protocol import FOREVER, GLOBAL, Store, Transaction
from callgate_registry.mcp_import import Imported, canonical

if TYPE_CHECKING:
    from callgate_registry.openapi.outline import Outline

Entry = dict[str, Any]  # In an MCP listing.

# Each kind has pins of its own, so one that an earlier release did not pin is trusted when it is first seen.
TOOL, PROMPT, TEMPLATE, INSTRUCTIONS = "tool", "prompt", "template", "instructions"
OPERATION = "operation"

REVIEW = "review it with `callgate tools diff`, then `callgate tools accept`"


def identity(kind: str, entry: Entry) -> str:
    return str(entry["uriTemplate" if kind == TEMPLATE else "name"])


@dataclass(frozen=True)
class Change:
    upstream: str
    pinned: Entry | None  # None for a new one.
    offered: Entry
    kind: str = TOOL
    # For an operation: what its document says now, and what it said when the pin was made.
    outline: "Outline | None" = field(default=None, compare=False)
    pinned_outline: "Callable[[], Outline] | None" = field(default=None, compare=False)

    def in_full(self) -> tuple[Entry | None, Entry]:
        """Both sides as a reviewer reads them. Slow for a large document."""
        if self.outline is None:
            return self.pinned, self.offered
        before = self.pinned_outline() if self.pinned_outline else None
        pinned = before.describe(self.name, unlike=self.outline) if before and self.pinned else self.pinned
        return pinned, self.outline.describe(self.name, unlike=before)

    def whole(self) -> tuple[Entry | None, Entry]:
        """As `in_full`, with all that an operation refers to, changed or not."""
        if self.outline is None:
            return self.pinned, self.offered
        before = self.pinned_outline() if self.pinned_outline and self.pinned else None
        return before.describe(self.name, None) if before else self.pinned, self.outline.describe(self.name, None)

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
        if self.kind in (TOOL, OPERATION):
            return prefixed_name
        return {PROMPT: f"{PROMPT}:{prefixed_name}"}.get(self.kind, f"{self.kind}:{self.name}")

    @property
    def digest(self) -> str:
        return sha256(_owner(self.upstream, self.kind).encode() + canonical(self.offered)).hexdigest()[:12]


class Pins:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._pinned: dict[str, dict[str, Entry]] = {}
        self._stored: dict[str, bytes] = {}
        self._outlines: dict[str, dict[str, Callable[[], Outline]]] = {}  # By owner, then by version.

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

    def review_document(self, upstream: str, imported: Imported | None, changes: list[Change]) -> Imported | None:
        """What may be served of an OpenAPI document. None until `load_document` has run. A file is not pinned."""
        if imported is None or (outline := _outline_of(imported)) is None:
            return imported
        owner = _owner(upstream, OPERATION)
        if (pinned := self._pinned.get(owner)) is None:
            return None
        outlines, tools, set_aside = self._outlines[owner], [], dict(imported.set_aside)
        for tool, entry in zip(imported.tools, _operations(imported, outline), strict=True):
            pin = pinned.get(tool.name)
            if pin and pin["digest"] == entry["digest"]:
                tools.append(tool)
                continue
            before = outlines.get(pin["_meta"]) if pin else next(iter(outlines.values()), None)
            changes.append(Change(upstream, pin, entry, OPERATION, outline, before))
            set_aside[tool.name] = f"{'its definition changed' if pin else 'it is new'}; {REVIEW}"
            # A changed tool keeps its place, so that a caller is told why it cannot be used.
            tools += [replace(tool, held_back=True)] if pin else []
        # Else leaving /users/export out of the document would let /users/{id} reach it.
        paths = dict.fromkeys([*imported.paths, *(pin["path"] for pin in pinned.values())])
        return Imported(tools, set_aside, list(paths))

    async def load_document(self, upstream: str, imported: Imported) -> None:
        if outline := _outline_of(imported):
            await self._update(_owner(upstream, OPERATION), _by_name(_operations(imported, outline), TOOL), {}, outline)

    async def load(self, upstream: str, listing: Iterable[Entry], kind: str = TOOL) -> None:
        """Reads an upstream's pins. If it has none, this listing becomes them."""
        await self._update(_owner(upstream, kind), _by_name(listing, kind), {})

    async def accept(self, change: Change) -> bool:
        """False if it had been accepted already."""
        owner = _owner(change.upstream, change.kind)
        return await self._update(owner, {}, {change.name: change.offered}, change.outline)

    async def stored_names(self, upstream: str) -> list[str]:
        """Its pinned tools, which are known even if it has not been reached since the start."""
        entries = [f"pins:{_owner(upstream, kind)}" for kind in (TOOL, OPERATION)]
        stored = await self._store.transact(GLOBAL, lambda txn: [txn.get(entry) for entry in entries])
        return sorted(name for each in stored if each for name in msgspec.json.decode(each))

    async def refresh(self) -> bool:
        """True if another replica has accepted something."""
        before = dict(self._stored)
        await asyncio.gather(*(self._update(owner, pinned, {}) for owner, pinned in self._pinned.items()))
        return self._stored != before

    async def _update(
        self,
        owner: str,
        if_unseen: Mapping[str, Entry],
        accepted: Mapping[str, Entry],
        outline: "Outline | None" = None,
    ) -> bool:
        text = await asyncio.to_thread(lambda: outline.compressed) if outline else b""

        def body(txn: Transaction) -> tuple[bytes, bool, dict[str, bytes | None]]:
            stored = found = txn.get(f"pins:{owner}")
            if stored is None or accepted:
                before = {} if stored is None else msgspec.json.decode(stored)
                pinned = {**(if_unseen if stored is None else before), **accepted}
                if outline:
                    pinned = _keep_text(txn, owner, _versions(before), pinned, outline, text)
                txn.put(f"pins:{owner}", stored := msgspec.json.encode(pinned), FOREVER)
            if stored == self._stored.get(owner) or not owner.endswith(f"/{OPERATION}"):
                return stored, stored != found, {}
            missing = _versions(msgspec.json.decode(stored)) - self._outlines.get(owner, {}).keys()
            return stored, stored != found, {version: txn.get(f"pins:{owner}/{version}") for version in missing}

        stored, has_changed, texts = await self._store.transact(GLOBAL, body, sync=True)
        if stored != self._stored.get(owner):
            self._stored[owner], self._pinned[owner] = stored, msgspec.json.decode(stored)
            if owner.endswith(f"/{OPERATION}"):
                known = self._outlines.get(owner, {}) | {v: cache(partial(_decode, t)) for v, t in texts.items() if t}
                self._outlines[owner] = {v: known[v] for v in sorted(_versions(self._pinned[owner]) & known.keys())}
        return has_changed


def _keep_text(
    txn: Transaction, owner: str, kept: set[str], pinned: Mapping[str, Entry], outline: "Outline", text: bytes
) -> dict[str, Entry]:
    """Points every pin that this version describes at it, and lets go of versions that no pin needs any more."""
    moved = {
        name: pin | {"_meta": outline.version} if outline.digests.get(name) == pin["digest"] else pin
        for name, pin in pinned.items()
    }
    if outline.version in _versions(moved) - kept:
        txn.put(f"pins:{owner}/{outline.version}", text, FOREVER)
    for version in kept - _versions(moved):
        txn.delete(f"pins:{owner}/{version}")
    return moved


def _versions(pinned: Mapping[str, Entry]) -> set[str]:
    return {pin["_meta"] for pin in pinned.values()}


def _operations(imported: Imported, outline: "Outline") -> list[Entry]:
    """The version is in `_meta`, which is no part of a change's digest."""
    return [
        {
            "name": tool.name,
            "path": tool.http.template.text,
            "digest": outline.digests[tool.name],
            "_meta": outline.version,
        }
        for tool in imported.tools
        if tool.http
    ]


def _outline_of(imported: Imported) -> "Outline | None":
    from callgate_registry.openapi import ImportedDocument  # Slow to import, and most deployments have none.

    return imported.outline if isinstance(imported, ImportedDocument) else None


def _decode(text: bytes) -> "Outline":
    from callgate_registry.openapi.outline import Outline

    return Outline.decode(text)


def _owner(upstream: str, kind: str) -> str:
    return upstream if kind == TOOL else f"{upstream}/{kind}"


def _by_name(listing: Iterable[Entry], kind: str) -> dict[str, Entry]:
    return {identity(kind, entry): entry for entry in listing}
