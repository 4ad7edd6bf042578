"""Checking a hand-written schema against its metaschema, for `callgate check`. It is too slow for a start or a reload.

Unlike compiling, this needs nothing else of a definition to be sound, so one fault does not hide another.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jsonschema import Draft4Validator, Draft6Validator, Draft7Validator, Draft201909Validator, Draft202012Validator
from jsonschema.exceptions import best_match

from callgate_registry.files import Problem, Source
from callgate_registry.schemas.dialects import dialect_of
from callgate_registry.schemas.values import cut

_VALIDATORS = {
    "draft-04": Draft4Validator,
    "draft-06": Draft6Validator,
    "draft-07": Draft7Validator,
    "2019-09": Draft201909Validator,
}


def metaschema_problems(schema: dict[str, Any], source: Source) -> Iterator[Problem]:
    named = dialect_of(schema)
    dialect = _VALIDATORS.get(named.name if named else "", Draft202012Validator)
    # No format is checked, since Python's regular expressions are not JSON Schema's. Compiling checks those, and
    # whatever is nested too deeply for this library.
    with suppress(RecursionError):
        for error in dialect(dialect.META_SCHEMA).iter_errors(schema):
            cause = best_match([error])
            yield source.at(*cause.absolute_path).error(f"bad schema: {cut(cause.message, 200)}.")
