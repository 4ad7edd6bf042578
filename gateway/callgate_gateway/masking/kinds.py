"""Finding e-mail addresses, card numbers, IBANs, phone numbers and patterns."""

import re
from collections.abc import Iterator
from functools import cache

from callgate_gateway.masking.settings import compile_pattern
from callgate_gateway.masking.text import Span, Text, scan

# Outside ASCII, all is a letter but U+0080 to U+00BF and U+2000 to U+3FFF, which have the punctuation.
_LABEL = rb"(?:[a-zA-Z0-9-]++|[\xc3-\xe1\xe4-\xf4][\x80-\xbf]++|\\u[0-9a-fA-F]{4})++"
_AT_DOMAIN = [
    (at[:1], re.compile(at + rb"(?:%s\.)+(?=[a-zA-Z\xc3-\xf4\\])%s" % (_LABEL, _LABEL)))
    for at in (b"@", b"%40", b"%2540", b"&#0*64;", b"&#[xX]0*40;", b"&commat;", rb"\\u0040")
]
_LOCAL_BACKWARDS = re.compile(
    rb'"[^"\n\xff]{1,64}"|(?:[\w.%+-]++|\'(?=\w)|(?<=[0-9a-fA-F]{4}u)\\|[\x80-\xbf]{1,3}+[\xc3-\xe1\xe4-\xf4])++'
)
_MAX_LOCAL_BYTES = 256

# Each looks ahead, so that one that fails its checksum does not hide another that starts inside it.
_CARD = re.compile(
    rb"0000(?<!00000)(?:(?<!0\.0000)(0{9,15})(?!0)"
    rb"|(?=((?:[ .]{1,3}0000){2}[ .]{1,3}0{1,4}|[ .]{1,3}0{6}[ .]{1,3}0{4,5})(?!0)( 000(?!0))?))"
)
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")
_IBAN = re.compile(rb"aa00(?=(?: {0,3}[a0]){11})")

_PHONE = re.compile(rb"0(?:[ ()./]{0,4}0){6,}+")
_NORTH_AMERICAN = re.compile(rb"(?:\(000\) ?|000[ .])000[ .]0000")
_PHONE_WINDOW, _LONGEST_PHONE = 400, 40


def emails(text: Text) -> Iterator[Span]:
    """Also as a URL, HTML or JSON would escape them."""
    data = text.data
    backwards, size = b"", len(data)
    for first, at_domain in _AT_DOMAIN:
        for found in scan(at_domain, data) if first in data else ():
            backwards = backwards or data[::-1]
            at, end = found.span()
            if local := _LOCAL_BACKWARDS.match(backwards, size - at, size - at + _MAX_LOCAL_BYTES):
                yield size - local.end(), end


def cards(text: Text) -> Iterator[Span]:
    data = text.plain
    for found in scan(_CARD, text.shape):
        start = found.start()
        if data[start] in b"23456":  # Payment networks. A time in milliseconds starts with 1.
            last = found.lastindex or 0
            if passes_luhn(data[start : (end := found.end(last))].translate(None, b" .-")) or (
                last == 3 and passes_luhn(data[start : (end := found.end(2))].translate(None, b" .-"))
            ):
                yield start, end


def passes_luhn(digits: bytes) -> bool:
    """The same as `stdnum.luhn`, with no loop in Python: a table of ids has a candidate in every row."""
    return (sum(digits[::-2]) + sum(digits[-2::-2].translate(_DOUBLED)) - ord("0") * len(digits)) % 10 == 0


def ibans(text: Text) -> Iterator[Span]:
    from stdnum.iso7064 import mod_97_10

    data = text.plain
    for found in scan(_IBAN, text.shape):
        start = found.start()
        if (form := _iban_form(data[start : start + 2].upper())) and (whole := form.match(data, start)):
            number = whole[0].translate(None, b" -").upper().decode()
            if mod_97_10.is_valid(number[4:] + number[:4]):
                yield whole.span()


@cache
def _iban_form(country: bytes) -> re.Pattern[bytes] | None:
    """From the registry of IBANs, which gives a country's fields in the form `4!a6!n8!n`."""
    from stdnum import numdb

    if (fields := numdb.get("iban").info(country.decode())[0][1].get("bban")) is None:
        return None
    return re.compile(rb"....(?:[ -]{0,3}[a-zA-Z0-9]){%d}" % sum(map(int, re.findall(r"\d+", fields))))


def phones(text: Text, regions: tuple[str, ...]) -> Iterator[Span]:
    data, shape = text.plain, text.shape
    for found in _PHONE.finditer(shape):
        start, end = found.span()
        for opening in (b"(", b"+", b"("):
            start -= data.endswith(opening, 0, start)
        if data.endswith((b"%2B", b"%2b"), 0, start):
            yield start - 3, end
        elif _NORTH_AMERICAN.fullmatch(shape, start, end) and b"-" in data[start:end]:
            yield start, end
        elif b"+" in data[start:end] or _may_be_national(data[start:end], found[0].count(b"0"), regions):
            for at in range(start, max(start + 1, end - _LONGEST_PHONE), _PHONE_WINDOW - _LONGEST_PHONE):
                text.check_time()
                window = data[at : min(end, at + _PHONE_WINDOW)].decode()
                yield from ((at + first, at + last) for first, last in _phones_in(window, regions))


def _may_be_national(figure: bytes, digits: int, regions: tuple[str, ...]) -> bool:
    """Spares the library most dates, amounts and ids. A trunk prefix has up to two digits."""
    lengths = _national_lengths(regions)
    is_too_long = figure.isdigit() and digits > max(lengths, default=0) + 2 and not figure.startswith(b"0")
    return digits >= min(lengths, default=digits + 1) and not is_too_long


@cache
def _national_lengths(regions: tuple[str, ...]) -> set[int]:
    from phonenumbers import PhoneMetadata

    known = filter(None, map(PhoneMetadata.metadata_for_region, regions))
    return {length for each in known if each.general_desc for length in each.general_desc.possible_length}


def _phones_in(digits: str, regions: tuple[str, ...]) -> Iterator[Span]:
    from phonenumbers import Leniency, PhoneNumberMatcher

    # With a plus sign it is meant as a phone number, even if no such number has been given out.
    searches = [(None, Leniency.POSSIBLE)] if digits.lstrip("(").startswith("+") else []
    for region, leniency in (*searches, *((region, Leniency.VALID) for region in regions)):
        for found in PhoneNumberMatcher(digits, region, leniency):
            yield found.start, found.end
            if found.end - found.start == len(digits):
                return
    # Numbers side by side, or next to another figure, read as one that is too long.
    if len(digits) > 12 and " " in digits:
        yield from _phones_among(digits, regions)


def _phones_among(digits: str, regions: tuple[str, ...]) -> Iterator[Span]:
    from phonenumbers import is_possible_number_string, is_valid_number, parse

    words = [word.span() for word in re.finditer(r"\S+", digits)]
    for place, (start, _) in enumerate(words):
        if digits[start] in "+(":
            for _, end in reversed(words[place : place + 6]):
                number = digits[start:end]
                known = (each for each in (*regions, "ZZ") if is_possible_number_string(number, each))
                if any(is_valid_number(parse(number, region)) for region in known):
                    yield start, end
                    break


def matches(text: Text, pattern: str) -> Iterator[Span]:
    """RE2 finds each in linear time. A pattern can make it read to the end for every one, hence the clock."""
    for count, found in enumerate(compile_pattern(pattern).finditer(text.data)):
        if count % 16 == 15:
            text.check_time()
        start, end = found.span()
        if end > start:
            yield start, end
