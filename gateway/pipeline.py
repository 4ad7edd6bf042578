"""The one place that orders a call. Every door hands its calls to `Pipeline.run`."""

import logging
from dataclasses import dataclass

from gateway import refusals
from gateway.alternatives import offer_alternatives
from gateway.audit.log import AuditLog
from gateway.audit.recorder import Recorder
from gateway.builtin.handlers import Builtins
from gateway.call import Call, new_id
from gateway.clock import Clock
from gateway.errors import Code, Error, Executed, Refused, Unavailable, unavailable
from gateway.guards.halts import Halts
from gateway.guards.ledger import Ledger, Visit
from gateway.policy.decision import Standing
from gateway.resilience.breaker import Circuits
from gateway.resilience.failures import CHECK_FIRST, after_bad_result, circuit_open
from gateway.resilience.sender import Sender
from gateway.snapshot import Snapshot
from tool_registry.routes import Unsendable
from tool_registry.tool import Tool

log = logging.getLogger("callgate")


@dataclass(frozen=True)
class Pipeline:
    ledger: Ledger
    audit: AuditLog
    halts: Halts
    circuits: Circuits
    sender: Sender
    builtins: Builtins
    clock: Clock

    async def run(self, call: Call, snapshot: Snapshot) -> None:
        """Leaves the call with a result or an error. However it ends, it is settled and recorded."""
        call.started = self.clock.now()
        call.id = new_id(call.started)
        began = self.clock.monotonic()
        visit, recorder = Visit(self.ledger, call), Recorder(self.audit, call, snapshot)
        try:
            if call.error is None:
                await self._govern(call, snapshot, visit, recorder)
        except Refused as refusal:
            call.error = refusal.error
        except Unavailable:
            call.error = unavailable("the gateway cannot reach its store or its audit log")
        except Exception:
            log.exception("Call %s crashed", call.id)
            call.error = _crashed(call)
        try:
            await visit.settle()
            if call.error:
                offer_alternatives(call, call.error, snapshot, lambda tool: self._is_up(tool, snapshot))
        except Unavailable:
            pass  # The agent is still owed its answer.
        except Exception:
            log.exception("Call %s could not be settled", call.id)
        await recorder.outcome(self.clock.monotonic() - began)

    async def _govern(self, call: Call, snapshot: Snapshot, visit: Visit, recorder: Recorder) -> None:
        tool = call.tool = snapshot.tools.get(call.tool_name)
        if halted := self.halts.refusal(call):
            raise Refused(halted)
        if tool is None:
            unlisted = call.tool_name.startswith(snapshot.unlisted_prefixes)
            raise Refused((refusals.not_listed_yet if unlisted else refusals.unknown_tool)(call.tool_name))

        # Before validation, whose messages would teach the schema of a forbidden tool.
        standing = snapshot.policy.standing(call.agent, tool)
        if standing.barred:
            call.rule, call.verdict = standing.barred.rule_id, standing.barred.verdict
            if standing.shadow_rules:
                call.shadow = list(standing.shadows(standing.facts_for(tool, call.arguments, call.started)))
            raise Refused(refusals.denied(tool, standing.barred, barred=True))
        if tool.held_back:
            raise Refused(refusals.held_back(tool))

        # From here on, policy, guards and the upstream all see the same repaired arguments.
        _validate(call, tool, standing, snapshot)

        # One transaction: the run, policy, duplicates, the circuit, limits, an approval, and loops.
        wait_seconds = self.circuits.of(tool).wait_seconds()
        await visit.admit(tool, standing, snapshot, circuit_open(tool, wait_seconds) if wait_seconds else None)

        # Record first: a crash after sending must leave evidence.
        await recorder.intent()
        if halted := self.halts.refusal(call):
            raise Refused(halted)
        await (self.sender.send if tool.route else self.builtins.run)(call, tool, snapshot)
        _check_output(call, tool)

    def _is_up(self, tool: Tool, snapshot: Snapshot) -> bool:
        reachable = not tool.route or snapshot.upstreams[tool.upstream].state != "down"
        halted = any(halt.covers_tool(tool) for halt in self.halts.active)
        return reachable and not halted and not self.circuits.of(tool).wait_seconds()


def _validate(call: Call, tool: Tool, standing: Standing, snapshot: Snapshot) -> None:
    checked = tool.schema.check(call.arguments, repair=tool.settings.repair)
    if checked.violations:
        raise Refused(refusals.invalid_arguments(tool, checked.violations, checked.suggestion))
    call.arguments, call.repaired = checked.arguments, checked.repaired
    call.notes += checked.notes
    try:
        call.request = snapshot.upstreams[tool.upstream].prepare(tool, call.arguments) if tool.route else None
    except Unsendable as unsendable:
        raise Refused(refusals.invalid_arguments(tool, [unsendable.violation])) from None
    if standing.undeclared:
        in_query = call.request is not None and call.request.body is None
        if violations := list(standing.disguised(call.arguments, in_query=in_query)):
            raise Refused(refusals.invalid_arguments(tool, violations))


def _check_output(call: Call, tool: Tool) -> None:
    assert call.result
    if call.result.needs_input:
        return
    if tool.output_schema and (violations := tool.output_schema.violations(call.result.value)):
        message = f"{tool.name} ran, but its result is not in the form that it should have."
        advice = after_bad_result(tool, "Do not rely on it. Try other arguments or another tool.")
        raise Refused(Error(Code.INVALID_OUTPUT, message, advice, Executed.YES, violations=violations))
    documented = tool.documented_output if call.result.kind == "json" else None
    if documented and (violations := documented.violations(call.result.value)):
        call.notes.append(f"The result differs from the service's own documentation at {violations[0].path or '/'}.")


def _crashed(call: Call) -> Error:
    if call.executed is Executed.NO:
        return unavailable("the gateway failed while checking it")
    return Error(Code.GATEWAY_UNAVAILABLE, "The gateway failed while making the call.", CHECK_FIRST, call.executed)
