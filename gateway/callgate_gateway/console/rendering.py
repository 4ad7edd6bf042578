"""The templates' environment."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from callgate_gateway.analysis.review.happenings import VERIFIED, describe
from callgate_gateway.audit.outcomes import TONES, tone
from callgate_gateway.console import text
from callgate_gateway.console.browser import link
from callgate_gateway.console.pages.runs import is_circling
from callgate_gateway.core.plurals import counted

_environment = Environment(
    loader=PackageLoader("callgate_gateway.console"),
    autoescape=True,
    finalize=text.finalize,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals.update(link=link, TONES=TONES, VERIFIED=VERIFIED)
_environment.tests.update(circling=is_circling)
_environment.filters.update(
    ago=text.ago,
    count=counted,
    describe=describe,
    duration=text.duration,
    gist=text.gist,
    hides=text.hides,
    json=text.json_block,
    marked=text.marked,
    moment=text.moment,
    tone=tone,
    words=text.words,
)

_SIGNED_OUT: dict[str, Any] = {"operator": None, "halts": [], "pending": [], "held_back": 0, "done": None}


def render(template: str, values: dict[str, Any]) -> str:
    return text.without_stray_isolates(_environment.get_template(f"{template}.html").render(_SIGNED_OUT | values))
