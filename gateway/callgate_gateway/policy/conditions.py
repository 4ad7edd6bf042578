"""CEL expressions: compiled at load, and evaluated to a value or to a fault, never to an exception."""

import operator
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import product
from typing import Any, ClassVar

from cel_expr_python import cel
from cel_expr_python.ext import ext_strings

from callgate_gateway.policy import mistakes, numbers
from callgate_gateway.policy.functions import path_within, url_host
from callgate_gateway.policy.inputs import NEGLIGIBLE_STEPS, SMALL, Budget, Inputs, OverBudget, Reads, with_budget
from callgate_gateway.policy.steps import MAX_STEPS, estimate, pattern_cost
from callgate_gateway.policy.syntax import Node, Tree
from callgate_registry.schemas import Schema

BUDGET = "budget"  # Its key among the facts. With none, each evaluation has a budget of its own.

_MAP = cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
_CALL_VARIABLES = {"args": _MAP, "agent": _MAP, "tool": _MAP, "run": _MAP, "call": _MAP, "now": cel.Type.TIMESTAMP}
_FIELDS = {
    "agent": ("name", "roles", "claims", "labels"),
    "tool": ("name", "effect", "upstream", "labels"),
    "run": ("id", "succeeded", "labels", "planned"),
    "call": ("untrusted_targets",),
}
_SQL_FUNCTIONS = {"sqlTables", "sqlReadOnly"}
_TIME_PARTS = ("FullYear", "Month", "Date", "DayOfMonth", "DayOfWeek", "DayOfYear", "Hours", "Minutes", "Seconds")
# For a function and one of its operands, an expression that fails if the string `result` can never be that operand.
_PROBES = {
    ("matches", 1): "''.matches(result)",
    ("pathWithin", 0): "pathWithin(result, '/')",
    ("pathWithin", 1): "pathWithin('/', result)",
    **{(name, 0): f"{name}(result)" for name in ("urlHost", "timestamp", "duration", "int", "uint", "double", "bool")},
    **{(f"get{part}", 1): "timestamp(0).getHours(result)" for part in _TIME_PARTS},
}
STRING_OR_COMMENT = re.compile(
    r"""(?s:[rR](?:'''.*?'''|\"\"\".*?\"\"\"|'[^']*'|"[^"]*")"""
    r"""|(?P<quote>'''|\"\"\"|'|")(?:\\.|.)*?(?P=quote)|//[^\n]*)"""
)
_NUMBERS = (cel.Type.INT, cel.Type.UINT, cel.Type.DOUBLE, cel.Type.DYN)
_NO_RUN = "it depends on earlier steps of the task, and this call names no run. Send a run id, such as X-Run-Id."
_TOO_LONG = "it would have to go through 10,000 items or more. Send fewer."
_READ_PATTERN_CHAR = 2  # Steps.
_LIGHTER_PATTERN = "write + for a count such as {1,64} and test the size apart, or split the pattern"
_DOUBLE = re.compile(rf"{STRING_OR_COMMENT.pattern}|(?<![\w.])(?P<double>\d*\.\d+(?:[eE][+-]?\d+)?|\d+[eE][+-]?\d+)")

_running: ContextVar[tuple["Expression", Budget]] = ContextVar("running")  # For the functions that count their work.


class InvalidExpression(Exception):
    pass


@dataclass(frozen=True)
class Failure:
    """An expression that could not be evaluated, such as one that reads a missing argument."""

    reason: str
    over_budget: bool = False


def _sql_tables(query: str, pure: list[str] | None = None) -> list[str]:
    from callgate_gateway.policy import sql

    expression, budget = _running.get()
    return sql.tables(query, pure or (), budget, expression.strings)


def _sql_read_only(query: str, pure: list[str] | None = None) -> bool:
    from callgate_gateway.policy import sql

    return sql.read_only(query, pure or (), _running.get()[1])


def _matches(text: str, pattern: str) -> bool:
    """For a pattern whose cost cannot be known beforehand."""
    budget = _running.get()[1]
    # Or a macro could have any number read, and then refused, for free.
    budget.spend(len(pattern) * _READ_PATTERN_CHAR)
    to_compile, each_char = pattern_cost(pattern)
    budget.spend(to_compile + len(text) * each_char)
    return bool(_run_helper("result[0].matches(result[1])", [text, pattern]))


