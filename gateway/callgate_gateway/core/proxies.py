"""The proxy variables. Neither urllib, aiohttp nor httpx reads all of NO_PROXY's forms, or spares loopback."""

import os
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL

from callgate_gateway.core.network_errors import Unreachable

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")
_LOOPBACK = "localhost,127.0.0.1,::1"


def parse_proxy(value: str) -> URL | None:
    """None unless it names an HTTP proxy. As in curl, the scheme may be left out."""
    with suppress(ValueError):
        url = URL(value if "://" in value else f"http://{value}")
        if url.scheme in ("http", "https") and url.host and url.path_qs == "/" and not url.fragment:
            return url
    return None


def proxy_from_variables(url: URL, environ: Mapping[str, str] = os.environ) -> URL | None:
    """Raises Unreachable for a proxy that cannot be used, since going round it may be forbidden."""
    host = (url.raw_host or "").rstrip(".")
    if is_loopback(host):
        return None
    if any(_covers(entry, host, url.port) for entry in _read(environ, "no_proxy").lower().replace(",", " ").split()):
        return None
    for name in (f"{url.scheme}_proxy", "all_proxy"):
        if value := _read(environ, name):
            if proxy := parse_proxy(value):
                return proxy
            raise Unreachable(f"The proxy in {name.upper()} is not an http:// or https:// URL.")
    return None


def proxy_variables_in(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name.lower() in _PROXY_VARIABLES and value}


def variables_for_child(own: Mapping[str, str], environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What a command inherits, unless its `own` variables choose a proxy. A proxy's login is not the command's."""
    if any(name.lower() in _PROXY_VARIABLES for name in own):
        return {}
    inherited = {name: value for name, value in proxy_variables_in(environ).items() if "@" not in value}
    if inherited:
        direct = _read(own, "no_proxy") or _read(environ, "no_proxy")
        inherited["no_proxy"] = inherited["NO_PROXY"] = direct if direct == "*" else f"{direct},{_LOOPBACK}".strip(",")
    return inherited


def is_loopback(host: str) -> bool:
    if address := _address(host):
        return address.is_loopback or address.is_unspecified
    return f".{host}".rstrip(".").endswith(".localhost")


def _read(environ: Mapping[str, str], name: str) -> str:
    return environ.get(name, environ.get(name.upper(), "")).strip()


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def _covers(entry: str, host: str, port: int | None) -> bool:
    if entry.count(":") == 1 or "]:" in entry:
        entry, _, only_port = entry.rpartition(":")
        if only_port != str(port):
            return False
    if entry == "*":
        return True
    if address := _address(host):
        try:
            return address in ip_network(entry.replace("[", "").replace("]", ""), strict=False)
        except ValueError:
            return False
    return f".{host}".endswith(f".{entry.lstrip('*').strip('.')}")
