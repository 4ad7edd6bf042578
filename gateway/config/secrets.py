"""Which values in callgate.yaml must never be shown."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote

from yarl import URL

from gateway.config.settings import Settings, UpstreamSettings
from gateway.config.telemetry import SECRET_PREFIX, secret_parts
from gateway.secrets import Secrets, is_secret_name
from tool_registry.files import Location

_HARMLESS_HEADERS = ("accept", "content-", "user-agent", "cache-control")


def find_secrets(settings: Settings, variables: Iterable[tuple[Location, str, str]]) -> Secrets:
    """Sorts values into credentials, and those that only might be, such as a tenant's name in a header."""
    holders = [*settings.agents.values(), *settings.operators.values()]
    credentials = {key for holder in holders for key in holder.key}
    private: set[str] = set()
    for upstream in settings.upstreams.values():
        for name, value in _named_values(upstream):
            if _names_credential(name):
                credentials.update(_with_parts(value))
            elif not name.lower().startswith(_HARMLESS_HEADERS):
                private.add(value)
        if address := upstream.url or (upstream.mcp and upstream.mcp.url):
            url = URL(address)
            private.update(filter(None, [str(url.origin()), url.host_port_subcomponent if url.explicit_port else None]))
            if url.user or url.password:
                login = f"{url.user or ''}:{url.password or ''}"
                credentials.update([url.password or url.user or "", b64encode(login.encode()).decode()])
    credentials.update(_store_passwords(settings))
    for webhook in settings.webhooks.values():
        credentials.update(secret.removeprefix(SECRET_PREFIX).rstrip("=") for secret in webhook.secret)
        private.update(secret_parts(webhook.url))
    if otlp := settings.telemetry.otlp:
        private.update(secret_parts(otlp.url))
        for name, value in otlp.headers.items():
            (credentials if _names_credential(name) else private).update(_with_parts(value))
    for location, name, value in variables:
        if _names_credential(name):
            credentials.add(value)
        elif location[:1] == ("upstreams",) and "command" not in location:
            private.add(value)
    return Secrets(credentials, private)


def _store_passwords(settings: Settings) -> Iterator[str]:
    if settings.store:
        yield from (URL(settings.store.url).password or "", settings.store.sentinel_password or "")
    # Not parsed as a URL, since PostgreSQL's may list several hosts.
    for found in re.finditer(r"://[^:/]*:(.*)@|[?&]password=([^&]*)", settings.audit.database or ""):
        yield from (password := found[1] or found[2] or "", unquote(password))


def _names_credential(name: str) -> bool:
    last_word = name.lower().replace("-", "_").rpartition("_")[2]
    return is_secret_name(name) or last_word in ("key", "auth", "sig", "signature", "pass", "pat", "code", "dsn")


def _named_values(upstream: UpstreamSettings) -> Iterator[tuple[str, str]]:
    yield from upstream.headers.items()
    yield from URL(upstream.url or (upstream.mcp and upstream.mcp.url) or "").query.items()
    if upstream.mcp:
        for name, value in upstream.mcp.env.items():
            if _names_credential(name):
                yield name, value
            with suppress(ValueError):
                yield "password", URL(value).password or ""
        command = upstream.mcp.command
        for word, following in zip(command, [*command[1:], ""], strict=False):
            flag, equals, value = word.partition("=")
            if flag.startswith("-") and _names_credential(flag):
                yield flag, value if equals else following
            with suppress(ValueError):
                yield "password", URL(value if equals and flag.startswith("-") else word).password or ""


def _with_parts(value: str) -> Iterator[str]:
    """An upstream that echoes `Bearer abc` or `session=abc` may echo only `abc`."""
    scheme, _, token = value.partition(" ")
    yield token if token and scheme.isalpha() else value
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield b64decode(token).decode().partition(":")[2]
    for pair in value.split("; "):
        yield pair.rstrip("=").partition("=")[2]
