"""Tools, policy and keys as of one moment. A call holds one snapshot from start to end."""

from collections.abc import Mapping
from dataclasses import dataclass

from gateway.audit.redaction import Redactor
from gateway.config.deployment import Deployment
from gateway.identity import Agent
from gateway.policy.decision import Policy
from gateway.policy.lint import lint_policy
from gateway.upstreams.upstream import Upstream
from tool_registry.catalog import Origin, build_catalog
from tool_registry.files import Problem
from tool_registry.settings import combine
from tool_registry.tool import Tool


@dataclass(frozen=True)
class Snapshot:
    deployment: Deployment
    upstreams: Mapping[str, Upstream]
    tools: Mapping[str, Tool]
    policy: Policy
    redactor: Redactor
    problems: list[Problem]

    def tools_for(self, agent: Agent) -> list[Tool]:
        return [tool for tool in self.tools.values() if self.policy.could_call(agent, tool)]


def build_snapshot(deployment: Deployment, upstreams: Mapping[str, Upstream]) -> Snapshot:
    origins = {name: _origin(deployment, upstream) for name, upstream in upstreams.items()}
    sound = deployment.settings_sound
    catalog = build_catalog(deployment.definitions, origins if sound else None, deployment.faulty_tools)
    policy = Policy(deployment.policy)
    problems = [*deployment.problems, *catalog.problems]
    if sound:
        problems += lint_policy(deployment, catalog, policy)
    for name, upstream in upstreams.items():
        for problem in upstream.mcp.listing_problems if upstream.mcp else ():
            problems.append(origins[name].source.warning(f"{name}: {problem}"))
    redactor = Redactor(deployment.secrets, deployment.settings.audit)
    return Snapshot(deployment, upstreams, catalog.tools, policy, redactor, sorted(set(problems)))


def _origin(deployment: Deployment, upstream: Upstream) -> Origin:
    settings = upstream.settings
    return Origin(
        upstream.name,
        deployment.source.at("upstreams", upstream.name),
        combine(deployment.settings.defaults, settings),
        serves_http=settings.url is not None,
        prefix=(f"{upstream.name}_" if settings.prefix is None else settings.prefix) if settings.imports else None,
        imported=upstream.imported(),
    )
