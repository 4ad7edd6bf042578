"""What the upstream's tools take and what they answer. Every contender is built from this, and checked against it."""

from functools import cache
from typing import Any

Json = dict[str, Any]

MCP_REVISION = "2026-07-28"
LEGACY_REVISION = "2025-11-25"
PROGRESS = ({"progress": 1, "total": 2}, {"progress": 2, "total": 2})
"""What the tool at /progress/mcp reports before each answer. The one at /mcp reports nothing."""
REGIONS = ("east", "west", "south", "north")
SCHEMA: Json = {
    "type": "object",
    "properties": {
        "item": {"type": "integer", "minimum": 0},
        "region": {"type": "string", "enum": list(REGIONS)},
        "rows": {"type": "integer", "minimum": 0},
    },
    "required": ["item", "region"],
    "additionalProperties": False,
}
ROW_BYTES = 100
MAIL_SCHEMA: Json = SCHEMA | {
    "properties": SCHEMA["properties"] | {"mails": {"type": "integer"}, "to": {"type": "string"}}
}
MAILS_IN_2_KB = 5


def answer(arguments: Json) -> Json:
    item = int(arguments["item"])
    found = {"item": item, "region": arguments["region"], "stock": item * 7 % 1000}
    if "mails" in arguments:
        return found | {"mails": [_mail(item * 10 + n) for n in range(int(arguments["mails"]))]}
    return found | {"rows": rows(int(arguments["rows"]))} if "rows" in arguments else found


def _mail(number: int) -> Json:
    """About 400 bytes. Its id, address, link and code are in no other mail, so a run has seen none of them."""
    body = (
        f"Hello, the parts that you asked about last week have now left our warehouse under the order PO-{number}. "
        f"You can follow them at https://track{number}.example.com/parcel, and they should reach you by Friday. "
        "Please tell us if anything is missing or damaged. With best wishes, the dispatch team"
    )
    return {"id": number, "sender": f"clerk{number}@example.com", "subject": "Your order", "body": body}


def progress_notification(token: object, report: Json) -> Json:
    return {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": token, **report}}


@cache
def rows(count: int) -> list[Json]:
    """Each is ROW_BYTES of JSON, with its comma."""
    note = "Kept in the second aisle, on a high shelf"
    return [{"id": 1_000_000 + n, "name": f"part {n:07}", "stock": 100 + n % 900, "note": note} for n in range(count)]
