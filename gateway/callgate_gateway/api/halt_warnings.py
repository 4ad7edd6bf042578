"""What an operator should hear when a halt, or its lifting, may not do what they think."""

import asyncio
import logging

from callgate_gateway.audit.filters import Filter
from callgate_gateway.core.errors import Refused
from callgate_gateway.core.plurals import counted
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs.halts import Halt

log = logging.getLogger("callgate")

_LOOKUP_SECONDS = 2  # The halt is in force by then, and its operator is waiting to hear so.


async def on_halting(gateway: Gateway, halt: Halt) -> tuple[str, ...]:
    warnings = []
    try:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            if not await _is_known(gateway, halt):
                warnings.append(f"No {halt.scope} of that name is known, so this may stop nothing. Check the spelling.")
    except Exception:
        log.warning("The target of the halt %s could not be looked up", halt.id, exc_info=True)
        warnings.append(f"The name of the {halt.scope} could not be checked.")
    if others := len(gateway.halts.of_target(halt)) - 1:
        warnings.append(f"It has {counted(others, 'other halt')} too, and stays halted until each is lifted.")
    return tuple(warnings)


def on_lifting(gateway: Gateway, halt: Halt) -> tuple[str, ...]:
    others = len(gateway.halts.of_target(halt))
    return (f"It is still halted, by {counted(others, 'other halt')}.",) if others else ()


async def _is_known(gateway: Gateway, halt: Halt) -> bool:
    snapshot = gateway.snapshots.snapshot
    if halt.scope == "tool":
        return halt.name in snapshot.entries
    if halt.scope == "agent" and halt.name not in snapshot.deployment.keyring.agents:
        return await _has_called(gateway, Filter(agent=halt.name))
    if halt.scope == "run" and halt.agent and halt.name:
        try:
            await gateway.runs.status(halt.agent, halt.name, [])
        except Refused:
            return await _has_called(gateway, Filter(agent=halt.agent, run_id=halt.name))
    return True


async def _has_called(gateway: Gateway, where: Filter) -> bool:
    return await gateway.read_audit(lambda audit: next(audit.calls(where), None) is not None)
