"""The connection to Redis: one server, a master found through Sentinel, or a cluster."""

import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from yarl import URL

from callgate_gateway.config.address import split_address
from callgate_gateway.config.store import StoreSettings
from callgate_gateway.core.errors import CannotStart

MAX_CONNECTIONS = 32
_SOCKET_SECONDS = 2
_SENTINEL_SECONDS = 0.5
_MAX_PROBE_NAMES = 4096


def connect(settings: StoreSettings, folder: Path) -> tuple[Redis | RedisCluster, Sentinel | None]:
    """Nothing is sent until the first command."""
    url = URL(settings.url)
    tls: dict[str, Any] = {"ssl": True} if url.scheme == "rediss" else {}
    for option, name in (("ssl_ca_certs", settings.ca_file), ("ssl_certfile", settings.cert_file)):
        if name:
            tls[option] = str((folder / name).resolve(strict=True))
            _check_certificate(option, tls[option], name)
    options: dict[str, Any] = {
        "username": url.user,
        "password": url.password,
        "socket_timeout": _SOCKET_SECONDS,
        "socket_connect_timeout": _SOCKET_SECONDS,
        "retry": Retry(NoBackoff(), 0),  # A batch queue repeats its own batches.
        **tls,
    }
    host, port, database = url.host or "", url.explicit_port or 6379, int(url.name or 0)
    if settings.cluster:
        return RedisCluster(host, port, **options), None
    if not settings.sentinels:
        return Redis(host=host, port=port, db=database, **options), None
    to_sentinels = {"password": settings.sentinel_password, "socket_timeout": _SENTINEL_SECONDS, **tls}
    to_sentinels["socket_connect_timeout"] = _SENTINEL_SECONDS
    sentinel = Sentinel(map(split_address, settings.sentinels), sentinel_kwargs=to_sentinels)
    name = urlsplit(settings.url).netloc.rpartition("@")[2].partition(":")[0]  # A host would lose its capitals.
    return sentinel.master_for(name, db=database, **options), sentinel


def _check_certificate(option: str, path: str, name: str) -> None:
    """The library reads it only as it connects, where a bad file would look like an outage."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        (context.load_verify_locations if option == "ssl_ca_certs" else context.load_cert_chain)(path)
    except ssl.SSLError:
        wanted = "a certificate" if option == "ssl_ca_certs" else "a certificate and its key"
        raise CannotStart(f"{name} should hold {wanted}, in PEM form") from None


def scope_on_each_node(client: Redis | RedisCluster, prefix: Callable[[str], str]) -> list[str]:
    """For each master of a cluster, as last known, a scope that it holds and that is no agent's."""
    if isinstance(client, Redis):
        return []
    slots = client.nodes_manager.slots_cache
    masters = {nodes[0].name for nodes in slots.values()}
    found: dict[str, str] = {}
    for number in range(_MAX_PROBE_NAMES):
        if len(found) == len(masters):
            break
        if nodes := slots.get(client.keyslot(prefix(scope := f"probe {number}"))):
            found.setdefault(nodes[0].name, scope)
    return list(found.values())


async def describe_masters(client: Redis | RedisCluster) -> list[dict[str, Any]]:
    """From INFO, since hosted services forbid CONFIG."""
    if isinstance(client, Redis):
        return [await client.info()]
    await client.initialize()
    return [await client.execute_command("INFO", target_nodes=node) for node in client.get_primaries()]
