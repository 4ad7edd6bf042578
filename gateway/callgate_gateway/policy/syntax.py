"""The syntax tree of a compiled CEL expression. The runtime offers it only as a serialised `cel.expr.CheckedExpr`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any

from google.protobuf import descriptor_pb2, message_factory  # type: ignore[import-untyped]

Path = tuple[str, ...]  # A variable, then the names of fields.

_MAX_CONSTANTS = 1000
_PRIMITIVES = {1: "bool", 2: "int", 3: "uint", 4: "double", 5: "string"}
# The fields that are used here, with their numbers. Protobuf carries the others along untouched.
_MESSAGES = {
    "Any": "CheckedExpr value 2",
    "CheckedExpr": "TypeEntry[] type_map 3, Expr expr 4",
    "TypeEntry": "int64 key 1, Type value 2",
    "Type": "bytes dyn 1, int64 primitive 3",
    "Expr": "int64 id 2, Constant constant 3, Ident ident 4, Select select 5, Call call 6, List list 7, "
    "Struct struct 8, Comprehension comprehension 9",
    "Constant": "string string_value 6",
    "Ident": "string name 1",
    "Select": "Expr operand 1, string field 2, bool test_only 3",
    "Call": "Expr target 1, string function 2, Expr[] args 3",
    "List": "Expr[] elements 1",
    "Struct": "Entry[] entries 2",
    "Entry": "Expr map_key 3, Expr value 4",
    "Comprehension": "string iter_var 1, Expr iter_range 2, string accu_var 3, Expr loop_step 6",
}


def _message_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="checked.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for kind, name, number in map(str.split, fields.split(",")):
            label = "LABEL_REPEATED" if kind.endswith("[]") else "LABEL_OPTIONAL"
            typed = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": kind.removesuffix("[]")}
            message.field.add(name=name, number=int(number), label=label, **typed)
    return message_factory.GetMessages([file])["Any"]


_Serialised = _message_class()


@dataclass(slots=True, eq=False)
class Node:
    kind: str  # constant, variable, item, accumulator, select, has, list, map, macro or call.
    type: str  # As the checker infers it: dyn, the name of a primitive, or other.
    name: str = ""  # Of the variable, field or function. For a macro, of its item.
    operands: list["Node"] = field(default_factory=list)  # A method's target is first. A macro has a range and a step.
    text: str | None = None  # Of a constant string.
    path: Path = ()  # If it is a variable or a field of one.
    range: "Node | None" = None  # What an item is an item of.
    message: Any = None

    def walk(self) -> Iterator["Node"]:
        """Each node after its operands."""
        for operand in self.operands:
            yield from operand.walk()
        yield self

    def constants(self) -> list[str]:
        """Strings that it is known to be able to give."""
        if self.text is not None:
            return [self.text]
        if self.range and self.range.kind == "list":
            return [text for item in self.range.operands for text in item.constants()]
        if self.kind == "call" and self.name == "_?_:_":
            return self.operands[1].constants() + self.operands[2].constants()
        if self.kind == "call" and self.name == "_+_":
            pairs = product(*(operand.constants() for operand in self.operands))
            return ["".join(pair) for pair in islice(pairs, _MAX_CONSTANTS)]
        return []

    def redirect(self) -> None:
        """Make this call go to the function of the same name after an @, which no expression can name itself."""
        self.name = self.message.call.function = f"@{self.name}"


class Tree:
    def __init__(self, serialised: bytes) -> None:
        self._message = _Serialised.FromString(serialised)
        self._types = {
            entry.key: "dyn" if entry.value.HasField("dyn") else _PRIMITIVES.get(entry.value.primitive, "other")
            for entry in self._message.value.type_map
        }
        self.root = self._node(self._message.value.expr, {})

    def serialise(self) -> bytes:
        serialised: bytes = self._message.SerializeToString()
        return serialised

    def _node(self, expr: Any, ranges: dict[str, Node | None]) -> Node:
        """`ranges` has the names that the macros around it have bound."""
        type_ = self._types.get(expr.id, "dyn")

        def nodes(*children: Any) -> list[Node]:
            return [self._node(child, ranges) for child in children]

        if expr.HasField("constant"):
            return Node("constant", type_, text=expr.constant.string_value if type_ == "string" else None)
        if expr.HasField("ident"):
            if (name := expr.ident.name) in ranges:
                return Node("item" if ranges[name] else "accumulator", type_, name, range=ranges[name])
            return Node("variable", type_, name, path=(name.removeprefix("."),))
        if expr.HasField("select"):
            [operand] = nodes(expr.select.operand)
            return _field("has" if expr.select.test_only else "select", type_, operand, expr.select.field)
        if expr.HasField("list"):
            return Node("list", type_, operands=nodes(*expr.list.elements))
        if expr.HasField("struct"):
            parts = [part for entry in expr.struct.entries for part in (entry.map_key, entry.value)]
            return Node("map", type_, operands=nodes(*parts))
        if expr.HasField("comprehension"):
            macro = expr.comprehension
            [range_] = nodes(macro.iter_range)
            step = self._node(macro.loop_step, ranges | {macro.iter_var: range_, macro.accu_var: None})
            return Node("macro", type_, macro.iter_var, [range_, step])
        call = expr.call
        operands = nodes(*([call.target] if call.HasField("target") else []), *call.args)
        if call.function == "_[_]" and operands[1].text is not None:
            return _field("select", type_, operands[0], operands[1].text)
        return Node("call", type_, call.function, operands, message=expr)


def _field(kind: str, type_: str, operand: Node, name: str) -> Node:
    return Node(kind, type_, name, [operand], path=(*operand.path, name) if operand.path and kind == "select" else ())
