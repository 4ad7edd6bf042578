"""Who an upstream is told is calling, and the token that proves it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from callgate_gateway.config.deployment import Deployment
from callgate_gateway.config.upstream_auth import header_key
from callgate_gateway.core.call import Agent
from callgate_gateway.upstreams.credentials.identity import Identities, Identity
from callgate_gateway.upstreams.credentials.vault import Vault

if TYPE_CHECKING:
    from callgate_gateway.upstreams.credentials.oauth import OAuthClient

AUTHORIZATION = "Authorization"


class Credentials:
    def __init__(self, name: str, deployment: Deployment, vault: Vault) -> None:
        settings = deployment.settings.upstreams[name]
        self.auth = settings.auth
        self.per_user = bool(self.auth and self.auth.per_user)
        self.identities = Identities(name, settings)
        self.user_of = self.identities.user_of
        self.reserved = {*map(header_key, [*settings.caller_headers, *([AUTHORIZATION] if self.auth else [])])}
        self.oauth: OAuthClient | None = None
        if self.auth:
            from callgate_gateway.upstreams.credentials import oauth  # The SDK's client is slow to import.

            self.oauth = oauth.OAuthClient(name, settings, deployment.folder, vault)

    def identify(self, agent: Agent) -> Identity:
        """Raises Refused."""
        identity = self.identities.of(agent)
        return replace(identity, jwt=agent.jwt) if self.identities.exchanges else identity


def credentials_for(name: str, deployment: Deployment, vault: Vault) -> Credentials | None:
    settings = deployment.settings.upstreams[name]
    return Credentials(name, deployment, vault) if settings.auth or settings.caller_headers else None
