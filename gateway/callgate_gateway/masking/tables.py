"""Finding a named column's cells, in a table of any usual form. No media type is needed: MCP text has none."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from callgate_gateway.masking.fields import closing_bracket, spellings
from callgate_gateway.masking.text import Span, Text

_TRIMMED = b" \r\"'*`"
_BOM = "\ufeff".encode()
_RULE = re.compile(rb"[-+=:| ]*+\r?$", re.MULTILINE)
_FIGURE = re.compile(rb"[^\w\n]*+\d")
_TAG = re.compile(rb"<(/?)(table|tr|td|th)(?:\s[^<>\xff]*+)?>|\n\xff")
_GAP = rb"(?:\s|\\++[nrt])*+"
_ROWS = re.compile(rb"\[%s(?=[\[(])|\]%s,%s(?=\[)|\xff" % (_GAP, _GAP, _GAP))
_COLSPAN = re.compile(rb"colspan=[\"']?(\d{1,4})")


def cells(text: Text, name: str) -> Iterator[Span]:
    """In CSV, TSV, Markdown, a database client's grid, and HTML."""
    data, names = text.lower, spellings(name)
    for heading in _headings(name):
        done = 0
        while found := heading.search(data, done):
            text.check_time()
            if found["html"]:
                row = data.rfind(b"<tr", done, found.start())
                spans, done = _html(data, row, found.start()) if row >= 0 else ([], found.end())
            elif data[max(found.start() - 64, 0) : found.start()].rstrip(_TRIMMED)[-1:] not in b",;|\t\n\xbf":
                spans = []  # It does not begin a cell, or follow a byte order mark.
            else:
                spans, done = _delimited(data, data.rfind(b"\n", 0, found.start()) + 1, names)
            done = max(done, found.end())
            yield from spans


@lru_cache(maxsize=4096)
def _headings(name: str) -> list[re.Pattern[bytes]]:
    ending = rb"%s(?<![\w-]%s)(?:(?P<html>:?\s*+(?:</(?!t[hd]>)\w+>\s*+)*+</t[hd]>)|[ \"'*`]*+(?=[,;|\t\r\n]))"
    return [re.compile(ending % (each, each)) for each in map(re.escape, spellings(name))]


def _delimited(data: bytes, start: int, names: list[bytes]) -> tuple[list[Span], int]:
    """What to hide under or beside the line that begins at `start`, and where that ends."""
    end = _line_end(data, start)
    line = data[start:end].removeprefix(_BOM)
    if line.strip(_TRIMMED) in names:
        return _columns(data, end + 1, b"\n", {0}, 1)
    for delimiter in (b"|", b"\t", b",", b";"):
        heads = [line[slice(*span)].strip(_TRIMMED) for span in _row(line, 0, delimiter)]
        places, filled = {at for at, head in enumerate(heads) if head in names}, list(filter(None, heads))
        if not places or (len(filled) < 2 and delimiter != b"|"):
            continue
        beside: list[Span] = []
        if filled[0] in names and len(filled) > 1:  # It may label its row.
            after = _row(data, start, delimiter)[min(places)][1] + 1
            above = data[data.rfind(b"\n", 0, max(start - 1, 0)) + 1 : start]
            below = data[end + 1 : _line_end(data, end + 1)]
            if delimiter == b"|" and b"|" in above and not (b"|" in below and _RULE.match(below)):
                return [_trimmed(data, after, end)], end
            beside = [_trimmed(data, after, end)] if _FIGURE.match(data, after) else []
        spans, end = _columns(data, end + 1, delimiter, places, len(heads))
        return beside + spans, end
    return [], end


def _columns(data: bytes, at: int, delimiter: bytes, places: set[int], width: int) -> tuple[list[Span], int]:
    """A table runs to the end of its string, or to an empty line that no row of its width follows."""
    spans, after_gap = list[Span](), False
    while at < len(data) and data[at] != 0xFF:
        row = _row(data, at, delimiter) if width > 1 else [(at, _line_end(data, at))]
        end = _line_end(data, row[-1][1])
        is_gap = not data[at:end].strip()
        if after_gap and not is_gap and (width == 1 or len(row) != width):
            break
        if (len(row) > 1 or width == 1) and not _RULE.match(data, at, end):
            found = (_trimmed(data, *span) for place, span in enumerate(row) if place in places)
            spans += (span for span in found if span[1] > span[0])
        at, after_gap = end + 1, is_gap
    return spans, at


