"""The SDK's requests to an issuer, over the upstream's own TLS settings and proxy."""

import asyncio
import re
import textwrap

import httpx2
from mcp.client.oauth import OAuthError, OAuthUnavailableError

from callgate_gateway.core.network import Network
from callgate_gateway.core.network_errors import describe_network_error, proxy_refusal


def issuer_client(network: Network) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=_Transport(network), headers={"User-Agent": "callgate"}, trust_env=False)


def cause_of(error: OAuthError) -> str:
    """A clause for an agent: without addresses, or the SDK's advice to programmers."""
    words = re.sub(r"'?https?://[^\s']*'?", "the server", str(error).partition(". ")[0]).removesuffix(".")
    return words[:1].lower() + words[1:]


def description_of(error: OAuthError) -> str:
    """The issuer's own words, for the log alone. Cut between words, since half a secret would not be scrubbed."""
    words = re.sub(r"eyJ[\w.-]+", "[redacted]", (error.description or "")[:20_000])  # A caller's JWT, or an assertion.
    return (
        f" It said: {textwrap.shorten(words, 500, break_long_words=False, break_on_hyphens=False)!r}" if words else ""
    )


class _Transport(httpx2.AsyncBaseTransport):
    """Chooses the way for each request, since discovery decides where they go."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._opened: list[httpx2.AsyncHTTPTransport] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, network, via = str(request.url), self._network, None
        try:
            via = network.proxy_for(url)
            to_proxy = await asyncio.to_thread(network.ssl_context, via) if via and via.scheme == "https" else None
            verify = await asyncio.to_thread(network.ssl_context, url)
            proxy = httpx2.Proxy(str(via), ssl_context=to_proxy) if via else None
            self._opened.append(httpx2.AsyncHTTPTransport(verify=verify, proxy=proxy, trust_env=False))
            response = await self._opened[-1].handle_async_request(request)
            if via and response.status_code == 407:  # Without a tunnel, it would pass for the issuer's answer.
                raise httpx2.ProxyError("407")
            return response
        except httpx2.TimeoutException:
            raise
        except (httpx2.TransportError, OSError) as error:
            # The SDK would keep only that it failed.
            problem = describe_network_error(error)
            if isinstance(error, httpx2.ProxyError) and (status := re.match(r"\d{3}", str(error))):
                problem = proxy_refusal(int(status[0]))
            elif via and not re.search("TLS|certificate", problem):
                problem = describe_network_error(error, "proxy")
            raise OAuthUnavailableError(problem, reason="network_error") from None

    async def aclose(self) -> None:
        for transport in self._opened:
            await transport.aclose()
