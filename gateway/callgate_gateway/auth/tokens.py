"""Who is calling, by a JWT from the team's identity provider."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from callgate_gateway.auth.identity import Operator, hash_key
from callgate_gateway.config.jwt import JwtSettings, Role, token_type
from callgate_gateway.config.settings import Settings
from callgate_gateway.core.call import Agent, Jwt
from callgate_gateway.core.clock import Clock

if TYPE_CHECKING:
    from callgate_gateway.auth.jwks import Jwk, KeySet

ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
LEEWAY_SECONDS = 30
MAX_TOKEN_CHARS = 16_384
MAX_NAME_CHARS = 128
MAX_CACHED = 4_096

_NAME = re.compile(rf"\w[^*?\[]{{0,{MAX_NAME_CHARS - 1}}}(?<! )")  # Written into a rule, it must not be a glob.


class BadToken(Exception):
    """Completes the sentence "The token …". It is shown to the caller, so it quotes nothing of the token."""


class KeysUnavailable(BadToken):
    """The token may be good. A client that was told otherwise would discard it, and send its user to sign in."""


@dataclass(frozen=True, slots=True)
class _Verified:
    holder: Agent | Operator
    settings: JwtSettings  # Under any others it is verified again.
    key_id: str | None
    key: "Jwk"
    starts: float
    expires: float


class Tokens:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._keys: KeySet | None = None
        self._cache: dict[str, _Verified] = {}

    async def holder(self, token: str, settings: Settings) -> Agent | Operator | None:
        """None for what is no token at all. Raises BadToken."""
        if settings.jwt is None or token.count(".") != 2:
            return None
        verified, now = await self._verified(token, settings.jwt), self._clock.now()
        if now - LEEWAY_SECONDS >= verified.expires:
            raise BadToken("has expired")
        if now + LEEWAY_SECONDS < verified.starts:
            raise BadToken("is not valid yet")
        if verified.holder.name in settings.agents or verified.holder.name in settings.operators:
            raise BadToken("has the name of an agent or operator who signs in with a key")
        return verified.holder

    def close(self) -> None:
        if self._keys:
            self._keys.close()

    async def _verified(self, token: str, settings: JwtSettings) -> _Verified:
        known = self._cache.get(digest := hash_key(token))
        if known and known.settings is settings and known.key in await self._find_keys(known.key_id, settings):
            return known
        key_id, algorithm = _header(token, settings)
        verified = _verify(token, key_id, algorithm, await self._find_keys(key_id, settings), settings)
        if len(self._cache) >= MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        self._cache[digest] = verified
        return verified

    async def _find_keys(self, key_id: str | None, settings: JwtSettings) -> "list[Jwk]":
        # The keys outlive a reload, so that an edit made while the provider is down locks nobody out.
        if self._keys is None or self._keys.source != (settings.issuer, settings.jwks_url):
            from callgate_gateway.auth.jwks import KeySet

            self._keys = KeySet(settings.issuer, settings.jwks_url, self._clock)
        keys = await self._keys.find(key_id, settings.outage_grace)
        if keys is None:
            raise KeysUnavailable("cannot be checked now, because the identity provider's keys could not be fetched")
        return keys


def _verify(token: str, key_id: str | None, algorithm: str, keys: "list[Jwk]", settings: JwtSettings) -> _Verified:
    for key in keys:
        if key.get("alg", algorithm) == algorithm and (claims := _claims(token, key, algorithm, settings)):
            starts, expires = claims.get("nbf", 0), claims.get("exp")
            if not _is_time(expires) or not _is_time(starts):
                raise BadToken("needs an exp claim; exp and nbf are times in seconds")
            return _Verified(_holder(token, claims, settings), settings, key_id, key, starts, claims["exp"])
    raise BadToken("is not signed by a key of the identity provider")


def _header(token: str, settings: JwtSettings) -> tuple[str | None, str]:
    import jwt

    if len(token) > MAX_TOKEN_CHARS:
        raise BadToken(f"is over {MAX_TOKEN_CHARS} characters")
    try:
        header = jwt.get_unverified_header(token)
    except (jwt.PyJWTError, RecursionError):
        raise BadToken("is not a well-formed JWT") from None
    if header.get("alg") not in ALGORITHMS:
        raise BadToken(f"should be signed with one of {', '.join(ALGORITHMS)}")
    # A provider signs logout tokens, security events and grants with the same keys (RFC 8725).
    if token_type(str(header.get("typ", "JWT"))) not in settings.token_types:
        raise BadToken(f"is not an access token: its typ header should be {' or '.join(settings.token_types)}")
    return header.get("kid"), header["alg"]


def _claims(token: str, key: "Jwk", algorithm: str, settings: JwtSettings) -> dict[str, Any] | None:
    """None if this key did not sign it. Times are left to the caller, who has the clock."""
    import jwt

    try:
        return jwt.decode(
            token,
            jwt.PyJWK(key, algorithm),
            [algorithm],
            {"verify_exp": False, "verify_nbf": False, "verify_iat": False, "enforce_minimum_key_length": True},
            audience=settings.audience,
            issuer=[settings.issuer],
        )
    except jwt.InvalidAudienceError:
        raise BadToken("is for another audience") from None
    except jwt.InvalidIssuerError:
        raise BadToken("is from another issuer") from None
    except jwt.MissingRequiredClaimError as error:
        raise BadToken(f"has no {error.claim} claim") from None
    except (jwt.InvalidSignatureError, jwt.InvalidKeyError, jwt.PyJWKError):
        return None
    except jwt.PyJWTError:
        raise BadToken("is not a well-formed JWT") from None


def _is_time(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _holder(token: str, claims: dict[str, Any], settings: JwtSettings) -> Agent | Operator:
    name = _claim(claims, settings.name_claim)
    if not isinstance(name, str) or not name.isprintable() or not _NAME.fullmatch(name):
        raise BadToken(
            f"needs a name in its {settings.name_claim} claim: up to {MAX_NAME_CHARS} printable characters that start "
            "with a letter or digit, with no *, ? or ["
        )
    roles = _roles(claims, settings.roles_claim)
    granted = {settings.operator_roles.get(role) for role in roles}
    for role in get_args(Role):
        if role in granted:
            return Operator(name, role)
    if not settings.operator_roles.keys().isdisjoint(roles):
        raise BadToken("has an operator's role that was revoked")
    try:
        return Agent(name, roles, msgspec.json.encode(claims, order="sorted"), Jwt(token, claims["exp"]))
    except UnicodeEncodeError:
        raise BadToken("has a claim that is not valid Unicode") from None


def _roles(claims: dict[str, Any], path: str) -> tuple[str, ...]:
    value = _claim(claims, path)
    roles = value.split() if isinstance(value, str) else [] if value is None else value
    # Dropping a role that cannot be read could lift a deny rule.
    if not isinstance(roles, list) or not all(isinstance(role, str) and role.isprintable() for role in roles):
        raise BadToken(f"should have text or a list of text in its {path} claim")
    return tuple(sorted(set(roles)))


def _claim(claims: object, path: str) -> Any:
    """A claim's own name may hold dots, as `https://example.com/roles` and `kubernetes.io` do."""
    if not isinstance(claims, dict):
        return None
    if path in claims:
        return claims[path]
    outer = max((name for name in claims if path.startswith(f"{name}.")), key=len, default=None)
    return None if outer is None else _claim(claims[outer], path[len(outer) + 1 :])
