"""A call's untrusted targets, as they may be stored."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from callgate_gateway.audit.filters import texts
from callgate_gateway.audit.records import HeldValue
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.outcome import Target
from callgate_gateway.core.secrets import REDACTED

MAX_HELD = 50
_MAX_CHARS = 320


def held_values(targets: Sequence[Target], redacted_arguments: Any, *, has_secrets: bool) -> list[HeldValue]:
    """A target may be part of a secret, in another case. So among secrets, only what the arguments show is kept."""
    if not targets:
        return []
    shown = "\n".join(texts(redacted_arguments)).lower()
    hides = has_secrets or REDACTED in shown
    return [
        HeldValue(
            REDACTED if hides and each.value.lower() not in shown else shorten(each.value, _MAX_CHARS), each.call_id
        )
        for each in islice(targets, MAX_HELD)
    ]
