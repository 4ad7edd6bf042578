"""Finding the rules that are about an agent and a tool, without going through them all."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fnmatch import translate
from functools import lru_cache
from itertools import takewhile
from typing import Generic, TypeVar

from callgate_gateway.core.call import Agent
from callgate_gateway.policy.files import Audience, Rule, Selector
from callgate_registry.builtin import GRANTED_BY_NAME
from callgate_registry.offering import Offering
from callgate_registry.tool import Tool

S = TypeVar("S", bound=Selector)

_WILDCARD = re.compile(r"[*?\[]")


def is_glob(pattern: str) -> bool:
    return _WILDCARD.search(pattern) is not None


@lru_cache(maxsize=16_384)
def _compiled(patterns: tuple[str, ...]) -> tuple[frozenset[str], re.Pattern[str] | None]:
    globs = [translate(pattern) for pattern in patterns if is_glob(pattern)]
    return frozenset(patterns), re.compile("|".join(globs)) if globs else None


def matches(patterns: tuple[str, ...] | None, *names: str) -> bool:
    if patterns is None:
        return True
    exact, globs = _compiled(patterns)
    return any(name in exact or (globs is not None and globs.match(name)) for name in names)


def matches_any(pattern: str, ordered: Sequence[str]) -> bool:
    """Of names in sorted order, tries only those that begin as the pattern does."""
    start = _WILDCARD.split(pattern)[0]
    following = (ordered[at] for at in range(bisect_left(ordered, start), len(ordered)))
    return any(matches((pattern,), name) for name in takewhile(lambda name: name.startswith(start), following))


def selects_tool(selector: Selector, tool: Tool) -> bool:
    """A restriction on a tool binds its other names too. A grant is only of the name that it matches."""
    if isinstance(tool, Offering):
        return _selects_offering(selector, tool)
    if selector.grants and tool.name in GRANTED_BY_NAME and tool.name not in (selector.tools or ()):
        return False
    return (
        (selector.tools is not None or not selector.names_offerings)
        and (selector.effects is None or tool.effect in selector.effects)
        and matches(selector.tools, *((tool.name,) if selector.grants else tool.names))
        and (matches(selector.upstreams, tool.upstream) if tool.upstream else selector.upstreams is None)
    )


def _selects_offering(selector: Selector, offering: Offering) -> bool:
    """A restriction that names no tools, resources or prompts binds all three. A grant is only of what it names."""
    if not matches(selector.upstreams, offering.upstream):
        return False
    if selector.names_offerings or selector.tools is not None or selector.grants:
        return selector.id in offering.named_by
    return selector.effects is None or offering.effect in selector.effects


def selects_agent(selector: Audience, agent: Agent) -> bool:
    return matches(selector.agents, agent.name) and matches(selector.roles, *agent.roles)


class Index(Generic[S]):
    """Files each selector under the fixed start of its tool patterns."""

    def __init__(self, selectors: Iterable[S]) -> None:
        self._by_start: dict[str, list[S]] = defaultdict(list)
        self._by_tool: dict[Tool, tuple[S, ...]] = {}
        for selector in selectors:
            for pattern in ("*",) if selector.tools is None or selector.names_offerings else selector.tools:
                self._by_start[_WILDCARD.split(pattern)[0]].append(selector)
        self._lengths = sorted({len(start) for start in self._by_start})

    def for_tool(self, tool: Tool) -> Sequence[S]:
        """In order of id, so that the order in which they were written never shows."""
        if not self._lengths:
            return ()
        if tool not in self._by_tool:
            starts = (name[:length] for name in tool.names for length in self._lengths)
            near = {s.id: s for start in starts for s in self._by_start.get(start, ())}
            self._by_tool[tool] = tuple(near[name] for name in sorted(near) if selects_tool(near[name], tool))
        return self._by_tool[tool]

    def select(self, agent: Agent, tool: Tool) -> list[S]:
        return [selector for selector in self.for_tool(tool) if selects_agent(selector, agent)]


def may_allow(rules: Iterable[Rule], agent: Agent, upstream: str, prefix: str, aliases: Collection[str] = ()) -> bool:
    """Whether the agent could be granted anything of an upstream whose tools are not known, or one of its `aliases`."""
    allowed = False
    for rule in rules:
        if rule.shadow or not (selects_agent(rule, agent) and matches(rule.upstreams, upstream)):
            continue
        if rule.decision == "allow":
            starts = [(_WILDCARD.split(each)[0], is_glob(each)) for each in rule.tools or ("*",)]
            allowed |= any(start.startswith(prefix) or (wild and prefix.startswith(start)) for start, wild in starts)
            allowed |= matches(rule.tools, *aliases)
        covers_all = not (rule.when or rule.effects or rule.names_offerings) and matches(rule.tools, f"{prefix}*")
        if rule.decision == "deny" and covers_all:
            return False
    return allowed
