"""What a mask hides, as it is written in a policy file."""

import re
from collections.abc import Iterator
from functools import lru_cache
from hashlib import sha256
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import AfterValidator, Field, model_validator

from callgate_gateway.config.checks import must
from callgate_registry.models import AnyCase, FileModel


@lru_cache(maxsize=4096)
def compile_pattern(pattern: str) -> Any:
    import re2  # Most deployments have no pattern.

    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        return re2.compile(f"(?m){pattern}".encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").replace("(?m)", "")
        raise ValueError(f"bad pattern: {reason}. Patterns are RE2, with no lookaround or backreferences") from None


def _field(name: str) -> str:
    if "*" in name or name.startswith(("$.", "$[", "/", ".")):
        raise ValueError("should be a field's own name, such as salary: a glob or a path would hide nothing")
    return name.strip()


def _pattern(pattern: str) -> str:
    if "\b" in pattern:
        raise ValueError(r"holds a backspace, which is what YAML makes of \b in double quotes; use single quotes")
    if compile_pattern(pattern).search(b""):
        raise ValueError("matches empty text; it should need at least one character")
    return pattern


def _region(code: str) -> str:
    from phonenumbers import SUPPORTED_REGIONS

    if code.upper() not in SUPPORTED_REGIONS:
        raise ValueError("should be a country's two-letter code, such as US or GB")
    return code.upper()


class Hidden(FileModel):
    id: str
    fields: tuple[Annotated[str, must(str.strip, "should be a field's name"), AfterValidator(_field)], ...] = ()
    """Names of fields whose values are hidden, at any depth and in any letter case. A name is exact, with no globs
    or paths. It also covers a column of CSV, TSV, Markdown, HTML or a JSON array of rows, an XML element, a header,
    and `name: value` or `name=value` in text. A null stays null."""
    kinds: tuple[Annotated[Literal["email", "card", "iban", "phone"], AnyCase], ...] = ()
    """Kinds of value that are hidden wherever they are. Cards and IBANs must pass their checksums, as one in ten
    other ids of a card's form also does. `phone` skips JSON numbers and is by far the slowest. A result whose search
    takes over 2s of processor time, plus 3s for each MB, is withheld."""
    patterns: tuple[Annotated[str, Field(max_length=1000), AfterValidator(_pattern)], ...] = ()
    """Regular expressions, in RE2's syntax, whose matches are hidden."""
    regions: tuple[Annotated[str, AfterValidator(_region)], ...] = ("US",)
    """Countries whose phone numbers are found even without a country code."""

    @model_validator(mode="before")
    @classmethod
    def _all_tools_is_everything(cls, given: Any) -> Any:
        """A server's resources and prompts hold the same data as its tools' results."""
        if isinstance(given, dict) and given.get("tools") in ("*", ["*"]) and not {"resources", "prompts"} & set(given):
            return {key: value for key, value in given.items() if key != "tools"}
        return given

    @model_validator(mode="after")
    def _hides_something(self) -> Self:
        if not (self.fields or self.kinds or self.patterns):
            raise ValueError("a mask needs fields, kinds or patterns")
        return self

    def doubts(self) -> Iterator[tuple[str, int, str]]:
        """What is valid but seldom meant: its key, its index, and why."""
        for index, name in enumerate(self.fields):
            if (last := re.split("[./]", name)[-1]) != name:
                yield "fields", index, f'"{name}" is read as one name, not a path. "{last}" is found at any depth.'
        for index, pattern in enumerate(self.patterns):
            if re.fullmatch("/.+/[gim]*", pattern):
                yield "patterns", index, f"the slashes around {pattern} are part of what it looks for."

    @property
    def digest(self) -> str:
        """Changes when what it hides does."""
        return sha256(msgspec.json.encode((self.fields, self.kinds, self.patterns, self.regions))).hexdigest()[:16]
