"""What a tool answered, and the forms that each door gives it."""

import re
from base64 import b64encode
from contextlib import suppress
from typing import Any

import msgspec

from callgate_gateway.core.errors import shorten
from callgate_gateway.core.offload import decode_in_pieces
from callgate_gateway.core.secrets import REDACTED, Scrubber

_CHARSET = re.compile(r"charset=\"?([\w-]+)\"?", re.IGNORECASE)
_TEXTUAL = re.compile(r"$|text/|application/(.*[+-])?(json|xml|yaml|ndjson|javascript|x-www-form-urlencoded)$")
_STACK_TRACE = re.compile(
    r"Traceback \(most recent call last\)|\n\s+at [\w$<.]+.*[(:]|"
    r"\ngoroutine \d+ \[|\n\s*File \".*\", line \d|Stack trace:"
)
_MEDIA_TYPE = re.compile(r"[a-z0-9.+-]+/[a-z0-9.+_-]+")
_JSON_TYPES = ("/json", "+json")
_MAX_DETAIL_CHARS = 2000
_MAX_STRUCTURED_DEPTH = 64
_REMOVED = f"The gateway put {REDACTED} where the answer held a secret from its configuration. Do not use it as data."


class HttpReply(msgspec.Struct, frozen=True, tag="http"):
    status: int
    content_type: str
    body: bytes
    retry_after: int | None = None


class McpReply(msgspec.Struct, frozen=True, tag="mcp"):
    """A `tools/call` result in its wire form."""

    result: dict[str, Any]


Reply = HttpReply | McpReply


class Result:
    """A reply with the gateway's own credentials taken out."""

    __slots__ = ("data", "kind", "notes", "reply", "text", "value")

    def __init__(self, reply: Reply, scrubber: Scrubber) -> None:
        self.value: Any  # The `result` of the HTTP door, which is also what checks and the audit log see.
        if isinstance(reply, HttpReply):
            reply, text = _scrubbed(original := reply, scrubber)
            self.kind, self.value, self.text = _read_body(reply, text)
            changed = reply is not original
            self.data = reply.body
        else:
            self.data = msgspec.json.encode(reply.result)
            if changed := (cleaned := scrubber.text(encoded := self.data.decode())) is not encoded:
                self.data = cleaned.encode()
                reply = McpReply(msgspec.json.decode(self.data))
            self.text = ""
            structured = reply.result.get("structuredContent")
            self.kind, self.value = "mcp", reply.result.get("content", []) if structured is None else structured
        self.reply: Reply = reply
        self.notes = [_REMOVED] if changed else []

    @property
    def needs_input(self) -> bool:
        """The tool has not finished: it wants the same call again, with answers to its questions."""
        return isinstance(self.reply, McpReply) and self.reply.result.get("resultType") == "input_required"

    def for_http(self) -> Any:
        # The tool's own bytes keep every digit of its numbers.
        return msgspec.Raw(self.text) if self.kind == "json" else self.value

    def for_mcp(self) -> dict[str, Any]:
        if isinstance(self.reply, McpReply):
            return self.reply.result
        if self.kind == "binary":
            return {"content": [_binary_block(**self.value)]}
        content = {"content": [{"type": "text", "text": self.text}]}
        # MCP libraries give up on much deeper values, and the text has it all.
        structured = isinstance(self.value, dict) and not deeper_than(self.value, _MAX_STRUCTURED_DEPTH)
        return {**content, "structuredContent": self.value} if structured else content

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


def json_result(value: Any) -> Result:
    """One that the gateway made itself."""
    return Result(HttpReply(200, "application/json", msgspec.json.encode(value)), Scrubber(()))


def deeper_than(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels):
        inner = (item for parent in level for item in (parent.values() if type(parent) is dict else parent))
        level = [item for item in inner if type(item) is dict or type(item) is list]
        if not level:
            return False
    return True


def _scrubbed(reply: HttpReply, scrubber: Scrubber) -> tuple[HttpReply, str | None]:
    """The same reply if it holds no secret, and its text unless it is binary."""
    body, content_type = reply.body, scrubber.text(reply.content_type)
    media_type = content_type.partition(";")[0].strip().lower()
    try:
        if not _TEXTUAL.match(media_type):
            raise ValueError
        charset = _CHARSET.search(content_type)
        sent = body.decode(charset[1] if charset else "utf-8").removeprefix("\N{BYTE ORDER MARK}")
        if charset:
            sent.encode()  # Some charsets can decode to half of a surrogate pair.
    except (ValueError, LookupError):
        body, text = scrubber.data(body), None
    else:
        if (text := scrubber.text(sent, claims_json=media_type.endswith(_JSON_TYPES))) is not sent:
            body, content_type = text.encode(), _CHARSET.sub("charset=utf-8", content_type)
    if body is not reply.body or content_type is not reply.content_type:
        reply = msgspec.structs.replace(reply, body=body, content_type=content_type)
    return reply, text


def _read_body(reply: HttpReply, text: str | None) -> tuple[str, Any, str]:
    """Its kind, its value and its text."""
    media_type = reply.content_type.partition(";")[0].strip().lower()
    if not reply.body:
        return "empty", None, ""
    if text is None:
        named = media_type if _MEDIA_TYPE.fullmatch(media_type) else "application/octet-stream"
        return "binary", {"content_type": named, "base64": b64encode(reply.body).decode()}, ""
    if media_type.endswith(_JSON_TYPES):
        with suppress(ValueError, RecursionError):  # Else it is text, whatever it calls itself.
            return "json", decode_in_pieces(text, msgspec.json.decode), text
    return "text", text, text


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
