"""What a tool answered, and the forms that each API gives it."""

import re
from base64 import b64encode
from functools import lru_cache
from typing import Any, Literal

import msgspec

from callgate_gateway.core.errors import shorten
from callgate_gateway.core.offload import LARGE_BYTES, decode_in_pieces
from callgate_gateway.core.response_headers import without_secrets
from callgate_gateway.core.secrets import REDACTED, Scrubber

_CHARSET = re.compile(r"charset=\"?([\w-]+)\"?", re.IGNORECASE)
_TEXTUAL = re.compile(
    r"$|text/|image/svg\+xml$|application/(.*[+.-])?(json(l|-?lines|-seq|5)?|[nl]djson|xml(-dtd)?|ya?ml|toml|csv|sql"
    r"|graphql|(java|ecma|type)script|x-www-form-urlencoded|sparql-(query|update)|n-(triples|quads)|x-sh)$"
    r"|application/x-amz-json-"
)
# Frameworks add a charset to whatever they send, so it makes text only of what could be text and looks like it.
_NEVER_TEXT = ("image/", "audio/", "video/", "font/", "application/pdf")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f]")
_STACK_TRACE = re.compile(
    r"Traceback \(most recent call last\)|\n\s+at [\w$<.]+.*[(:]|"
    r"\ngoroutine \d+ \[|\n\s*File \".*\", line \d|Stack trace:"
)
_MEDIA_TYPE = re.compile(r"[a-z0-9.+-]+/[a-z0-9.+_-]+")
_IMAGE_TYPES = (
    "image/png",
    "image/jpeg",
    "image/gif",
    "image/webp",
)  # Model APIs refuse a conversation with any other.
_JSON_TYPES = ("/json", "+json")
_OTHER_CONTENT = ("contents", "messages", "completion")  # Of a resource, a prompt and a completion.
_MAX_DETAIL_CHARS = 2000
_MAX_STRUCTURED_DEPTH = 64
_BOM = "\N{BYTE ORDER MARK}"
_decode = msgspec.json.decode
_NO_SECRETS = Scrubber(())

REMOVED = f"The gateway put {REDACTED} where the answer held a secret from its configuration. Do not use it as data."


class HttpReply(msgspec.Struct, frozen=True, tag="http"):
    status: int
    content_type: str
    body: bytes
    retry_after: int | None = None
    headers: dict[str, str] = {}  # Those that are passed on, by lower-case name.


class McpReply(msgspec.Struct, frozen=True, tag="mcp"):
    """A `tools/call` result in its wire form."""

    result: dict[str, Any]


Reply = HttpReply | McpReply


class Result(msgspec.Struct, frozen=True):
    """One value, with `data` as its encoding. Never change `value` in place: `with_value` replaces both."""

    kind: Literal["json", "text", "binary", "empty", "mcp"]
    value: Any  # For MCP, the whole `tools/call` result.
    data: bytes
    status: int = 200
    content_type: str = ""
    retry_after: int | None = None
    charset: str | None = None  # Of `data`, unless that is plain UTF-8.
    headers: dict[str, str] = {}  # As in `HttpReply`. Every API takes them from here.

    @staticmethod
    def of(reply: Reply) -> "Result":
        data = reply.body if isinstance(reply, HttpReply) else msgspec.json.encode(reply.result)
        return scrubbed(reply, data, _NO_SECRETS)

    def with_value(self, value: Any) -> "Result":
        data = value.encode() if self.kind == "text" else value if self.kind == "binary" else msgspec.json.encode(value)
        content_type = _CHARSET.sub("charset=utf-8", self.content_type)
        return msgspec.structs.replace(self, value=value, data=data, content_type=content_type, charset=None)

    @property
    def reply(self) -> Reply:
        if self.kind == "mcp":
            return McpReply(self.value)
        return HttpReply(self.status, self.content_type, self.data, self.retry_after, self.headers)

    @property
    def content(self) -> Any:
        """The `result` of the HTTP API, which is also what checks and the audit log see."""
        if self.kind == "mcp":
            if (structured := self.value.get("structuredContent")) is not None:
                return structured
            if "content" in self.value:
                return self.value["content"]
            return next((self.value[key] for key in _OTHER_CONTENT if key in self.value), [])
        if self.kind == "binary":
            media_type = self.content_type.partition(";")[0].strip().lower()
            named = media_type if _MEDIA_TYPE.fullmatch(media_type) else "application/octet-stream"
            return {"content_type": named, "base64": b64encode(self.data).decode()}
        return self.value

    @property
    def text(self) -> str:
        return self.data.decode(self.charset or "utf-8").removeprefix(_BOM)

    def for_http(self) -> Any:
        # The tool's own bytes keep every digit of its numbers.
        return msgspec.Raw(self.text if self.charset else self.data) if self.kind == "json" else self.content

    def for_mcp(self) -> dict[str, Any]:
        if self.kind == "mcp":
            return dict(self.value)
        if self.kind == "binary":
            return {"content": [_binary_block(**self.content)]}
        result: dict[str, Any] = {"content": [{"type": "text", "text": self.text}]}
        # MCP libraries give up on much deeper values, and the text has it all.
        if type(self.value) is dict and not deeper_than(self.value, _MAX_STRUCTURED_DEPTH):
            result["structuredContent"] = self.value
        return result

    def words(self) -> Any:
        """What a failing tool said, short enough for a model and without its stack trace."""
        said = self.value
        if self.kind == "mcp":
            texts = [block["text"] for block in said.get("content", []) if block.get("type") == "text"]
            said = "\n".join(texts) or said.get("structuredContent")
        elif self.kind == "binary":
            return None
        elif "html" in self.content_type and isinstance(said, str):
            said = " ".join(re.sub(r"<(style|script)\b[^<]*|<[^<>]*>?", " ", said[: 4 * _MAX_DETAIL_CHARS]).split())
        said = _without_traces(said)
        if said is None or isinstance(said, str):
            return shorten(said, _MAX_DETAIL_CHARS) if said else None
        text = msgspec.json.encode(said).decode()
        return said if len(text) <= _MAX_DETAIL_CHARS else shorten(text, _MAX_DETAIL_CHARS)


