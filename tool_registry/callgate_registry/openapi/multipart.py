"""multipart/form-data, as RFC 7578 has it."""

import re
import secrets
from dataclasses import dataclass, field
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value

from callgate_registry.incoming import MAX_FIELDS, Unreadable

_MAX_HEAD_BYTES = 4096
_UNQUOTABLE = re.compile(r'["\\\x00-\x1f\x7f]')


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    content: bytes
    filename: str | None = None
    content_type: str | None = None
    headers: dict[str, str] = field(default_factory=dict)  # When read, all of them, by lower-case name.


def encode(parts: list[Part]) -> tuple[str, bytes]:
    """The content type and the body."""
    boundary = secrets.token_hex(16)
    chunks = []
    for part in parts:
        head = f"--{boundary}\r\nContent-Disposition: form-data; name={_quoted(part.name)}"
        head += "" if part.filename is None else f"; filename={_quoted(part.filename)}"
        head += f"\r\nContent-Type: {part.content_type}" if part.content_type else ""
        head += "".join(f"\r\n{name}: {text}" for name, text in part.headers.items())
        chunks += [f"{head}\r\n\r\n".encode(), part.content, b"\r\n"]
    return f"multipart/form-data; boundary={boundary}", b"".join([*chunks, f"--{boundary}--\r\n".encode()])


def decode(content_type: str, body: bytes) -> list[Part]:
    header = Message()
    header["Content-Type"] = content_type
    boundary = _parameter(header, "Content-Type", "boundary") or ""
    _, *chunks = (b"\r\n" + body).split(f"\r\n--{boundary}".encode(), MAX_FIELDS + 1)
    if not boundary or not chunks or not chunks.pop().startswith(b"--"):
        raise Unreadable(f"The multipart body is cut short, or has more than {MAX_FIELDS:,} parts.")
    return [_part(chunk) for chunk in chunks]


def _part(chunk: bytes) -> Part:
    head, divider, content = chunk.partition(b"\r\n\r\n")
    if divider and len(head) <= _MAX_HEAD_BYTES:
        headers = HeaderParser().parsestr(head.decode().lstrip())
        name, filename = (_parameter(headers, "Content-Disposition", key) for key in ("name", "filename"))
        if name and headers.get("Content-Transfer-Encoding", "binary").lower() in ("binary", "8bit", "7bit"):
            found = {key.lower(): text for key, text in headers.items()}
            return Part(name, content, filename, headers.get("Content-Type"), found)
    raise Unreadable("A part of the multipart body has no name, too long a head, or a transfer encoding.")


def _parameter(headers: Message, header: str, name: str) -> str | None:
    try:
        value = headers.get_param(name, header=header)
        if isinstance(value, tuple):
            value = collapse_rfc2231_value(value, errors="strict")
            value.encode()  # Some charsets can decode to half of a surrogate pair.
    except (TypeError, ValueError):  # What `email` raises for RFC 2231 sections or charsets that make no sense.
        raise Unreadable(f"A {header} header of the multipart body has a malformed parameter.") from None
    return value


def _quoted(text: str) -> str:
    return '"' + _UNQUOTABLE.sub(lambda found: f"%{ord(found[0]):02X}", text) + '"'
