"""The tools that the gateway itself serves, as agents see them. Policy grants them like any other."""

from typing import Any

from callgate_registry.definition import Effect
from callgate_registry.plan_schema import PLAN, STEP_ID
from callgate_registry.schemas import Schema
from callgate_registry.settings import CallSettings
from callgate_registry.tool import Tool

WAIT = "gate_wait"


def _builtin(name: str, effect: Effect, properties: dict[str, Any], required: list[str], **words: Any) -> Tool:
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return Tool(name, "", None, effect, Schema(schema), **words)


GATE_PLAN = _builtin(
    "gate_plan",
    Effect.IDEMPOTENT,
    {"plan": PLAN},
    required=["plan"],
    description="Sets this task's plan, after checking all of it. From then on you can change things only with the "
    "tools of open steps: those whose needs are finished. A new plan keeps the finished steps.",
    when_to_use="Before a task of several writes, or when the plan has proved wrong.",
    when_not_to_use="For a task that only reads.",
    examples=({"plan": [{"id": "refund", "goal": "Refund order 7.", "tools": ["refund_order"]}]},),
)

BUILTIN_TOOLS = (
    _builtin(
        "gate_find_tools",
        Effect.READ,
        {
            "query": {"type": "string", "minLength": 1, "maxLength": 1000, "description": "What you want to do."},
            "limit": {"type": "integer", "minimum": 1, "maximum": 25, "default": 5},
        },
        required=["query"],
        description="Searches the tools that you may call, and returns the best matches with their arguments.",
        when_to_use="You need a tool and do not know its name.",
        when_not_to_use="To search for data. It finds only tools.",
        examples=({"query": "list open issues"},),
    ),
    _builtin(
        "gate_status",
        Effect.READ,
        {"before": {"type": "string", "maxLength": 64, "description": "An earlier_steps value, to list older steps."}},
        required=[],
        description="Tells you where this task stands: its goal, its plan, your facts, your last checkpoint, "
        "your latest steps, open calls, approvals, calls that may or may not have taken effect, and the budget left.",
        when_to_use="You have just started or been restarted, or have lost track.",
        when_not_to_use="After every step.",
    ),
    _builtin(
        "gate_remember",
        Effect.IDEMPOTENT,
        {
            "key": {"type": "string", "minLength": 1, "maxLength": 200, "description": "A short name for the fact."},
            "value": {"description": "The fact. null forgets it."},
        },
        required=["key", "value"],
        description="Stores a fact for this task. gate_status returns it, even after a restart.",
        when_to_use="You have learnt something that later steps need, such as an id.",
        when_not_to_use="For progress, use gate_checkpoint. Never for secrets.",
        examples=({"key": "order_id", "value": "A-1042"},),
    ),
    _builtin(
        "gate_checkpoint",
        Effect.IDEMPOTENT,
        {
            "summary": {"type": "string", "minLength": 1, "description": "What is done, and what comes next."},
            "state": {"description": "Anything else that you would need to carry on."},
        },
        required=["summary"],
        description="Saves your progress on this task, in place of the last checkpoint.",
        when_to_use="You have finished a part of the task.",
        when_not_to_use="For a single fact, use gate_remember.",
        examples=({"summary": "Refunded orders 1 to 3. Next: order 4."},),
    ),
    GATE_PLAN,
    _builtin(
        "gate_finish_step",
        Effect.IDEMPOTENT,
        {"id": STEP_ID, "output": {"description": "What the step produced, if it has an output_schema."}},
        required=["id"],
        description="Checks a step of the plan. If it passes, the steps that needed it open, and you are told them.",
        when_to_use="You have done an open step.",
        when_not_to_use="The task has no plan.",
        examples=({"id": "refund"},),
        settings=CallSettings(loop=False),  # A step's attempts say how often it may fail.
    ),
    _builtin(
        "gate_rollback",
        Effect.IDEMPOTENT,
        {
            "to": {
                "type": "string",
                "minLength": 1,
                "maxLength": 200,
                "description": "The finished step or call id to keep. Leave it out to undo the whole task.",
            },
            "dry_run": {"type": "boolean", "default": False, "description": "Only list what would be undone."},
        },
        required=[],
        description="Undoes this task's writes, newest first, and lists what it undid, where it stopped and what it "
        "cannot undo.",
        when_to_use="A step went wrong, and you need to get back to the last good point.",
        when_not_to_use="One more call would repair the mistake.",
        settings=CallSettings(loop=False),  # It is asked again until an undo is approved or a service is back.
    ),
    _builtin(
        "gate_read_result",
        Effect.READ,
        {
            "result_id": {"type": "string", "pattern": "^[0-9a-f]{1,64}$", "description": "From the preview."},
            "offset": {"type": "integer", "minimum": 0, "default": 0, "description": "The last answer's next_offset."},
            "length": {"type": "integer", "minimum": 1, "maximum": 100_000, "description": "How many characters."},
        },
        required=["result_id"],
        description="Reads the next part of a result that was too long to show at once.",
        when_to_use="A tool gave you a preview with a result_id, and you need more of it.",
        when_not_to_use="The preview already has what you need.",
    ),
    _builtin(
        WAIT,
        Effect.READ,
        {
            "id": {"type": "string", "minLength": 1, "maxLength": 100, "description": "A call's or an approval's id."},
            "seconds": {"type": "number", "minimum": 0, "maximum": 600, "default": 25, "description": "How long."},
        },
        required=["id"],
        description="Waits for a call that is still running, and gives its answer. If it says in_progress, call it "
        "again. For an approval, it gives the decision.",
        when_to_use="A call was answered in_progress or approval_required, or you missed its answer.",
        when_not_to_use="To make a call. It never sends one.",
        examples=({"id": "the call_id or approval_id that you were given"},),
        polling=True,
    ),
)

# These touch nothing but the run itself, so neither its narrowed tools nor its budget keep them from it.
ABOUT_THE_RUN = frozenset(
    {
        "gate_status",
        "gate_remember",
        "gate_checkpoint",
        "gate_read_result",
        "gate_plan",
        "gate_finish_step",
        "gate_rollback",
        WAIT,
    }
)
# No pattern grants these, so that a rule written before they existed grants no more than it did.
GRANTED_BY_NAME = frozenset({"gate_rollback"})
