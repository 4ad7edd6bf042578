"""Hiding what policy masks, in a result and in whatever quotes it, before it is sent or stored."""

import re
from typing import Any, Self

from msgspec.structs import replace

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.result import Result
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.masking.masker import MASKED, Masker, Unexaminable
from callgate_gateway.masking.results import mask_result
from callgate_gateway.masking.schemas import as_published
from callgate_gateway.policy.files import Mask
from callgate_gateway.resilience.error_messages import after_bad_result
from callgate_registry.offering import READ, Offering
from callgate_registry.schemas import Violation

NOTE = f"Policy hides some values here, and {MASKED} stands in their place. Do not use it as data, or write it back."
_CUT_KEY = re.compile("/[^/…]*+…")
_MISFIT = "This does not fit the schema. The details would show a masked value."


class Masks(Guard):
    context: Context
    masks: list[Mask]
    as_fallback: list[Mask]  # With those of the tools that it may answer for.

    @classmethod
    def build(cls, context: Context) -> Self | None:
        agent, tool, index = context.agent, context.tool, context.policies.masks
        if not (context.deployment.policy.masks and tool.route):
            return None
        served = [tool, *(each for each in context.tools.values() if each.fallback == tool.name)]
        as_fallback = list({mask.id: mask for each in served for mask in index.select(agent, each)}.values())
        has_parts = isinstance(tool, Offering) and tool.method == READ
        return cls(context, index.select(agent, tool), as_fallback) if as_fallback or has_parts else None

    def on_result(self, call: Call, outcome: Outcome) -> None:
        raw, error, admission = outcome.result, outcome.error, outcome.admission
        if not (outcome.tries or outcome.replay_of):  # The tool was not called, but an earlier call may be quoted.
            outcome.error = error and self._masked_duplicate(error, outcome)
            admission.duplicate = admission.duplicate and self._masked_duplicate(admission.duplicate, outcome)
            return
        if not (masks := self._masks_for(call, raw)):
            return
        if call.purpose and call.purpose.is_operators and error is None:
            outcome.unmasked = raw
        masker = Masker(masks)
        outcome.published = as_published(self.context.tool, self.masks)
        try:
            outcome.result = raw and mask_result(masker, raw)
            outcome.error = error and self._masked_error(masker, error, raw, outcome.result)
            outcome.notes[:] = [note if note == NOTE else _uncut(masker, note) for note in outcome.notes]
        except Unexaminable as reason:
            self._withhold(outcome, str(reason))
            outcome.masks = tuple(mask.id for mask in masks)
            return
        _tell(masker, outcome)

    def _masked_duplicate(self, error: Error, outcome: Outcome) -> Error:
        if error.code is not Code.DUPLICATE_CALL or "result" not in error.detail:
            return error
        masker = Masker(self.masks)
        try:
            said = masker.value(error.detail["result"])
        except Unexaminable:
            said = MASKED
        _tell(masker, outcome)
        return replace(error, detail=error.detail | {"result": said})

    def _masks_for(self, call: Call, result: Result | None) -> list[Mask]:
        if call.method != READ or result is None:
            return self.as_fallback if call.stands_in_for else self.masks
        # A read of a folder may give parts that come under masks of their own.
        grants, index, upstream = self.context.grants, self.context.policies.masks, self.context.tool.upstream
        parts = {grants.resource(upstream, grants.naming_uri(each["uri"])) for each in result.value.get("contents", ())}
        masks = [*self.masks, *(mask for part in parts for mask in index.select(call.agent, part))]
        return list({mask.id: mask for mask in masks}.values())

    def _masked_error(self, masker: Masker, error: Error, raw: Result | None, masked: Result | None) -> Error:
        """A quotation is cut short, perhaps in the middle of a value. So it is made again, from the masked result."""
        detail: Any = error.detail
        if raw and masked and detail is not None:
            if detail == (words := raw.words()):
                detail = masked.words()
            elif isinstance(detail, dict) and detail.get("message") == words:
                detail = detail | {"message": masked.words()}
        violations = error.violations
        if violations:
            schema = self.context.tool.output_schema
            safe = schema.violations(masked.content) if schema and masked else []
            violations = [
                each if each in safe else Violation(_uncut(masker, each.path), _MISFIT) for each in violations
            ]
        return replace(error, message=masker.value(error.message), detail=masker.value(detail), violations=violations)

    def _withhold(self, outcome: Outcome, reason: str) -> None:
        tool, error = self.context.tool, outcome.error
        withheld = f"was withheld: policy masks values in it, and it cannot be examined, because {reason}."
        outcome.result, outcome.notes = None, []
        if error:
            outcome.error = replace(error, detail=None, violations=None)
            outcome.notes.append(f"What the tool said {withheld}")
        else:
            advice = after_bad_result(tool, "Ask for it as text or in smaller parts, or continue without it.")
            outcome.error = Error(
                Code.INVALID_OUTPUT, f"{tool.name} ran, but its result {withheld}", advice, Executed.YES
            )


def _tell(masker: Masker, outcome: Outcome) -> None:
    outcome.masks = tuple(sorted({*outcome.masks, *masker.used}))
    if masker.used and NOTE not in outcome.notes:
        outcome.notes.insert(0, NOTE)  # The reverse proxy has room for only the first few.


def _uncut(masker: Masker, text: str) -> str:
    """A long key in a JSON pointer is cut short, and what is left of a value may no longer be recognised."""
    return _CUT_KEY.sub("/…", masker.value(text))
