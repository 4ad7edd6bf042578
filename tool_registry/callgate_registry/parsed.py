"""What the readers of YAML and JSON give."""

from dataclasses import dataclass, field
from typing import Any

Location = tuple[str | int, ...]

MAX_DEPTH = 200
MAX_VALUES = 2_000_000  # Aliases can make a small file enormous.
TOO_BIG = f"it is nested over {MAX_DEPTH} levels deep, or holds more than {MAX_VALUES:,} values"
TOO_LARGE = "this number is too large; if it is text, put it in quotes"
HALF_A_PAIR = r"an escape from \ud800 to \udfff is only half of a character, and its other half is missing"


class Unreadable(Exception):
    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Parsed:
    """One document as JSON values. Errors and warnings are each a line and a message."""

    value: Any = None
    lines: dict[Location, int] = field(default_factory=dict)
    spellings: dict[Location, str] = field(default_factory=dict)  # How each number and boolean was typed.
    errors: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[tuple[int, str]] = field(default_factory=list)

    def repeated(self, location: Location, line: int) -> None:
        self.errors.append((line, f'the key "{location[-1]}" is repeated (first on line {self.lines[location]})'))
