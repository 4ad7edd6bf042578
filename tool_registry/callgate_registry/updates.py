"""Recognising a tool that changes something which exists. There a null may mean "clear this", not "not given"."""

import re

from callgate_registry.definition import Effect
from callgate_registry.routes import HttpRoute, McpRoute

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_VERB = re.compile(
    r"(update|patch|edit|modify|modifie|change|alter|amend|set|put|upsert|replace|overwrite|merge|save|configure"
    r"|assign|reassign|move|write|manage)(s|es)?",
    re.IGNORECASE,
)
_CREATING = {"create", "add", "insert", "new", "send", "post", "submit"}


def is_update(name: str, description: str, effect: Effect, route: HttpRoute | McpRoute | None) -> bool:
    """Errs towards yes, which costs a model one refusal. A wrong no reports a change that was never made."""
    if route is None or effect is Effect.READ:
        return False
    creates = not _CREATING.isdisjoint(map(str.lower, _WORD.findall(name)))
    if not isinstance(route, McpRoute):
        if route.method != "POST":
            return route.method in ("PUT", "PATCH")
        if route.path.rstrip("/").endswith("}"):
            return True
        name += " " + route.path
    if effect is Effect.IDEMPOTENT or not creates:  # No list has every verb that changes a thing.
        return True
    summary = re.split(r"\.\s|\n", description.strip(), maxsplit=1)[0]
    return any(map(_VERB.fullmatch, _WORD.findall(f"{name} {summary}")))
