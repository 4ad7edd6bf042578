"""Words for the events of plans and rollbacks, and for child calls, which the console and the terminal share."""

from typing import Any

from callgate_gateway.audit.records import EventRecord

VERIFIED = {
    "passed": "verified",
    "failed": "not found on reading back",
    "held_before": "read back, but it held before too",
    "unchecked": "could not be read back",
}


def describe(event: EventRecord) -> str | None:
    """None for any other event. The text may quote an agent."""
    detail = event.detail
    match event.action:
        case "run_planned":
            return f"The {detail['set_by']} set a plan: {', '.join(step['id'] for step in detail['steps'])}"
        case "step_finished":
            return f'The plan\'s step "{detail["step"]}" is finished'
        case "step_failed":
            attempt = f", on attempt {detail['attempt']} of {detail['attempts']}" if detail["attempt"] else ""
            return f'The plan\'s step "{detail["step"]}" did not pass{attempt}: {detail["reason"]}'
        case "run_note":
            return f"Note: {detail['note']}"
        case "rollback_started":
            return f"{event.operator or 'The agent'} began a rollback to {detail['to'] or 'the start'}"
        case "rollback_ended":
            return _rollback_end(detail)
    return None


def _rollback_end(detail: dict[str, Any]) -> str:
    counts = {"undone": "undone", "cannot_undo": "left in place", "remaining": "not reached"}
    writes = ", ".join(f"{detail[name]:,} {words}" for name, words in counts.items() if detail[name]) or "none to undo"
    ending = "stopped" if detail["failed"] else "is complete" if detail["complete"] else "ended"
    causes = "".join(f" {item['tool']}: {item.get('message') or item['reason']}" for item in detail["failed"])
    return f"The rollback {ending}. Writes: {writes}.{causes}"
