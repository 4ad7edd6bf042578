"""The one place that orders a call. Every door hands its calls to `Pipeline.run`."""

import logging

from gateway import refusals
from gateway.alternatives import offer_alternatives
from gateway.audit.log import AuditLog
from gateway.audit.recorder import Recorder
from gateway.builtin.handlers import Builtins
from gateway.call import Call, new_id
from gateway.clock import Clock
from gateway.errors import Code, Error, Executed, Refused, Unavailable, unavailable
from gateway.guards.ledger import Ledger
from gateway.policy.decision import decide
from gateway.resilience.breaker import Circuits
from gateway.resilience.failures import CHECK_FIRST, after_bad_result, circuit_open
from gateway.resilience.sender import Sender
from gateway.snapshot import Snapshot
from tool_registry.routes import Unsendable
from tool_registry.tool import Tool

log = logging.getLogger("callgate")


class Pipeline:
    def __init__(
        self, ledger: Ledger, audit: AuditLog, sender: Sender, builtins: Builtins, circuits: Circuits, clock: Clock
    ) -> None:
        self._ledger = ledger
        self._audit = audit
        self._sender = sender
        self._builtins = builtins
        self._circuits = circuits
        self._clock = clock

    async def run(self, call: Call, snapshot: Snapshot) -> None:
        """Leaves the call with a result or an error. However it ends, it is settled and recorded."""
        call.started = self._clock.now()
        call.id = new_id(call.started)
        began = self._clock.monotonic()
        recorder = Recorder(self._audit, call, snapshot)
        try:
            if call.error is None:
                await self._govern(call, snapshot, recorder)
        except Refused as refusal:
            call.error = refusal.error
        except Unavailable:
            call.error = unavailable("the gateway cannot reach its store or its audit log")
        except Exception:
            log.exception("Call %s crashed", call.id)
            call.error = _crashed(call)
        try:
            await self._ledger.settle(call)
            if call.error:
                offer_alternatives(call, call.error, snapshot, self._circuits)
        except Unavailable:
            pass  # The agent is still owed its answer.
        except Exception:
            log.exception("Call %s could not be settled", call.id)
        await recorder.outcome(self._clock.monotonic() - began)

    async def _govern(self, call: Call, snapshot: Snapshot, recorder: Recorder) -> None:
        tool = call.tool = snapshot.tools.get(call.tool_name)
        if tool is None:
            unlisted = call.tool_name.startswith(snapshot.unlisted_prefixes)
            raise Refused((refusals.not_listed_yet if unlisted else refusals.unknown_tool)(call.tool_name))

        # Before validation, whose messages would teach the schema of a forbidden tool.
        standing = snapshot.policy.standing(call.agent, tool)
        if standing.barred:
            call.rule = standing.barred.rule_id
            raise Refused(refusals.denied(tool, standing.barred, barred=True))
        if tool.held_back:
            raise Refused(refusals.held_back(tool))

        # From here on, policy, guards and the upstream all see the same repaired arguments.
        _validate(call, tool, snapshot)

        decision = decide(standing.rules, standing.facts_for(tool, call.arguments, call.started))
        call.rule = decision.rule_id
        if decision.verdict == "deny":
            raise Refused(refusals.denied(tool, decision, barred=False))

        if wait_seconds := self._circuits.of(tool).wait_seconds():
            raise Refused(circuit_open(tool, wait_seconds))
        await self._ledger.admit(call, tool)

        # Record first: a crash after sending must leave evidence.
        await recorder.intent()
        await (self._sender.send if tool.route else self._builtins.run)(call, tool, snapshot)
        _check_output(call, tool)


def _validate(call: Call, tool: Tool, snapshot: Snapshot) -> None:
    checked = tool.schema.check(call.arguments, repair=tool.settings.repair)
    if checked.violations:
        raise Refused(refusals.invalid_arguments(tool, checked.violations, checked.suggestion))
    call.arguments, call.repaired = checked.arguments, checked.repaired
    call.notes += checked.notes
    try:
        call.request = snapshot.upstreams[tool.upstream].prepare(tool, call.arguments) if tool.route else None
    except Unsendable as unsendable:
        raise Refused(refusals.invalid_arguments(tool, [unsendable.violation])) from None


def _check_output(call: Call, tool: Tool) -> None:
    assert call.result
    if call.result.needs_input:
        return
    if tool.output_schema and (violations := tool.output_schema.violations(call.result.value)):
        message = f"{tool.name} ran, but its result is not in the form that it should have."
        advice = after_bad_result(tool, "Do not rely on it. Try other arguments or another tool.")
        raise Refused(Error(Code.INVALID_OUTPUT, message, advice, Executed.YES, violations=violations))


def _crashed(call: Call) -> Error:
    if call.executed is Executed.NO:
        return unavailable("the gateway failed while checking it")
    return Error(Code.GATEWAY_UNAVAILABLE, "The gateway failed while making the call.", CHECK_FIRST, call.executed)