def json_result(value: Any) -> Result:
    """One that the gateway made itself."""
    return Result.of(HttpReply(200, "application/json", msgspec.json.encode(value)))


def deeper_than(value: Any, levels: int) -> bool:
    level = [value]
    for _ in range(levels):
        parents, level = level, []
        for parent in parents:
            for item in parent.values() if type(parent) is dict else parent:
                if type(item) is dict or type(item) is list:
                    level.append(item)
        if not level:
            return False
    return True


def scrubbed(reply: Reply, data: bytes, scrubber: Scrubber) -> Result:
    """A reply, whose encoding is `data`, with the gateway's own credentials taken out. If it had none, `data` stays."""
    if isinstance(reply, McpReply):
        if (text := scrubber.text(sent := data.decode())) is sent:
            return Result("mcp", reply.result, data)
        return Result("mcp", msgspec.json.decode(text), text.encode())
    headers = reply.headers and without_secrets(reply.headers, scrubber)
    content_type, is_text, is_json, charset = _read_type(reply.content_type, scrubber)
    if not data:
        return Result("empty", None, data, reply.status, content_type, reply.retry_after, headers=headers)
    try:
        if is_text is False:
            raise ValueError
        sent = data.decode(charset or "utf-8")
        if is_text is None and _CONTROL.search(sent):
            raise ValueError
        if charset:
            sent.encode()  # Some charsets can decode to half of a surrogate pair.
    except (ValueError, LookupError):
        data = scrubber.data(data)
        return Result("binary", data, data, reply.status, content_type, reply.retry_after, headers=headers)
    if sent.startswith(_BOM):
        sent, charset = sent[1:], charset or "utf-8"
    if (text := scrubber.text(sent, claims_json=is_json)) is not sent:
        data, content_type, charset = text.encode(), _CHARSET.sub("charset=utf-8", content_type), None
    about = data, reply.status, content_type, reply.retry_after, charset, headers
    try:
        if is_json:
            return Result("json", _decode(text) if len(text) < LARGE_BYTES else decode_in_pieces(text, _decode), *about)
    except (ValueError, RecursionError):
        pass  # It is text, whatever it calls itself.
    return Result("text", text, *about)


@lru_cache(maxsize=256)
def _read_type(content_type: str, scrubber: Scrubber) -> tuple[str, bool | None, bool, str | None]:
    """The header without secrets, whether it means text (None if it may), whether JSON, and any charset but UTF-8."""
    content_type = scrubber.text(content_type)
    media_type, charset = content_type.partition(";")[0].strip().lower(), _CHARSET.search(content_type)
    named = charset[1] if charset and charset[1].lower() != "utf-8" else None
    may_be_text = charset and not media_type.startswith(_NEVER_TEXT)
    is_text = True if _TEXTUAL.match(media_type) else None if may_be_text else False
    return content_type, is_text, media_type.endswith(_JSON_TYPES), named


def _binary_block(content_type: str, base64: str) -> dict[str, Any]:
    if content_type in _IMAGE_TYPES:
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
