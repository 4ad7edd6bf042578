"""Finding an upstream's authorization server, and proving to it who the gateway is."""

import secrets
import time
from dataclasses import replace

import jwt
from mcp.client.oauth import (
    AuthorizationServerMetadata,
    Challenge,
    Discovery,
    OAuthError,
    OAuthSteps,
    PendingAuthorization,
    StepContext,
    Tokens,
)
from yarl import URL

from callgate_gateway.config.upstream_auth import UpstreamAuth, signing_key

SIGN_IN_ID = "callgate_sign_in"  # Among the `extra` of tokens, which each refresh keeps.

_DISCOVERY_SECONDS = 600
_ASSERTION_SECONDS = 120


def given_issuer(auth: UpstreamAuth) -> str | None:
    """The SDK wants an issuer even where the settings give each endpoint."""
    return auth.issuer or (str(URL(auth.token_url or "").origin()) if _needs_no_discovery(auth) else None)


def _needs_no_discovery(auth: UpstreamAuth) -> bool:
    return bool(auth.token_url and (auth.authorization_url or not auth.signs_in))


class Steps(OAuthSteps):
    """Endpoints in the settings come before discovered ones, which all users share for a while."""

    def __init__(self, auth: UpstreamAuth, *, is_mcp: bool) -> None:
        self._auth, self.is_mcp = auth, is_mcp
        self._discovery: Discovery | None = None
        self._good_until = 0.0

    async def discover(self, ctx: StepContext, /) -> Discovery:
        if self._discovery is None or time.monotonic() > self._good_until:
            try:
                self._discovery = await self._discover(replace(ctx, tokens=None, challenge=None))
            except OAuthError:
                if self._discovery is None:
                    raise
            self._good_until = time.monotonic() + _DISCOVERY_SECONDS
        return self._discovery

    async def finish_authorization(
        self, ctx: StepContext, pending: PendingAuthorization, callback_url: str, /, **params: str | None
    ) -> Tokens:
        tokens = await super().finish_authorization(ctx, pending, callback_url, **params)
        return tokens.model_copy(update={"extra": tokens.extra | {SIGN_IN_ID: secrets.token_hex(8)}})

    async def _discover(self, ctx: StepContext) -> Discovery:
        auth = self._auth
        given = {
            "token_endpoint": auth.token_url,
            "authorization_endpoint": auth.authorization_url,
            "revocation_endpoint": auth.revocation_url,
        }
        given = {name: url for name, url in given.items() if url}
        if _needs_no_discovery(auth):
            fields = {"issuer": given_issuer(auth), "code_challenge_methods_supported": ("S256",), **given}
            server = AuthorizationServerMetadata.model_validate(fields)
            return Discovery(authorization_server=server, resource=ctx.settings.resource or ctx.server_url)
        if not self.is_mcp:  # Or the SDK would post an MCP request to it, to be told this address.
            url = URL(ctx.server_url)
            metadata = f"{url.origin()}/.well-known/oauth-protected-resource{url.raw_path.rstrip('/')}"
            ctx = replace(ctx, challenge=Challenge(server_url=ctx.server_url, params={"resource_metadata": metadata}))
        found = await super().discover(ctx)
        return found.model_copy(update={"authorization_server": found.authorization_server.model_copy(update=given)})


def client_assertion(pem: str, auth: UpstreamAuth, audience: str) -> str:
    """RFC 7523."""
    try:
        key, algorithm = signing_key(pem)
    except ValueError as error:
        raise OAuthError(f"The client's private key {error}") from None
    now, client = int(time.time()), auth.client_id
    claims = {"iss": client, "sub": client, "aud": audience, "jti": secrets.token_hex(16)}
    claims_in_time = claims | {"iat": now, "exp": now + _ASSERTION_SECONDS}
    return jwt.encode(claims_in_time, key, algorithm, {"kid": auth.key_id} if auth.key_id else None)
