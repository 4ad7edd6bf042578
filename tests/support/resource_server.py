"""A legacy stdio MCP server whose resources and prompts are in a JSON file, which it reads at each request.

It notes each request in a file beside that one. Its tool `say` returns `content` and first sends `notify`.
"""

import json
import sys
from pathlib import Path

SPEC = Path(sys.argv[1])
CAPABILITIES = {"tools": {}, "resources": {"subscribe": True, "listChanged": True}, "prompts": {}, "completions": {}}
SAY = {"name": "say", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(method, params, spec):
    match method:
        case "initialize":
            about = {"serverInfo": {"name": SPEC.stem, "version": "1"}, "capabilities": CAPABILITIES}
            return {"protocolVersion": "2025-11-25", "instructions": spec.get("instructions"), **about}
        case "tools/list":
            return {"tools": [SAY, *spec.get("tools", [])]}
        case "tools/call":
            for notification in params["arguments"].get("notify", []):
                send(**notification)
            return {"content": params["arguments"].get("content", [])}
        case "resources/list":
            return {"resources": [{"uri": uri, "name": uri} for uri in spec.get("resources", [])]}
        case "resources/templates/list":
            entries = spec.get("templates", {}).items()
            return {"resourceTemplates": [{"uriTemplate": t, "name": t, "description": d} for t, d in entries]}
        case "resources/read" if "missing" not in params["uri"]:
            text = spec.get("text", f"from {SPEC.stem}")
            return {"contents": [{"uri": uri, "text": text} for uri in (params["uri"], *spec.get("parts", ()))]}
        case "resources/subscribe" | "resources/unsubscribe" | "ping":
            return {}
        case "prompts/list":
            return {"prompts": spec.get("prompts", [])}
        case "prompts/get":
            return {"messages": [{"role": "user", "content": {"type": "text", "text": json.dumps(params)}}]}
        case "completion/complete":
            return {"completion": {"values": spec["values"], "total": len(spec["values"])}}
    return None


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and "method" in request:
        method, params = request["method"], request.get("params", {})
        params.pop("_meta", None)
        with SPEC.with_suffix(".log").open("a") as log:
            print(json.dumps([method, params]), file=log)
        if (result := answer(method, params, json.loads(SPEC.read_text()))) is None:
            code = -32002 if method == "resources/read" else -32601
            send(id=request["id"], error={"code": code, "message": "Not found"})
        else:
            send(id=request["id"], result={key: value for key, value in result.items() if value is not None})
