"""Who is calling, as one upstream is to know them: `auth.user` and `caller_headers`, evaluated."""

import hashlib
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.config.upstream_auth import compiled
from callgate_gateway.core.call import Agent, Jwt
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.policy.conditions import Failure
from callgate_gateway.policy.decision import agent_facts, tool_facts
from callgate_gateway.policy.inputs import Reads
from callgate_registry.routes import as_text
from callgate_registry.tool import Tool

_MAX_CACHED = 4096
_MAX_USER_CHARS = 256
_MAX_HEADER_CHARS = 8000
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
# They differ between two tokens of one person, and say nothing of who that is.
_PER_TOKEN_CLAIMS = {"exp", "iat", "nbf", "jti", "sid", "nonce", "auth_time", "session_state", "uti", "aio", "rh"}
_REPORT = "You cannot fix this. Tell the user, or continue without it."


@dataclass(frozen=True, slots=True)
class Identity:
    """Two are equal if they may share an MCP session."""

    digest: str
    user: str = field(compare=False)  # Empty where the token is the gateway's own.
    principal: str = field(compare=False)  # The digest, or nothing if the agent's name alone decides it.
    headers: dict[str, str] = field(compare=False)  # Those that are the same for every call.
    claims_digest: str = field(default="", compare=False)  # An exchanged token is good only for the same claims.
    values: frozenset[str] = field(default=frozenset(), compare=False)  # What is told, besides the agent's name.
    jwt: Jwt | None = field(default=None, compare=False)


def digest_of(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:32]


class Identities:
    def __init__(self, name: str, settings: UpstreamSettings) -> None:
        self._name, self._auth = name, settings.auth
        self.exchanges = bool(self._auth and self._auth.grant == "token_exchange")
        self._user = self._auth.user if self._auth and self._auth.per_user else None
        self._per_call: dict[str, str] = {}
        self._per_agent: dict[str, str] = {}
        self._identifying: list[str] = []  # The headers that may tell apart users of one agent.
        for header, text in settings.caller_headers.items():
            reads = Reads.of(compiled(text).root)
            (self._per_call if reads.fields.keys() - {"agent"} else self._per_agent)[header] = text
            claims = reads["agent"]["claims"]
            if header in self._per_agent and claims.fields and _PER_TOKEN_CLAIMS.isdisjoint(claims.fields):
                self._identifying.append(header)
        # Where no header's value can stand for the user, though it depends on them, the token's subject does.
        self._by_subject = self.exchanges or any(
            "claims" in text and header not in self._identifying for header, text in settings.caller_headers.items()
        )
        self.of = lru_cache(_MAX_CACHED)(self._of)  # Its `jwt` is not filled in.

    def user_of(self, agent: Agent) -> str:
        if self._user is None:
            return ""
        value = self._evaluate("auth.user", self._user, {"agent": agent_facts(agent)})
        user = str(value) if type(value) in (str, int) else ""
        if not (len(user.strip()) > 0 and len(user) <= _MAX_USER_CHARS and user.isprintable()):
            raise self._refusal("auth.user", f"it should give a name of 1 to {_MAX_USER_CHARS} printable characters")
        return user

    def named(self, user: str) -> Identity:
        """A user on behalf of no agent."""
        return Identity(digest_of(self._name, user), user, "", {})

    def call_headers(self, agent: Agent, tool: Tool, run_id: str) -> dict[str, str]:
        if not self._per_call:
            return {}
        facts = {"agent": agent_facts(agent), "tool": tool_facts(tool), "run": {"id": run_id}}
        return self._headers(self._per_call, facts)

    def _of(self, agent: Agent) -> Identity:
        user, claims = self.user_of(agent), msgspec.json.decode(agent.claims_json)
        headers = self._headers(self._per_agent, {"agent": agent_facts(agent)})
        told = [headers[header] for header in self._identifying]
        if self._by_subject and "sub" in claims:
            told.append(str(claims["sub"]))
        digest = digest_of(self._name, user, told) if {*told} - {user} else self.named(user).digest
        lasting = {name: value for name, value in claims.items() if name not in _PER_TOKEN_CLAIMS}
        values = frozenset({user, *told} - {"", agent.name})
        claims_digest = digest_of(lasting) if self.exchanges else ""
        return Identity(digest, user, digest if values else "", headers, claims_digest, values)

    def _headers(self, expressions: dict[str, str], facts: dict[str, Any]) -> dict[str, str]:
        headers = {}
        for header, expression in expressions.items():
            text = _header_text(self._evaluate(setting := f"caller_headers.{header}", expression, facts))
            # A server trims white space, and would take "root " for "root".
            if text is None or _CONTROL.search(text) or text != text.strip() or len(text) > _MAX_HEADER_CHARS:
                raise self._refusal(setting, f"it should give one trimmed line of up to {_MAX_HEADER_CHARS} characters")
            headers[header] = text
        return headers

    def _evaluate(self, setting: str, expression: str, facts: dict[str, Any]) -> Any:
        if isinstance(value := compiled(expression).evaluate(facts), Failure):
            raise self._refusal(setting, shorten(value.reason, 200))
        return value

    def _refusal(self, setting: str, why: str) -> Refused:
        message = f"The call was not made: {self._name} must be told who is calling, and {setting} failed ({why})."
        return Refused(Error(Code.DENIED, message, _REPORT))


def _header_text(value: Any) -> str | None:
    if isinstance(value, str | int | float):
        return as_text(value)
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return ", ".join(_list_item(as_text(item)) for item in value)
    return None


def _list_item(text: str) -> str:
    """Quoted as HTTP does it, if it could pass for two."""
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", text)) if re.search(r'[,"]|^\s|\s$', text) else text
