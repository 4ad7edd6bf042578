"""What a webhook says, and its signature, as Standard Webhooks lays them out."""

import hmac
import re
from base64 import b64encode
from collections.abc import Iterable
from html import escape
from typing import Any, NamedTuple

import msgspec

from callgate_gateway.audit.records import EventRecord
from callgate_gateway.config.telemetry import signing_key
from callgate_gateway.core.errors import shorten

_MAX_LISTED = 10
_MAX_QUOTED_CHARS = 300
_MAKES_A_LINK = re.compile(r"@|:(?=//)|\.(?=[^\W\d])")  # Chat services link a bare address, even inside code.


class Message(NamedTuple):
    id: str
    body: bytes

    def headers(self, secrets: Iterable[str], now: float) -> dict[str, str]:
        """Signed afresh for each attempt, since receivers refuse an old timestamp."""
        signed = f"{self.id}.{int(now)}.".encode() + self.body
        digests = (hmac.digest(signing_key(secret), signed, "sha256") for secret in secrets)
        return {
            "Content-Type": "application/json",
            "User-Agent": "callgate",
            "webhook-id": self.id,
            "webhook-timestamp": str(int(now)),
            "webhook-signature": " ".join(f"v1,{b64encode(digest).decode()}" for digest in digests),
        }


def write_message(event: EventRecord) -> Message:
    # A call's arguments stay behind an operator's key: a channel has more readers than the approval inbox.
    data = {name: value for name, value in event.detail.items() if name != "arguments"}
    if targets := data.pop("untrusted_targets", None):  # They are arguments too, and a stranger chose them.
        data["untrusted_targets"] = [{"call_id": target["call_id"]} for target in targets]
    if "problems" in data:
        data["problems"] = [shorten(problem, _MAX_QUOTED_CHARS) for problem in data["problems"][:_MAX_LISTED]]
    body = {"type": event.action, "timestamp": event.time, "data": data, "text": _sentence(event.action, data)}
    return Message(f"msg_{event.event_id}", msgspec.json.encode(body))


def _sentence(action: str, data: dict[str, Any]) -> str:
    agent, run, tool = (_quoted(data.get(name)) for name in ("agent", "run_id", "tool"))
    match action:
        case "approval_requested":
            act = "REPEAT an irreversible call of" if data.get("repeats") else "call"
            asked = f"Approval needed: {agent} wants to {act} {tool} in run {run}. Request {_quoted(data.get('id'))}."
            if not (targets := data.get("untrusted_targets")):
                return asked
            first = "".join(
                [f", first seen in call {_quoted(each['call_id'])}" for each in targets if each["call_id"]][:1]
            )
            return f"{asked} It has a value that no trusted source supplied{first}."
        case "circuit_opened" if data.get("agent"):
            return f"Circuit open: {tool} keeps failing for {agent}, whose calls are refused until it recovers."
        case "circuit_opened":
            return f"Circuit open: {tool} keeps failing, so its calls are refused until it recovers."
        case "run_paused":
            return f"Run paused: {run} of {agent} waits for an operator, after {_quoted(data.get('reason'))}."
        case "reload_failed":
            first = "".join(f" {_quoted(problem)}" for problem in data["problems"][:1])
            return f"Reload failed: version {_quoted(data.get('serving'))} is still serving.{first}"
        case "policy_loosened":
            listed, more = data["changes"][:_MAX_LISTED], len(data["changes"]) - _MAX_LISTED
            return f"Policy loosened: {', '.join(map(_quoted, listed))}{f' and {more} more' * (more > 0)}."
    raise ValueError(f"{action} is not a webhook's event")


def _quoted(value: object) -> str:
    """As code in Slack's markup, from which it cannot break out, mention anyone or link anywhere."""
    text = "".join(char if char.isprintable() else " " for char in shorten(str(value), _MAX_QUOTED_CHARS))
    inert = _MAKES_A_LINK.sub(r"[\g<0>]", text.replace("`", "'"))
    return f"`{escape(inert, quote=False)}`"
