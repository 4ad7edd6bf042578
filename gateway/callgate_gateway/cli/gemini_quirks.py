"""Two habits of Gemini CLI that would make sound calls fail. The bridge makes up for them."""

from callgate_gateway.upstreams.mcp.channel import Message


def is_gemini(initialize: Message) -> bool:
    match initialize:
        case {"params": {"clientInfo": {"name": "gemini-cli-mcp-client"}}}:
            return True
    return False


def mend_call(call: Message) -> None:
    """It adds an argument to every tool for its own scheduler, and then sends it on."""
    match call:
        case {"params": {"arguments": dict(arguments)}}:
            arguments.pop("wait_for_previous", None)


def mended_answer(answer: Message) -> Message:
    """It parses the first text as the structured result if there is none, and then rejects one that is no object."""
    match answer:
        case {"result": {"content": [{"type": "text"}, *_]} as result} if not result.get("isError"):
            result.setdefault("structuredContent", {})
    return answer
