"""Which values in callgate.yaml must never be shown."""

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import unquote

from yarl import URL

from callgate_gateway.config.settings import McpSettings, Settings, UpstreamSettings
from callgate_gateway.config.telemetry import SECRET_PREFIX
from callgate_gateway.core.proxies import parse_proxy, proxy_variables_in
from callgate_gateway.core.secret_forms import Finder
from callgate_gateway.core.secret_names import (
    SHORT_CHARS,
    is_ordinary,
    is_secret_name,
    is_short_word,
    is_words,
    looks_random,
    names_identifier,
)
from callgate_gateway.core.secrets import Secret, Secrets
from callgate_registry.files import Location

_HARMLESS_NAME = re.compile(r"accept|content-|user-agent|cache-control|.*version$", re.IGNORECASE)
_MAY_NAME_CREDENTIAL = re.compile(r"(?:^|[_-])(?:key|code|sig|signature|pat|dsn)$", re.IGNORECASE)
_API_VERSION = re.compile(r"(?:api)?v\d+(?:[a-z]+\d*)*|oauth2|[\d.]+")
_SECRETS_IN_AUTH = (("client_secret",), ("private_key",), ("params",))
_SWITCHES = ("true", "false", "none", "null")
_URL = re.compile(r"[a-z][a-z0-9+]*://[^\s\"']+")


def find_secrets(settings: Settings, used: list[tuple[Location, str, str]]) -> Secrets:
    secrets = list(_gateways_own(settings))
    for name, upstream in settings.upstreams.items():
        own = [variable for variable in used if variable[0][:2] == ("upstreams", name)]
        secrets += [_scoped(secret, name) for secret in _upstreams_own(upstream, own)]
    for location, name, value in used:
        if location[:1] != ("upstreams",):
            secrets += [secret for secret in _named(name, value) if secret.sure]
    return Secrets(secrets)


def _scoped(secret: Secret, upstream: str) -> Secret:
    """Only what cannot be there by chance is looked for in other upstreams' replies."""
    value = secret.value
    phrase = len(value) >= 12 and not value.isalnum()
    everywhere = (phrase or not is_ordinary(value)) if secret.sure else looks_random(value) and ":" not in value
    return secret if everywhere else secret._replace(upstream=upstream)


def _gateways_own(settings: Settings) -> Iterator[Secret]:
    for holder in (*settings.agents.values(), *settings.operators.values()):
        yield from map(Secret, holder.key)
    yield from map(Secret, settings.token_key)
    if settings.store:
        yield from map(Secret, (URL(settings.store.url).password or "", settings.store.sentinel_password or ""))
    # Not parsed as a URL, since PostgreSQL's may list several hosts.
    for found in re.finditer(r"://[^:/]*:(.*)@|[?&]password=([^&]*)", settings.audit.database or ""):
        yield from map(Secret, (password := found[1] or found[2] or "", unquote(password)))
    for proxy in proxy_variables_in(os.environ).values():
        yield from _in_proxy(proxy)
    for webhook in settings.webhooks.values():
        yield from (Secret(secret.removeprefix(SECRET_PREFIX).rstrip("=")) for secret in webhook.secret)
        yield from _in_endpoint(webhook.url)
    if otlp := settings.telemetry.otlp:
        yield from _in_endpoint(otlp.url)
        for name, value in otlp.headers.items():
            yield from _named(name, value)


def _in_proxy(value: str) -> Iterator[Secret]:
    if url := parse_proxy(value):
        yield Secret(url.host_port_subcomponent or "", sure=False)
        yield from _in_url(url)


def _in_endpoint(endpoint: str) -> list[Secret]:
    """A receiver's URL is often its key. An error may quote it whole, or only from the path on."""
    url = URL(endpoint)
    tokens = [part for part in (*url.parts, *url.query.values()) if len(part) >= SHORT_CHARS]
    return [Secret(part, sure=False) for part in (endpoint, str(url), url.password or url.user or "", *tokens)]


def _upstreams_own(upstream: UpstreamSettings, variables: list[tuple[Location, str, str]]) -> Iterator[Secret]:
    for name, value in upstream.headers.items():
        yield from _named(name, value)
    address = upstream.url or (upstream.mcp and upstream.mcp.url) or ""
    if address:
        url = URL(address)
        yield Secret(str(url.origin()), sure=False)
        if url.explicit_port:
            yield Secret(url.host_port_subcomponent or "", sure=False)
        yield from _in_url(url)
    for value in upstream.auth.secrets if upstream.auth else ():
        yield from _with_parts(value)
    if upstream.proxy:
        yield from _in_proxy(upstream.proxy)
    if upstream.mcp:
        yield from _handed_to(upstream.mcp)
    for location, name, value in variables:
        if location[2:] in (("url",), ("mcp", "url")):
            yield from _variable_in_url(value, URL(address))
        elif location[2:] == ("openapi",) and "://" in (upstream.openapi or ""):
            yield from _variable_in_url(value, URL(upstream.openapi or ""))
        elif location[2:3] == ("auth",) and location[3:4] not in _SECRETS_IN_AUTH:
            continue  # A sign-in link shows the issuer and the client's id.
        elif not _is_path(value):
            yield from _named(name, value)


