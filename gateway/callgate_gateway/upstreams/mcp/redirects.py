"""Where a server may send the gateway. Its headers hold credentials, so it never leaves the server's origin."""

from yarl import URL

MAX_REDIRECTS = 10
REDIRECTS = (301, 302, 303, 307, 308)
# These say that the request was not acted on. The others often follow a write, so no call is sent again after them.
UNREAD = (307, 308)


def within_origin(url: URL, location: str) -> URL | None:
    """The address that `location` names, if it has the origin of `url` or is that host's upgrade to HTTPS."""
    try:
        moved = url.join(URL(location))
        if moved.host == url.host and moved.is_default_port() and url.is_default_port():
            if {url.scheme, moved.scheme} == {"http", "https"}:
                # A server behind a proxy that ends TLS believes that its own scheme is http.
                moved = moved.with_port(None).with_scheme("https")
            elif moved.scheme != url.scheme:
                return None
        elif (moved.scheme, moved.host, moved.port) != (url.scheme, url.host, url.port):
            return None
        return moved.with_user(url.user).with_password(url.password) if url.user or moved.user else moved
    except ValueError:
        return None


def is_lasting(status: int, url: URL, moved: URL) -> bool:
    """Whether later requests go straight there. Frameworks call even a missing slash temporary."""
    return status != 307 or (moved.path.rstrip("/"), moved.query) == (url.path.rstrip("/"), url.query)
