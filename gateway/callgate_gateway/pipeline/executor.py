"""The one place that orders a call. Every door hands its calls to `Pipeline.run`."""

import logging
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.recorder import Recorder
from callgate_gateway.core.call import Call, new_id
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Code, Error, Executed, Refused, Unavailable, unavailable
from callgate_gateway.core.offload import offload
from callgate_gateway.core.result import Result, json_result
from callgate_gateway.core.secrets import Scrubber
from callgate_gateway.guards.duplicates import FirstAnswer, Replay
from callgate_gateway.guards.halts import Halts
from callgate_gateway.guards.ledger import Ledger, Visit
from callgate_gateway.guards.outputs import check_output
from callgate_gateway.guards.schema import validate
from callgate_gateway.pipeline.alternatives import offer_alternatives
from callgate_gateway.pipeline.builtin_tools import Builtins
from callgate_gateway.pipeline.poller import StatePoller
from callgate_gateway.pipeline.sender import Sender
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy import refusals
from callgate_gateway.resilience.breaker import Circuits
from callgate_gateway.resilience.bulkhead import Bulkhead
from callgate_gateway.resilience.failures import CHECK_FIRST, circuit_open
from callgate_gateway.runs.results import ResultStore, text_of
from callgate_gateway.telemetry.observer import Observer
from callgate_registry.tool import Tool

log = logging.getLogger("callgate")

_QUICKLY_CHECKED_BYTES = 8 * 1024  # A pattern can cost far more for each byte than reading does.
_TOOL_IS_OUT = (Code.CIRCUIT_OPEN, Code.UPSTREAM_FAILED, Code.UPSTREAM_TIMEOUT)