def _named(name: str, value: str) -> Iterator[Secret]:
    if value.lower() in _SWITCHES:
        return
    if is_secret_name(name):
        yield from _with_parts(value)
    elif _MAY_NAME_CREDENTIAL.search(name):
        # Two of these signs tell `X-Project-Key: PLATFORM` from a credential.
        signs = names_identifier(name) + is_words(value) + (len(value) < SHORT_CHARS)
        yield from _with_parts(value) if signs < 2 else [Secret(value, sure=False)]
    elif not _HARMLESS_NAME.match(name):
        yield Secret(value, sure=False)
    yield from _in_text(value)


def _with_parts(value: str) -> Iterator[Secret]:
    """An upstream that echoes `Bearer abc` or `session=abc` may echo only `abc`, and a log goes line by line."""
    scheme, _, token = value.partition(" ")
    yield Secret(token if token and scheme.isalpha() and " " not in token else value)
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = b64decode(token).decode().partition(":")
            yield from _login(user, password)
    for pair in (pairs := re.split("[;,] ", value)):
        name, _, part = pair.rstrip("=").replace('"', "").partition("=")
        yield Secret(part, sure=len(pairs) == 1 or is_secret_name(name) or not is_short_word(part))  # `theme=light`
    if "\n" in value:
        lines = (line.strip() for line in value.splitlines())
        yield from (Secret(line) for line in lines if len(line) >= SHORT_CHARS and not line.startswith("-----"))


def _login(user: str, password: str) -> Iterator[Secret]:
    """Many services take their key as the user's name, with no password or a dummy."""
    yield Secret(password)
    yield Secret(user, sure=len(password) < 4 or (len(user) >= 12 and not is_words(user) and "@" not in user))
    yield Secret(b64encode(f"{user}:{password}".encode()).decode())


def _in_url(url: URL) -> Iterator[Secret]:
    if url.user or url.password:
        yield from _login(url.user or "", url.password or "")
    for name, value in url.query.items():
        yield from _named(name, value)
    yield from (Secret(part, sure=False) for part in url.parts if looks_random(part))


def _variable_in_url(value: str, url: URL) -> Iterator[Secret]:
    """It is a credential, unless it says where the service is: then the tokens in it are, and links still work."""
    plain, host = unquote(value), f"{url.scheme}://{url.host}:{url.port}"
    if plain.lower() in host:
        return
    if "://" not in plain and not plain.startswith("/") and f"{url.host}" not in plain.lower().partition("/")[0]:
        yield from map(Secret, (value, plain) if not _API_VERSION.fullmatch(plain) else ())
    elif len(url.path.rstrip("/").rpartition("/")[2]) >= 8:
        yield Secret(url.path.rstrip("/"), sure=False)
    parameters = (item for name, item in url.query.items() if not _HARMLESS_NAME.match(name))
    for part in (*url.parts, *parameters):
        if part in plain and len(part) >= 6 and not _API_VERSION.fullmatch(part):
            pieces = [part, *filter(looks_random, part.split(":"))]
            yield from map(Secret, pieces if len(part) >= SHORT_CHARS or not is_words(part) else ())


def _handed_to(server: McpSettings) -> Iterator[Secret]:
    for name, value in server.env.items():
        if os.path.isabs(value) and os.path.isdir(value):  # As in PWD, which is named like a password.
            continue
        yield from (secret for secret in _named(name, value) if secret.sure or not _is_setting(secret.value))
    yield from in_command(server.command)


def in_command(words: Sequence[str]) -> Iterator[Secret]:
    for index, start in Finder().in_words(words):
        yield from _with_parts(words[index][start:])
    for flag, word in zip(("", *words), words, strict=False):
        name, equals, value = word.partition("=")
        if not equals or "://" in name:
            name, value = flag if flag.startswith("-") else "", word
        yield from (secret for secret in _named(name, value) if secret.sure or looks_random(secret.value))
        yield from _in_text(word)


def _in_text(text: str) -> Iterator[Secret]:
    """One value may be a header, a connection string or JSON, with a secret inside."""
    yield from (secret for start, end in Finder().spans(text) for secret in _with_parts(text[start:end]))
    for address in _URL.findall(text):
        with suppress(ValueError):
            yield from _in_url(URL(address))


def _is_setting(value: str) -> bool:
    return is_ordinary(value) or _is_path(value) or "://" in value


def _is_path(value: str) -> bool:
    """A token in base64 may start with a slash too, but not in a folder that exists."""
    folder = os.path.dirname(value)
    return value.startswith(("./", "../", "~/")) or os.path.exists(value) or (folder != "/" and os.path.isdir(folder))