def _run_helper(text: str, result: Any) -> Any:
    value = _helper(text).eval(data={"result": result})
    if value.type() == cel.Type.ERROR:
        raise ValueError(_reason(value))
    return value.plain_value()


@cache
def _helper(text: str) -> cel.Expression:
    return _environment(("result",)).compile(text)


def _reason(error: cel.Value) -> str:
    return str(error.value()).partition(": ")[2]


def _functions() -> Iterator[cel.FunctionDecl]:
    text, texts, anything = cel.Type.STRING, cel.Type.List(cel.Type.STRING), cel.Type.DYN

    def overloads(name: str, function: Callable[..., Any], result: cel.Type, *forms: Any, member: bool = False) -> Any:
        return [
            cel.Overload(f"{name}{member}{[each.name() for each in form]}", result, list(form), member, function)
            for form in forms
        ]

    pairs = list(product((cel.Type.INT, cel.Type.DOUBLE), repeat=2))
    declared = {
        "pathWithin": overloads("pathWithin", path_within, cel.Type.BOOL, [text, text]),
        "urlHost": overloads("urlHost", url_host, text, [text]),
        "sqlTables": overloads("sqlTables", _sql_tables, texts, [text], [text, texts]),
        "sqlReadOnly": overloads("sqlReadOnly", _sql_read_only, cel.Type.BOOL, [text], [text, texts]),
        "@matches": overloads("@matches", _matches, cel.Type.BOOL, [text, text]),
        **{f"@{name}": overloads(name, numbers.arithmetic(name), anything, *pairs) for name in numbers.OPERATORS},
    }
    declared["@matches"] += overloads("@matches", _matches, cel.Type.BOOL, [text, text], member=True)
    declared["@_+_"] += overloads("_+_", operator.add, anything, [text, text], [cel.Type.List(anything)] * 2)
    return (cel.FunctionDecl(name, forms) for name, forms in declared.items())


@cache
def _environment(values: tuple[str, ...] | None) -> cel.Env:
    variables = _CALL_VARIABLES if values is None else {"args": _MAP, **dict.fromkeys(values, cel.Type.DYN)}
    return cel.NewEnv(variables=variables, extensions=[ext_strings.ExtStrings()], functions=list(_functions()))


def _compile(environment: cel.Env, text: str, *, again: bool = True) -> cel.Expression:
    try:
        return environment.compile(text)
    except RuntimeError as error:
        cause = re.sub(r"^.*?<input>:\d+:\d+: | \(in container ''\)", "", str(error).partition("\n")[0])
    if again and mistakes.MIXED_NUMBERS.search(cause):  # Such as `args.price * 1.2 > 100`, which runs well enough.
        loosened = _DOUBLE.sub(lambda found: f"dyn({found[0]})" if found["double"] else found[0], text)
        return _compile(environment, loosened, again=False)
    raise InvalidExpression(mistakes.explain(STRING_OR_COMMENT.sub('""', text), cause))


def _check_fields(code: str) -> None:
    for variable, name in re.findall(r"(?<![\w.])(agent|tool|run|call)\s*\.\s*(\w+)\b(?!\s*\()", code):
        if name not in _FIELDS[variable]:
            raise InvalidExpression(f'{variable} has no field "{name}"; it has {", ".join(_FIELDS[variable])}')


def _check_constants(call: Node) -> None:
    for index, operand in enumerate(call.operands):
        for text in operand.constants() if (call.name, index) in _PROBES else ():
            if call.name == "matches" and pattern_cost(text)[0] > MAX_STEPS:
                raise InvalidExpression(f'the pattern "{text[:60]}" is too slow to compile; {_LIGHTER_PATTERN}')
            try:
                _run_helper(_PROBES[call.name, index], text)
            except ValueError as error:
                raise InvalidExpression(f'{call.name} cannot take "{text}": {error}') from None


