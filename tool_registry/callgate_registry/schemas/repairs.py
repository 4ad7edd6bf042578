"""Changes that would fix a fault: repairs, which lose nothing, and suggestions, which are never sent."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from callgate_registry.nearest import nearest
from callgate_registry.schemas.faults import Fault
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import DROP, EXACT_FLOATS, Location, has_type, value_at

Changes = dict[Location, Any]

LONGEST_JSON_TEXT = 500_000  # Parsing holds the interpreter lock.

_DEEPEST = 64
_MOST_SPLIT = 1_000
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?")
_LOOSE_NUMBER = re.compile(r"[-+]?[0-9]{1,40}(\.[0-9]{1,40})?([eE][-+]?[0-9]{1,2})?")
_WORDS = {"true": True, "false": False}
_LOOSE_WORDS = _WORDS | {"yes": True, "no": False, "1": True, "0": False}


def repair(fault: Fault) -> Changes:
    """The one reading of a wrong value that keeps all of it, if there is one."""
    return _reread(fault) if fault.certain else {}


def nest(arguments: dict[str, Any], shape: Shape, required: frozenset[str], movable: Callable[[str], bool]) -> Changes:
    """Moves undeclared arguments into the required object that is missing, if they can belong nowhere else."""
    if required <= arguments.keys():
        return {}
    own = {name: value for name, value in arguments.items() if movable(name)}
    strays = {name: value for name, value in own.items() if name.casefold() not in shape.folded}
    homes = [name for name, each in shape.declared.items() if movable(name) and strays.keys() & each.declared.keys()]
    if len(homes) != 1 or homes[0] in arguments or homes[0] not in required:
        return {}
    home = shape.declared[homes[0]]
    fits = "object" in (home.types or {"object"}) and strays.keys() <= home.declared.keys()
    # A schema that describes other keys may mean these to stay where they are.
    if not fits or any(node.written for name in strays for node in shape.member(name).nodes):
        return {}
    # An optional `status` that stayed would be a filter, where the object's `status` may have been meant.
    if any(name.casefold() in home.folded for name in own.keys() - strays.keys() - required):
        return {}
    return {(homes[0],): strays} | {(name,): DROP for name in strays}


def suggest(fault: Fault, arguments: dict[str, Any]) -> Changes:
    """What the caller probably meant."""
    if fault.rule in ("undeclared", "case"):
        names = [name for node in fault.node.possible for name in node.properties]
        for name in [fault.related] if fault.related else nearest(str(fault.location[-1]), names):
            if name not in value_at(arguments, fault.location[:-1]):
                return {fault.location: DROP, (*fault.location[:-1], name): fault.value}
        return {fault.location: DROP}
    if changes := _reread(fault):
        return changes
    candidates = _candidates(fault) if fault.rule == "kind" and fault.location else []
    if fault.rule == "tag" and isinstance(fault.value, str):
        candidates = nearest(fault.value, texts_among(options_of(fault)))
    return {fault.location: candidates[0]} if candidates else {}


def options_of(fault: Fault) -> list[Any]:
    if fault.rule != "tag":
        return fault.node.options
    tags = [node.properties.get(str(fault.location[-1])) for node in fault.node.possible]
    return [option for tag in tags if tag for option in tag.options]


def _reread(fault: Fault) -> Changes:
    value, types = fault.value, fault.node.types
    if value is None and fault.optional:
        return {} if fault.meant else {fault.location: DROP}
    if fault.rule != "kind" or not fault.location or fault.node.tells_digits_from_numbers:
        return {}
    readings: list[Any] = []
    if isinstance(value, str):
        readings += fault.node.options_by_lower_case.get(value.lower(), ())
        if readings and _case_may_matter(value, readings[0]):
            return {}
        for parsed in _parse(value, _DEEPEST - len(fault.location)):
            # Where some text is allowed, other text is read as another type only if that settles the matter.
            if has_type(parsed, types) and ("string" not in types or fault.node.accepts(parsed)):
                readings.append(parsed)
    elif type(value) is int and abs(value) < EXACT_FLOATS and not has_type(value, types):
        # An integer's digits are those that the caller wrote. A fraction's are not: 1.10 arrives as 1.1.
        readings += [str(value)] if fault.node.accepts(str(value)) else []
    return {fault.location: readings[0]} if len(readings) == 1 else {}


def _case_may_matter(*spellings: str) -> bool:
    """In a word it does not. In a unit or a flag it does: `M` and `m`, `MBps` and `Mbps`, `-R` and `-r`."""
    letters = sum(map(str.isalpha, spellings[0]))
    uniform = all(text.islower() or text.isupper() or text.istitle() for text in spellings)
    return letters < (3 if uniform else 6)


def _parse(text: str, levels: int) -> list[Any]:
    """The value that the text spells exactly, as a list of one or none."""
    if text.lower() in _WORDS:
        return [_WORDS[text.lower()]]
    try:
        if _PLAIN_NUMBER.fullmatch(text):
            number = _exact_float(text) if "." in text else int(text)
            # Past these sizes a number is quoted on purpose: the tool's own parser may round it.
            return [number] if abs(number) < (EXACT_FLOATS if "." in text else 2**63) and text != "-0" else []
        if len(text) <= LONGEST_JSON_TEXT and text.lstrip().startswith(("[", "{")):
            msgspec.json.decode(text)  # stricter than `json`: no NaN, and no half of a surrogate pair
            value = json.loads(text, parse_float=_exact_float, object_pairs_hook=_without_repeats)
            return [value] if _fits(value, levels) else []
    except (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError):
        pass
    return []


def _exact_float(text: str) -> float:
    number = float(text)
    if Decimal(repr(number)) != Decimal(text):
        raise ValueError("digits would be lost")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a repeated key would be lost")
    return value


def _fits(value: Any, levels: int) -> bool:
    members = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_fits(member, levels - 1) for member in members if type(member) in (dict, list))


def _candidates(fault: Fault) -> list[Any]:
    value, node = fault.value, fault.node
    candidates: list[Any] = []
    if isinstance(value, str):
        text = value.strip()
        candidates += nearest(text, texts_among(node.options))
        if _LOOSE_NUMBER.fullmatch(text):
            number = Decimal(text)
            candidates.append(int(number) if number == int(number) else float(number))
        if text.lower() in _LOOSE_WORDS:
            candidates.append(_LOOSE_WORDS[text.lower()])
    elif isinstance(value, list):
        candidates += value if len(value) == 1 else []
    elif isinstance(value, int | float) and not node.tells_digits_from_numbers:
        candidates.append(json.dumps(value))
    candidates = [each for each in candidates if node.accepts(each)]
    if "array" in node.types and value is not None and not isinstance(value, list):
        if not isinstance(value, str):
            candidates.append([value])
        # Splitting broken JSON would suggest nonsense.
        elif value.count(",") < _MOST_SPLIT and not value.lstrip().startswith(("[", "{")):
            candidates.append([part.strip() for part in value.split(",") if part.strip()])
    return candidates


def texts_among(options: list[Any]) -> list[str]:
    return [option for option in options if isinstance(option, str)]
