"""Which headers of a service's answer reach the agent, and the URLs in them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from urllib.parse import unquote_plus

from callgate_gateway.core.secret_names import is_secret_name
from callgate_gateway.core.secrets import Scrubber

MAX_HEADERS = 32
MAX_VALUE_BYTES = 8 * 1024
MAX_TOTAL_BYTES = 12 * 1024  # Node reads 16 KiB of headers, and the reverse proxy adds its own.

_FIRST = ("location", "link", "etag")  # Others never crowd these out.
_ONE_URL = re.compile(r"(content-|operation-|resource-)?location|azure-asyncoperation|odata-entityid")
_USEFUL = re.compile(
    rf"link|etag|last-modified|content-(disposition|range)|{_ONE_URL.pattern}"
    r"|preference-applied|deprecation|sunset|upload-(offset|length)|(x-)?rate-?limit(-.*)?"
    r"|(.*-)?(pagination|paging|cursor|continuation(token)?|total(pages|count)?|pages?|next|prev|has-more)(-.*)?"
    r"|x-(count|offset|limit|(result|item|record)s?-count|more-(data|results))"
)
# These are about the connection or the session, or would instruct a browser or a proxy in the gateway's name.
_NEVER = re.compile(
    r".*(cookie|authenticat|authoriz|session|csrf|xsrf).*|connection|keep-alive|te|trailer|transfer-encoding|upgrade"
    r"|proxy-.*|via|date|server|alt-svc|content-(type|length|encoding|md5|digest|security-policy.*)|digest|refresh"
    r"|access-control-.*|strict-transport-security|clear-site-data|cache-control|expires|x-accel-.*|x-sendfile"
    r"|callgate-.*"
)
_CREDENTIAL_PARAMETER = re.compile(
    r"(access|auth|oauth|id|refresh|private)[_-]?token|(api|subscription)[_-]?key|client[_-]?secret|password", re.I
)
_LIKE_A_URL = re.compile(r"(https?://|(/[^\s?]*)?\?)\S+$", re.IGNORECASE)
_LINK_TARGET = re.compile(r'"(?:[^"\\]|\\.)*"?|<([^<>]*)>')  # A quoted title may hold a `<` of its own.
_LOGIN = re.compile(r"^((?:\w+:)?//)[^/?#]*@")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f]")


def choose(received: Iterable[tuple[str, str]], named: Collection[str]) -> dict[str, str]:
    """By lower-case name, with repeats joined. `named` adds to those that are useful from any service."""
    values: dict[str, list[str]] = {}
    hop_by_hop = ""
    for written, value in received:
        name, useful, allowed = _judge(written)
        if allowed and (useful or name in named):
            values.setdefault(name, []).append(_as_text(value))
        elif name == "connection":
            hop_by_hop += f",{value.lower()}"
    if not values:
        return {}
    for name in hop_by_hop.split(","):
        values.pop(name.strip(), None)
    return {name: each[0] if _ONE_URL.fullmatch(name) else ", ".join(each) for name, each in values.items()}


@lru_cache(maxsize=1024)
def _judge(written: str) -> tuple[str, bool, bool]:
    name = written.lower()
    return name, bool(_USEFUL.fullmatch(name)), not (_NEVER.fullmatch(name) or is_secret_name(name))


def _as_text(value: str) -> str:
    """UTF-8 if it is that, and else Latin-1, as browsers read a file's name."""
    try:
        value.encode()
    except UnicodeEncodeError:
        value = value.encode(errors="surrogateescape").decode("latin-1")
    return _CONTROLS.sub(" ", value).strip()


def bounded(headers: Mapping[str, str]) -> dict[str, str]:
    """Those that fit. None is cut short, since part of a URL or a cursor is a wrong one."""
    kept: dict[str, str] = {}
    room = MAX_TOTAL_BYTES
    for name in sorted(headers, key=lambda name: name not in _FIRST):
        size = len(name) + len(headers[name].encode())
        if size <= min(room, MAX_VALUE_BYTES) and len(kept) < MAX_HEADERS:
            kept[name] = headers[name]
            room -= size
    return kept


def with_urls(headers: Mapping[str, str], change: Callable[[str], str]) -> dict[str, str]:
    """With `change` applied to each URL in them."""

    def changed(name: str, value: str) -> str:
        if name == "link":
            return _LINK_TARGET.sub(lambda found: found[0] if found[1] is None else f"<{change(found[1])}>", value)
        return change(value) if _ONE_URL.fullmatch(name) or _LIKE_A_URL.match(value) else value

    return {name: changed(name, value) for name, value in headers.items()}


def without_parameters(url: str, unwanted: Callable[[str, str], bool]) -> str:
    """The rest of the query keeps its spelling, which a cursor or a signature depends on."""
    rest, hash_mark, fragment = url.partition("#")
    path, _, query = rest.partition("?")
    fields = query.split("&")
    kept = [field for field in fields if not unwanted(*map(unquote_plus, field.partition("=")[::2]))]
    if kept == fields:
        return url
    return path + ("?" if kept or not path else "") + "&".join(kept) + hash_mark + fragment


def without_secrets(headers: Mapping[str, str], scrubber: Scrubber) -> dict[str, str]:
    """A credential is taken out of a URL whole, so that the rest can still be followed through the gateway."""

    def is_credential(name: str, value: str) -> bool:
        return bool(_CREDENTIAL_PARAMETER.fullmatch(name)) or scrubber.text(value) != value

    cleaned = with_urls(headers, lambda url: without_parameters(_LOGIN.sub(r"\1", url), is_credential))
    return {name: scrubber.text(value) for name, value in cleaned.items()}
