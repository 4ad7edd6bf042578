"""The state of one gateway process, for operators."""

from typing import Any

from callgate_gateway.pipeline.gateway import Gateway


async def status(gateway: Gateway) -> dict[str, Any]:
    snapshot = gateway.snapshots.snapshot
    scrub = snapshot.deployment.secrets.elsewhere.text
    return {
        "version": snapshot.deployment.version,
        "unavailable": await gateway.problems(),
        "audit_database": gateway.shipper and (gateway.shipper.problem or "shipping"),
        "rejected_edit": [scrub(str(problem)) for problem in gateway.reloader.rejected],
        "warnings": [scrub(str(problem)) for problem in snapshot.problems],
        "upstreams": {
            name: {"state": each.state, "problem": each.problem} for name, each in snapshot.upstreams.items()
        },
        "circuits": gateway.circuits.not_closed(),
        "held_back": len(snapshot.held_back),
    }
