"""A legacy MCP server with one tool, `act`, whose every byte a test can choose."""

import json

from aiohttp import web

ACT = {"name": "act", "inputSchema": {"type": "object"}}
SOUP = {"content": [{"type": "text", "text": "Soup"}]}
GREETING = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "n", "version": "1"}}
ANSWER = '{"jsonrpc": "2.0", "id": ID, "result": ' + json.dumps(SOUP) + "}"


def raw(body, content_type="application/json", status=200, **headers):
    """An answer in which ID stands for the request's id."""
    data = body.encode() if isinstance(body, str) else body

    def answer(message):
        sent = data.replace(b"ID", b"%d" % message["id"])
        return web.Response(body=sent, status=status, headers={"content-type": content_type, **headers})

    return answer


def stream(body):
    return raw(body, "text/event-stream")


def result(value):
    return lambda message: {"jsonrpc": "2.0", "id": message["id"], "result": value}


def error(code, words="No.", status=200, **more):
    body = {"jsonrpc": "2.0", "error": {"code": code, "message": words, **more}}
    return lambda message: web.json_response(body | {"id": message["id"]}, status=status)


def in_turn(*answers):
    """The last one stays."""
    left = list(answers)
    return lambda message: (left.pop(0) if left[1:] else left[0])(message)


class UntidyServer:
    def __init__(self, api, path="/mcp"):
        self.api = api
        self.on_get = lambda _: 405
        self.answers = {
            "initialize": raw(f'{{"id": ID, "result": {json.dumps(GREETING)}}}', **{"mcp-session-id": "s"}),
            "tools/list": result({"tools": [ACT]}),
            "tools/call": result(SOUP),
        }
        self.messages = []
        api.always(path, lambda received: self.answer(received))

    def answer(self, received):
        if received.method != "POST":
            return self.on_get(received) if received.method == "GET" else 405
        self.messages.append(message := received.json)
        if "id" not in message:
            return web.Response(status=202)
        return self.answers.get(message["method"], error(-32601))(message)

    def count(self, method):
        return [message.get("method") for message in self.messages].count(method)


async def join(start, **mcp):
    """A gateway whose upstream `u` has been contacted."""
    gateway = await start(upstreams={"u": {"mcp": mcp, "prefix": "", "loop": False}})
    await gateway.until_status(lambda status: status["upstreams"]["u"]["state"] != "connecting")
    return gateway


async def problem_of(gateway):
    return (await gateway.status())["upstreams"]["u"].get("problem")
