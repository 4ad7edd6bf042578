"""The tokens that are stored for upstreams, as operators see them: whose and since when, never a value."""

from typing import TYPE_CHECKING

import msgspec

from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Unavailable, not_found, shorten
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_registry.nearest import did_you_mean

if TYPE_CHECKING:
    from callgate_gateway.upstreams.credentials.oauth import OAuthClient, RemovedClient


class StoredToken(msgspec.Struct, frozen=True):
    upstream: str
    user: str  # Empty for the gateway's own.
    since: str
    renewed: str


class RevokedToken(msgspec.Struct, frozen=True):
    upstream: str
    user: str
    at_issuer: bool


async def find(snapshots: SnapshotManager, upstream: str | None, user: str | None) -> list[StoredToken]:
    clients = await _clients(snapshots)
    if upstream is not None and upstream not in clients:
        raise not_found(f'No upstream with `auth` is named "{shorten(upstream)}".{did_you_mean(upstream, clients)}')
    found = [
        StoredToken(name, each.user, timestamp(each.since), timestamp(each.renewed))
        for name, client in clients.items()
        if upstream in (None, name)
        for each in await client.signed_in()
        if user in (None, each.user)
    ]
    return sorted(found, key=lambda token: (token.upstream, token.user))


async def revoke(snapshots: SnapshotManager, token: StoredToken) -> RevokedToken:
    from mcp.client.oauth import OAuthError

    try:
        revoked = await (await _clients(snapshots))[token.upstream].revoke(token.user)
    except OAuthError as error:
        raise Unavailable(str(error)) from None
    return RevokedToken(token.upstream, token.user, revoked.at_issuer)


async def _clients(snapshots: SnapshotManager) -> "dict[str, OAuthClient | RemovedClient]":
    from callgate_gateway.upstreams.credentials.oauth import RemovedClient

    known = {name: RemovedClient(name, snapshots.vault) for name in await snapshots.vault.upstreams()}
    upstreams = snapshots.snapshot.upstreams.items()
    in_use = {name: each.credentials.oauth for name, each in upstreams if each.credentials and each.credentials.oauth}
    return {**known, **in_use}
