"""An upstream's `auth` and `caller_headers`."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from callgate_gateway.config.checks import is_http, must, parse_url
from callgate_gateway.policy.conditions import Expression, InvalidExpression
from callgate_gateway.policy.inputs import Reads
from callgate_registry.models import AnyCase, OneOrMany, Section
from callgate_registry.routes import as_text

if TYPE_CHECKING:
    from jwt.algorithms import AllowedPrivateKeys

    from callgate_gateway.config.settings import Settings, UpstreamSettings

_MIN_KEY_CHARS = 32
_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_TRANSPORTS_OWN = re.compile(r"host|connection|transfer-encoding|upgrade|te|accept|content-.*|mcp-.*")
_PROTOCOLS_OWN = {"grant_type", "client_id", "client_secret", "scope", "resource", "redirect_uri", "state", "code"}


@lru_cache(maxsize=1024)
def compiled(text: str) -> Expression:
    return Expression(text, boolean=False)


def header_key(name: str) -> str:
    """CGI and WSGI servers read `X_User` and `X.User` as `X-User`."""
    return re.sub(r"[_.]", "-", name.lower())


def signing_key(pem: str) -> "tuple[AllowedPrivateKeys, str]":
    """The key and its JWS algorithm. Raises ValueError."""
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    with suppress(ValueError, TypeError):
        key = load_pem_private_key(pem.encode(), None, unsafe_skip_rsa_key_validation=True)  # That would stall calls.
        if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES:
            return key, _CURVES[key.curve.name]
        if isinstance(key, rsa.RSAPrivateKey | ed25519.Ed25519PrivateKey):
            return key, "RS256" if isinstance(key, rsa.RSAPrivateKey) else "EdDSA"
    raise ValueError("should be an unencrypted RSA, EC or Ed25519 private key in PEM")


def _reading_only(*variables: str) -> AfterValidator:
    def check(text: str) -> str:
        try:
            reads = Reads.of(compiled(text).root)
        except InvalidExpression as error:
            raise ValueError(f"bad expression: {error}") from None
        if "labels" in reads["agent"].fields:
            raise ValueError("cannot read agent.labels, which only policy sees")
        others = {"args", "tool", "run", "call", "now"} & reads.fields.keys()
        others -= {each.partition(".")[0] for each in variables}
        if others or reads["run"].uses or reads["run"].fields.keys() - {"id"}:
            raise ValueError(f"may read only {', '.join(variables)}")
        return text

    return AfterValidator(check)


def _is_endpoint(value: str) -> bool:
    return is_http(value) and not (parse_url(value).fragment or parse_url(value).user)


_Text = Annotated[str, BeforeValidator(lambda value: as_text(value) if isinstance(value, int | float) else value)]
_Filled = Annotated[_Text, must(bool, "cannot be empty")]
_Endpoint = Annotated[str, must(_is_endpoint, "should be an https:// URL, with no user name or fragment")]
_Scopes = Annotated[
    tuple[Annotated[str, must(re.compile(r"[!#-\[\]-~]+").fullmatch, "is not a scope")], ...],
    BeforeValidator(lambda value: value.split() if isinstance(value, str) else value),
]
_Parameters = dict[Annotated[str, must(lambda name: name not in _PROTOCOLS_OWN, "is set by the gateway")], _Text]
CallerHeaders = dict[
    Annotated[
        str,
        must(_HEADER_NAME.fullmatch, "is not a header name"),
        must(lambda name: not _TRANSPORTS_OWN.fullmatch(name.lower()), "is set by the gateway"),
    ],
    Annotated[_Text, _reading_only("agent", "tool", "run.id")],
]
_SHORT_KEY = f"should be at least {_MIN_KEY_CHARS} random characters, as `openssl rand -hex 32` prints"
TokenKeys = Annotated[tuple[Annotated[str, must(lambda key: len(key) >= _MIN_KEY_CHARS, _SHORT_KEY)], ...], OneOrMany]


class UpstreamAuth(Section):
    grant: Annotated[Literal["client_credentials", "token_exchange", "authorization_code"], AnyCase]
    """The gateway's own token, one in exchange for the caller's JWT, or one that each user signs in for."""
    issuer: _Endpoint | None = None
    """The authorization server, whose endpoints are discovered. By default, the one that the upstream names. The first
    that it names is kept, so that it cannot later redirect your secret."""
    token_url: _Endpoint | None = None
    """The token endpoint, in place of discovery."""
    authorization_url: _Endpoint | None = None
    """Where users sign in, for a server that publishes no metadata. It needs `token_url`."""
    revocation_url: _Endpoint | None = None
    """Where tokens are revoked, for a server that publishes no metadata."""
    client_id: _Filled | None = None
    """The gateway's client. Without one, `authorization_code` registers itself."""
    client_secret: _Filled | None = Field(default=None, repr=False)
    """The client's secret."""
    private_key: Annotated[str, must(signing_key)] | None = Field(default=None, repr=False)
    """An RSA, EC or Ed25519 key in PEM, with which the client signs in (`private_key_jwt`)."""
    private_key_file: _Filled | None = None
    """A file that holds that key. It is read for each token request."""
    key_id: _Filled | None = None
    """The `kid` under which the authorization server knows that key."""
    scopes: _Scopes | None = None
    """The scopes to ask for. By default the server's own choice, or for a sign-in those that the upstream names."""
    resource: Annotated[str, must(lambda value: parse_url(value).scheme, "is not a URI")] | Literal[False] | None = None
    """The `resource` that tokens are asked for. By default the upstream's URL; `false` sends none. Entra needs
    `false`."""
    audience: _Filled | None = None
    """The `audience` that tokens are asked for, where the server wants one."""
    params: _Parameters = Field(default={}, repr=False)
    """More fields for each token request."""
    authorization_params: _Parameters = Field(default={})
    """More parameters for the page where users sign in, such as `access_type: offline`."""
    user: Annotated[str, _reading_only("agent")] = "agent.name"
    """CEL on `agent`: whose token and MCP session a call uses. Two agents with the same user share that user's
    token."""
    allow_http: bool = False
    """Allow an authorization server at an http:// address that is not loopback."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        proofs = [key for key in ("client_secret", "private_key", "private_key_file") if getattr(self, key)]
        if len(proofs) > 1:
            raise ValueError(f"takes only one of {' and '.join(proofs)}")
        if not self.client_id and (proofs or not self.signs_in):
            raise ValueError("needs client_id")
        if not proofs and not self.per_user:
            raise ValueError("client_credentials needs client_secret, private_key or private_key_file")
        if self.key_id and not (self.private_key or self.private_key_file):
            raise ValueError("key_id is only for a private key")
        if "user" in self.model_fields_set and not self.per_user:
            raise ValueError("user is not for client_credentials, whose one token is the gateway's own")
        if (self.authorization_url or self.authorization_params) and not self.signs_in:
            raise ValueError("authorization_url and authorization_params are only for authorization_code")
        if self.authorization_url and not (self.token_url and self.client_id):
            raise ValueError("authorization_url needs token_url and client_id")
        for key in ("issuer", "token_url", "authorization_url", "revocation_url"):
            url = parse_url(getattr(self, key) or "")
            if url.scheme == "http" and not (self.allow_http or _LOOPBACK.fullmatch(url.host or "")):
                raise ValueError(f"{key} would carry credentials in the clear; use https://, or set allow_http")
        return self

    def key_file_problem(self, folder: Path) -> str | None:
        try:
            if self.private_key_file:
                signing_key((folder / self.private_key_file).read_text(errors="replace"))
        except OSError as error:
            return f"private_key_file cannot be read: {error.strerror}"
        except ValueError as error:
            return f"private_key_file {error}"
        return None

    @property
    def per_user(self) -> bool:
        return self.grant != "client_credentials"

    @property
    def signs_in(self) -> bool:
        return self.grant == "authorization_code"

    @property
    def secrets(self) -> list[str]:
        return [value for value in (self.client_secret, self.private_key) if value]


def check_credentials(upstream: "UpstreamSettings") -> None:
    if upstream.mcp and upstream.mcp.command and (upstream.auth or upstream.caller_headers):
        raise ValueError("auth and caller_headers cannot reach a command; they need mcp.url")
    setters = {header_key(name): "headers" for name in upstream.headers}
    if parse_url(upstream.url or (upstream.mcp and upstream.mcp.url) or "").user:
        setters["authorization"] = "the login in its URL"
    wanted = [("Authorization", "auth")] if upstream.auth else []
    for name, setter in (*wanted, *((name, "caller_headers") for name in upstream.caller_headers)):
        if other := setters.get(header_key(name)):
            raise ValueError(f"{name} is set by both {other} and {setter}")
        setters[header_key(name)] = setter


def check_token_key(settings: "Settings") -> None:
    for name, upstream in settings.upstreams.items():
        if (auth := upstream.auth) is None:
            continue
        if auth.grant == "token_exchange" and settings.jwt is None:
            raise ValueError(f"{name} exchanges callers' JWTs, so the gateway needs `jwt`")
        if settings.store and not (settings.token_key or auth.secrets or auth.private_key_file):
            raise ValueError(f"replicas need token_key to encrypt the tokens of {name}, whose client has no secret")
