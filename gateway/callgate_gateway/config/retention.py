"""How long audit records are kept. What a slip deletes cannot be brought back, so this is stricter than a timeout."""

import re
from typing import Annotated

from pydantic import BeforeValidator

from callgate_registry.models import Seconds

SHORT_SECONDS = 86_400  # A retention under this may be a slip.


def _plain_unit(value: object) -> object:
    if found := re.fullmatch(r"([0-9.]+)\s*(m?)", str(value).strip()):
        doubt = f"could be minutes or months; write {found[1]}min for minutes, or" if found[2] else "has no unit;"
        raise ValueError(f'"{value}" {doubt} give days, as in 90d')
    return value


Retention = Annotated[Seconds, BeforeValidator(_plain_unit)]
