"""The cookies of one session, by which a load balancer finds the replica that holds it."""

from aiohttp import ClientResponse, CookieJar
from multidict import CIMultiDict
from yarl import URL


class Cookies:
    def __init__(self) -> None:
        self._jar = CookieJar(unsafe=True, quote_cookie=False)  # Without `unsafe` an IP address could set none.

    def keep(self, response: ClientResponse, url: URL) -> None:
        self._jar.update_cookies_from_headers(response.headers.getall("set-cookie", ()), url)

    def added_to(self, headers: CIMultiDict[str], url: URL) -> CIMultiDict[str]:
        """A cookie in the upstream's own `headers` is never replaced."""
        if not (kept := self._jar.filter_cookies(url)):
            return headers
        pairs = [pair.strip() for pair in headers.get("cookie", "").split(";") if pair.strip()]
        configured = {pair.partition("=")[0] for pair in pairs}
        pairs += [f"{name}={cookie.coded_value}" for name, cookie in kept.items() if name not in configured]
        headers = headers.copy()
        headers["cookie"] = "; ".join(pairs)
        return headers
