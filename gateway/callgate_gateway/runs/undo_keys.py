"""Encrypting what undoes a write, under secrets that the store does not hold.

Each value has a key of its own, which is stored with it, once under each secret. Any one of those opens it.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import product

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from callgate_gateway.config.deployment import Deployment
from callgate_gateway.core.sealing import derive_key, seal, unseal

_MAX_SHARED = 4
_Envelope = tuple[list[bytes], bytes]


class UndoKeys:
    def __init__(self, deployment: Deployment, agent: str, local_key: Callable[[], str], *, shared: bool) -> None:
        self._chosen, self._local_key = list(deployment.settings.token_key), local_key
        # Replicas share no folder. Without a `token_key`, what they all know and Redis does not is the keys of those
        # who may roll the run back. Either kind can then be replaced.
        keyring = deployment.keyring
        self._agents = keyring.hashes_of(agent) if shared else []
        self._admins = keyring.admin_hashes() if shared else []

    def seal(self, value: bytes, name: str) -> bytes:
        key = AESGCM.generate_key(256)
        copies = [seal(key, name, cipher) for cipher in self._sealing]
        return msgspec.msgpack.encode((copies, seal(value, name, AESGCM(key))))

    def open(self, sealed: bytes, name: str) -> bytes | None:
        copies, value = msgspec.msgpack.decode(sealed, type=_Envelope)
        keys = (unseal(copy, name, cipher) for cipher, copy in product(self._opening, copies))
        return unseal(value, name, AESGCM(key)) if (key := next(filter(None, keys), None)) else None

    @cached_property
    def _sealing(self) -> list[AESGCM]:
        known = [*self._agents[:_MAX_SHARED], *self._admins[:_MAX_SHARED]]
        return _ciphers(self._chosen[:1] or [*known, self._local_key()])

    @cached_property
    def _opening(self) -> list[AESGCM]:
        return _ciphers([*self._chosen, *self._agents, *self._admins, self._local_key()])


def _ciphers(secrets: list[str]) -> list[AESGCM]:
    return [AESGCM(derive_key(secret, b"callgate undo log")) for secret in secrets]