@dataclass(frozen=True)
class Pipeline:
    ledger: Ledger
    audit: AuditLog
    halts: Halts
    follower: StatePoller
    capacity: Bulkhead
    circuits: Circuits
    sender: Sender
    builtins: Builtins
    shelf: ResultStore
    clock: Clock
    observer: Observer

    async def run(self, call: Call, snapshot: Snapshot) -> None:
        """Leaves the call with a result or an error. However it ends, it is settled and recorded."""
        call.started = self.clock.now()
        call.id = new_id(call.started)
        began = self.clock.monotonic()
        span = self.observer.begin(call)
        recorder = Recorder(self.audit, call, snapshot)
        visit = Visit(self.ledger, call, snapshot, recorder.arguments)
        try:
            if call.error is None:
                call.size_bytes = len(msgspec.json.encode(call.arguments))
                await self._govern(call, snapshot, visit, recorder)
        except Refused as refusal:
            call.error = refusal.error
        except Replay as replay:
            _answer_again(call, replay.first)
        except Unavailable:
            call.error = unavailable("the gateway cannot reach its store or its audit log")
        except Exception:
            log.exception("Call %s crashed", call.id)
            call.error = _crashed(call)
        try:
            await visit.settle()
            await self._improve_answer(call, snapshot)
        except Unavailable:
            pass  # The agent is still owed its answer.
        except Exception:
            log.exception("Call %s could not be settled", call.id)
        self.observer.end(span, await recorder.outcome(self.clock.monotonic() - began))
        with suppress(Unavailable):
            await visit.stored()

    async def _govern(self, call: Call, snapshot: Snapshot, visit: Visit, recorder: Recorder) -> None:
        tool = call.tool = snapshot.tools.get(call.tool_name)
        if halted := await self.follower.halted(call):
            raise Refused(halted)
        if tool is None:
            unlisted = call.tool_name.startswith(snapshot.unlisted_prefixes)
            raise Refused((refusals.not_listed_yet if unlisted else refusals.unknown_tool)(call.tool_name))

        # Before validation, whose messages would teach the schema of a forbidden tool.
        compiled = snapshot.policy.compile(call.agent, tool)
        if compiled.always_denied:
            call.rule, call.verdict = compiled.always_denied.rule_id, compiled.always_denied.verdict
            if compiled.shadow_rules:
                call.shadow = list(compiled.shadows(compiled.facts_for(tool, call.arguments, call.started)))
            raise Refused(refusals.denied(tool, compiled.always_denied, always_denied=True))
        if tool.held_back:
            raise Refused(refusals.held_back(tool))

        with self.capacity.place_for(call.agent.name, tool, snapshot):
            # From here on, policy, guards and the upstream all see the same repaired arguments.
            await offload(
                call.size_bytes, lambda: validate(call, tool, compiled, snapshot), above_bytes=_QUICKLY_CHECKED_BYTES
            )

            # One transaction (guards/admission.py): the run, policy, duplicates, limits and an approval; then loops.
            await visit.admit(tool, compiled)
            if wait_seconds := self.circuits.of(tool).wait_seconds(call.agent.name):
                raise Refused(circuit_open(tool, wait_seconds))

            # Record first: a crash after sending must leave evidence.
            await recorder.intent()
            await visit.stored()
            if halted := await self.follower.halted(call):  # One may have come meanwhile, or may name a parent run.
                raise Refused(halted)
            await (self.sender.send if tool.route else self.builtins.run)(call, tool, snapshot)
        assert call.result
        await offload(len(call.result.data), lambda: check_output(call, tool, snapshot))

    async def _improve_answer(self, call: Call, snapshot: Snapshot) -> None:
        tool = call.tool
        if (
            call.error
            and tool
            and tool.fallback
            and call.error.code in _TOOL_IS_OUT
            and not (call.stands_in_for or call.abandoned)
        ):
            await self._fall_back(call, tool.fallback, snapshot)
        if call.error:
            offer_alternatives(call, call.error, snapshot, lambda tool: self._is_up(call.agent.name, tool, snapshot))
        elif tool and tool.settings.inline_limit and call.door != "proxy" and not call.stands_in_for:
            await self._shelve_if_long(call, tool.settings.inline_limit, snapshot)

    async def _fall_back(self, call: Call, name: str, snapshot: Snapshot) -> None:
        """One hop, through the whole pipeline. If that fails too, the first error stands."""
        await self.run(second := call.stand_in(name), snapshot)
        if second.error is None:
            call.result, call.error, call.answered_by = second.result, None, name
            call.notes += [f"{call.tool_name} is unavailable, so {name} answered in its place.", *second.notes]

    async def _shelve_if_long(self, call: Call, limit: int, snapshot: Snapshot) -> None:
        assert call.result
        reader = snapshot.tools.get("gate_read_result")
        # An agent that could not read the rest gets all of it now.
        if (
            len(call.result.data) <= limit
            or call.result.needs_input
            or not (reader and snapshot.offers(call.agent, reader))
        ):
            return
        if len(text := text_of(call.result)) > limit and call.tool and call.tool.route:
            call.preview = json_result(await self.shelf.put(call, text, limit))
            call.notes.append("This is only the start. Call gate_read_result with result_id and offset for more.")

    def _is_up(self, agent: str, tool: Tool, snapshot: Snapshot) -> bool:
        reachable = not tool.route or snapshot.upstreams[tool.upstream].state != "down"
        halted = any(halt.covers_tool(tool) for halt in self.halts.active)
        return reachable and not halted and not self.circuits.of(tool).wait_seconds(agent)


def _answer_again(call: Call, first: FirstAnswer) -> None:
    call.replay_of, call.error = first.call_id, first.error
    call.result = Result(first.reply, Scrubber(())) if first.reply else None
    call.notes = [*first.notes, "This is the first answer for this idempotency key. The tool was not called again."]


def _crashed(call: Call) -> Error:
    if call.executed is Executed.NO:
        return unavailable("the gateway failed while checking it")
    return Error(Code.GATEWAY_UNAVAILABLE, "The gateway failed while making the call.", CHECK_FIRST, call.executed)
