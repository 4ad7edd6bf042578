"""Requests of the gateway's own, such as for a key set or another document that the settings name."""

import asyncio
import re
from collections.abc import Mapping

import httpx

from callgate_gateway.core.network import Network
from callgate_gateway.core.network_errors import Unreachable, describe_network_error, proxy_refusal


async def download(
    url: str, max_bytes: int, headers: Mapping[str, str] = {}, network: Network | None = None
) -> tuple[int, bytes]:
    """The status and, for a 200, the content up to just past `max_bytes`. The caller sets the deadline.

    It follows no redirect, which could carry the headers elsewhere. Raises httpx.InvalidURL, or an httpx.HTTPError
    whose text is a sentence that may be shown.
    """
    sent = httpx.Headers({"User-Agent": "callgate"}, encoding="utf-8")
    sent.update({**headers, "Accept-Encoding": "identity"})  # Uncompressed, so that the limit bounds memory too.
    content, network = bytearray(), network or Network()
    try:
        async with await new_client(url, network) as client, client.stream("GET", url, headers=sent) as response:
            if response.status_code == 200:
                async for chunk in response.aiter_raw():
                    content += chunk
                    if len(content) > max_bytes:
                        break
    except (httpx.HTTPError, OSError) as error:
        raise httpx.TransportError(describe_httpx_error(error, url, network)) from None
    return response.status_code, bytes(content)


async def new_client(url: str, network: Network) -> httpx.AsyncClient:
    """For requests to that URL's origin, with no time limit. Raises Unreachable."""

    def make() -> httpx.AsyncClient:
        via = network.proxy_for(str(httpx.URL(url)))
        to_proxy = network.ssl_context(via) if via and via.scheme == "https" else None
        proxy = httpx.Proxy(str(via), ssl_context=to_proxy) if via else None
        return httpx.AsyncClient(verify=network.ssl_context(url), proxy=proxy, trust_env=False, timeout=None)

    return await asyncio.to_thread(make)


def describe_httpx_error(error: Exception, url: str, network: Network) -> str:
    if isinstance(error, httpx.ProxyError) and (status := re.match(r"\d{3}", str(error))):
        return proxy_refusal(int(status[0]))
    problem = describe_network_error(error)
    # Behind a proxy, the only socket is the proxy's, and only TLS reaches the server.
    if not isinstance(error, Unreachable) and not re.search("TLS|certificate", problem) and network.proxy_for(url):
        return describe_network_error(error, "proxy")
    return problem
