"""An event in words, for the Events page and command. The text may quote an agent or an operator."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from callgate_gateway.analysis.review.happenings import describe
from callgate_gateway.audit.event_search import EventPage
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.core.plurals import counted
from callgate_gateway.core.wording import halt_subject

_SENTENCES = {
    "sign_in": "Signed in",
    "sign_out": "Signed out",
    "approval_requested": "{agent} asked for approval to call {tool}",
    "approve": "Approved {tool} for {agent}",
    "reject": "Rejected {tool} for {agent}",
    "halt": "Halted {subject}",
    "resume": "Lifted a halt of {subject}",
    "run_ended": "The run {run_id} of {agent} ended as {status}",
    "run_paused": "Paused the run {run_id} of {agent}",
    "resume_run": "Resumed the run {run_id} of {agent}",
    "clear_run": "Let the run {run_id} of {agent} repeat its writes of unknown outcome",
    "accept_tool": "Accepted the definition of {tool}",
    "connect": "{user} connected to {upstream}",
    "revoke_token": "Revoked a token for {upstream}",
    "refused": "Was not permitted to: {attempted}",
    "unconfirmed": "The store did not confirm: {attempted}",
    "reloaded": "Version {version} of the files replaced {replaces}",
    "started_changed": "Started with version {version} of the files; {replaces} was served before",
    "reload_failed": "An edit was rejected, and version {serving} is still served",
    "policy_loosened": "Version {version} loosened the policy",
    "access_revoked": "A rejected edit took access away",
}


def summary(event: EventRecord) -> str:
    if sentence := _SENTENCES.get(event.action):
        values: dict[str, Any] = defaultdict(lambda: "(not recorded)", event.detail)
        if "scope" in event.detail:
            values["subject"] = halt_subject(values["scope"], event.detail.get("name"), event.detail.get("agent"))
        return sentence.format_map(values)
    about = ", ".join(str(event.detail[name]) for name in ("tool", "agent", "run_id") if event.detail.get(name))
    return describe(event) or event.action.replace("_", " ").capitalize() + (f": {about}" if about else "")


def particulars(event: EventRecord) -> Iterator[str]:
    """A line for the reason, and for each change."""
    detail = event.detail
    if detail.get("reason") and event.action in _SENTENCES:
        yield f"{'It was made for' if event.action == 'resume' else 'Reason'}: {detail['reason']}"
    yield from map(str, (*detail.get("changes", ()), *detail.get("problems", ())))
    yield from map(_edit, detail.get("edits", ()))
    if detail.get("more_edits"):
        yield f"And {counted(detail['more_edits'], 'more edit')}, not recorded."
    if detail.get("edits") == []:
        yield "No difference was found in the settings, tools or policy. A comment, an order or a variable may differ."


def _edit(edit: dict[str, Any]) -> str:
    before, after = (msgspec.json.encode(edit[side]).decode() for side in ("before", "after"))
    changed = "changed (the value is not shown)" if before == after else f"changed from {before} to {after}"
    what = {"added": f"added: {after}", "removed": f"removed: {before}"}.get(edit["change"], changed)
    return f"{edit['file']}: {edit['at']} {what}" if edit["at"] else f"{edit['file']} {what}"


def as_json(page: EventPage) -> dict[str, Any]:
    events = [event.to_json() | {"summary": summary(event)} for event in page.events]
    return {"events": events, "next_cursor": page.next_cursor}
