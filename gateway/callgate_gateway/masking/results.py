"""Masking each kind of result, and leaving alone what only the protocol reads."""

import csv
import io
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from callgate_gateway.core.offload import decode_in_pieces
from callgate_gateway.core.result import Result
from callgate_gateway.masking.masker import MASKED, Masker, Unexaminable, rewritten
from callgate_gateway.masking.settings import Hidden

_BINARY = "it holds binary data"
_CONTROL = bytes((*range(9), *range(14, 27), *range(28, 32)))
_ENCODED = ("image/", "audio/", "video/", "font/", "application/pdf")  # Even if every byte is printable.
_DIGITS, _LONG_FRACTION = bytes.maketrans(b"123456789", b"0" * 9), b"0" * 16
_DELIMITERS = {"text/csv": ",", "application/csv": ",", "text/tab-separated-values": "\t"}
_STORED_BINARY = re.compile(r'"(?:blob":"|base64":"|type":"(?:image|audio)")')
_HEADING = re.compile(r'[\w "-]++(?:[,;][\w "-]++)++\r?\n')

_HOLDERS = ("content", "contents", "messages", "resource", "completion")
_PROTOCOL = ("type", "role", "resultType", "requestState", "cacheScope", "isError", "ttlMs", "code", "size", "total")
_SHORTEST_ECHO = 3
_MAX_ECHO_WORK = 1 << 26  # Values times characters.


def mask_result(masker: Masker, result: Result) -> Result:
    """Raises Unexaminable."""
    if result.kind == "mcp":
        return result.with_value(_mcp(masker, result.value))
    if result.kind == "json":
        result = _json(masker, result)
    elif result.kind == "text":
        if "\0" in result.value:  # Such as UTF-16 that does not say so.
            raise Unexaminable(_BINARY)
        if (text := _document(masker, result.value, result.content_type)) != result.value:
            result = result.with_value(text)
    elif result.kind == "binary":
        result = result.with_value(_bytes(masker, result.data, result.content_type))
    content_type, *values = masker.value([result.content_type, *result.headers.values()])
    headers = dict(zip(result.headers, values, strict=True))
    for name in headers:
        if mask := masker.names(name) or masker.names(name.removeprefix("x-")):
            masker.used.add(mask)
            headers[name] = MASKED
    return replace(result, content_type=content_type, headers=headers)


def _json(masker: Masker, result: Result) -> Result:
    sent = result.text
    if _LONG_FRACTION in sent.encode().translate(_DIGITS, b".") and b"0.0" in result.data.translate(_DIGITS):
        text = masker.json(sent)  # Its value may lack digits that its text has.
        value = result.value if text is sent else decode_in_pieces(text, msgspec.json.decode)
    else:
        value = masker.value(result.value)
        text = rewritten(sent, [result.value], [value])
    return result if text is sent else replace(result.with_value(None), value=value, data=text.encode())


def mask_stored(masks: Sequence[Hidden], text: str) -> str:
    """A long result, of which only the text is left."""
    if _STORED_BINARY.search(text):
        raise Unexaminable(_BINARY)
    return _document(Masker(masks), text, "text/csv" if _HEADING.match(text) else "")


def _bytes(masker: Masker, data: bytes, content_type: str) -> bytes:
    """Text is often sent as bytes."""
    is_encoded = content_type.lower().startswith(_ENCODED) and "xml" not in content_type
    if is_encoded or data.startswith(b"%PDF") or len(data.translate(None, _CONTROL)) < len(data):
        raise Unexaminable(_BINARY)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise Unexaminable(_BINARY) from None
    return _document(masker, text, content_type).encode()


def _document(masker: Masker, text: str, content_type: str) -> str:
    return str(masker.value(_without_columns(masker, text, content_type)))


