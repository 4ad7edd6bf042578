"""Passes exports, tool calls and replies through the providers' own SDK types. Prints the replies as JSON."""

import json

from anthropic.types import ToolParam, ToolResultBlockParam, ToolUseBlock
from google.genai import interactions, types
from openai.types.chat import ChatCompletionFunctionToolParam
from openai.types.responses import FunctionToolParam, ResponseFunctionToolCall
from openai.types.responses.response_input_param import FunctionCallOutput
from pydantic import TypeAdapter

from callgate import Client


def checked(kind, value):
    assert TypeAdapter(kind).validate_python(value).keys() == value.keys()
    return value


with Client(run="report-42") as gate:
    for tool in gate.tools("openai") + gate.tools("openai-strict"):
        checked(ChatCompletionFunctionToolParam, tool)
        checked(FunctionToolParam, {"type": "function", **tool["function"]})
        interactions.Function.model_validate({"type": "function", **tool["function"]})
    for tool in gate.tools("anthropic"):
        checked(ToolParam, tool)
    types.GenerateContentConfig(tools=[{"function_declarations": gate.tools("gemini")}])

    name, arguments = "query_sales", {"date": "2024-09-01", "region": "east"}
    item = ResponseFunctionToolCall(type="function_call", call_id="c", name=name, arguments=json.dumps(arguments))
    block = ToolUseBlock(type="tool_use", id="c", name=name, input=arguments)
    part = types.Part.from_function_call(name=name, args=arguments)
    step = interactions.FunctionCallStep(id="c", name=name, arguments=arguments)
    interactions.FunctionResultStep.model_validate(gate.respond(step, run="third"))
    replies = [
        checked(FunctionCallOutput, gate.respond(item))["output"],
        checked(ToolResultBlockParam, gate.respond(block))["content"],
        types.Part.model_validate(gate.respond(part, run="other")).function_response.response["output"],
        types.Part.model_validate(gate.respond(part.function_call, run="other")).function_response.response["output"],
    ]
print(json.dumps(replies))
