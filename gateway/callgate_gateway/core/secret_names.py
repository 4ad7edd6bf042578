"""What the name of a field, header, flag or variable says of its value, and what the value's own look says."""

import re
from functools import lru_cache

# Every secret name holds one of these, so a search of text can start from them.
STEMS = "pass|pw|psw|secret|token|key|auth|cred|cookie|connection|card|cv[vc]|sess|jwt|ssn|otp|pin|pat|sig|mnemonic"

_STEM = re.compile(STEMS)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SUFFIXES = ("value", "hash", "confirm", "confirmation", "base", "string", "b")
# Matched against a name's words joined by `_`, so that `db_pass` is a secret and `bypass` is not.
_SECRET = re.compile(
    r"(?:pass_?(?:word|wd|phrase|code)|secret|token|authorization|cookie|credential|connection_?string|card_?number"
    r"|cv[vc]|sessid|jsessionid|(?:api|access|private|secret|signing|session|encryption|master|license|account|auth"
    r"|subscription|shared|ssh|hmac|admin|client|app|application|functions|role)_?key"
    r"|(?:^|_)(?:(?:db|pg|ssh|key|store|admin|root|user|require)?(?:pass|pwd?)|psw|auth|cred|jwt|ssn|t?otp|mnemonic)"
    r"|^(?:pin|sig|pat)|(?:card|user|new|old)_pin|(?:github|gitlab|gh|azure)_pat|(?:amz|goog|hub)_signature"
    rf")s?(?:_?(?:{'|'.join(_SUFFIXES)}))?$"
)
_NOT_SECRET = re.compile(
    r"(?:page|next|continuation|sync|progress)_?token$|tokens$|^(?:pins|pats)$|^(?:no|use|skip|ask|has|requires)_"
    r"|(?:boarding|first|second|single|multi|render|day|season|bus|gate|low|high)_pass$"
)
_IDENTIFIER = re.compile(
    r"project|company|tenant|org|region|country|currency|language|center|centre|space|product|issue|partition|routing"
    r"|idempotency|cache|object|sort|primary|foreign|row|public|dedup",
    re.IGNORECASE,
)
_WORDS = re.compile(r"(?:(?:[A-Z]?[a-z]{1,15}+|[A-Z]{1,15}+|v?\d{1,15}+)(?:[-_./ ]|\Z))+")
_RANDOM = re.compile(r"(?=[^\d]*\d)(?=[^A-Za-z]*[A-Za-z])[\w+=:-]{16,}")
SHORT_CHARS = 16


def is_secret_name(name: str) -> bool:
    end = name[-64:]
    return bool(_STEM.search(end.lower())) and _ends_like_a_secret(end)


@lru_cache(maxsize=4096)
def _ends_like_a_secret(name: str) -> bool:
    words = "_".join(_WORD.findall(name)).lower()
    return bool(_SECRET.search(words, max(0, len(words) - 32))) and not _NOT_SECRET.search(words)


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def names_identifier(name: str) -> bool:
    """Tells `project_key` from `stripe_key`."""
    return bool(_IDENTIFIER.search(name))


def is_service_key(name: str, value: str) -> bool:
    """A name such as `STRIPE_KEY` is a secret's only if the value looks like one."""
    return name[-4:].lower() in ("_key", "-key") and looks_random(value) and not names_identifier(name[-64:])


def is_words(value: str) -> bool:
    """Plain words and numbers, such as `PLATFORM`, `eu-west-1` or `2024-05-01`."""
    return bool(_WORDS.fullmatch(value))


def is_short_word(value: str) -> bool:
    return len(value) < 8 and is_words(value)


def is_ordinary(value: str) -> bool:
    """Whether it could turn up in any text by chance."""
    return len(value) < 8 or (len(value) < SHORT_CHARS and is_words(value))


def looks_random(value: str) -> bool:
    return bool(_RANDOM.fullmatch(value[:200])) and not is_words(value[:200])
