"""Which upstream gave an agent a link, so that any replica can follow one that no server lists."""

from hashlib import sha256

from callgate_gateway.core.run import KEEP_SECONDS
from callgate_gateway.store.protocol import Transaction


def giver_of(txn: Transaction, uri: str) -> str | None:
    stored = txn.get(_key(uri))
    return stored.decode() if stored else None


def claim(txn: Transaction, uri: str, upstream: str) -> bool:
    """False if another upstream gave the same URI first."""
    if giver_of(txn, uri) not in (None, upstream):
        return False
    txn.put(_key(uri), upstream.encode(), KEEP_SECONDS)
    return True


def _key(uri: str) -> str:
    return f"link:{sha256(uri.encode()).hexdigest()[:32]}"  # A URI may hold a secret.
