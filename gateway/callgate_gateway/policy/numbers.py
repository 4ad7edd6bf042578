"""JSON has one kind of number, where CEL has two that do not mix and that divide differently.

So a number's type follows from its value, never its spelling, and arithmetic on such numbers is done here.
"""

from collections.abc import Callable
from decimal import Context, Decimal

from callgate_gateway.policy.syntax import Node

INT_RANGE = range(-(2**63), 2**63)

_DECIMAL = Context(prec=40)
OPERATORS = {"_+_": _DECIMAL.add, "_-_": _DECIMAL.subtract, "_*_": _DECIMAL.multiply, "_/_": _DECIMAL.divide}
_NUMERIC = ("int", "double", "dyn")


def by_value(number: Decimal) -> int | float:
    """An int if it is whole and fits in one."""
    return int(number) if INT_RANGE.start <= number < INT_RANGE.stop and number == int(number) else float(number)


def arithmetic(operator: str) -> Callable[[float, float], float]:
    """In decimal, as the numbers were written, so that 3 * 0.1 is not over 0.3."""

    def calculate(left: float, right: float) -> float:
        if operator == "_/_" and right == 0:
            raise ValueError("division by zero")
        try:
            return by_value(OPERATORS[operator](Decimal(repr(left)), Decimal(repr(right))))
        except ArithmeticError:
            raise ValueError("the result is not a number") from None

    return calculate


def is_json_arithmetic(node: Node) -> bool:
    """Whether an operand may be a number from JSON. Its operands must have been redirected already."""
    if node.kind != "call" or node.name not in OPERATORS:
        return False
    return all(each.type in _NUMERIC for each in node.operands) and not all(map(_has_sure_type, node.operands))


def _has_sure_type(node: Node) -> bool:
    """The checker is not enough: it takes `args.a * 2` for an int."""
    if node.kind != "call":
        return node.kind in ("constant", "accumulator")
    if node.name in ("-_", "_%_", "_?_:_"):
        return all(_has_sure_type(each) for each in node.operands if each.type != "bool")
    return node.name in OPERATORS or (node.name.isalpha() and node.name != "dyn")
