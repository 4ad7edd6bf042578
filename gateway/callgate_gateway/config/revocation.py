"""Taking away what an edit takes away, whether or not the rest of it can be applied.

The result is never more than the access in force, nor more than the edit gives. Where a fault hides what the edit
gives, a key stays for as long as the file mentions it outside comments, so that a typo alone locks nobody out.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from pydantic import ValidationError

from callgate_gateway.auth.identity import Keyring, Operator, hash_key, key_hashes
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.config.environment import Expander
from callgate_gateway.config.jwt import JwtSettings, Role
from callgate_gateway.config.loosening import restrictions
from callgate_gateway.config.settings import AgentSettings, KeyHolder, OperatorSettings
from callgate_gateway.core.call import Agent
from callgate_gateway.policy.files import Audience, Limit, PolicyFiles, Rule
from callgate_gateway.policy.matching import matches, selects_agent
from callgate_registry.files import parse_documents
from callgate_registry.models import Model

_COMMENT = re.compile(r"(?m)(^|[ \t])#.*")
_VARIABLE = re.compile(r"\$\{(\w+)[^}\n]*\}")
_TOP_LEVEL_KEY = re.compile(r"(?m)^(?=\w)")
_WORD = re.compile(r"""[^\s"',:\[\]{}]+""")
_TRUST = ("issuer", "jwks_url", "name_claim", "roles_claim")


def revoke(serving: Deployment, edited: Deployment) -> tuple[Deployment, list[str]]:
    """What is in force less what the edit takes away, and each loss in words."""
    edit = _Edit(edited)
    if not edit.resembles(serving):
        return serving, []
    keyring, losses = Keyring(), list[str]()
    for holder, hashes in serving.keyring.holders().items():
        kind = "agent" if isinstance(holder, Agent) else "operator"
        after, kept = edit.holder(f"{kind}s", holder.name, getattr(serving.settings, f"{kind}s")[holder.name])
        left: Agent | Operator | None = holder
        if isinstance(holder, Agent) and isinstance(after, AgentSettings):
            left = _with_roles(holder, after.roles, serving.policy)
        elif isinstance(holder, Operator) and isinstance(after, OperatorSettings):
            left = replace(holder, role=_lesser(holder.role, after.role))
        if left is None or not hashes & kept:
            losses.append(f"the {kind} {holder.name} is refused")
            continue
        keyring.grant(left, hashes & kept)
        if hashes - kept:
            losses.append(f"the {kind} {holder.name} lost a key")
        if left != holder:
            losses.append(f"the {kind} {holder.name} lost a role")
    jwt = serving.settings.jwt and _narrow_jwt(serving.settings.jwt, edit.jwt(serving.settings.jwt))
    if jwt != serving.settings.jwt:
        losses.append("some tokens lost access" if jwt else "tokens are refused")
    # The names of those who lost their keys stay in the settings, so that no token can take one.
    return replace(serving, keyring=keyring, settings=serving.settings.model_copy(update={"jwt": jwt})), losses


