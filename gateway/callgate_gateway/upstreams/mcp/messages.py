"""Reading what servers really send as JSON-RPC, where it has only one meaning."""

import json
import math
import re
from typing import Any

from mcp_types import INTERNAL_ERROR

from callgate_gateway.upstreams.mcp.channel import Message, decode

NOT_FINITE = "The tool's answer had NaN or Infinity, which JSON cannot carry. Each is now null."
NOT_UTF8 = "The tool's answer had bytes that are not UTF-8. Each is now \N{REPLACEMENT CHARACTER}."

_USUAL_MEMBERS = {"jsonrpc", "id", "result"}
_MEMBERS = {"id", "result", "error", "method", "params"}
_INTEGER = re.compile(r"-?[0-9]{1,18}")
# A response that cannot be parsed still shows its id, either before its one large member or after it.
_VERSION = rb'(?:"jsonrpc"\s*:\s*"2\.0"\s*,?\s*)?'
_ID = rb'"id"\s*:\s*"?(\d{1,18})"?\s*,?\s*'
_ID_AT_HEAD = re.compile(rb"^\s*\{\s*" + _VERSION + _ID + _VERSION + rb'"(?:result|error)"')
_ID_AT_TAIL = re.compile(rb",\s*" + _ID + _VERSION + rb"\}\s*$")


class Repaired(dict[str, Any]):
    """A message in which something had to be replaced. Its `notes` tell the agent what."""

    notes: list[str]


def read_messages(data: bytes) -> list[Message]:
    """The message, or those of a batch. There are none if it is not JSON."""
    if (message := decode(data)) is None:
        return list(map(_tidy, _read_leniently(data)))
    is_usual = message.keys() == _USUAL_MEMBERS and type(message.get("id")) is int
    return [message if is_usual else _tidy(message)]


def is_json_rpc(message: Message) -> bool:
    """As opposed to a line of a server's log, which may have an `id` too."""
    return "jsonrpc" in message or not message.keys().isdisjoint(("result", "error", "method"))


def is_log_line(message: Message) -> bool:
    """A line of a structured log may have a call's `id` and an `error` or `result`, but has members of its own too."""
    return "jsonrpc" not in message and not message.keys() <= _MEMBERS


def id_of_unreadable(head: bytes, tail: bytes) -> int | None:
    found = _ID_AT_HEAD.search(head) or _ID_AT_TAIL.search(tail)
    return int(found[1]) if found else None


def _read_leniently(data: bytes) -> list[Message]:
    notes = set()

    def finite(text: str) -> float | None:
        if math.isfinite(number := float(text)):
            return number
        notes.add(NOT_FINITE)
        return None

    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        text = data.decode("utf-8-sig", "replace")
        notes.add(NOT_UTF8)
    try:
        value = json.loads(text, strict=False, parse_constant=finite, parse_float=finite)
        # Read once more, so that they hold nothing that `decode` would have refused or replaced.
        decoded = [decode(json.dumps(each).encode()) for each in (value if isinstance(value, list) else [value])]
    except (ValueError, RecursionError):
        return []
    messages = [Repaired(each) for each in decoded if each]
    for message in messages:
        message.notes = sorted(notes)
    return list(messages)


def _tidy(message: Message) -> Message:
    # Go and Java write every field of a struct, set or not.
    for key in [key for key, value in message.items() if value is None]:
        del message[key]
    if message.get("method") == "":
        del message["method"]
    if "result" in message and message.get("error") == {"code": 0, "message": ""}:
        del message["error"]
    if "method" not in message:
        if "id" in message:
            message["id"] = _as_integer(message["id"])
        if message.get("error"):
            message["error"] = _as_error(message["error"])
    elif isinstance(params := message.get("params"), dict) and "progressToken" in params:
        params["progressToken"] = _as_integer(params["progressToken"])
    return message


def _as_integer(value: Any) -> Any:
    spells_one = isinstance(value, str) and _INTEGER.fullmatch(value)
    return int(value) if spells_one or (isinstance(value, float) and value.is_integer()) else value


def _as_error(error: Any) -> Message:
    fields = error if isinstance(error, dict) else {"message": error}
    code, words = _as_integer(fields.get("code")), fields.get("message") or ""
    return fields | {
        "code": code if type(code) is int else INTERNAL_ERROR,
        "message": words if isinstance(words, str) else json.dumps(words),
    }
