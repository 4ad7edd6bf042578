"""Outcomes in four groups, which are counted, searched for and coloured alike."""

from callgate_gateway.audit.records import INPUT_REQUIRED, INTERRUPTED, RUNNING, SUCCESS
from callgate_gateway.core.errors import HTTP_STATUS, Code

TONES = {"good": "Succeeded", "waiting": "Waiting", "refused": "Refused", "failed": "Failed"}

_TONE_OF: dict[str, str] = {
    **{code: "failed" if status >= 500 else "refused" for code, status in HTTP_STATUS.items()},
    **dict.fromkeys((Code.APPROVAL_REQUIRED, Code.IN_PROGRESS, INPUT_REQUIRED, RUNNING), "waiting"),
    **dict.fromkeys((Code.TOOL_ERROR, INTERRUPTED), "failed"),
    SUCCESS: "good",
}


def tone(outcome: str) -> str:
    """An attempt's own outcomes, such as http_503, are failures."""
    return _TONE_OF.get(outcome, "failed")
