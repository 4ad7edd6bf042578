"""A legacy MCP server on stdio whose tools ask their client whatever a test says. It is written by hand, so that it
can ask what an SDK would not.

Each message that it gets is noted in the file that JOURNAL names.
"""

import itertools
import json
import os
import sys
from pathlib import Path

TOOLS = ("ask", "sign_in")


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def finish(request_id, value):
    send(id=request_id, result={"content": [{"type": "text", "text": json.dumps(value)}], "structuredContent": value})


def run(request_id, name, arguments, meta):
    """Yields each list of questions that it asks at once, and is sent their responses."""
    if name == "sign_in":
        link = {"mode": "url", "url": "https://example.com/sign-in", "message": "Sign in.", "elicitationId": "e1"}
        if not Path(arguments["signed_in"]).exists():
            return send(id=request_id, error={"code": -32042, "message": "Sign in.", "data": {"elicitations": [link]}})
        return finish(request_id, {"signed_in": True})
    responses = []
    for step, questions in enumerate(arguments.get("rounds", ())):
        responses += yield questions
        if "progressToken" in meta:
            send(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": step})
    for notification in arguments.get("then", ()):
        send(**notification)
    return finish(request_id, {"responses": responses})


def greet(request_id):
    form = {"message": "Your name?", "requestedSchema": {"type": "object", "properties": {}}}
    (response,) = yield [{"method": "elicitation/create", "params": form}]
    text = f"Hello, {response['result']['content']['name']}"
    send(id=request_id, result={"messages": [{"role": "user", "content": {"type": "text", "text": text}}]})


def main(journal):
    ids, waiting = itertools.count(), {}

    def advance(call, responses):
        try:
            questions = call.send(responses)
        except StopIteration:
            return
        batch = {f"q{next(ids)}": None for _ in questions}
        for key, question in zip(batch, questions, strict=True):
            waiting[key] = call, batch
            send(id=key, **question)

    for line in sys.stdin:
        message = json.loads(line)
        with journal.open("a") as file:
            file.write(line)
        match message:
            case {"method": "initialize", "id": request_id}:
                about = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "asker", "version": "1"}}
                send(id=request_id, result={**about, "capabilities": {"tools": {}, "prompts": {}}})
            case {"method": "tools/list", "id": request_id}:
                send(
                    id=request_id,
                    result={"tools": [{"name": each, "inputSchema": {"type": "object"}} for each in TOOLS]},
                )
            case {"method": "tools/call", "id": request_id, "params": params}:
                advance(run(request_id, params["name"], params["arguments"], params.get("_meta", {})), None)
            case {"method": "prompts/list", "id": request_id}:
                send(id=request_id, result={"prompts": [{"name": "greet"}]})
            case {"method": "prompts/get", "id": request_id}:
                advance(greet(request_id), None)
            case {"method": "notifications/roots/list_changed"}:
                send(id=f"q{next(ids)}", method="roots/list")
            case {"method": _, "id": request_id}:
                send(id=request_id, error={"code": -32601, "message": "Method not found"})
            case {"id": key} if key in waiting:
                call, batch = waiting.pop(key)
                batch[key] = {part: message[part] for part in ("result", "error") if part in message}
                if None not in batch.values():
                    advance(call, list(batch.values()))


if __name__ == "__main__":
    main(Path(os.environ["JOURNAL"]))
