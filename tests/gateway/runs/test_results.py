import json

import pytest

from callgate_gateway.core.result import McpReply, Result
from callgate_gateway.core.secrets import Scrubber
from callgate_gateway.runs.results import text_of


def stored(text, structured):
    reply = McpReply({"content": [{"type": "text", "text": text}], "structuredContent": structured})
    return json.loads(text_of(Result(reply, Scrubber(()))))


def test_text_beside_a_structured_result_is_stored_with_it():
    assert stored("The report.", {"pages": 1}) == {
        "structuredContent": {"pages": 1},
        "content": [{"type": "text", "text": "The report."}],
    }


@pytest.mark.parametrize(("text", "structured"), [('{"a": 1}', {"a": 1}), ("Hello.", {"result": "Hello."})])
def test_text_that_restates_a_structured_result_is_not_stored_twice(text, structured):
    assert stored(text, structured) == structured
