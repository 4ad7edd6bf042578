"""Values as a page shows them. What agents and tools wrote stays text, in its own direction, and hides nothing."""

import re
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import msgspec
from markupsafe import Markup, escape

from callgate_gateway.core.diffs import Words
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.hidden import has_right_to_left, split_hidden

_LAID_OUT_BYTES = 100_000  # Indenting and colouring multiply a value's size, so a longer one is shown plain.
_MARK = "<mark>{}</mark>"
_UNITS = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))

_QUOTED = re.compile(r'("(?:[^"\\]|\\.)*+"?)')
# Where a browser would show the tags of an isolate as text.
_NO_MARKUP = re.compile(r'="[^"]*<bdi[^"]*"|<(title|textarea|text)\b.*?</\1>', re.DOTALL)
_ISOLATE_TAG = re.compile(r"</?bdi(?: dir=ltr)?>")
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(:?)|[-\w.+]+')


def finalize(value: Any) -> Any:
    """Applied to all that a template prints. A value that a form must send back unchanged takes `|e`."""
    if isinstance(value, Markup):
        return value
    return "" if value is None else _shown(str(value), "{}")


def marked(text: str) -> Markup:
    """With what is invisible highlighted, so that it cannot be taken for a typed backslash."""
    return escape(_shown(text, _MARK))


def words(parts: list[Words], tag: str) -> Markup:
    """One side of a difference. It is one isolate, so that a sentence keeps its order across the marks."""
    shown = ((_reveal(part.text, _MARK), part.changed) for part in parts)
    return Markup(f"<bdi>{''.join(f'<{tag}>{text}</{tag}>' if changed else text for text, changed in shown)}</bdi>")


def without_stray_isolates(page: str) -> str:
    """`finalize` cannot tell where a value is printed, so its tags are taken out of attributes and titles here."""
    return _NO_MARKUP.sub(lambda found: _ISOLATE_TAG.sub("", found[0]), page) if "<bdi" in page else page


def hides(value: Any) -> bool:
    return any(hidden for _, hidden in split_hidden(msgspec.json.encode(value).decode()))


def json_block(value: Any) -> Markup:
    encoded = msgspec.json.encode(value)
    if len(encoded) > _LAID_OUT_BYTES:
        return _code(encoded.decode(), _MARK)
    # Between the tokens there is only JSON's punctuation, which needs no escaping.
    return Markup(_JSON_TOKEN.sub(_token, msgspec.json.format(encoded, indent=2).decode()))


def gist(value: Any, limit: int = 110) -> str:
    """One short line."""
    if value is None or isinstance(value, str):
        return shorten(value or "", limit)
    if isinstance(value, dict):
        names = ((f'"{name}"' if has_right_to_left(name) else name, item) for name, item in value.items())
        line = shorten(", ".join(f"{name}: {_one_line(item, limit)}" for name, item in islice(names, limit)), limit)
    else:
        line = shorten(_one_line(value, limit), limit)
    return _code(line, "{}") if has_right_to_left(line) else line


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
    return f'<span class="{kind}">{_quoted(found[0].removesuffix(found[2] or ""), _MARK)}</span>{found[2] or ""}'


def _shown(text: str, wrapping: str) -> str:
    if text.isascii() and text.isprintable():
        return text
    if not has_right_to_left(text):
        return Markup(_reveal(text, wrapping))
    return Markup(f"<bdi>{_with_quotes_isolated(text, wrapping)}</bdi>")


def _code(text: str, wrapping: str) -> Markup:
    """JSON reads from left to right, whatever its strings hold."""
    return Markup(f"<bdi dir=ltr>{_with_quotes_isolated(text, wrapping)}</bdi>")


def _with_quotes_isolated(text: str, wrapping: str) -> str:
    parts = enumerate(_QUOTED.split(text))
    return "".join((_quoted if index % 2 else _reveal)(part, wrapping) for index, part in parts)


def _quoted(token: str, wrapping: str) -> str:
    if not has_right_to_left(token):
        return _reveal(token, wrapping)
    inside = token[1:].removesuffix('"')
    return f"&#34;<bdi>{_reveal(inside, wrapping)}</bdi>{escape(token[1 + len(inside) :])}"


def _reveal(text: str, wrapping: str) -> str:
    def spell(char: str) -> str:
        return wrapping.format(f"\\u{ord(char):04x}" if char <= "\uffff" else f"\\u{{{ord(char):x}}}")

    return "".join(str(escape(plain)) + "".join(map(spell, hidden)) for plain, hidden in split_hidden(text))
