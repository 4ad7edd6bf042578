"""What an imported schema means by `format`.

Pydantic and zod publish `time` or `uri` for a field that takes more than the RFC allows, such as `09:00`. No operator
can correct such a schema, so a value passes if it meets the RFC or pydantic's parser, which takes what zod's does.
"""

import re
from collections.abc import Callable
from functools import cache, partial

import jsonschema_rs
from pydantic_core import SchemaValidator, core_schema

_DAY = r"[0-9]{4}-.*"  # Pydantic would read "2027" or "20270101" as seconds since 1970, which nobody meant.
_PARSED: dict[str, tuple[core_schema.CoreSchema, str]] = {
    "date-time": (core_schema.datetime_schema(), _DAY),
    "date": (core_schema.date_schema(), _DAY),
    "time": (core_schema.time_schema(), r"[0-9]{2}:.*"),
    "duration": (core_schema.timedelta_schema(), r".*[0-9].*"),
    "uuid": (core_schema.uuid_schema(), r".*"),
    # Parsers disagree on the host of a URL with a backslash or a control character, or with a space before its path.
    "uri": (core_schema.url_schema(), r"[^\x00-\x20\\/]+(?://[^\x00-\x20\\/]*)?(?:/[^\x00-\x1f\\]*)?"),
}


@cache
def _by_rfc(name: str) -> Callable[[str], bool]:
    return jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid


@cache
def _by_pydantic(name: str) -> Callable[[str], bool]:
    schema, outline = _PARSED[name]
    parses, matches = SchemaValidator(schema).isinstance_python, re.compile(f"(?>{outline})").fullmatch
    return lambda text: bool(matches(text)) and parses(text)


def _accepts(name: str, text: str) -> bool:
    return _by_rfc(name)(text) or _by_pydantic(name)(text)


LENIENT_FORMATS: dict[str, Callable[[str], bool]] = {name: partial(_accepts, name) for name in _PARSED}
LENIENT_FORMATS["email"] = lambda text: _by_rfc("email")(text) or _by_rfc("idn-email")(text)
