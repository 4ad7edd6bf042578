import json

import pytest
from starlette.responses import JSONResponse

from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN
from tests.support.mcp_server import http_server

LONG = "The report. " * 200


@pytest.fixture
def stored(start):
    """What an agent reads, page by page, of an MCP result that is too long to be given whole."""

    async def stored(text, structured):
        result = {"content": [{"type": "text", "text": text}], "structuredContent": structured}
        async with http_server() as server:
            server.intercept = lambda message: (
                message["method"] == "tools/call"
                and JSONResponse({"jsonrpc": "2.0", "id": message["id"], "result": result})
            )
            upstreams = {"fx": {"mcp": {"url": server.url}}}
            gateway = await start(
                {"name": "fx_echo", "inline_limit": 1000}, upstreams=upstreams, rules=[ALLOW_ALL, ALLOW_BUILTIN]
            )
            page, whole = (await gateway.call("fx_echo"))["result"], ""
            result_id = page["result_id"]
            while page["next_offset"] is not None:
                page = (await gateway.call("gate_read_result", {"result_id": result_id, "offset": len(whole)}))[
                    "result"
                ]
                whole += page["text"]
            return json.loads(whole)

    return stored


async def test_text_beside_a_structured_result_is_stored_with_it(stored):
    assert await stored(LONG, {"pages": 1}) == {
        "structuredContent": {"pages": 1},
        "content": [{"type": "text", "text": LONG}],
    }


@pytest.mark.parametrize(
    ("text", "structured"), [(json.dumps({"a": LONG}), {"a": LONG}), (LONG, {"result": LONG})], ids=["json", "text"]
)
async def test_text_that_restates_a_structured_result_is_not_stored_twice(stored, text, structured):
    assert await stored(text, structured) == structured
