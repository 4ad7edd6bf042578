"""Reading and writing YAML. libyaml finds the structure, and scalars are read by YAML 1.2's core schema.

PyYAML's own constructor follows YAML 1.1, where `no` is false and `1:30` is 90, and it loses lines and repeated keys.
"""

import re
from functools import cached_property
from math import inf
from typing import Any

import yaml

from callgate_registry.parsed import MAX_DEPTH, MAX_VALUES, TOO_BIG, TOO_LARGE, Location, Parsed, Unreadable
from callgate_registry.yaml_syntax import NEGATION, PLACEHOLDER, explain, respelt

_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NUMBER = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+|[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NUMBER_STARTS = "0123456789+-."
_MAX_DIGITS = 3000  # Python converts no integer of many more to or from text.
_TEXT_TAG = "tag:yaml.org,2002:str"
_TAGS = {None, _TEXT_TAG, *(f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float", "seq", "map"))}
_CURLY_QUOTES = re.compile("[\u2018\u201c\u201e][^\u2018\u201c\u201d]*[\u2019\u201c\u201d]")
_FREE_TEXT = ("description", "title", "when_to_use", "when_not_to_use", "message", "default", "const", "pattern")
_NEED_A_PLACE = frozenset({"<<", "const", "default"})
_COMMA_IN_NUMBER = "a comma ends a value inside brackets; write a number with no comma, as in 10000 or 2.5"


def read_yaml(content: bytes, *, hand_written: bool) -> list[Parsed]:
    """Each document. One that is hand-written gets its lines, and is searched for what was surely not meant."""
    builder = _HandWrittenBuilder if hand_written else _Builder
    try:
        try:
            return builder(content).documents()
        except yaml.scanner.ScannerError:
            return builder(respelt(content)).documents()
    except yaml.YAMLError as error:
        cause, line = explain(error, content, _lines(content))
        raise Unreadable(f"not valid YAML: {cause}", line) from None


def write_yaml(value: Any) -> str:
    """Text that reads back as the value, and is safe to show in a terminal."""
    return yaml.dump(value, Dumper=_Dumper, width=inf, default_flow_style=None, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        if tag == _TEXT_TAG and (_NUMBER.fullmatch(value) or _CURLY_QUOTES.fullmatch(value)):
            style = "'"
        return super().represent_scalar(tag, value, style)

    def analyze_scalar(self, scalar: str) -> yaml.emitter.ScalarAnalysis:
        analysis: yaml.emitter.ScalarAnalysis = super().analyze_scalar(scalar)
        # Only double quotes have escapes, and PyYAML writes some invisible characters bare unless Unicode is off.
        self.allow_unicode = scalar.isprintable()
        if not self.allow_unicode:
            analysis.allow_flow_plain = analysis.allow_block_plain = analysis.allow_single_quoted = False
        return analysis


class _Builder:
    _keeps_lines = False

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._next: Any = yaml.CBaseLoader(content).get_event
        self._parsed = Parsed()
        self._anchors: dict[str, tuple[Any, Location, int]] = {}
        self._count = 0  # As if each alias were written out.

    def documents(self) -> list[Parsed]:
        documents = []
        self._next()
        while type(self._next()) is yaml.DocumentStartEvent:
            first = self._next()
            self._parsed, self._anchors = Parsed(lines={(): _line(first)}), {}
            self._parsed.value = self._value(first, ())
            documents.append(self._parsed)
            self._next()
        return documents

    def _value(self, event: Any, location: Location) -> Any:
        kind, before = type(event), self._count
        self._count += 1
        if kind is yaml.ScalarEvent:
            value = event.value
            may_be_other = value in _CONSTANTS or (value[0] in _NUMBER_STARTS and _NUMBER.fullmatch(value))
            if may_be_other and not event.style and event.tag not in ("!", _TEXT_TAG):
                value = self._not_text(event, location)
        elif len(location) > MAX_DEPTH or before > MAX_VALUES:
            raise Unreadable(TOO_BIG, _line(event))
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(event, location)
        elif kind is yaml.SequenceStartEvent:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, (*location, len(value))))
        elif event.anchor in self._anchors:
            value, origin, size = self._anchors[event.anchor]
            self._count += size
            return self._moved(value, origin, location)
        else:
            cause = "an alias is undefined or contains itself; put quotes round text that starts with *"
            raise Unreadable(cause, _line(event))
        if event.anchor:
            self._anchors[event.anchor] = value, location, self._count - before
        return value

    def _not_text(self, event: Any, location: Location) -> Any:
        text = event.value
        if text in _CONSTANTS:
            if (value := _CONSTANTS[text]) is None:
                return None
        elif len(text) > _MAX_DIGITS or abs(value := _number(text)) == inf:
            raise Unreadable(TOO_LARGE, _line(event))
        self._parsed.spellings[location] = text
        return value

    def _mapping(self, start: Any, location: Location) -> dict[str, Any]:
        merged: list[tuple[Any, Location]] = []
        own: dict[str, Any] = {}
        is_quick = not self._keeps_lines  # Most of a large document is words under keys, which need no place.
        while type(key := self._next()) is not yaml.MappingEndEvent:
            if type(key) is not yaml.ScalarEvent:
                raise Unreadable(f"a key must be text. {PLACEHOLDER}", _line(key))
            name, event = key.value, self._next()
            if is_quick and type(event) is yaml.ScalarEvent and name not in own and name not in _NEED_A_PLACE:
                text = event.value
                if text and text[0] not in _NUMBER_STARTS and not (event.anchor or event.tag):
                    own[name] = text if event.style else _CONSTANTS.get(text, text)
                    self._count += 1
                    continue
            value = self._value(event, place := (*location, name))
            if value is None and start.flow_style:
                self._check_bare_key(key, event, alone=not own)
            if name == "<<" and not key.style:
                parts = [(part, (*place, at)) for at, part in enumerate(value)] if type(value) is list else []
                merged += parts or [(value, place)]
                if not all(type(part) is dict for part, _ in merged):
                    raise Unreadable("<< merges mappings only", _line(key))
            elif name in own:
                self._repeated(key, place)
            else:
                own[name] = value
                if self._keeps_lines:
                    self._parsed.lines[place] = _line(key)
        if not merged:
            return own
        inherited: dict[str, Any] = {}
        for part, origin in merged:
            for name in [name for name in part if name not in own and name not in inherited]:
                inherited[name] = self._moved(part[name], (*origin, name), (*location, name))
        return inherited | own

    def _repeated(self, key: Any, location: Location) -> None:
        raise Unreadable(f'a mapping repeats the key "{key.value}"', _line(key))

    def _check_bare_key(self, key: Any, value: Any, *, alone: bool) -> None:
        """`{maximum: 10,000}` is valid YAML: a maximum of 10, and a key named 000."""
        if not alone and key.value[:1].isdigit() and key.end_mark.index == value.start_mark.index:
            self._parsed.errors.append((_line(key), _COMMA_IN_NUMBER))

    def _moved(self, value: Any, origin: Location, location: Location) -> Any:
        """A value that was written at `origin`, for use at `location`. It is shared, not copied."""
        spellings = self._parsed.spellings
        for steps in [(at,) for at in range(len(value))] if type(value) is list else [()]:
            if origin + steps in spellings:
                spellings[location + steps] = spellings[origin + steps]
        return value


class _HandWrittenBuilder(_Builder):
    _keeps_lines = True

    @cached_property
    def _lines(self) -> list[str]:
        return _lines(self._content)

    def _after(self, event: Any, length: int = 80) -> str:
        """What follows on the same line."""
        mark = event.end_mark
        return self._lines[mark.line][mark.column : mark.column + length] if mark.line < len(self._lines) else ""

    def _value(self, event: Any, location: Location) -> Any:
        if location and type(location[-1]) is int:
            self._parsed.lines[location] = _line(event)
        if getattr(event, "tag", None) not in _TAGS:
            unknown = f"the YAML tag {event.tag} means nothing here"
            raise Unreadable(unknown if event.tag.startswith("tag:") else NEGATION, _line(event))
        if type(event) is yaml.ScalarEvent and not event.style and location:
            self._check_plain(event, location[-1])
        return super()._value(event, location)

    def _check_plain(self, event: Any, step: str | int) -> None:
        text, line = event.value, _line(event)
        if _CURLY_QUOTES.fullmatch(text):
            self._parsed.errors.append((line, "curly quotes would become part of the text; use straight ones"))
        elif step in _FREE_TEXT and re.match(r" #[^\s#]", self._after(event)):
            advice = f"{step}: # starts a comment; put quotes round the text, or a space after a comment's #"
            self._parsed.warnings.append((event.end_mark.line + 1, advice))
        elif type(step) is int and re.fullmatch(r"-?[1-9][0-9]{0,2}", text):
            # [10,100] is two numbers, but not beside a comma that has its space.
            grouped = re.match(r",([0-9]{3})\b", self._after(event))
            if grouped and (grouped[1][0] == "0" or (len(text) < 3 and self._has_spaced_comma(event))):
                self._parsed.errors.append((line, _COMMA_IN_NUMBER))

    def _has_spaced_comma(self, event: Any) -> bool:
        mark = event.start_mark
        before = self._lines[mark.line][max(mark.column - 2, 0) : mark.column]
        return before == ", " or bool(re.match(r",[0-9]{3}, ", self._after(event)))

    def _repeated(self, key: Any, location: Location) -> None:
        self._parsed.repeated(location, _line(key))

    def _check_bare_key(self, key: Any, value: Any, *, alone: bool) -> None:
        if value.start_mark.index > key.end_mark.index and not re.match(r"\s*([,}#]|$)", self._after(key)):
            return  # It has its colon.
        if ":" in key.value:
            cause = "a key needs a space after its colon"
        elif alone:
            cause = PLACEHOLDER
        elif key.value[:1].isdigit():
            cause = _COMMA_IN_NUMBER
        else:
            cause = "a comma ends a value inside braces, and what follows has no colon; put quotes round the text"
        self._parsed.errors.append((_line(key), cause))

    def _moved(self, value: Any, origin: Location, location: Location) -> Any:
        if origin in self._parsed.lines:
            self._parsed.lines.setdefault(location, self._parsed.lines[origin])
        if type(value) is dict:
            return {key: self._moved(item, (*origin, key), (*location, key)) for key, item in value.items()}
        if type(value) is list:
            return [self._moved(item, (*origin, at), (*location, at)) for at, item in enumerate(value)]
        return super()._moved(value, origin, location)


def _number(text: str) -> Any:
    if text.startswith(("0o", "0x")):
        return int(text, 0)
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _lines(content: bytes) -> list[str]:
    """Only for advice, so bytes that are not UTF-8 do no harm."""
    return re.split(r"\r\n?|\n", content.decode("utf-8-sig", "replace"))
