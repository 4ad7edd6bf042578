"""A small legacy MCP server over stdio, which starts at once and does one thing at a time.

In the folder that it is given, `pids` lists each start, `refuse` makes a start fail, and `description` describes `get`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

STUBBORN = (
    "import os, signal, time; signal.signal(15, signal.SIG_IGN); {}; print(os.getpid(), flush=True); time.sleep(60)"
)


def command(folder):
    return [sys.executable, "-S", __file__, str(folder)]


def spawn(prelude):
    child = subprocess.Popen([sys.executable, "-Sc", STUBBORN.format(prelude)], stdout=subprocess.PIPE, env={})
    return int(child.stdout.readline())


def serve(folder):
    if (folder / "refuse").exists():
        sys.exit(9)
    with (folder / "pids").open("a") as pids:
        print(os.getpid(), file=pids)
    described = folder / "description"
    descriptions = dict.fromkeys(("put", "get", "hang", "exit", "spawn", "forget_get"), "A tool.")
    descriptions["get"] = described.read_text() if described.exists() else "A tool."
    state = {"value": None, "pid": os.getpid()}

    def call(name, arguments):
        match name:
            case "put":
                state["value"] = arguments["value"]
            case "hang":
                (folder / "hanging").touch()
                time.sleep(60)
            case "exit":
                os._exit(3)
            case "spawn":  # A child, one in a session of its own, and a daemon whose parent has gone.
                return {"pids": [spawn(how) for how in ("0", "os.setsid()", "os.setsid(); os.fork() and os._exit(0)")]}
            case "forget_get":
                del descriptions["get"]
                print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
        return state

    for line in sys.stdin:
        match message := json.loads(line):
            case {"method": "initialize"}:
                info = {"name": "stateful", "version": "1"}
                answer = {"result": {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": info}}
            case {"method": "tools/list"}:
                schema = {"type": "object"}
                tools = [
                    {"name": name, "description": text, "inputSchema": schema} for name, text in descriptions.items()
                ]
                answer = {"result": {"tools": tools}}
            case {"method": "tools/call", "params": params}:
                answer = {"result": {"content": [], "structuredContent": call(params["name"], params["arguments"])}}
            case {"id": _}:
                answer = {"error": {"code": -32601, "message": "Method not found"}}
            case _:
                continue
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
