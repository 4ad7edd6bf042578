"""What it takes to serve a browser safely: headers, the cookie, forms and redirects."""

import re
from urllib.parse import parse_qsl, urlencode, urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from callgate_gateway.api.requests import malformed, read_body, too_large
from callgate_gateway.core.errors import Code, Error, Refused

ROOT = "/console"
COOKIE = "callgate_session"
MAX_FORM_BYTES = 64 * 1024
_MAX_FIELDS = 50

_POLICY = "default-src 'none'; style-src 'self'; img-src 'self'; {}frame-ancestors 'none'; base-uri 'none'"
# Browsers hold each redirect after a form to `form-action`, and an issuer may pass its visitor on to any other host.
FORM_LEADS_AWAY = {"Content-Security-Policy": _POLICY.format("")}
RUNS_SCRIPT = {"Content-Security-Policy": _POLICY.format("form-action 'self'; script-src 'self'; connect-src 'self'; ")}
HEADERS = {
    "Content-Security-Policy": _POLICY.format("form-action 'self'; "),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With no-referrer, a browser sends our own forms with `Origin: null`.
    "X-Content-Type-Options": "nosniff",
}

_OWN_ADDRESS = re.compile(rf"{ROOT}(/[\w-]+)*(\?[\w%=&+.~*-]*)?", re.ASCII)


def link(path: str = "", /, **query: object) -> str:
    """Names go in the query, because a browser would resolve a run named `..` in a path."""
    given = {name: value for name, value in query.items() if value is not None and value != ""}
    return ROOT + path + (f"?{urlencode(given)}" if given else "")


def redirect(address: str) -> Response:
    """Only ever to a page of the console."""
    return RedirectResponse(address if _OWN_ADDRESS.fullmatch(address) else ROOT, 303)


def own_address(url: str) -> str | None:
    """The path and query of a URL, as `link` would write them, if that is a page of the console."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] != "done"])
    address = parts.path.rstrip("/") + (f"?{query}" if query else "")
    return address if _OWN_ADDRESS.fullmatch(address) else None


def came_from(request: Request) -> str | None:
    return own_address(request.headers.get("referer", ""))


def set_cookie(request: Request, response: Response, value: str, seconds: int, *, name: str = COOKIE) -> None:
    # A proxy may have ended the TLS. Believing a false header only makes the cookie stricter.
    schemes = request.url.scheme, request.headers.get("x-forwarded-proto", ""), request.headers.get("origin", "")
    secure = any(scheme.startswith("https") for scheme in schemes)
    # Lax, since a link in a chat message must arrive signed in. No GET acts for an operator.
    response.set_cookie(name, value, seconds, path=ROOT, secure=secure, httponly=True, samesite="lax")


def credential(form: dict[str, str]) -> str:
    return form.get("key", "").strip().removeprefix("Bearer ")


def address(request: Request) -> str:
    return request.client.host if request.client else "an unknown address"


def forged() -> Refused:
    message = "This form did not come from a current page of the console, so nothing was done."
    return Refused(Error(Code.DENIED, message, "Open the page again, and send the form from there."))


async def read_form(request: Request) -> dict[str, str]:
    if not _from_own_page(request):
        raise forged()
    if len(body := await read_body(request)) > MAX_FORM_BYTES:
        raise too_large(f"{MAX_FORM_BYTES >> 10} KiB")
    try:
        return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=_MAX_FIELDS))
    except ValueError:
        raise malformed("The form could not be read.", "Open the page again, and send it from there.") from None


def _from_own_page(request: Request) -> bool:
    """Browsers send Sec-Fetch-Site to https and loopback, and Origin everywhere. What sends neither is no browser."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    origin = request.headers.get("origin")
    return origin is None or origin.partition("://")[2] == request.headers.get("host")
