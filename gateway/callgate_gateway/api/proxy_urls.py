"""A service's own URLs, as a client of the reverse proxy must be given them."""

from yarl import URL


def through_gateway(reference: str, *, upstream: URL, path: str, proxy: str) -> str:
    """`upstream` is the service's base URL, `path` what was asked of it, and `proxy` the same base at the gateway.

    The answer is absolute: a client would resolve a relative one against the gateway, and reach some other route.
    """
    prefix = upstream.raw_path.rstrip("/")
    try:
        url = upstream.origin().with_path(prefix + path, encoded=True).join(URL(reference, encoded=True))
        # A service behind a load balancer often has its own scheme wrong.
        same_port = url.port == upstream.port or (url.is_default_port() and upstream.is_default_port())
        is_own = url.scheme in ("http", "https") and same_port and (url.raw_host or "").lower() == upstream.raw_host
    except ValueError:
        return reference
    if is_own and f"{url.raw_path}/".startswith(f"{prefix}/"):
        return proxy + url.raw_path_qs.removeprefix(prefix) + (f"#{url.raw_fragment}" if url.raw_fragment else "")
    return str(url)
