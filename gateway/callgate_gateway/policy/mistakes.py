"""Saying how to write what was meant, for an expression that does not compile."""

import re

# What other languages have, and what CEL has for it. The first that is found is named.
_SPELLINGS = {
    r"(?i:not\s+in)": "!(a in b)",
    r"(?i:is\s+not)": "!=",
    r"(?i:and)": "&&",
    r"(?i:or)": "||",
    r"(?i:not)": "!",
    r"(?i:is)": "==",
    r"(?i:like)": "a.matches(pattern)",
    r"if": "test ? a : b",
    r"IN": "in",
    r"True|TRUE": "true",
    r"False|FALSE": "false",
    r"None|NULL|nil": "null",
    r"len|length": "size",
}
_SYMBOLS = {"=": "==", "===": "==", "!==": "!=", "<>": "!=", "=<": "<=", "=>": ">=", "&": "&&", "|": "||"}
_SYMBOLS |= {"=~": "a.matches(pattern)"} | dict.fromkeys("\u2018\u2019\u201c\u201d", 'a plain "')
_METHODS = {"startswith": "startsWith", "endswith": "endsWith", "includes": "contains", "match": "matches"}
_METHODS |= {"lower": "lowerAscii", "toLowerCase": "lowerAscii", "upper": "upperAscii", "toUpperCase": "upperAscii"}
_METHODS |= {"any": "exists", "some": "exists", "every": "all", "strip": "trim", "length": "size"}
MIXED_NUMBERS = re.compile(r"'\((?:int, double|double, int)\)'")


def explain(code: str, cause: str) -> str:
    """`code` is the expression without its strings and comments, and `cause` is the compiler's message."""
    for pattern, spelling in _SPELLINGS.items():
        if found := re.search(rf"(?<![\w.])(?:{pattern})\b", code):
            return f"write {spelling} for {found[0]} ({cause})"
    for pattern, spellings in ((r"!?[=<>&|~]+|[^\x00-\x7f]", _SYMBOLS), (r"(?<=\.)\w+(?=\s*\()", _METHODS)):
        for written in re.findall(pattern, code):
            if written in spellings:
                return f"write {spellings[written]} for {written} ({cause})"
    if MIXED_NUMBERS.search(cause):
        return f"{cause}; give both sides one type, as with 5.0 for 5, or double(a)"
    if re.search(r"'_[<>]=?_' applied to '\(bool, ", cause):
        return f"write a < b && b < c for a < b < c ({cause})"
    return cause
