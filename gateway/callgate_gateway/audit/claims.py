"""What the log keeps of a token's claims: enough to replay a rule on them, and little about the person."""

from typing import Any

import msgspec

from callgate_gateway.audit.redaction import Redaction, Redactor
from callgate_gateway.core.call import Agent
from callgate_gateway.core.secrets import REDACTED
from callgate_gateway.policy.inputs import Reads
from callgate_gateway.policy.supplying import expressions
from callgate_registry.tool import Tool

_MAX_UNREAD_BYTES = 1024
# OpenID Connect's claims about a person, those that issuers commonly add, and those that name one token or session.
_PRIVATE = frozenset(
    [
        "name",
        "given_name",
        "family_name",
        "middle_name",
        "nickname",
        "preferred_username",
        "profile",
        "picture",
        "website",
        "email",
        "gender",
        "birthdate",
        "phone_number",
        "address",
        "username",
        "unique_name",
        "upn",
        "ipaddr",
        "jti",
        "nonce",
        "sid",
        "session_state",
        "at_hash",
        "c_hash",
        "s_hash",
        "cnf",
        "uti",
        "aio",
        "rh",
    ]
)


def recorded_claims(agent: Agent, facts: dict[str, Any], tool: Tool | None, redactor: Redactor) -> Any:
    """Every claim keeps its name, so that a replay can tell one that is hidden from one that was absent."""
    claims_json = agent.claims_json
    read = facts["agent"]["claims"] if facts else ()  # Conditions are given only the claims that some expression reads.
    if tool and tool.supplied:
        read = {*read, *Reads.of(*(each.root for each in expressions(tool).values()))["agent"]["claims"].fields}
    claims = {
        name: value if name in read else _unread(name, value)
        for name, value in msgspec.json.decode(claims_json).items()
    }
    return Redaction(redactor, redactor.scrubber).value(claims, too_long=len(claims_json) > redactor.max_bytes)


def _unread(name: str, value: Any) -> Any:
    # An issuer's own claims are often under a URL, such as https://example.com/email.
    if name.rpartition("/")[2].lower() in _PRIVATE or len(encoded := msgspec.json.encode(value)) > _MAX_UNREAD_BYTES:
        return REDACTED
    if isinstance(value, dict):
        return {key: _unread(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unread("", item) for item in value]
    return REDACTED if b"@" in encoded else value
