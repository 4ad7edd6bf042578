"""The `jwt` section of callgate.yaml."""

import re
from ipaddress import ip_address
from typing import Annotated, Literal

from pydantic import AfterValidator, Field
from yarl import URL

from callgate_registry.models import AnyCase, OneOrMany, Seconds, Section

Role = Literal["admin", "approver", "auditor"]  # From the most powerful to the least.


def secure_url(value: str) -> str:
    """Whoever can alter a key set in transit can be any agent or operator."""
    url = URL(value)
    try:
        is_local = ip_address(url.host or "").is_loopback
    except ValueError:
        is_local = url.host == "localhost"
    if not url.host or url.user or url.password or url.scheme not in (("https", "http") if is_local else ("https",)):
        raise ValueError("should be an https:// URL with no login in it; http:// is only for loopback")
    return value


def _origin(value: str) -> str:
    url = URL(value)
    if url.scheme not in ("http", "https") or not url.host or url.path_qs not in ("", "/"):
        raise ValueError("should be a scheme and a host with no path, such as https://gateway.example.com")
    return str(url.origin())


def token_type(value: str) -> str:
    """It is a media type, which may leave out `application/` (RFC 7515)."""
    return value.lower().removeprefix("application/")


def _scope(value: str) -> str:
    if not re.fullmatch(r"[!#-\[\]-~]+", value):
        raise ValueError("should be one scope, in ASCII with no space, quote or backslash; give several as a list")
    return value


Scope = Annotated[str, AfterValidator(_scope)]
SecureUrl = Annotated[str, AfterValidator(secure_url)]
Filled = Annotated[str, Field(min_length=1)]
Origin = Annotated[str, AfterValidator(_origin)]
TokenType = Annotated[Filled, AfterValidator(token_type)]


class JwtSettings(Section):
    issuer: SecureUrl
    """The identity provider, exactly as its tokens' `iss` names it. It is `https`, except on loopback."""
    audience: Annotated[tuple[Filled, ...], Field(min_length=1), OneOrMany]
    """What a token's `aud` must hold, or a list of which it must hold one. Use a value that no other service uses. MCP
    clients ask for a token for the gateway's `/mcp` URL, or for its origin on other paths. List those if your provider
    copies them into `aud`."""
    scopes: Annotated[tuple[Scope, ...], OneOrMany] = ()
    """The scopes that clients are told to ask the provider for. To require one, grant by it in policy."""
    token_types: Annotated[tuple[TokenType, ...], Field(min_length=1), OneOrMany] = ("at+jwt", "jwt", "jose")
    """What a token's `typ` header may be. No header counts as `jwt`. With only `at+jwt`, ID tokens are refused."""
    jwks_url: SecureUrl | None = None
    """The provider's key set. By default it is discovered, by OpenID Connect or else RFC 8414, with no redirects."""
    name_claim: Filled = "sub"
    """The claim that names the agent or operator, or a dotted path to it. Choose one that callers cannot edit. A name
    has up to 128 printable characters, starts with a letter, digit or `_`, and has no `*`, `?` or `[`."""
    roles_claim: Filled = "roles"
    """The claim that holds roles, as a list or as space-separated text such as `scope`, or a dotted path to it."""
    operator_roles: dict[Filled, Annotated[Role, AnyCase]] = Field(default={})
    """Values of the roles claim that make a token an operator's, each with the role it gives. The highest wins."""
    outage_grace: Seconds = 3_600
    """How long known keys keep working once they are due for a refresh that the provider does not answer."""
    public_url: Origin | None = None
    """The gateway's scheme and host as clients know them; by default, each request's. Set it behind a proxy."""
