"""Values as a page shows them. What agents and tools wrote stays text, and none of it is invisible."""

import re
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import msgspec
from markupsafe import Markup, escape

from callgate_gateway.core.errors import shorten

_LAID_OUT_BYTES = 100_000  # Indenting and colouring multiply a value's size, so a longer one is shown plain.
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))

_UNUSUAL = re.compile(r"[^\n -~]+")
# Python counts these as printable, yet they draw nothing: fillers, variation selectors and the blank Braille cell.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(:?)|[-\w.+]+')


def finalize(value: Any) -> Any:
    """Applied to all that a template prints. A value that a form must send back unchanged takes `|e`."""
    if isinstance(value, Markup):
        return value
    return "" if value is None else _reveal(str(value), "{}")


def marked(text: str) -> Markup:
    """With what is invisible highlighted, so that it cannot be taken for a typed backslash."""
    return Markup(_reveal(str(escape(text)), "<mark>{}</mark>"))


def hides(value: Any) -> bool:
    text = msgspec.json.encode(value).decode()
    return any(_is_hidden(char) for char in set(text))


def json_block(value: Any) -> Markup:
    encoded = msgspec.json.encode(value)
    if len(encoded) > _LAID_OUT_BYTES:
        return marked(encoded.decode())
    # Between the tokens there is only JSON's punctuation, which needs no escaping.
    return Markup(_JSON_TOKEN.sub(_token, msgspec.json.format(encoded, indent=2).decode()))


def gist(value: Any, limit: int = 110) -> str:
    """One short line."""
    if isinstance(value, dict):
        pairs = (f"{name}: {_one_line(item, limit)}" for name, item in islice(value.items(), limit))
        return shorten(", ".join(pairs), limit)
    return "" if value is None else shorten(value if isinstance(value, str) else _one_line(value, limit), limit)


def count(number: int, noun: str = "") -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}" if noun else f"{number:,}"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "\N{EN DASH}"
    unit, size = next(((unit, size) for unit, size in _UNITS if milliseconds >= size * 1000), ("ms", 0.001))
    amount = milliseconds / 1000 / size
    return f"{round(amount, 1 if amount < 10 else 0):g} {unit}"


def moment(time: str | float, layout: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return datetime.fromtimestamp(_seconds(time), UTC).strftime(layout)


def ago(time: str | float, now: float) -> str:
    seconds = now - _seconds(time)
    for unit, size in _UNITS:
        if amount := int(abs(seconds) // size):
            return f"{amount} {unit} ago" if seconds > 0 else f"in {amount} {unit}"
    return "just now"


def _seconds(time: str | float) -> float:
    return datetime.fromisoformat(time).timestamp() if isinstance(time, str) else time


def _one_line(value: Any, limit: int) -> str:
    return msgspec.json.encode(value)[: 4 * limit + 4].decode(errors="ignore")


def _token(found: re.Match[str]) -> str:
    kind = "key" if found[2] else "string" if found[1] else "literal"
    return f'<span class="{kind}">{marked(found[1] or found[0])}</span>{found[2] or ""}'


def _is_hidden(char: str) -> bool:
    return not char.isprintable() or _BLANK.match(char) is not None


def _reveal(text: str, wrapping: str) -> str:
    def spell(char: str) -> str:
        return wrapping.format(f"\\u{ord(char):04x}" if char <= "\uffff" else f"\\u{{{ord(char):x}}}")

    def reveal_run(found: re.Match[str]) -> str:
        return "".join(spell(char) if _is_hidden(char) else char for char in found[0])

    return _UNUSUAL.sub(reveal_run, text)
