"""Finding the entry under which policy governs a resource, a template or a prompt."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from callgate_gateway.core.call import Agent
from callgate_gateway.policy import uris
from callgate_gateway.policy.decision import Decision, Policy, decide
from callgate_gateway.policy.files import PolicyFiles, Selector
from callgate_gateway.policy.matching import matches, selects_agent
from callgate_registry.offering import GET_PROMPT, READ, Kind, Offering, Offerings


class Grants:
    """Resources that the same patterns match share one entry, so their number adds nothing to any table."""

    def __init__(self, offerings: Mapping[str, Offerings], files: PolicyFiles, policy: Policy) -> None:
        self.offerings = offerings  # By MCP upstream.
        self._policy = policy
        selectors: list[Selector] = [*files.rules, *files.limits, *files.masks]
        self._selectors = [each for each in selectors if each.names_offerings]
        self._rules = [rule for rule in files.rules if rule.names_offerings or (rule.tools is None and not rule.grants)]
        self._allows = [rule for rule in files.rules if rule.grants and rule.names_offerings and not rule.shadow]
        self.reads_run = any(rule.when and rule.when.reads("run") for rule in self._rules)
        self._entries: dict[tuple[Offering, str, frozenset[str]], Offering] = {}

    def upstreams(self, agent: Agent, kind: Kind) -> list[str]:
        """Those on which some rule grants it something of that kind."""
        allows = [rule for rule in self._allows if getattr(rule, kind) and selects_agent(rule, agent)]
        return [name for name in self.offerings if any(matches(rule.upstreams, name) for rule in allows)]

    def readable(self, agent: Agent) -> list[str]:
        """Those of the upstreams that grant it resources where no deny takes them all back."""
        patterns = [each for rule in self._allows if selects_agent(rule, agent) for each in rule.resources or ()]
        named = {self.naming_template(pattern.replace("*", "{+any}")) for pattern in patterns}
        granted = self.upstreams(agent, "resources")
        return [name for name in granted if any(self.permits(agent, self.resource(name, each)) for each in named)]

    def audience(self, agent: Agent) -> object:
        """Equal for agents that are shown the same, so that they can share a long list."""
        rules = [rule for rule in self._rules if selects_agent(rule, agent)]
        if any(rule.when and rule.when.reads("agent") for rule in rules):
            return self._policy.as_seen(agent)
        return tuple(rule.id for rule in rules)

    def may_have_prompt(self, name: str) -> list[str]:
        """The upstreams whose prefix it has. A name that was made valid may have gained an underscore."""
        return [each for each, own in self.offerings.items() if name.startswith((own.stem, f"_{own.stem}"))]

    def naming_uri(self, uri: str) -> frozenset[str]:
        """The ids of the rules and limits that have a pattern for it."""
        read = uris.readings(uri)
        return self._naming(lambda each, pattern: (uris.grants if each.grants else uris.restricts)(pattern, read))

    def naming_template(self, template: str, *, every: bool = False) -> frozenset[str]:
        """As for the expansion that policy likes best or, with `every`, least."""
        shape = uris.readings(uris.shape_of(template))

        def names(selector: Selector, pattern: str) -> bool:
            if selector.grants:
                return uris.grants(pattern, shape) if every else uris.may_match(pattern, shape)
            return uris.may_match(pattern, shape, loosely=True) if every else uris.restricts(pattern, shape)

        return self._naming(names)

    def resource(self, upstream: str, named_by: frozenset[str], method: str = READ) -> Offering:
        return self._entry(self.offerings[upstream].resource, method, named_by)

    def prompt(self, upstream: str, name: str, method: str = GET_PROMPT) -> Offering:
        """For a name that the upstream lacks, an entry that says only what policy would do."""
        own = self.offerings[upstream]
        named_by = frozenset(each.id for each in self._selectors if each.prompts and matches(each.prompts, name))
        return self._entry(own.prompts.get(name, own.any_prompt), method, named_by)

    def best(self, agent: Agent, entry: Offering, arguments: dict[str, Any] | None = None) -> Decision:
        """What policy says at the best of times, in the best of runs."""
        compiled = self._policy.compile(agent, entry)
        facts = compiled.facts
        if arguments is not None and any(rule.when for rule in compiled.rules):
            facts = compiled.facts_for(entry, arguments, 0)
            del facts["now"]
        return compiled.always_denied or decide(compiled.rules, facts, partial=True)

    def permits(self, agent: Agent, entry: Offering, arguments: dict[str, Any] | None = None) -> bool:
        return self.best(agent, entry, arguments).verdict != "deny"

    def readers(self, agent: Agent, uri: str, among: Iterable[str]) -> list[str]:
        """Those of these upstreams from which it could be let read that URI."""
        named_by = self.naming_uri(uri)
        return [name for name in among if self.permits(agent, self.resource(name, named_by), {"uri": uri})]

    def _naming(self, names: Callable[[Selector, str], bool]) -> frozenset[str]:
        return frozenset(
            each.id for each in self._selectors if any(names(each, pattern) for pattern in each.resources or ())
        )

    def _entry(self, base: Offering, method: str, named_by: frozenset[str]) -> Offering:
        if (entry := self._entries.get(key := (base, method, named_by))) is None:
            entry = self._entries[key] = replace(base.used_by(method), named_by=named_by)
        return entry
