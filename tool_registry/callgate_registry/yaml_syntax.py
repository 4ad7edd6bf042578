"""What to do when libyaml rejects a text: respell what YAML 1.2 allows and it does not, or name the likely slip."""

import json
import re
from bisect import bisect
from codecs import BOM_UTF8

import yaml

from callgate_registry.parsed import HALF_A_PAIR

NEGATION = "text that starts with ! is read as a YAML tag; put quotes round it"
PLACEHOLDER = "YAML reads braces as a mapping; put quotes round text that holds {name} or ${NAME}"

_BLANK_LINE_WITH_TAB = re.compile(rb"^ *\t[ \t]*(?=\r?$)", re.MULTILINE)
_TAB_OR_SURROGATE_PAIR = re.compile(
    rb"(?P<tab>^ *\t[ \t]*(?=#)|^ *- *\t[ \t]*)|\\\\|(?P<pair>\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})",
    re.MULTILINE | re.IGNORECASE,
)
_VALUE = r"(?:^\s*|[:-]\s+|[\[,]\s*)"
_LONGEST_LINE = 500  # Of which the patterns below see no more.
# Each pattern is tried on libyaml's words, then a line break, then the line that it rejected.
_SLIPS = {
    r"invalid Unicode character escape": HALF_A_PAIR,
    r"unknown escape|hexdecimal": "in double quotes a backslash starts an escape; use single quotes",
    r"quoted scalar": "a closing quote is missing",
    r"^```": "remove the Markdown fence",
    r"^(<{7}|={7}|>{7})": "a merge conflict is unresolved",
    r"^ *(- *)?\t|tab character": "indent with spaces, not a tab",
    r"^\s*(//|/\*)": "a YAML comment starts with #, and JSON has no comments",
    rf"{_VALUE}!": NEGATION,
    rf"{_VALUE}[*@`%]": "put quotes round text that starts with * @ ` or %",
    r"^[^'\"]*\{[\w .-]+\}|[^'\"]\$\{\w+[^'\"]*$": PLACEHOLDER,
    r"""^[^'"]*:\s+("[^"]*"|'[^']*')\s*[^\s#,\]}]""": "text goes on after its quotes; put other quotes round it all",
    r"mapping values.*\n.*:\s.*:(\s|$)": "put quotes round text that holds a colon and a space",
    r"mapping values|block (mapping|collection)": "check the indentation, and the colons on this line and the last",
    r"simple key": "a key needs a colon, and a space after it",
    r"flow (mapping|sequence|node)": "a comma or a bracket is missing, or text that holds one needs quotes",
}


def respelt(content: bytes) -> bytes:
    """The same document and lines, without tabs that only separate and without JSON's surrogate pairs."""
    content = _BLANK_LINE_WITH_TAB.sub(b"", content.removeprefix(BOM_UTF8))
    if not any(found.lastgroup for found in _TAB_OR_SURROGATE_PAIR.finditer(content)):
        return content
    # Inside some scalars these are plain text. A copy in ASCII, of the same length, shows where the scalars are.
    outline = re.sub(rb"[\x80-\xff]", b"x", _TAB_OR_SURROGATE_PAIR.sub(_stand_in, content))
    scalars = [token for token in yaml.scan(outline, yaml.CBaseLoader) if isinstance(token, yaml.ScalarToken)]
    starts = [token.start_mark.index for token in scalars]

    def respell(found: re.Match[bytes]) -> bytes:
        before = bisect(starts, found.end() - 1)
        style = scalars[before - 1].style if before and found.end() <= scalars[before - 1].end_mark.index else None
        if found["pair"] and style == '"':
            return b"\\U%08x" % ord(json.loads(b'"%s"' % found[0]))
        return _stand_in(found) if found["tab"] and style is None else found[0]

    return _TAB_OR_SURROGATE_PAIR.sub(respell, content)


def _stand_in(found: re.Match[bytes]) -> bytes:
    return found[0].replace(b"\t", b" ") if found["tab"] else b"x" * len(found[0])


def explain(error: yaml.YAMLError, content: bytes, lines: list[str]) -> tuple[str, int]:
    """The cause and its line. No text of the file is quoted, since it may be a secret."""
    if isinstance(error, yaml.reader.ReaderError):
        return f"{error.reason}; save it as UTF-8", content.count(b"\n", 0, error.position) + 1
    assert isinstance(error, yaml.MarkedYAMLError)
    words = f"{error.problem} {error.context or ''}".rstrip()
    is_left_open = "simple key" in words or re.search("unexpected (end of stream|document indicator)", words)
    mark = error.context_mark if is_left_open else error.problem_mark
    number = mark.line + 1 if mark else 0
    line = "".join(lines[number - 1 : number])[:_LONGEST_LINE]
    nearby = "".join(lines[max(number - 2, 0) : number])
    if hidden := next((char for char in nearby if not char.isprintable() and char != "\t"), None):
        return f"{error.problem}; remove the invisible character U+{ord(hidden):04X}, which is not a space", number
    advice = (f"; {text}" for slip, text in _SLIPS.items() if re.search(slip, f"{words}\n{line}", re.MULTILINE))
    return f"{error.problem}{next(advice, '')}", number
