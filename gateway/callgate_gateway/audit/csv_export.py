"""The audit log as CSV that a spreadsheet reads as text."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from callgate_gateway.core.hidden import visible

_STARTS_A_FORMULA = tuple(
    "=+-@\t\r\n\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH COMMERCIAL AT}"
)


def csv_lines(fields: Sequence[str], records: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield "\N{BYTE ORDER MARK}" + _line(fields)  # Without the mark, Excel guesses the encoding.
    for record in records:
        yield _line([_cell(record[name]) for name in fields])


def _line(cells: Sequence[object]) -> str:
    text = io.StringIO()
    # Quoted, so that a semicolon starts no new cell in the countries where it is the separator.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r").writerow(cells)
    return text.getvalue()


def _cell(value: Any) -> object:
    if value is None or type(value) in (int, float):
        return value
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    # Controls are escaped, since an export is often printed. What is part of a language's spelling stays.
    text = visible(text)
    return "'" + text if text.lstrip().startswith(_STARTS_A_FORMULA) else text
