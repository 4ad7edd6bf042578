"""Who is calling. Keys are held and compared only as hashes."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from callgate_gateway.config.jwt import Role
from callgate_gateway.config.settings import AgentSettings, KeyHolder, OperatorSettings
from callgate_gateway.core.call import Agent


@dataclass(frozen=True)
class Operator:
    name: str
    role: Role


def new_key() -> str:
    return "cg_" + secrets.token_urlsafe(32)


def hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def key_hashes(settings: KeyHolder) -> set[str]:
    return {*map(hash_key, settings.key), *settings.key_sha256}


class Keyring:
    def __init__(self) -> None:
        self._holders: dict[str, Agent | Operator] = {}
        self.agents: dict[str, Agent] = {}

    def add(self, name: str, settings: AgentSettings | OperatorSettings) -> str | None:
        """Returns the name of someone else who already holds one of the keys."""
        if isinstance(settings, AgentSettings):
            return self.grant(Agent(name, settings.roles), key_hashes(settings))
        return self.grant(Operator(name, settings.role), key_hashes(settings))

    def grant(self, holder: Agent | Operator, hashes: Iterable[str]) -> str | None:
        if isinstance(holder, Agent):
            self.agents[holder.name] = holder
        for digest in sorted(hashes):
            if (other := self._holders.setdefault(digest, holder)) is not holder:
                return other.name
        return None

    def holders(self) -> dict[Agent | Operator, set[str]]:
        """Each with the hashes of its keys."""
        found: dict[Agent | Operator, set[str]] = {}
        for digest, holder in self._holders.items():
            found.setdefault(holder, set()).add(digest)
        return found

    def hashes_of(self, agent: str) -> list[str]:
        return sorted(digest for digest, holder in self._holders.items() if holder is self.agents.get(agent))

    def admin_hashes(self) -> list[str]:
        holders = self._holders.items()
        return sorted(digest for digest, each in holders if isinstance(each, Operator) and each.role == "admin")

    def holder(self, key: str) -> Agent | Operator | None:
        # The look-up's timing depends on the hash, which tells a guesser nothing about any key.
        return self._holders.get(hash_key(key))

    def holder_of_hash(self, digest: str) -> Agent | Operator | None:
        """For a key that was shown earlier. A hash that a caller sends proves nothing."""
        return self._holders.get(digest)
