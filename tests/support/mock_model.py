"""A chat completions server on loopback, whose replies a test scripts by goal."""

import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple


class Http(NamedTuple):
    """In a script: a response, where anything else is the model's message."""

    status: int
    body: object = ""
    headers: tuple = (("Retry-After", "0"),)


def call(name, arguments=None, **more):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return {"type": "function", "function": {"name": name, "arguments": text}, **more}


def calls(*made):
    return {"content": None, "tool_calls": list(made)}


class MockModel:
    def __init__(self):
        self.scripts = {}  # The start of a goal: its replies, turn by turn. The last one repeats.
        self.requests = []
        self.keys = set()

    def reply(self, request):
        """A reply may also be a function of the request."""
        self.requests.append(request)
        goal = next(message["content"] for message in request["messages"] if message["role"] == "user")
        script = next(script for start, script in self.scripts.items() if goal.startswith(start))
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        reply = script[min(turn, len(script) - 1)]
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, Http):
            return reply
        message = {"role": "assistant", **({"content": reply} if isinstance(reply, str) else reply)}
        return Http(200, {"choices": [{"message": message}], "usage": {"total_tokens": 100}})


@contextmanager
def mock_model():
    model = MockModel()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            model.keys.add(self.headers["Authorization"])
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body, headers = model.reply(request) if self.path == "/v1/chat/completions" else Http(404)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            with suppress(ConnectionError):  # A traceback from this thread would land in a later test's output.
                self.end_headers()
                self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        model.url = f"http://127.0.0.1:{server.server_port}/v1"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield model
        server.shutdown()
