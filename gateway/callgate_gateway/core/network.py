"""How to get to an upstream, and to what belongs with it, such as its issuer and its OpenAPI document."""

import ssl
from base64 import b64encode
from functools import cache, partial
from typing import Literal

from yarl import URL

from callgate_gateway.core.network_errors import Unreachable
from callgate_gateway.core.proxies import is_loopback, parse_proxy, proxy_from_variables
from callgate_gateway.core.tls import BadTlsFile, ReloadingContext, TlsFiles

_system_context = cache(TlsFiles().client_context)


class Network:
    """With no arguments: the system's authorities, and the proxy variables."""

    def __init__(
        self, name: str = "", url: str = "", files: TlsFiles | None = None, proxy: str | Literal[False] | None = None
    ) -> None:
        self.name = name
        self.has_tls_files = files is not None
        self.has_certificate = bool(files and files.cert_file)
        self._host = URL(url).raw_host
        self._proxy = proxy
        self._own = files and ReloadingContext(name, files, TlsFiles.client_context)
        self._others = files and ReloadingContext(name, files, partial(TlsFiles.client_context, with_system_cas=True))

    def ssl_context(self, url: URL | str) -> ssl.SSLContext:
        """A new object once the files have changed. Another host, such as an issuer, may have a public certificate."""
        context = self._own if URL(url).raw_host == self._host else self._others
        try:
            return context.current() if context else _system_context()
        except BadTlsFile as fault:
            raise Unreachable("The gateway's TLS files for the server cannot be used.") from fault

    def proxy_for(self, url: URL | str) -> URL | None:
        """With its login, so never to be shown. Raises Unreachable."""
        url = URL(url)
        if self._proxy is None:
            return proxy_from_variables(url)
        if not self._proxy or (url.raw_host != self._host and is_loopback(url.raw_host or "")):
            return None
        return parse_proxy(self._proxy)


def proxy_login(proxy: URL) -> dict[str, str]:
    if not (proxy.user or proxy.password):
        return {}
    login = b64encode(f"{proxy.user or ''}:{proxy.password or ''}".encode()).decode()
    return {"Proxy-Authorization": f"Basic {login}"}
