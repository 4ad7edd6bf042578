"""For commands that act on a running gateway. Import it inside the command."""

import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from yarl import URL

from callgate_gateway.cli.options import config_path, default_config
from callgate_gateway.cli.output import Failure
from callgate_gateway.config.address import read_listener
from callgate_gateway.core.imports import without
from callgate_gateway.core.network_errors import Unreachable
from callgate_gateway.core.proxies import proxy_from_variables
from callgate_registry.files import Problem

with without("click"):  # Only for httpx's own command line, which is half of its time to load.
    import httpx

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_UNTRUSTED = re.compile("local issuer|self.signed")
_TIMEOUT = httpx.Timeout(10, read=None)  # Each tool's own deadline bounds the wait for an answer.


def refused(path: str, error: Mapping[str, Any]) -> Failure:
    message = error["message"]
    if error["code"] == "unauthenticated":
        holder = "an operator" if path.startswith("/admin/") else "an agent"
        message += f" This command needs {holder}'s key in CALLGATE_KEY."
    return Failure(f"{error['code']}: {message}")


class Remote:
    def __init__(self, config: Path | None) -> None:
        self._url, certificate = find_gateway(config)
        self._route = _route(self._url, certificate)
        self._key = os.environ.get("CALLGATE_KEY", "").strip()
        if not re.fullmatch(r"[!-~]+", self._key):
            raise Failure("set CALLGATE_KEY to your key, which is ASCII with no spaces")

    def async_client(self, headers: Mapping[str, str]) -> httpx.AsyncClient:
        """For any number of requests at once."""
        return httpx.AsyncClient(
            base_url=self._url,
            headers=httpx.Headers({"Authorization": f"Bearer {self._key}", **headers}, encoding="utf-8"),
            timeout=_TIMEOUT,
            # A proxy may close an idle connection after 5 s, and would lose a request sent just then.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=4),
            **self._route,
        )

    def send(
        self, method: str, path: str, *, headers: Mapping[str, str] | None = None, **options: Any
    ) -> dict[str, Any]:
        """The gateway's answer, which may be a refusal. `options` are httpx's."""
        sent = httpx.Headers({"Authorization": f"Bearer {self._key}", **(headers or {})}, encoding="utf-8")
        place = self._url.netloc.decode()
        with httpx.Client(base_url=self._url, timeout=_TIMEOUT, **self._route) as client:
            try:
                response = client.request(method, path, headers=sent, **options)
            except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
                advice = "; name its authority in CALLGATE_CA_FILE" if _UNTRUSTED.search(str(error)) else ""
                raise Failure(f"cannot reach a gateway at {place}: {error}{advice}") from None
            except httpx.HTTPError as error:
                doubt = "" if method == "GET" else ", and the request may have taken effect"
                hung_up = self._url.scheme == "http" and isinstance(error, httpx.RemoteProtocolError | httpx.ReadError)
                advice = " If the gateway has tls, use https://." if hung_up else ""
                raise Failure(f"no answer from {place}{doubt}: {error}{advice}") from None
        not_ours = Failure(f"the answer from {place} (HTTP {response.status_code}) is not Callgate's")
        try:
            answer = msgspec.json.decode(response.content, type=dict[str, Any])
        except msgspec.DecodeError:
            raise not_ours from None
        if not response.is_success and answer.get("success") is not False:
            raise not_ours
        return answer


def _route(url: httpx.URL, certificate: Path | None) -> dict[str, Any]:
    """httpx's options. A proxy named in the environment has no business with a key that is meant for this machine."""
    try:
        proxy = proxy_from_variables(URL(str(url))) if os.environ.get("CALLGATE_URL") else None
    except Unreachable as error:
        raise Failure(str(error)) from None
    options: dict[str, Any] = {"trust_env": False, "proxy": proxy and str(proxy)}
    if url.scheme == "https":
        from callgate_gateway.cli.gateway_trust import trust  # Slow to import.

        options["verify"] = trust(certificate)
    else:  # It trusts nobody. By default httpx would load every authority's certificate, for nothing.
        options["verify"] = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return options


def find_gateway(config: Path | None) -> tuple[httpx.URL, Path | None]:
    """Its URL and, if that comes from settings with `tls`, its certificate."""
    if given := os.environ.get("CALLGATE_URL"):
        try:
            url = httpx.URL(given)
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise Failure("CALLGATE_URL should be a URL such as http://127.0.0.1:8080")
        return url, None
    if config is None and not default_config().exists():
        raise Failure("set CALLGATE_URL to the gateway's URL, or name its settings with -c")
    problems: list[Problem] = []
    path = config_path(config)
    host, port, certificate = read_listener(path, problems)
    if problems:
        raise Failure(f"the gateway's address cannot be read ({problems[0]}); set CALLGATE_URL")
    url = httpx.URL(scheme="https" if certificate else "http", host=_LOOPBACK_FOR_WILDCARD.get(host, host), port=port)
    return url, path.parent.absolute() / certificate if certificate else None