class Expression:
    def __init__(
        self, text: str, *, boolean: bool = True, on_result: bool = False, values: tuple[str, ...] | None = None
    ) -> None:
        """With `values` it sees those names and `args`, and nothing else of the call."""
        environment = _environment(("result",) if on_result else values)
        self.text = text
        self._boolean = boolean
        checked = _compile(environment, text)
        if boolean and checked.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
            raise InvalidExpression("it should be true or false, such as args.region == 'east'")
        self.may_be_number = checked.return_type() in _NUMBERS
        if values is None and not on_result:  # Elsewhere, `call` or `tool` can only be a macro's own variable.
            _check_fields(STRING_OR_COMMENT.sub('""', text))

        tree = Tree(checked.serialize())
        self.root, nodes = tree.root, list(tree.root.walk())
        calls = [node for node in nodes if node.kind == "call"]
        for call in calls:
            _check_constants(call)
            if numbers.is_json_arithmetic(call) or (call.name == "matches" and call.operands[1].text is None):
                call.redirect()
            call.message = None  # It would keep the whole parsed message.
        self._program = environment.deserialize(tree.serialise())
        self._reads = Reads.of(self.root)
        self.arguments = self._reads["args"].fields  # The top-level ones that it names.
        self.outline = self._reads["args"].outline()
        self.result_reads = self._reads["result"]
        self.reads_agent_labels = self._reads["agent"].may_read("labels")
        self.reads_only_identity = self._reads.fields.keys() <= {"agent"} and not self.reads_agent_labels
        self.strings = {node.text for node in nodes if node.text}
        called = {call.name for call in calls}
        if called & _SQL_FUNCTIONS:
            import_module("callgate_gateway.policy.sql")  # Slow to import, so neither for everyone nor during a call.
        on_small_call = estimate(self.root, {node.path: SMALL for node in nodes})
        self._is_cheap = on_small_call <= NEGLIGIBLE_STEPS and not called & {*_SQL_FUNCTIONS, "@matches"}

    def reads(self, variable: str) -> bool:
        return variable in self._reads.fields

    def evaluate(self, facts: dict[str, Any]) -> Any:
        budget = facts.get(BUDGET)
        if budget is None or budget.args is not facts.get("args"):
            if self._is_cheap and "args" not in facts and "result" not in facts:
                return self._run(facts)
            budget = Budget(None)
        elif self._is_cheap and budget.is_small:
            return self._run(facts)
        if self not in budget.known:
            budget.known[self] = self._run_within(budget, facts)
        return budget.known[self]

    test: ClassVar[Callable[["Expression", dict[str, Any]], bool | Failure]] = evaluate  # Typed for a condition.

    def _run_within(self, budget: Budget, facts: dict[str, Any]) -> Any:
        try:
            inputs = Inputs(facts, self._reads, budget)
            budget.spend_if_much(inputs.steps + estimate(self.root, inputs.sizes))
        except OverBudget as error:
            # The rest may settle it, as in `tool.name == "other" && …`.
            rest = {name: facts[name] for name in facts.keys() - {"args", "result", "before", "written", BUDGET}}
            if len(rest) < len(facts) and isinstance(settled := self.evaluate(rest), bool):
                return settled
            return Failure(str(error), over_budget=True)
        token = _running.set((self, budget))
        try:
            value = self._run(inputs.data)
        finally:
            _running.reset(token)
        if isinstance(value, Failure) and (reason := str(budget.refusal())) in value.reason:
            return Failure(reason, over_budget=True)
        return value

    def _run(self, data: dict[str, Any]) -> Any:
        try:
            value = self._program.eval(data=data)
        except RuntimeError as error:
            return Failure(_TOO_LONG if "Iteration budget" in str(error) else str(error))
        plain = value.plain_value()  # That of an error is its text.
        if type(plain) is bool:
            return plain
        if value.type() == cel.Type.ERROR:
            reason = _reason(value).replace("@_", "_")
            return Failure(_NO_RUN if reason.endswith(': "succeeded"') and self.reads("run") else reason)
        return Failure("it is neither true nor false") if self._boolean else plain


def result_facts(expectation: Expression, schema: Schema, arguments: dict[str, Any], result: Any) -> dict[str, Any]:
    budget = with_budget(schema, arguments, expectation.outline)
    # A result can be four times as large as a call, and by now the tool has run.
    budget.is_small, budget.limit = False, 3 * MAX_STEPS
    return {"result": result, "args": budget.args, BUDGET: budget}
