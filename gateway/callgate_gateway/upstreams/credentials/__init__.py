"""Who an upstream is told is calling, and the token that proves it."""

from callgate_gateway.config.deployment import Deployment
from callgate_gateway.upstreams.credentials.vault import Vault


def credentials_for(name: str, deployment: Deployment, vault: Vault) -> None:
    return None
