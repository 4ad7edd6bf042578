"""Where values came from, as people read it in a terminal."""

from collections.abc import Iterable, Iterator

from callgate_gateway.cli.terminal import json_text, say
from callgate_gateway.core.origin import Origin


def origin_lines(origin: Origin) -> Iterator[tuple[str, str]]:
    """Labels and lines. The text is a JSON string, so it cannot close its own quotes, and it ends its line."""
    where = f"{origin.path} " if origin.path else ""
    source = f"{'has' if origin.source == 'none' else 'from'} {origin.summary}"
    yield "target" if origin.untrusted else "id", f"{where}{json_text(origin.value)} {source}"
    if text := origin.untrusted_text:
        label = "untrusted text" if origin.untrusted else "quoted text"
        yield "", f"{label}: {json_text(text.before + text.value + text.after)}"
    if origin.note:
        yield "", origin.note


def print_origins(origins: Iterable[Origin]) -> None:
    for origin in origins:
        for label, line in origin_lines(origin):
            say(f"  {label:<8}", line)
