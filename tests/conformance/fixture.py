"""The upstream that the conformance suite expects. The suite fixes the names, and what each must do."""

import asyncio
import json

import mcp_types as types
from mcp.server.subscriptions import PromptsListChanged, ToolsListChanged
from mcp.shared.exceptions import MCPError

from tests.support.mcp_offerings import Offerings, user
from tests.support.mcp_server import TEXT, log_message, tool

IMAGE = {"type": "image", "mimeType": "image/gif", "data": "R0lGODlhAQABAAAAACw="}
AUDIO = {"type": "audio", "mimeType": "audio/wav", "data": "UklGRgQAAABXQVZF"}
RESOURCE = {"type": "resource", "resource": {"uri": "test://note", "mimeType": "text/plain", "text": "A note."}}


def text(words):
    return {"type": "text", "text": words}


def form(**properties):
    params = {"message": "Fill this in.", "requestedSchema": {"type": "object", "properties": properties}}
    return {"method": "elicitation/create", "params": params}


def titled(*values):
    return [{"const": value, "title": value.title()} for value in values]


SIZES = ["small", "large"]
NAME = form(name=TEXT)
CONFIRM = form(ok={"type": "boolean"})
ROOTS = {"method": "roots/list", "params": {}}
SAMPLE = {
    "method": "sampling/createMessage",
    "params": {"messages": [{"role": "user", "content": text("Say hello.")}], "maxTokens": 20},
}
DEFAULTS = form(
    name={**TEXT, "default": "John Doe"},
    age={"type": "integer", "default": 30},
    score={"type": "number", "default": 95.5},
    status={**TEXT, "enum": ["active", "inactive", "pending"], "default": "active"},
    verified={"type": "boolean", "default": True},
)
ENUMS = form(
    untitledSingle={**TEXT, "enum": SIZES},
    titledSingle={**TEXT, "oneOf": titled(*SIZES)},
    legacyEnum={**TEXT, "enum": SIZES, "enumNames": ["Small", "Large"]},
    untitledMulti={"type": "array", "items": {**TEXT, "enum": SIZES}},
    titledMulti={"type": "array", "items": {"anyOf": titled(*SIZES)}},
)

CONTENT = {
    "test_simple_text": [text("Some words.")],
    "test_image_content": [IMAGE],
    "test_audio_content": [AUDIO],
    "test_embedded_resource": [RESOURCE],
    "test_multiple_content_types": [text("Some words."), IMAGE, RESOURCE],
}
# The questions of each round, for tools that need no state and for those that do.
STATELESS = {
    "test_sampling": {"reply": SAMPLE},
    "test_elicitation": {"user": form(username=TEXT, email=TEXT)},
    "test_elicitation_sep1034_defaults": {"user": DEFAULTS},
    "test_elicitation_sep1330_enums": {"sizes": ENUMS},
    "test_streaming_elicitation": {"user_name": NAME},
    "test_input_required_result_elicitation": {"user_name": NAME},
    "test_input_required_result_sampling": {"capital_question": SAMPLE},
    "test_input_required_result_list_roots": {"client_roots": ROOTS},
}
STATEFUL = {
    "test_input_required_result_request_state": [{"confirm": CONFIRM}],
    "test_input_required_result_tampered_state": [{"confirm": CONFIRM}],
    "test_input_required_result_multiple_inputs": [{"user_name": NAME, "greeting": SAMPLE, "client_roots": ROOTS}],
    "test_input_required_result_multi_round": [{"step1": NAME}, {"step2": form(color=TEXT)}],
}
OTHERS = [
    "test_error_handling",
    "test_tool_with_progress",
    "test_tool_with_logging",
    "test_logging_tool",
    "test_missing_capability",
    "test_trigger_tool_change",
    "test_trigger_prompt_change",
    "test_input_required_result_capabilities",
]
MODERN_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object", "properties": {"street": TEXT, "city": TEXT}}},
    "properties": {"name": TEXT, "address": {"$ref": "#/$defs/address"}, "phone": TEXT, "email": TEXT},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}

RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "Some words."},
    "test://static-binary": {"mimeType": "image/gif", "blob": IMAGE["data"]},
    "test://watched-resource": {"mimeType": "text/plain", "text": "These may change."},
}
# The names of each prompt's arguments.
PROMPTS = {
    "test_simple_prompt": [],
    "test_prompt_with_arguments": ["arg1", "arg2"],
    "test_prompt_with_embedded_resource": ["resourceUri"],
    "test_prompt_with_image": [],
    "test_input_required_result_prompt": [],
}


def complete(*content, **more):
    return {"resultType": "complete", "content": list(content), **more}


def asking(questions, **more):
    return {"resultType": "input_required", "inputRequests": questions, **more}


class ConformanceFixture(Offerings):
    def __init__(self, legacy):
        super().__init__(legacy)
        arguments = {"test_sampling": {"prompt": TEXT}, "test_elicitation": {"message": TEXT}}
        names = [*CONTENT, *STATELESS, *STATEFUL, *OTHERS]
        self.tools = [
            *(tool(name, "For the conformance suite.", **arguments.get(name, {})) for name in names),
            tool("test_header", "Mirrors an argument in a header.", region={**TEXT, "x-mcp-header": "Region"}),
            types.Tool(name="json_schema_2020_12_tool", description="Has a rich schema.", input_schema=MODERN_SCHEMA),
        ]
        self.resources, self.templates, self.prompts = dict(RESOURCES), ["test://template/{id}/data"], dict(PROMPTS)

    async def write_prompt(self, ctx, name, arguments):
        match name:
            case "test_prompt_with_embedded_resource":
                return user(RESOURCE | {"resource": RESOURCE["resource"] | {"uri": arguments["resourceUri"]}})
            case "test_prompt_with_image":
                return user(IMAGE, text("Describe it."))
            case "test_input_required_result_prompt":
                questions = {"user_context": form(context=TEXT)}
                if not (arguments := await self.answers(ctx, questions)):
                    return asking(questions)
        return user(text(f"Consider {json.dumps(arguments)}."))

    async def run_tool(self, ctx, name, arguments):
        answers = await self.answers(ctx, STATELESS.get(name, {}))
        declared = ctx.session.client_capabilities.model_dump(exclude_none=True)
        if name in CONTENT:
            return complete(*CONTENT[name])
        if name in STATELESS and not STATELESS[name].keys() <= answers.keys():
            return asking(STATELESS[name])
        if name in STATEFUL and self.legacy:
            for questions in STATEFUL[name]:
                await self.answers(ctx, questions)
            return complete(text("state-ok"))
        if name in STATEFUL:
            # The state is trusted as it comes, so that catching a forged one is left to the gateway.
            done = int(ctx.params.get("requestState", "0")[0])
            if done < len(STATEFUL[name]):
                return asking(STATEFUL[name][done], requestState=str(done + 1))
            return complete(text("state-ok"))
        match name:
            case "test_error_handling":
                return complete(text("This tool always fails."), isError=True)
            case "test_tool_with_progress":
                for percent in (0, 50, 100):
                    await ctx.session.report_progress(percent, 100)
                await asyncio.sleep(0.05)  # The scenario asks for a pause.
            case "test_tool_with_logging" | "test_logging_tool":
                for words in ("Started", "Working", "Finished"):
                    await log_message(ctx, "info", words)
            case "test_missing_capability" if "sampling" not in declared:
                required = {"requiredCapabilities": {"sampling": {}}}
                raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "Sampling is needed.", required)
            case "test_input_required_result_capabilities":
                questions = {"elicitation": NAME, "sampling": SAMPLE, "roots": ROOTS}
                questions = {key: question for key, question in questions.items() if key in declared}
                if not (answers := await self.answers(ctx, questions)):
                    return asking(questions)
            case "test_trigger_tool_change":
                self.tools.append(tool(f"test_added_{len(self.tools)}", "Added later."))
                await self.announce(ToolsListChanged())
            case "test_trigger_prompt_change":
                self.prompts[f"test_added_{len(self.prompts)}"] = []
                await self.announce(PromptsListChanged())
        return complete(text(json.dumps(answers or arguments)))
