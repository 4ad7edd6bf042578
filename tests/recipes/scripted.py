"""Runs a recipe with its framework's scripted model, in the frameworks' own environment.

Reads {"framework", "recipe", "calls"} from standard input, and prints what the model was sent for each call.
"""

import asyncio
import json
import sys


async def openai_agents(run, calls):
    from agents import set_tracing_disabled
    from agents.testing import ScriptedModel, assistant_message, function_call

    set_tracing_disabled(True)
    steps = [[function_call(name, arguments, call_id=f"c{n}")] for n, (name, arguments) in enumerate(calls)]
    model = ScriptedModel([*steps, [assistant_message("done")]])
    final = await run(model)
    return final, [item["output"] for item in model.calls[-1].input if item.get("type") == "function_call_output"]


async def pydantic_ai(run, calls):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    steps = iter([*(ToolCallPart(name, arguments) for name, arguments in calls), TextPart("done")])
    seen = []

    def model(messages, _):
        seen.extend(part.content for part in messages[-1].parts if part.part_kind != "user-prompt")
        return ModelResponse(parts=[next(steps)])

    return await run(FunctionModel(model)), seen


async def langchain(run, calls):
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    seen = []

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **_):
            return self

        def _generate(self, messages, *arguments, **options):
            seen[:] = [message.content for message in messages if message.type == "tool"]
            return super()._generate(messages, *arguments, **options)

    steps = [AIMessage("", tool_calls=[{"name": c[0], "args": c[1], "id": f"c{n}"}]) for n, c in enumerate(calls)]
    return await run(Model(messages=iter([*steps, AIMessage("done")]))), seen


async def openai_chat(run, calls):
    import httpx2
    from openai import OpenAI

    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    steps = [{"tool_calls": [{"id": f"c{n}", "type": "function", "function": f}]} for n, f in enumerate(functions)]
    steps = iter([*steps, {"content": "done"}])
    seen = []

    def model(request):
        seen[:] = [each["content"] for each in json.loads(request.content)["messages"] if each["role"] == "tool"]
        return httpx2.Response(200, json={"choices": [{"message": {"role": "assistant", **next(steps)}}]})

    openai = OpenAI(api_key="unused", http_client=httpx2.Client(transport=httpx2.MockTransport(model)))
    return run(openai, "scripted"), seen


if __name__ == "__main__":
    job = json.load(sys.stdin)
    recipe = {}
    exec(job["recipe"], recipe)
    script = globals()[job["framework"]]
    final, seen = asyncio.run(script(lambda *model: recipe["run"](*model, "Report sales.", "report-42"), job["calls"]))
    print(json.dumps({"final": final, "seen": seen}))
