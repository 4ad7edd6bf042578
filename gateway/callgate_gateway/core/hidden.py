"""Which characters deceive a reader: those that draw nothing, pass for a space or reorder text.

Several are also part of ordinary spelling, so each run of them is judged by its neighbours.
"""

import json
from collections.abc import Iterator

import regex

_RIGHT_TO_LEFT = r"[\p{bc=R}\p{bc=AL}\p{bc=AN}]"
_JOINING = (
    r"[[\p{L}\p{M}\p{Nd}]&&[\p{scx=Arab}\p{scx=Syrc}\p{Nkoo}\p{Mong}\p{Deva}\p{Beng}\p{Guru}\p{Gujr}\p{Orya}"
    r"\p{Taml}\p{Telu}\p{Knda}\p{Mlym}\p{Sinh}\p{Mymr}\p{Khmr}]--\p{scx=Latn}]"
)
_UNSPACED = r"[\p{Thai}\p{Laoo}\p{Khmr}\p{Mymr}]"
_WIDE = r"[\p{ea=W}\p{ea=F}]"
_EMOJI = r"[\p{Emoji}--\p{ASCII}]"
_FLAGS = "|".join("".join(chr(0xE0000 + ord(char)) for char in region) for region in ("gbeng", "gbsct", "gbwls"))

_SUSPECT = regex.compile(
    r"[\p{Z}--[ ]]+|[\p{Cc}--[\t\n]]+"
    r"|[[\p{C}\p{Default_Ignorable_Code_Point}\u2800]--[\p{Cc}\p{Prepended_Concatenation_Mark}]]+",
    regex.V1,
)
_SPELLING = regex.compile(
    rf"""
      (?<={_JOINING}) [\u200c\u200d] (?={_JOINING})                 # inside a Persian or Indic word
    | (?<=[\p{{L}}\p{{Nd}}]) \u200c (?=[\p{{Arab}}&&\p{{L}}])       # before a Persian suffix
    | (?<=\p{{ccc=Virama}}) [\u200c\u200d]                          # chooses the form of an Indic letter
    | (?<={_UNSPACED}) \u200b (?={_UNSPACED})                       # between words, where no space is written
    | (?<={_EMOJI}) \ufe0f? \u200d (?=\p{{Extended_Pictographic}})  # joins two emoji into one
    | (?<={_EMOJI}) [\ufe0e\ufe0f]
    | (?<=[0-9\#*]) \ufe0f (?=\u20e3)                               # a keycap
    | (?<=\U0001f3f4) (?:{_FLAGS}) \U000e007f                       # the only flags that are spelt with tags
    | (?<=\p{{Han}}) [\ufe00-\ufe02\U000e0100-\U000e011f]           # a variant of an ideograph
    | (?<=\p{{Mong}}) [\u180b-\u180f]
    | (?<={_RIGHT_TO_LEFT}\p{{P}}?) [\u200f\u061c]                  # repeats the direction of its word
    | (?<={_WIDE}\ufe0f?) \u3000+ | \u3000+ (?={_WIDE})             # the space of Chinese and Japanese
    | (?<=[\d«]) [\u00a0\u202f] | [\u00a0\u202f] (?=[:;!?»])        # in amounts, and in French punctuation
    | \r (?=\n)
    """,
    regex.V1 | regex.VERBOSE,
)
_BREAKS = {ord(char): f"\\u{ord(char):04x}" for char in "\t\n\r"}
_REVERSING = regex.compile(_RIGHT_TO_LEFT)


def split_hidden(text: str) -> Iterator[tuple[str, str]]:
    """The text as pairs: a stretch to show as it is, and the characters after it to show as codes."""
    shown = 0
    if not (text.isascii() and text.isprintable()):
        for run in _SUSPECT.finditer(text):
            spelling = _SPELLING.match(text, run.start())
            if spelling is None or spelling.end() != run.end():
                yield text[shown : run.start()], run[0]
                shown = run.end()
    yield text[shown:], ""


def visible(text: str) -> str:
    """One harmless line. The escapes are JSON's, so a line of JSON keeps its value."""
    return "".join(plain.translate(_BREAKS) + "".join(map(_escape, hidden)) for plain, hidden in split_hidden(text))


def has_right_to_left(text: str) -> bool:
    """Such text changes places with the numbers and punctuation around it, unless it is isolated."""
    return not text.isascii() and _REVERSING.search(text) is not None


def _escape(char: str) -> str:
    return f"\\u{ord(char):04x}" if char <= "\uffff" else json.dumps(char)[1:-1]
