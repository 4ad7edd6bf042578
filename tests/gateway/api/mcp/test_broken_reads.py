import json

import pytest

from tests.support.odd_tools import CLOSED, upstream_of


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("result", [{"n": "seven"}, None])
async def test_a_read_that_breaks_its_own_output_schema_still_reaches_the_model(start, api, mode, result):
    tools = {"look": {"outputSchema": CLOSED, "annotations": {"readOnlyHint": True}}}
    gateway = await start(upstreams=upstream_of(api, tools, {"look": result}))
    async with gateway.mcp(mode=mode) as client:  # It raises at a success that does not meet the listed schema.
        answer = await client.call_tool("look")
    assert answer.meta["dev.callgate/error"]["code"] == "invalid_output"
    assert "took effect" not in answer.content[0].text
    assert json.loads(answer.content[1].text) == result
