"""The labels of the tools that an agent was let call in the last hour, in any run."""

from collections.abc import Iterable

import msgspec

from callgate_gateway.core.run import IMPLICIT_SECONDS
from callgate_gateway.store.protocol import Transaction

_KEY = "agent-labels"
# Rewriting them at every call would make parallel calls conflict, so a label lasts up to this much longer.
_RENEW_SECONDS = 10
_KEEP_SECONDS = IMPLICIT_SECONDS + _RENEW_SECONDS

_decode = msgspec.json.Decoder(dict[str, float]).decode


def read(txn: Transaction) -> dict[str, float]:
    """Each with the time at which it was last renewed."""
    return {label: at for label, at in _decode(txn.get(_KEY) or b"{}").items() if at > txn.now - _KEEP_SECONDS}


def add(txn: Transaction, labels: Iterable[str]) -> None:
    known = read(txn)
    if new := {label: txn.now for label in labels if known.get(label, 0) <= txn.now - _RENEW_SECONDS}:
        txn.put(_KEY, msgspec.json.encode(known | new), _KEEP_SECONDS)
