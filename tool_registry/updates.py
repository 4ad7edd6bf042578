"""Recognising a tool that changes something which exists. There a null may mean "clear this", not "not given"."""

import re

from tool_registry.definition import Effect
from tool_registry.routes import HttpRoute, McpRoute

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_VERB = re.compile(
    r"(update|patch|edit|modify|modifie|change|alter|amend|set|put|upsert|replace|overwrite|merge|save|configure"
    r"|assign|reassign|move|write|manage)(s|es)?",
    re.IGNORECASE,
)
_CREATING = {"create", "add", "insert", "new", "send", "post", "submit"}


def may_be_update(name: str, effect: Effect, route: HttpRoute | McpRoute | None) -> bool:
    """No list has every verb that changes a thing, so a write is in doubt unless its name says that it makes one."""
    if route is None or effect is Effect.READ or not (isinstance(route, McpRoute) or route.method == "POST"):
        return False
    return _CREATING.isdisjoint(map(str.lower, _WORD.findall(name)))


def is_update(name: str, description: str, effect: Effect, route: HttpRoute | McpRoute | None) -> bool:
    """Errs towards yes, which costs a model one refusal. A wrong no reports a change that was never made."""
    if route is None or effect is Effect.READ:
        return False
    if not isinstance(route, McpRoute):
        if route.method != "POST":
            return route.method in ("PUT", "PATCH")
        if route.path.rstrip("/").endswith("}"):
            return True
        name += " " + route.path
    summary = re.split(r"\.\s|\n", description.strip(), maxsplit=1)[0]
    return effect is Effect.IDEMPOTENT or any(map(_VERB.fullmatch, _WORD.findall(f"{name} {summary}")))
