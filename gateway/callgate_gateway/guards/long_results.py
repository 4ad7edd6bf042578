"""Giving a model the start of a long result, and storing the rest for it to page through."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.result import json_result
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.runs.results import ResultStore, Source, text_of
from callgate_registry.tool import Tool


class LongResults(Guard):
    tool: Tool
    limit: int
    results: ResultStore
    masks: list[str]  # Their digests.

    @classmethod
    def build(cls, context: Context) -> Self | None:
        tool, limit, reader = context.tool, context.tool.settings.inline_limit, context.tools.get("gate_read_result")
        # An agent that could not read the rest gets all of it now.
        if limit and tool.route and reader and context.policies.could_call(context.agent, reader):
            masks = [mask.digest for mask in context.policies.masks.select(context.agent, tool)]
            return cls(tool, limit, context.services.results, masks)
        return None

    async def after(self, call: Call, outcome: Outcome) -> None:
        result = outcome.result
        if result is None or outcome.error or outcome.needs_input or call.api.whole_results or call.stands_in_for:
            return
        if len(result.data) > self.limit and len(text := text_of(result)) > self.limit:
            # A fallback's labels are known here only by what it left on the run.
            labels = None if outcome.answered_by else self.tool.labels
            source = Source([self.tool.name, *filter(None, [outcome.answered_by])], self.masks)
            stored = await self.results.put(call, outcome.admission.lineage[-1].id, labels, text, self.limit, source)
            outcome.preview = json_result(stored)
            outcome.notes.append("This is only the start. Call gate_read_result with result_id and offset for more.")
