"""What an imported schema means by `format`.

Pydantic and zod publish `time` or `date-time` for a field that takes a local time, such as `09:00`. No operator can
correct such a schema, so the seconds and the zone may be left out. Nothing else is loosened: a second spelling of a
date, a UUID or a host would get past a policy condition that names the first.
"""

import re
from collections.abc import Callable
from functools import cache, partial

import jsonschema_rs

_TIME = re.compile(r"((?:[0-9-]{10}[Tt])?[0-9]{2}:[0-9]{2})(:[0-9.]+)?([Zz+-].*)?")


@cache
def _by_rfc(name: str) -> Callable[[str], bool]:
    return jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True).is_valid


def _accepts(name: str, text: str) -> bool:
    found = _TIME.fullmatch(text)
    return found is not None and _by_rfc(name)(f"{found[1]}{found[2] or ':00'}{found[3] or 'Z'}")


LENIENT_FORMATS: dict[str, Callable[[str], bool]] = {name: partial(_accepts, name) for name in ("time", "date-time")}
