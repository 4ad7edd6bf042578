"""What a tool answered, and the forms that each door gives it."""

import re
from base64 import b64encode
from typing import Any

import msgspec

from gateway.errors import shorten
from gateway.secrets import Scrubber
from gateway.upstreams.delivery import HttpReply, McpReply, Reply

_CHARSET = re.compile(r"charset=\"?([\w-]+)", re.IGNORECASE)
_TEXTUAL = re.compile(r"$|text/|application/(.*[+-])?(json|xml|yaml|ndjson|javascript|x-www-form-urlencoded)$")
_STACK_TRACE = re.compile(
    r"Traceback \(most recent call last\)|\n\s+at [\w$<.]+.*[(:]|"
    r"\ngoroutine \d+ \[|\n\s*File \".*\", line \d|Stack trace:"
)
_MAX_DETAIL_CHARS = 2000


class Result:
    """A reply with the gateway's own credentials taken out."""

    __slots__ = ("data", "kind", "reply", "value")

    def __init__(self, reply: Reply, scrubber: Scrubber) -> None:
        original = reply.body if isinstance(reply, HttpReply) else msgspec.json.encode(reply.result)
        self.data = scrubber.data(original)
        self.reply: Reply
        self.value: Any  # The `result` of the HTTP door, which is also what checks and the audit log see.
        if isinstance(reply, HttpReply):
            self.reply = reply if self.data is original else msgspec.structs.replace(reply, body=self.data)
            self.kind, self.value = _read_body(self.data, reply.content_type)
        else:
            self.reply = reply if self.data is original else McpReply(scrubber.value(reply.result))
            structured = self.reply.result.get("structuredContent")
            self.kind, self.value = "mcp", self.reply.result.get("content", []) if structured is None else structured

    @property
    def needs_input(self) -> bool:
        """The tool has not finished: it wants the same call again, with answers to its questions."""
        return isinstance(self.reply, McpReply) and self.reply.result.get("resultType") == "input_required"

    def for_http(self) -> Any:
        # The tool's own bytes keep every digit of its numbers.
        return msgspec.Raw(self.data) if self.kind == "json" else self.value

    def for_mcp(self) -> dict[str, Any]:
        if isinstance(self.reply, McpReply):
            return self.reply.result
        if self.kind == "binary":
            return {"content": [_binary_block(**self.value)]}
        text = self.data.decode() if self.kind == "json" else self.value or ""
        content = {"content": [{"type": "text", "text": text}]}
        return {**content, "structuredContent": self.value} if isinstance(self.value, dict) else content

    def words(self) -> Any:
        """What a failing tool said, short enough for a model and without its stack trace."""
        said = self.value
        if isinstance(self.reply, McpReply):
            texts = [block["text"] for block in self.reply.result.get("content", []) if block.get("type") == "text"]
            said = "\n".join(texts) or self.reply.result.get("structuredContent")
        elif self.kind == "binary":
            return None
        elif "html" in self.reply.content_type and isinstance(said, str):
            said = " ".join(re.sub(r"<(style|script)\b[^<]*|<[^<>]*>?", " ", said[: 4 * _MAX_DETAIL_CHARS]).split())
        said = _without_traces(said)
        if said is None or isinstance(said, str):
            return shorten(said, _MAX_DETAIL_CHARS) if said else None
        text = msgspec.json.encode(said).decode()
        return said if len(text) <= _MAX_DETAIL_CHARS else shorten(text, _MAX_DETAIL_CHARS)


def _read_body(body: bytes, content_type: str) -> tuple[str, Any]:
    media_type = content_type.partition(";")[0].strip().lower()
    if not body:
        return "empty", None
    if media_type.endswith(("/json", "+json")):
        try:
            return "json", msgspec.json.decode(body)
        except (ValueError, RecursionError):
            pass  # Then it is text, whatever it calls itself.
    if _TEXTUAL.match(media_type):
        charset = _CHARSET.search(content_type)
        try:
            return "text", body.decode(charset[1] if charset else "utf-8")
        except (ValueError, LookupError):
            pass
    return "binary", {"content_type": media_type or "application/octet-stream", "base64": b64encode(body).decode()}


def _binary_block(content_type: str, base64: str) -> dict[str, Any]:
    if content_type.startswith("image/"):
        return {"type": "image", "mimeType": content_type, "data": base64}
    return {"type": "resource", "resource": {"uri": "callgate:result", "mimeType": content_type, "blob": base64}}


def _without_traces(said: Any, depth: int = 0) -> Any:
    if isinstance(said, str):
        head = said[: 2 * _MAX_DETAIL_CHARS]
        trace = _STACK_TRACE.search(head)
        if trace is None:
            return head
        # Python puts the cause after the frames; other languages put it before them.
        return head[: trace.start()].strip() or said.strip().rpartition("\n")[2]
    if depth > 8:
        return "…"
    if isinstance(said, list):
        return [_without_traces(item, depth + 1) for item in said[:50]]
    if isinstance(said, dict):
        kept = (
            key
            for key in list(said)[:50]
            if key.lower() not in ("stack", "stacktrace", "traceback", "backtrace", "trace")
        )
        return {key: _without_traces(said[key], depth + 1) for key in kept}
    return said