class _Edit:
    """What can be read of settings that may be faulty."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        text = deployment.settings_text.decode("utf-8-sig", "replace")
        self._text = _VARIABLE.sub(lambda found: deployment.environ.get(found[1]) or found[0], _COMMENT.sub("", text))
        self._words = set(_WORD.findall(self._text))  # Or each of many keys would take a search of the whole text.
        self._written = deployment.written or dict(_sound_sections(text, deployment.environ))

    def resembles(self, serving: Deployment) -> bool:
        """A file that is missing, empty or garbled says nothing of who has access."""
        if self._deployment.settings_sound:
            return bool(self._written)
        holders = [*serving.settings.agents.values(), *serving.settings.operators.values()]
        return bool(self._written.keys() & {"agents", "operators", "upstreams"}) or any(map(self._mentioned, holders))

    def holder(self, section: str, name: str, before: KeyHolder) -> tuple[KeyHolder | None, set[str]]:
        """Its new settings if they can be read, and the hashes of the keys that it may still have."""
        if self._deployment.settings_sound:
            after = getattr(self._deployment.settings, section).get(name)
            return after, key_hashes(after) if after else set()
        entries = self._written.get(section)
        entry = entries.get(name) if isinstance(entries, dict) else None
        with suppress(ValidationError):
            after = type(before).model_validate(entry)
            return after, key_hashes(after)
        return _salvage(before, entry), self._mentioned(before)

    def jwt(self, before: JwtSettings) -> JwtSettings | None:
        if self._deployment.settings_sound:
            return self._deployment.settings.jwt
        with suppress(ValidationError):
            return JwtSettings.model_validate(self._written.get("jwt"))
        return _salvage(before, self._written.get("jwt")) if self._mentions(before.issuer) else None

    def _mentioned(self, holder: KeyHolder) -> set[str]:
        keys = {hash_key(key) for key in holder.key if self._mentions(key)}
        return keys | set(filter(self._mentions, key_hashes(holder) - keys))

    def _mentions(self, value: str) -> bool:
        return value in self._words or bool(re.search(rf"(?i)(?<!\w){re.escape(value)}(?![\w-])", self._text))


def _sound_sections(text: str, environ: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Of a file that is not valid YAML as a whole."""
    for section in _TOP_LEVEL_KEY.split(text):
        for document, source in parse_documents(section.encode(), "callgate.yaml", []):
            if isinstance(document, dict):
                yield from Expander(environ, []).expand(document, source).items()


def _salvage(before: Model, entry: Any) -> Model:
    """`before`, with each value of a faulty entry that is sound by itself."""
    values = before.model_dump(mode="json", exclude_defaults=True)
    for key, value in entry.items() if isinstance(entry, Mapping) else ():
        with suppress(ValidationError):
            before = before.model_copy(update={key: getattr(before.model_validate({**values, key: value}), key)})
    return before


def _with_roles(agent: Agent, roles: tuple[str, ...], policy: PolicyFiles) -> Agent | None:
    """Losing a role can lift a deny, so one that only restricts is kept. None if it may work both ways."""
    lost = set(agent.roles) - set(roles)
    entries: list[Rule | Limit] = [*policy.rules, *policy.limits]
    if lost and any(_reads_roles(entry) for entry in entries if selects_agent(entry, agent)):
        return None
    restricting = {role for role in lost if any(_selects(entry, role) for entry in restrictions(policy))}
    if any(_selects(rule, role) for role in restricting for rule in policy.rules if rule.decision == "allow"):
        return None
    return Agent(
        agent.name, tuple(role for role in agent.roles if role in roles or role in restricting), agent.claims_json
    )


def _reads_roles(entry: Rule | Limit) -> bool:
    expressions = [entry.when] if isinstance(entry, Rule) else entry.expressions
    return any(each and "roles" in each.text for each in expressions)


def _selects(entry: Audience, role: str) -> bool:
    return entry.roles is not None and matches(entry.roles, role)


def _lesser(first: Role, second: Role) -> Role:
    return max(first, second, key=get_args(Role).index)


def _narrow_jwt(before: JwtSettings, after: JwtSettings | None) -> JwtSettings | None:
    if after is None or any(getattr(before, key) != getattr(after, key) for key in _TRUST):
        return None
    audience = tuple(each for each in before.audience if each in after.audience)
    # A value that no longer makes an operator stays, with no role. Otherwise its tokens would become agents'.
    roles = {
        value: role and (now := after.operator_roles.get(value)) and _lesser(role, now)
        for value, role in before.operator_roles.items()
    }
    types = tuple(each for each in before.token_types if each in after.token_types)
    narrowed = {"audience": audience, "operator_roles": roles, "token_types": types}
    return before.model_copy(update=narrowed) if audience and types else None