def _row(data: bytes, at: int, delimiter: bytes) -> list[Span]:
    cell, spans = _cell(delimiter), []
    while found := cell.match(data, at):
        spans.append(found.span())
        if not data.startswith(delimiter, found.end()):
            break
        at = found.end() + 1
    return spans


@lru_cache
def _cell(delimiter: bytes) -> re.Pattern[bytes]:
    if delimiter == b"|":
        return re.compile(rb"(?:\\\||[^|\n\xff])*+")
    return re.compile(rb'(?: *+"(?:[^"\xff]++|"")*+")?[^%s\n\xff]*+' % delimiter)


def _line_end(data: bytes, at: int) -> int:
    return end if (end := data.find(b"\n", at)) >= 0 else len(data)


def _trimmed(data: bytes, start: int, end: int) -> Span:
    cell = data[start:end].rstrip(b" \r|")
    return start + len(cell) - len(cell.lstrip()), start + len(cell)


def _html(data: bytes, row: int, name_at: int) -> tuple[list[Span], int]:
    """The cells under the one that holds `name_at`, or those beside it if it labels its row."""
    spans: list[Span] = []
    hidden = columns = range(0)
    opened, kind, heading_row, is_label, depth = None, b"", True, False, 0
    for tag in _TAG.finditer(data, row):
        closes, name = tag.groups()
        if name == b"table" and (depth or not closes):  # One inside a cell goes with that cell.
            depth += -1 if closes else 1
            continue
        if depth and name:
            continue
        if opened is not None:
            spans.append((opened, tag.start()))
            opened = None
        if name in (None, b"table") or (name == b"tr" and is_label):
            return spans, tag.start()
        if name == b"tr":
            columns, heading_row = range(0), tag.start() < name_at
        elif not closes:
            wide = _COLSPAN.search(tag[0])
            columns = range(columns.stop, columns.stop + (int(wide[1]) if wide else 1))
            if tag.start() < name_at:
                hidden, kind = columns, name
            elif heading_row:
                is_figure = _FIGURE.match(data, tag.end()) is not None
                is_label = is_label or (name == b"td" and (kind == b"th" or is_figure))
                opened = tag.end() if is_label else None
            elif columns.start < hidden.stop and hidden.start < columns.stop:
                opened = tag.end()
    return spans if opened is None else [*spans, (opened, len(data))], len(data)


def quoted_rows(text: Text, name: str) -> Iterator[Span]:
    """JSON rows inside other text, which may be cut short or escaped. All that follow the name are hidden whole."""
    data = text.lower
    for each in map(re.escape, spellings(name)):
        listed, done = re.compile(rb"%s(?<=[\"']%s)\\*+[\"']%s[,\]}]" % (each, each, _GAP)), 0
        while (found := listed.search(data, done)) and (rows := _ROWS.search(data, found.end() - 1)):
            done = rows.end()
            if rows[0] != b"\xff":
                done = closing_bracket(data, rows.end(), depth=1)
                yield rows.end(), done - data.endswith(b"]", 0, done)


def grids(nodes: list[Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    """Each JSON array of arrays with what may name its columns: its first row, or an array beside it."""
    found = {id(node): node for node in nodes if type(node) is list and node and type(node[0]) is list}
    for rows in found.values():
        if all(type(cell) is str for cell in rows[0]):
            yield rows[0], rows[1:]
    for node in nodes if found else ():
        if type(node) is dict and (own := [each for each in node.values() if id(each) in found]):
            inner = (each for holder in node.values() if type(holder) is dict for each in holder.values())
            rows = [row for grid in own for row in grid]
            for heads in (*node.values(), *inner):
                if type(heads) is list and id(heads) not in found:
                    yield [head.get("name") if type(head) is dict else head for head in heads], rows
