"""One upstream's OAuth client. The SDK renews each token once, under a lock in the store that all replicas share."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from mcp.client import oauth as sdk
from yarl import URL

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.call import Jwt
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.upstreams.credentials.errors import NotEntitled, NoToken, NotSignedIn
from callgate_gateway.upstreams.credentials.identity import Identity, digest_of
from callgate_gateway.upstreams.credentials.issuer import SIGN_IN_ID, Steps, client_assertion, given_issuer
from callgate_gateway.upstreams.credentials.issuer_http import cause_of, description_of, issuer_client
from callgate_gateway.upstreams.credentials.token_store import TokenStore
from callgate_gateway.upstreams.credentials.vault import GATEWAY, Vault

log = logging.getLogger("callgate.upstream")

WAIT_SECONDS = 10.0  # A call gives up on the issuer then, though the request carries on.
_EARLY_WAIT_SECONDS = 1.0  # While the token that is being replaced still works.
_SUBJECT: ContextVar[Jwt] = ContextVar("subject")


@dataclass(frozen=True)
class SignedIn:
    user: str
    since: float
    renewed: float


@dataclass(frozen=True)
class Revoked:
    deleted: bool
    at_issuer: bool


async def _token_exchange(_: sdk.GrantContext) -> Mapping[str, str]:
    """RFC 8693."""
    return {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": _SUBJECT.get().value,
        "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
    }


_GRANTS: dict[str, sdk.Grant] = {"client_credentials": sdk.client_credentials, "token_exchange": _token_exchange}


async def _signed_in(store: TokenStore) -> list[SignedIn]:
    return [SignedIn(each.user_id.replace(GATEWAY, ""), each.since, each.renewed) for each in await store.latest()]


class RemovedClient:
    """Of an upstream that no longer has `auth`. Its tokens would be used again if that came back."""

    def __init__(self, name: str, vault: Vault) -> None:
        self._store = TokenStore(name, vault)

    async def signed_in(self) -> list[SignedIn]:
        return await _signed_in(self._store)

    async def revoke(self, user: str) -> Revoked:
        await self._store.delete_all(user or GATEWAY)
        return Revoked(deleted=True, at_issuer=False)


class OAuthClient:
    def __init__(self, name: str, settings: UpstreamSettings, folder: Path, vault: Vault) -> None:
        assert settings.auth
        self.on_sign_in: Callable[[str], None] = lambda user: None
        self.on_revoke: Callable[[str], None] = lambda user: None
        self._name, self._auth, self._folder, self._vault = name, settings.auth, folder, vault
        self._url = str(URL(settings.address).with_query(None))
        auth = self._auth
        # Tokens are filed under all that says where they go and what they are for, so an edit sends none elsewhere.
        where = settings.address, auth.issuer, auth.token_url, auth.client_id, auth.resource, auth.audience
        self._account = digest_of(*where, auth.grant, auth.user, auth.params, sorted(auth.scopes or ()))
        self._store = TokenStore(name, vault, self._client_secrets)
        self._steps = Steps(auth, is_mcp=settings.mcp is not None)
        self._http = partial(issuer_client, settings.network(name, folder))
        self._settings: sdk.ServerSettings | None = None
        self.problem: str | None = None  # Why the issuer last gave no token, until it gives one.
        self._app = sdk.OAuthApp(
            "Callgate",
            store=self._store,
            server_settings=self._server_settings,
            steps=self._steps,
            http_client_factory=self._http,
        )

    async def token(self, identity: Identity | None, *, rejected: str | None = None, seconds: float = inf) -> str:
        """A token to send, other than the one that was `rejected`. Raises NoToken, or Unavailable for the store."""
        if self._auth.grant == "token_exchange" and not (identity and identity.jwt):
            raise NotEntitled("it exchanges the caller's JWT for a token, and this caller used a key")
        auth = self._auth_of(identity.user, identity.claims_digest) if identity else self._auth_of("")
        held, seconds = None, min(seconds, WAIT_SECONDS)
        try:
            if self._settings and (tokens := await auth.get_tokens()) and tokens.access_token != rejected:
                if not tokens.expires_soon:
                    return tokens.access_token
                held = tokens
            # A task of its own, since a refresh token is spent even if this caller stops waiting.
            renewal = self._vault.renewals.spawn(self._renew(auth, identity, rejected))
            renewal.add_done_callback(lambda _: renewal.cancelled() or renewal.exception())
            await asyncio.wait([renewal], timeout=_EARLY_WAIT_SECONDS if held else seconds)
            if held and not renewal.done():
                if not held.expired:
                    return held.access_token
                await asyncio.wait([renewal], timeout=seconds)
            if not renewal.done():
                raise sdk.OAuthUnavailableError("It did not answer in time")
            self.problem = None if renewal.exception() is None else self.problem
            return renewal.result()
        except sdk.OAuthError as error:
            raise self._explain(error) from None

    async def start_authorization(
        self, user: str, *, session_id: str, redirect_uri: str, data: Mapping[str, Any] | None = None
    ) -> str:
        """The address of the issuer's page."""
        auth = self._auth_of(user)
        return (await auth.start_authorization(session_id=session_id, redirect_uri=redirect_uri, data=data)).url

    async def finish_authorization(self, callback_url: str, *, user: str, session_id: str) -> Mapping[str, Any]:
        result = await self._auth_of(user).finish_authorization(callback_url, session_id=session_id)
        self.on_sign_in(user)
        return result.data

    async def has_token(self, user: str) -> bool:
        return (await self._auth_of(user).status()).state == "authorized"

    async def sign_in_id(self, user: str) -> str:
        """It changes when the user signs in again, perhaps to another account. Raises NoToken or Unavailable."""
        try:
            tokens = await self._auth_of(user).get_tokens() if self._auth.signs_in else None
        except sdk.OAuthError as error:
            raise self._explain(error) from None
        return str(tokens.extra.get(SIGN_IN_ID, "")) if tokens else ""

    async def signed_in(self) -> list[SignedIn]:
        """Also those whose tokens date from earlier settings, which can be revoked though they are not used."""
        return await _signed_in(self._store)

    async def revoke(self, user: str) -> Revoked:
        listed, at_issuer = await self._store.listed(user_id := user or GATEWAY), []
        for each in listed:
            auth = self._app.auth(self._url, user_id=user_id, account=each.account)
            at_issuer.append((each.account or "").startswith(self._account) and await auth.delete_tokens())
        await self._store.delete_all(user_id)
        self.on_revoke(user)
        return Revoked(bool(listed), bool(listed) and all(at_issuer))

    def _auth_of(self, user: str, claims_digest: str = "") -> sdk.UserAuth:
        return self._app.auth(self._url, user_id=user or GATEWAY, account=self._account + claims_digest)

    async def _renew(self, auth: sdk.UserAuth, identity: Identity | None, rejected: str | None) -> str:
        if identity and identity.jwt:
            _SUBJECT.set(identity.jwt)
        return await auth.get_access_token(rejected_token=rejected)

    def _explain(self, error: sdk.OAuthError) -> Exception:
        if error.reason == "store_failed" or isinstance(error.__cause__, Unavailable):
            return Unavailable("the store of tokens cannot be reached")
        said = cause_of(error)
        if isinstance(error, sdk.AuthorizationRequiredError):
            return NotSignedIn("its user has not signed in")
        if self._auth.grant == "token_exchange" and error.error_code in ("invalid_grant", "invalid_request"):
            return NotEntitled(f"its authorization server would not exchange the caller's JWT ({said})")
        transient = isinstance(error, sdk.OAuthUnavailableError)
        if error.reason == "metadata_not_found":
            said = "no OAuth metadata was found at auth.issuer; correct it, or set auth.token_url"
            if not self._auth.issuer:
                said = "the upstream names none that publishes metadata; set auth.issuer or auth.token_url"
        elif self._auth.token_url and "token request failed with HTTP 404" in said:  # A repeat has no response.
            transient, said = False, f"{said}; check auth.token_url"  # The SDK takes it for an outage.
        fault = f"authorization server {'is unavailable' if transient else 'gave no usable token'} ({said})"
        if (problem := f"Its {fault}.") != self.problem:
            log.warning("%s: its %s.%s", self._name, fault, description_of(error))
            self.problem = problem
        return NoToken(f"its {fault}", transient=transient, retry_after=error.retry_after)

    async def _server_settings(self, _: sdk.AuthContext) -> sdk.ServerSettings:
        if self._settings:
            return self._settings
        auth = self._auth
        both: dict[str, str | None] = {"resource": None} if auth.resource is False else {}
        both |= {"audience": auth.audience} if auth.audience else {}
        settings = sdk.ServerSettings(
            resource=auth.resource or None,
            scopes=auth.scopes if auth.signs_in else auth.scopes or (),
            authorization_params=both | auth.authorization_params,
            assume_pkce_support=True,  # Entra supports it and does not say so.
            allow_fixed_redirect_uri=True,  # Each upstream has its own, and one issuer.
            allow_insecure_http=True,  # The settings have been checked. Discovered addresses still are.
        )
        issuer = given_issuer(auth) or await self._named_issuer(settings)
        signer = self._sign if auth.private_key or auth.private_key_file else None
        client = None
        if auth.client_id:
            client = sdk.RegisteredClient(
                issuer=issuer, client_id=auth.client_id, client_secret=auth.client_secret, assertion_provider=signer
            )
        grant, params = _GRANTS.get(auth.grant), both | auth.params
        self._settings = replace(settings, issuer=issuer, client=client, grant=grant, token_params=params)
        return self._settings

    async def _named_issuer(self, settings: sdk.ServerSettings) -> str:
        """The first that the upstream named. It cannot later have the client's secret sent to another."""
        key = f"issuer:{digest_of(self._url, self._auth.client_id)}"
        if known := await self._store.remember(key):
            return known
        context = sdk.StepContext(server_url=self._url, settings=settings, http_client_factory=self._http)
        found = await Steps(self._auth, is_mcp=self._steps.is_mcp).discover(context)
        return await self._store.remember(key, found.authorization_server.issuer) or ""

    async def _sign(self, issuer: str) -> str:
        audience = self._auth.issuer or self._auth.token_url or issuer
        return client_assertion(self._private_key(), self._auth, audience)

    def _private_key(self) -> str:
        try:
            return self._auth.private_key or (self._folder / (self._auth.private_key_file or "")).read_text()
        except (OSError, ValueError):
            raise sdk.OAuthError("The gateway cannot read auth.private_key_file") from None

    def _client_secrets(self) -> list[str]:
        """What every replica knows, and the store does not."""
        return [self._private_key()] if self._auth.private_key_file else self._auth.secrets
