"""Where the values that held a call came from, for whoever decides on it."""

from collections.abc import Sequence

from callgate_gateway.analysis.review.origins import Sources, unread
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.origin import Origin
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs.approvals import Approval

_NO_LOG = "The audit log cannot be read, so the step and its text are missing."


async def origins_of(gateway: Gateway, approvals: Sequence[Approval]) -> list[list[Origin]]:
    """A list for each approval. People can still decide while the log cannot be read."""

    def read(log: AuditReader) -> list[list[Origin]]:
        sources = Sources(log)
        return [sources.of(each.untrusted_targets, each.run_id) for each in approvals]

    if not any(each.untrusted_targets for each in approvals):
        return [[] for _ in approvals]
    try:
        return await gateway.review_audit(read)
    except Unavailable:
        return [[unread(held, _NO_LOG) for held in each.untrusted_targets] for each in approvals]
