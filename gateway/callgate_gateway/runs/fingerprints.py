"""Keyed hashes of calls and results. Without the key, a stored one cannot be used to guess a secret argument."""

import os
import re
from decimal import Decimal
from hashlib import blake2b
from typing import Any

import msgspec

from callgate_gateway.store.protocol import FOREVER, GLOBAL, Store, Transaction
from callgate_registry.definition import Effect
from callgate_registry.routes import HttpRequest
from callgate_registry.tool import Tool

_canonical = msgspec.json.Encoder(order="sorted").encode
_WHOLE_FLOAT = re.compile(rb"(?:\.0|e\+?\d+)[],}]")


class Fingerprints:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._key = os.urandom(32)

    async def refresh(self) -> None:
        """Takes the store's key, or gives it this one. So a fleet agrees again even after its store was emptied."""

        def plan(txn: Transaction) -> bytes:
            if (key := txn.get("fingerprint-key")) is None:
                txn.put("fingerprint-key", key := self._key, FOREVER)
            return key

        self._key, _ = await self._store.transact(GLOBAL, plan, durable=True)

    def of_bytes(self, data: bytes) -> str:
        return blake2b(data, key=self._key, digest_size=16).hexdigest()

    def of(self, *values: Any) -> str:
        text = _canonical(values)
        return self.of_bytes(_canonical(_with_integers(values)) if _WHOLE_FLOAT.search(text) else text)

    def spellings(self, tool: Tool, arguments: dict[str, Any]) -> tuple[str, ...]:
        """A call's fingerprint with its defaults filled in; then, where they differ, as given and without them.

        Records are kept and sought under each, so that they still match once a schema's defaults have changed.
        """
        filled = self.of(tool.name, tool.schema.with_defaults(arguments))
        if not tool.schema.has_defaults:
            return (filled,)
        bare = _bare(tool, arguments)
        found = [filled, self.of(tool.name, arguments)]
        if self.of(tool.name, tool.schema.with_defaults(bare)) == filled:
            found.append(self.of(tool.name, bare))
        return tuple(dict.fromkeys(found))

    def equivalents(self, tool: Tool, arguments: dict[str, Any], request: HttpRequest | None) -> list[str]:
        """Those of other calls that would have the same side effect, though an approver would not see the same."""
        found = []
        if tool.schema.has_defaults:
            least = _least(tool, arguments)
            if _least(tool, least) == least:  # Or an object that was left out has a default of its own.
                found.append(self.of(tool.name, least))
        if request and tool.effect is Effect.IRREVERSIBLE:
            found.append(self.of(tool.name, request.path, request.query, request.headers, request.body))
        return found


def _bare(tool: Tool, arguments: dict[str, Any]) -> Any:
    return _without(arguments, tool.schema.with_defaults(_containers(arguments)))


def _least(tool: Tool, arguments: dict[str, Any]) -> Any:
    """Without defaults, and without the objects that held nothing else."""
    return _pruned(_bare(tool, tool.schema.with_defaults(arguments)))


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := _pruned(item)) != {}}
    return [_pruned(item) for item in value] if isinstance(value, list) else value


def _containers(value: Any) -> Any:
    """Its objects and arrays alone, into which every default can be filled."""
    if isinstance(value, dict):
        return {key: _containers(item) for key, item in value.items() if item and isinstance(item, dict | list)}
    return [_containers(item) for item in value] if isinstance(value, list) else value


def _without(value: Any, defaults: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without, value, defaults))
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if item and isinstance(item, dict | list):
            kept[key] = _without(item, defaults[key])
        elif key not in defaults or item != defaults[key] or isinstance(item, bool) != isinstance(defaults[key], bool):
            kept[key] = item
    return kept


def _with_integers(value: Any) -> Any:
    """A payment of 10.0 repeats a payment of 10."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_integers(item) for item in value]
    return int(Decimal(repr(value))) if isinstance(value, float) and value.is_integer() else value