def _without_columns(masker: Masker, text: str, content_type: str) -> str:
    if (delimiter := _DELIMITERS.get(content_type.partition(";")[0].strip().lower())) is None:
        return text
    if ";" in (heading := text.partition("\n")[0]) and delimiter not in heading:
        delimiter = ";"
    rows, written = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), io.StringIO()
    try:
        names = next(rows, [])
        hidden = {place: mask for place, name in enumerate(names) if (mask := masker.names(name.strip('\ufeff "')))}
        if not hidden:
            return text
        writer = csv.writer(written, delimiter=delimiter, lineterminator="\r\n" if heading.endswith("\r") else "\n")
        writer.writerow(names)
        writer.writerows([MASKED if place in hidden else cell for place, cell in enumerate(row)] for row in rows)
    except csv.Error:
        raise Unexaminable("its table cannot be read") from None
    masker.used.update(hidden.values())
    return written.getvalue()


def _mcp(masker: Masker, result: dict[str, Any]) -> dict[str, Any]:
    places: list[tuple[dict[str, Any], str]] = []
    masked: dict[str, Any] = _envelope(masker, result, places)
    for (holder, key), value in zip(places, masker.value([holder[key] for holder, key in places]), strict=True):
        holder[key] = value
    if masker.field_values:
        _hide_echoes(masker, [holder for holder, key in places if key == "text" and isinstance(holder[key], str)])
    return masked


def _envelope(masker: Masker, node: Any, places: list[tuple[dict[str, Any], str]]) -> Any:
    """A copy of the protocol's own objects, whose keys are no fields. Adds the places where the tool's data is."""
    if isinstance(node, list):
        return [_envelope(masker, each, places) for each in node]
    if not isinstance(node, dict):
        return masker.value(node)
    if node.get("type") in ("image", "audio"):
        raise Unexaminable(_BINARY)
    copy, media_type = dict(node), str(node.get("mimeType") or "")
    for key, item in node.items():
        if key in _HOLDERS:
            copy[key] = _envelope(masker, item, places)
        elif key == "blob":
            copy[key] = _blob(masker, item, media_type)
        elif key in ("inputRequests", "annotations"):
            copy[key] = masker.value(item, by_name=False)
        elif key not in _PROTOCOL or isinstance(item, dict | list):
            if key == "text" and media_type and isinstance(item, str):
                copy[key] = _without_columns(masker, item, media_type)
            elif key not in ("text", "uri", "name", "description", "title", "values") and (mask := masker.names(key)):
                masker.used.add(mask)
                copy[key] = MASKED
            places.append((copy, key))
    return copy


def _blob(masker: Masker, blob: Any, media_type: str) -> str:
    try:
        data = b64decode("".join(blob.split()), validate=True)
    except (ValueError, AttributeError):
        raise Unexaminable(_BINARY) from None
    return b64encode(_bytes(masker, data, media_type)).decode()


def _hide_echoes(masker: Masker, blocks: list[dict[str, Any]]) -> None:
    """A tool often says its structured result again in a sentence, where no field is named."""
    prose = [block for block in blocks if not _is_json(block["text"])]
    echoes = set(_spellings(masker.field_values)) if prose else set()
    too_many = len(echoes) * sum(len(block["text"]) + 100 for block in prose) > _MAX_ECHO_WORK
    for block in prose:
        if too_many:
            block["text"] = MASKED
        elif present := sorted((each for each in echoes if each in block["text"]), key=len, reverse=True):
            block["text"] = re.sub("|".join(map(re.escape, [MASKED, *present])), MASKED, block["text"])


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except ValueError:
        return False
    return text.lstrip().startswith(("{", "["))


def _spellings(values: list[Any]) -> Iterator[str]:
    for value in (pending := values[:]):
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif value is not None and not isinstance(value, bool):
            forms = [str(value, "ascii") if isinstance(value, msgspec.Raw) else str(value)]
            if isinstance(value, int | float):
                forms += [forms[0].removesuffix(".0"), f"{value:,}".removesuffix(".0")]
            yield from (form for form in forms if len(form) >= _SHORTEST_ECHO)
