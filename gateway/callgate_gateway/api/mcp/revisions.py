"""Which revision a legacy client speaks, and results in a form that it can read.

A client throws away a whole result for one block of a type that it does not know.
"""

from typing import Any

import msgspec
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION
from starlette.requests import Request

from callgate_gateway.api.requests import header

# The first revision that has each thing. Revisions are dates, so they compare as text.
AUDIO = "2025-03-26"
LINKS = STRUCTURED_OBJECTS = "2025-06-18"
ANY_STRUCTURED = "2026-07-28"
TASKS = "2025-11-25"  # And the only one: later they are an extension.
NO_BATCHES = "2025-06-18"

_ASSUMED = "2025-03-26"  # As the specification says, of a request that names none.


def with_revision(session_id: str, requested: object) -> str:
    """Before 2025-06-18 a client names its revision only in `initialize`, so the session id has to carry it."""
    return f"{session_id}~{requested if requested in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION}"


def revision_of(request: Request, assumed: str = _ASSUMED) -> str:
    if (named := header(request, b"mcp-protocol-version")) is not None:
        return named
    agreed = (header(request, b"mcp-session-id") or "").rpartition("~")[2]
    return agreed if agreed in HANDSHAKE_PROTOCOL_VERSIONS else assumed


def revision_for_structure(request: Request) -> str:
    """A client that names no revision may well read structured results, and an extra field harms none."""
    return revision_of(request, STRUCTURED_OBJECTS)


def tool_result_in(revision: str, for_structure: str, result: dict[str, Any]) -> dict[str, Any]:
    content = [block_in(revision, block) for block in result.get("content", ())]
    structured = result.get("structuredContent", {})
    if for_structure >= (STRUCTURED_OBJECTS if isinstance(structured, dict) else ANY_STRUCTURED):
        return result | {"content": content}
    if result.get("structuredContent") is not None and not any(_spells_out(each, structured) for each in content):
        content.append(_as_text(structured))
    return {key: value for key, value in result.items() if key != "structuredContent"} | {"content": content}


def block_in(revision: str, block: dict[str, Any]) -> dict[str, Any]:
    if block["type"] == "audio" and revision < AUDIO:
        resource = {"uri": "callgate:audio", "mimeType": block["mimeType"], "blob": block["data"]}
        rest = {key: value for key, value in block.items() if key not in ("mimeType", "data")}
        return rest | {"type": "resource", "resource": resource}
    if block["type"] == "resource_link" and revision < LINKS:
        about = {key: block[key] for key in ("annotations", "_meta") if key in block}
        return _as_text({key: value for key, value in block.items() if key not in about}) | about
    return block


def _spells_out(block: dict[str, Any], value: Any) -> bool:
    """Most servers send a structured result as text too, and a model should not pay for it twice."""
    if block["type"] != "text":
        return False
    # The SDKs wrap what is no object, as in {"result": 5}.
    forms = [value, *value.values()] if isinstance(value, dict) and len(value) == 1 else [value]
    try:
        return block["text"] in forms or msgspec.json.decode(block["text"]) in forms
    except (ValueError, RecursionError):
        return False


def _as_text(value: Any) -> dict[str, Any]:
    return {"type": "text", "text": msgspec.json.encode(value).decode()}
