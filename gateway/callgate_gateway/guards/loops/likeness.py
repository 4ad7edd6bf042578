"""When two results say the same, and when two sets of arguments are nearly the same."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from zlib import crc32

import msgspec

from callgate_gateway.runs.fingerprints import Fingerprints

# What changes with every answer sits in its envelope, so only the two ends of a long result are masked.
_END_BYTES = 1024
_MAX_ECHOES = 16
_SKETCHED_BYTES = 128  # From each end of the arguments.
_SKETCH_SEEDS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1, 0xCC9E2D51, 0x1B873593, 0xE6546B65)

_SHAPE = rb"""(?: [ \t\n"'(\[=:/_\#] | \\[nt] ) (?=[a-zA-Z-]{0,24}+\d) (?: %s )"""
# The value of a named field: in JSON, in JSON within JSON, or in a log line.
_FIELD = rb"""(?: %s ) \\?["']? [:=] [ ]? \\?["']? [a-zA-Z_-]*+ \d [\w.+-]*+ (?:[ :]\d[\w.+-]*+)*+"""

_NOISE_SHAPES = rb"""
    0x[0-9a-f]{8,}+
  | (?:\d++[hm])*+ \d++ (?:\.\d++)? [ ]? (?:[mun]?s|\xc2\xb5s|secs?|(?:milli)?seconds?) \b
"""
_NOISE_NAMES = rb"(?: duration | Duration | elapsed | latency | took ) (?: _ms | Ms | _seconds )?"
_RECEIPT_SHAPES = (
    rb"""
    \d{4}-\d\d-\d\d[T ]\d\d:\d\d (?::\d\d)? (?:[.,]\d++)?
  | \d\d?:\d\d:\d\d (?:[.,]\d++)?
  | [0-9a-fA-F]{8} (?:-[0-9a-fA-F]{4}){3} -[0-9a-fA-F]{12}
  | (?=\d*+[a-zA-Z]) [0-9a-zA-Z]{16,}+  # A long word of letters and digits
  |"""
    + _NOISE_SHAPES
)
_RECEIPT_NAMES = rb"""
    _id | Id | ID(?<![A-Z]ID) | id(?<![a-zA-Z]id)_? | uuid | nonce
  | _at | At | ts(?<![a-zA-Z]ts) | time(?:stamp)? | Time(?:stamp)?
  | duration | Duration | elapsed | latency | took | _ms | Ms | _seconds
"""

Mask = tuple[re.Pattern[bytes], re.Pattern[bytes]]  # Neither backtracks over a word, so both take linear time.
# How long the call took, and memory addresses.
NOISE: Mask = re.compile(_FIELD % _NOISE_NAMES, re.VERBOSE), re.compile(_SHAPE % _NOISE_SHAPES, re.VERBOSE)
# Those, and ids and times.
RECEIPTS: Mask = re.compile(_FIELD % _RECEIPT_NAMES, re.VERBOSE), re.compile(_SHAPE % _RECEIPT_SHAPES, re.VERBOSE)
# Those, and the names under which a write gives the number of what it made.
MADE: Mask = re.compile(_FIELD % (_RECEIPT_NAMES + rb'| "sid | "number'), re.VERBOSE), RECEIPTS[1]
_OWN_ID = re.compile(rb'"(?:id|sid|number)": ?"?([\w-]++)')
_LINK_PART = re.compile(rb"(?<=[/=#])[\w-]++")
_NUMBER = re.compile(rb"\d+")


def masked(text: bytes, mask: Mask = RECEIPTS, echoes: Sequence[bytes] = ()) -> bytes:
    """A result without what the mask finds, and without the `echoes` of its arguments."""
    if len(text) > 2 * _END_BYTES:
        start, middle, end = text[:_END_BYTES], memoryview(text)[_END_BYTES:-_END_BYTES], text[-_END_BYTES:]
        return b"".join((masked(start, mask, echoes), middle, masked(end, mask, echoes)))
    for echo in echoes:
        if echo in text:
            # "No INV-17" and "No INV-18" are answers about two things.
            text = text.replace(echo, numbers_in(echo))
    if mask is MADE and b"://" in text and (ids := set(_OWN_ID.findall(text))):
        text = _LINK_PART.sub(lambda part: b"\0" if part[0] in ids else part[0], text)
    by_name, by_shape = mask
    return by_shape.sub(b"\0", by_name.sub(b"\0", b" " + text))[1:]


def numbers_in(text: bytes) -> bytes:
    return b" ".join(_NUMBER.findall(text))


def echoes_of(arguments: dict[str, Any]) -> list[bytes]:
    """The texts that a tool may quote in its error, plain and as JSON spells them, longest first."""
    texts = [text for text in islice(_texts(arguments), _MAX_ECHOES) if 3 <= len(text) <= _END_BYTES]
    spellings = {spelling for text in texts for spelling in (text.encode(), msgspec.json.encode(text)[1:-1])}
    return sorted(spellings, key=lambda spelling: (-len(spelling), spelling))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in islice(value.values() if isinstance(value, dict) else value, _MAX_ECHOES):
            yield from _texts(item)


def values_of(arguments: dict[str, Any]) -> bytes:
    """Without their names, which every call of a tool shares."""
    text = msgspec.json.encode([arguments[name] for name in sorted(arguments)], order="sorted")[1:-1]
    return text if len(text) <= 2 * _SKETCHED_BYTES else text[:_SKETCHED_BYTES] + text[-_SKETCHED_BYTES:]


def sketch(arguments: dict[str, Any], fingerprints: Fingerprints) -> str:
    """A keyed MinHash of trigrams: two sketches agree in about the share of places that the texts overlap."""
    text = values_of(arguments).lower()
    trigrams = {crc32(text[start : start + 3]) for start in range(max(1, len(text) - 2))}
    least = (min([trigram * seed & 0xFFFFFFFF for trigram in trigrams]) for seed in _SKETCH_SEEDS)
    # Six bits a place, as the printable characters from "0" on.
    return "".join(chr(48 + int(fingerprints.of_bytes(value.to_bytes(4))[:2], 16) % 64) for value in least)


def are_near(sketch: str, other: str) -> bool:
    return 2 * sum(map(str.__eq__, sketch, other)) >= len(_SKETCH_SEEDS)
