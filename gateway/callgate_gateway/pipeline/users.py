"""Telling apart the users who share an agent's name, as far as upstreams do."""

from contextlib import suppress

import msgspec

from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import Refused
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.upstreams.credentials.identity import Identity, digest_of


def principal_at(snapshot: Snapshot, upstream: str, agent: Agent) -> str:
    identity = _identity_at(snapshot, upstream, agent)
    return identity.principal if identity else ""


def user_of(snapshot: Snapshot, agent: Agent) -> str:
    """Upstreams' names are left out, so that adding one that knows users by the same claim changes nothing."""
    if agent.jwt is None:
        return ""
    identities = (_identity_at(snapshot, name, agent) for name, each in snapshot.upstreams.items() if each.credentials)
    values = {value for identity in identities if identity for value in identity.values}
    if names := snapshot.policy.supplied_claims:  # A tool's `set` tells its upstream too.
        claims = msgspec.json.decode(agent.claims_json)
        told = (claims[name] for name in names & claims.keys() if claims[name] != agent.name)
        values |= {each if isinstance(each, str) else digest_of(each) for each in told}
    return digest_of(sorted(values)) if values else ""


def _identity_at(snapshot: Snapshot, upstream: str, agent: Agent) -> Identity | None:
    with suppress(Refused):
        if upstream and (credentials := snapshot.upstreams[upstream].credentials):
            return credentials.identities.of(agent)
    return None
