"""A small legacy MCP server over stdio with resources, prompts and questions. It starts at once.

Its one argument is a folder. `options.json` there changes what it does, and `heard` gets a line for each message.
"""

import json
import os
import sys
from pathlib import Path

TOOLS = ("make", "touch", "add_prompt", "ask", "hold", "release", "log", "roots", "exit")
PAGE = 1000


def command(folder, **options):
    (folder / "options.json").write_text(json.dumps(options))
    return [sys.executable, "-S", __file__, str(folder / "options.json")]


def heard(folder, method):
    messages = map(json.loads, (folder / "heard").read_text().split("\n")[:-1])
    return [message for message in messages if message.get("method") == method]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def finish(request_id, **value):
    send(id=request_id, result={"content": [], "structuredContent": value})


class Server:
    def __init__(self, options):
        self.options = options
        self.resources = [{"uri": f"note://{n}", "name": "note"} for n in range(options.get("resources", 1))]
        self.resources += options.get("extra", [])
        self.prompts = [{"name": "greet"}]
        self.held, self.waiting, self.roots = [], {}, None

    def answer(self, method, params):
        match method:
            case "initialize":
                offers = self.options.get("offers", ["tools", "prompts", "resources"])
                capabilities = {name: {} for name in offers}
                return {"protocolVersion": "2025-11-25", "capabilities": capabilities, "instructions": "Be brief."}
            case "tools/list":
                return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
            case "prompts/list":
                return {"prompts": self.prompts}
            case "resources/list":
                end = int(params.get("cursor", 0)) + PAGE
                more = {"nextCursor": str(end)} if end < len(self.resources) else {}
                return {"resources": self.resources[end - PAGE : end], **more}
            case "resources/templates/list":
                return {"resourceTemplates": [{"uriTemplate": "note://{n}", "name": "note"}]}
            case "resources/read" if any(each["uri"] == params["uri"] for each in self.resources):
                return {"contents": [{"uri": params["uri"], "text": "A note.", "mimeType": None}]}
            case "prompts/get":
                return {"messages": [{"role": "user", "content": {"type": "text", "text": params["arguments"]["to"]}}]}
            case "completion/complete":
                return {"completion": {"values": [f"{params['argument']['value']}{n}" for n in range(150)]}}
            case "resources/subscribe" | "resources/unsubscribe" | "ping":
                return {}

    def call(self, request_id, name, arguments):
        match name:
            case "make":
                self.resources.append({"uri": arguments["uri"], "name": "made"})
                send(method="notifications/resources/list_changed")
            case "touch":
                send(method="notifications/resources/updated", params=arguments)
            case "add_prompt":
                self.prompts.append(arguments)
                send(method="notifications/prompts/list_changed")
            case "ask":
                self.waiting[f"q{request_id}"] = request_id
                return send(id=f"q{request_id}", method="elicitation/create", params={"message": "Name?"})
            case "hold":
                return self.held.append(request_id)
            case "release":
                while self.held:
                    finish(self.held.pop())
            case "log":
                send(method="notifications/message", params={"level": "error", "data": "Oh."})
                print(json.dumps({"level": "warn", "id": request_id, "error": "Slow; trying again."}))
            case "exit":
                os._exit(3)
        return finish(request_id, roots=self.roots)

    def take(self, message):
        match message:
            case {"method": "notifications/initialized" | "notifications/roots/list_changed"}:
                if self.options.get("roots") and not (self.options["roots"] == "once" and self.roots is not None):
                    send(id=f"roots{os.urandom(4).hex()}", method="roots/list")
            case {"method": "tools/call", "id": request_id, "params": params}:
                self.call(request_id, params["name"], params["arguments"])
            case {"method": method, "id": request_id}:
                code = self.options.get("fail", {}).get(method)
                if not code and (result := self.answer(method, message.get("params", {}))) is not None:
                    send(id=request_id, result=result)
                else:
                    code = code or (-32002 if method == "resources/read" else -32601)
                    send(id=request_id, error={"code": code, "message": "No."})
            case {"id": question} if question in self.waiting:
                finish(self.waiting.pop(question), answer=message.get("result"), error=message.get("error"))
            case {"result": {"roots": roots}}:
                self.roots = roots


if __name__ == "__main__":
    options = Path(sys.argv[1])
    server = Server(json.loads(options.read_text()))
    for line in sys.stdin:
        with options.with_name("heard").open("a") as log:
            log.write(line)
        server.take(json.loads(line))
