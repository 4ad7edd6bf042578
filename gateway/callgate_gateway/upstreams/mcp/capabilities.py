"""What a client must have declared before a server may ask it a question."""

from collections.abc import Mapping
from typing import Any

CAPABILITY_FOR = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}


def needed_for(method: str, params: Mapping[str, Any]) -> tuple[str, str | None]:
    """A capability, and any refinement of it. `method` is one of CAPABILITY_FOR."""
    name = CAPABILITY_FOR[method]
    if name == "elicitation":
        return name, "url" if params.get("mode") == "url" else "form"
    return name, "tools" if name == "sampling" and (params.get("tools") or params.get("toolChoice")) else None


def declares(capabilities: Mapping[str, Any], name: str, refinement: str | None = None) -> bool:
    if (declared := capabilities.get(name)) is None:
        return False
    # An empty `elicitation` means forms, as it did before there were modes.
    return refinement is None or refinement in declared or (refinement == "form" and not declared)
