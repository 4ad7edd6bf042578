"""CEL expressions: compiled at load, and evaluated to a value or to a fault, never to an exception."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import msgspec
from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from gateway.policy.functions import NUL_SYMBOL, path_within, sql_read_only, sql_tables, url_host

_MAP = cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
_CALL_VARIABLES = {"args": _MAP, "agent": _MAP, "tool": _MAP, "run": _MAP, "now": cel.Type.TIMESTAMP}
_FIELDS = {
    "agent": ("name", "roles", "claims"),
    "tool": ("name", "effect", "upstream", "labels"),
    "run": ("id", "succeeded", "labels"),
}
_FUNCTIONS = {  # Each with its result and the number of strings that it takes.
    "pathWithin": (path_within, cel.Type.BOOL, 2),
    "urlHost": (url_host, cel.Type.STRING, 1),
    "sqlTables": (sql_tables, cel.Type.List(cel.Type.STRING), 1),
    "sqlReadOnly": (sql_read_only, cel.Type.BOOL, 1),
}
STRING_OR_COMMENT = re.compile(
    r"""(?s:[rR](?:'''.*?'''|\"\"\".*?\"\"\"|'[^']*'|"[^"]*")"""
    r"""|(?P<quote>'''|\"\"\"|'|")(?:\\.|.)*?(?P=quote)|//[^\n]*)"""
)
_TEXT = r"""(?P<name>"[^"\\\n]*"|'[^'\\\n]*')"""
_ARGUMENT_READS = (r"(?<![\w.])args\s*\.\s*(?P<name>\w+)\b(?!\s*\()", rf"(?<![\w.])args\s*\[\s*{_TEXT}\s*\]")
_ARGUMENT_TESTS = (r"\bhas\s*\(\s*args\s*\.\s*(?P<name>\w+)\s*\)", rf"{_TEXT}\s*in\s+args\b(?!\s*[.\[])")
_NUMBERS = (cel.Type.INT, cel.Type.UINT, cel.Type.DOUBLE, cel.Type.DYN)
_NO_RUN = "it depends on earlier steps of the task, and this call names no run. Send a run id, such as X-Run-Id."
_TOO_LONG = "it would have to go through 10,000 items or more. Send fewer."
_UNFIT_FOR_CEL = re.compile(rb"\\u0000|[0-9]{19}")


class InvalidExpression(Exception):
    pass


@dataclass(frozen=True)
class Failure:
    """An expression that could not be evaluated, such as one that reads a missing argument."""

    reason: str


@cache
def _environment(on_result: bool) -> cel.Env:
    functions = [
        cel.FunctionDecl(name, [cel.Overload(name, result, [cel.Type.STRING] * count, impl=function)])
        for name, (function, result, count) in _FUNCTIONS.items()
    ]
    variables = {"result": cel.Type.DYN, "args": _MAP} if on_result else _CALL_VARIABLES
    return cel.NewEnv(variables=variables, extensions=[ext_strings.ExtStrings()], functions=functions)


class Expression:
    def __init__(self, text: str, *, boolean: bool = True, on_result: bool = False) -> None:
        self.text = text
        try:
            self._program = _environment(on_result).compile(text)
        except RuntimeError as error:
            cause = re.sub(r"^.*?<input>:\d+:\d+: | \(in container ''\)", "", str(error).partition("\n")[0])
            raise InvalidExpression(cause) from None
        if boolean and self._program.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
            raise InvalidExpression("it should be true or false, such as args.region == 'east'")
        self.may_be_number = self._program.return_type() in _NUMBERS
        self._code = STRING_OR_COMMENT.sub('""', text)
        for variable, fields in _FIELDS.items():
            for name in self.fields_of(variable) - set(fields):
                raise InvalidExpression(f'{variable} has no field "{name}"; it has {", ".join(fields)}')
        if re.search(r"\bsql(Tables|ReadOnly)\b", self._code):
            import_module("gateway.policy.sql")  # Slow to import, so neither for everyone nor during a call.

    def reads(self, variable: str) -> bool:
        return re.search(rf"(?<![\w.]){variable}\b", self._code) is not None

    def fields_of(self, variable: str) -> set[str]:
        return set(re.findall(rf"(?<![\w.]){variable}\s*\.\s*(\w+)\b(?!\s*\()", self._code))

    @cached_property
    def arguments(self) -> set[str]:
        """The top-level arguments that it names."""
        return self._names(*_ARGUMENT_READS) | self.tested_arguments

    @cached_property
    def tested_arguments(self) -> set[str]:
        """Those whose presence it tests."""
        return self._names(*_ARGUMENT_TESTS)

    def sought_in(self, field: str) -> set[str]:
        """The texts that it looks for in a field, as in `"web" in run.labels` and `tool.effect == "read"`."""
        field = rf"(?<![\w.]){re.escape(field)}\b(?!\s*[.\[+])"
        return self._names(rf"{_TEXT}\s*(?:in|[=!]=)\s*{field}", rf"{field}\s*[=!]=\s*{_TEXT}(?!\s*[.+])")

    def _names(self, *patterns: str) -> set[str]:
        """Each pattern's group `name`, unquoted, wherever the pattern is not itself in a string or a comment."""
        found = (
            match["name"]
            for pattern in patterns
            for match in re.finditer(f"{pattern}|{STRING_OR_COMMENT.pattern}", self.text)
        )
        return {name[1:-1] if name[0] in "'\"" else name for name in found if name}

    def evaluate(self, facts: dict[str, Any]) -> Any:
        try:
            value = self._program.eval(data=facts)
        except RuntimeError as error:
            return Failure(_TOO_LONG if "Iteration budget" in str(error) else str(error))
        if value.type() == cel.Type.ERROR:
            reason = str(value.value()).partition(": ")[2]
            return Failure(_NO_RUN if reason.endswith(': "succeeded"') and self.reads("run") else reason)
        return value.plain_value()

    def test(self, facts: dict[str, Any]) -> bool | Failure:
        value = self.evaluate(facts)
        return value if isinstance(value, bool | Failure) else Failure("it is neither true nor false")


def cel_view(value: Any) -> Any:
    """A JSON value as CEL can hold it.

    The runtime cuts a string at its first NUL, which would let "east\\0west" pass for "east", and one integer past
    64 bits makes every field of its map unreadable.
    """
    return _fitted(value) if _UNFIT_FOR_CEL.search(msgspec.json.encode(value)) else value


def _fitted(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("\0", NUL_SYMBOL)
    if isinstance(value, dict):
        return {_fitted(key): _fitted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_fitted(item) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return float(str(value))
    return value
