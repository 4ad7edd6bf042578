"""Faults in policy that show only beside the tools and agents that it is about."""

from collections.abc import Collection, Iterator

from gateway.config.deployment import Deployment
from gateway.policy.decision import Policy
from gateway.policy.files import Selector
from gateway.policy.matching import is_glob, matches
from tool_registry.catalog import Catalog
from tool_registry.files import Problem, Source
from tool_registry.nearest import did_you_mean


def lint_policy(deployment: Deployment, catalog: Catalog, policy: Policy) -> Iterator[Problem]:
    files = deployment.policy
    in_use = {rule.id for tool in catalog.tools.values() for rule in policy.rules.for_tool(tool)}
    for rule in files.rules:
        source = files.sources[rule.id]
        for index, alternative in enumerate(rule.alternatives):
            if not catalog.may_have(alternative.tool):
                yield source.at("alternatives", index).error(f"alternatives: {catalog.unknown(alternative.tool)}")
        strays = list(_stray_names(rule, source, deployment, catalog))
        yield from strays
        if rule.id not in in_use and not strays and not catalog.unlisted_prefixes and not catalog.faulty_names:
            yield source.warning(f"{rule.id} matches no tool")
    for limit in files.limits:
        yield from _stray_names(limit, files.sources[limit.id], deployment, catalog)


def _stray_names(selector: Selector, source: Source, deployment: Deployment, catalog: Catalog) -> Iterator[Problem]:
    """A misspelt name in a deny silently permits, so each is pointed out even when the rule matches something else."""
    agents = deployment.keyring.agents
    known: dict[str, Collection[str]] = {
        "tools": catalog.tools,
        "upstreams": deployment.settings.upstreams,
        "agents": agents,
        "roles": {role for agent in agents.values() for role in agent.roles},
    }
    for key, names in known.items():
        for index, pattern in enumerate(getattr(selector, key) or ()):
            if pattern in names or pattern == "*" or (key == "tools" and catalog.may_have(pattern)):
                continue
            if not is_glob(pattern) or not matches((pattern,), *names):
                message = f'{selector.id}: "{pattern}" matches no {key[:-1]}.{did_you_mean(pattern, names)}'
                yield source.at(key, index).warning(message)
