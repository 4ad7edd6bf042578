"""Tools, policy and keys as of one moment. A call holds one snapshot from start to end."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from callgate_gateway.audit.redaction import Redactor
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.call import Agent, Purpose
from callgate_gateway.guards.guard import Context, Services
from callgate_gateway.masking.schemas import as_published
from callgate_gateway.pipeline.chain import Chain
from callgate_gateway.pipeline.offerings import build_offerings
from callgate_gateway.policy import supplying
from callgate_gateway.policy.conditions import Expression, InvalidExpression
from callgate_gateway.policy.decision import Policy
from callgate_gateway.policy.files import Limit, Mask
from callgate_gateway.policy.lint import lint_policy
from callgate_gateway.policy.lint_steps import lint_steps
from callgate_gateway.policy.matching import matches, selects_agent
from callgate_gateway.policy.offerings import Grants
from callgate_gateway.upstreams.pins import Change, Pins
from callgate_gateway.upstreams.upstream import Upstream
from callgate_registry.builtin import BUILTIN_TOOLS
from callgate_registry.catalog import Catalog, Origin, build_catalog
from callgate_registry.definition import Effect
from callgate_registry.files import Problem
from callgate_registry.mcp_import import Imported, McpTool, definition_digest, import_mcp
from callgate_registry.offering import COMPLETE, GET_PROMPT, READ, SUBSCRIBE, UNROUTED
from callgate_registry.search import SearchIndex
from callgate_registry.settings import combine
from callgate_registry.tool import DESTRUCTIVE, Tool


@dataclass(frozen=True)
class Snapshot:
    deployment: Deployment
    upstreams: Mapping[str, Upstream]
    tools: Mapping[str, Tool]
    policy: Policy
    redactor: Redactor
    problems: list[Problem]
    expectations: Mapping[str, Expression]  # By tool.
    held_back: list[Change]
    unlisted_prefixes: tuple[str, ...]  # Of upstreams that have not said what tools they have.
    grants: Grants

    def may_have(self, kind: str, name: str) -> bool:
        """Whether an agent or tool that is not listed could still turn up."""
        if kind == "agent":
            return self.deployment.settings.jwt is not None
        return kind == "tool" and (name in self.entries or name.startswith(self.unlisted_prefixes))

    def offers(self, agent: Agent, tool: Tool) -> bool:
        return not tool.held_back and self.policy.could_call(agent, tool)

    def tools_for(self, agent: Agent) -> list[Tool]:
        return [tool for tool in self.tools.values() if self.offers(agent, tool)]

    def published(self, agent: Agent, tools: Iterable[Tool]) -> Iterator[Tool]:
        """Each with an output schema that its results still meet once they are masked for this agent."""
        if not self.deployment.policy.masks:
            return iter(tools)
        return (as_published(tool, self.policy.masks.select(agent, tool)) for tool in tools)

    def masks_on(self, agent: Agent, names: Sequence[str]) -> list[Mask]:
        """On any of these tools. If it is not known which are meant, all of the agent's."""
        if names and all(name in self.tools for name in names):
            return [mask for name in names for mask in self.policy.masks.select(agent, self.tools[name])]
        return [mask for mask in self.deployment.policy.masks if selects_agent(mask, agent)]

    def limits_on(self, agent: Agent) -> list[Limit]:
        return [limit for limit in self.deployment.policy.limits if selects_agent(limit, agent)]

    def context(self, agent: Agent, tool: Tool, services: Services, purpose: Purpose | None = None) -> Context:
        upstream = self.upstreams[tool.upstream] if tool.route else None
        expectation = self.expectations.get(tool.first_name)
        about = self.deployment, self.redactor, self.unlisted_prefixes, self.tools, self.policy
        return Context(agent, tool, upstream, expectation, *about, self.grants, self.upstreams, services, purpose)

    @cached_property
    def chains(self) -> OrderedDict[tuple[Agent, Tool, Purpose | None, bool], Chain]:
        """The least recently used comes first."""
        return OrderedDict()

    @cached_property
    def entries(self) -> Mapping[str, Tool]:
        """The tools, and every other name under which a call may be recorded."""
        entries = list(UNROUTED.values())
        for own in self.grants.offerings.values():
            entries += [own.resource.used_by(method) for method in (READ, SUBSCRIBE, COMPLETE)]
            entries += [each.used_by(method) for each in own.prompts.values() for method in (GET_PROMPT, COMPLETE)]
        return {entry.name: entry for entry in entries} | dict(self.tools)

    @cached_property
    def tool_counts(self) -> Counter[str]:
        return Counter(tool.upstream for tool in self.tools.values() if not tool.originals)

    @cached_property
    def search(self) -> SearchIndex:
        return SearchIndex(self.tools.values())


def build_snapshot(deployment: Deployment, upstreams: Mapping[str, Upstream], pins: Pins | None) -> Snapshot:
    changes: list[Change] = []
    origins = {
        name: _origin(deployment, each, _imported(each, deployment.settings.upstreams[name], pins, changes))
        for name, each in upstreams.items()
    }
    sound = deployment.settings_sound
    catalog = build_catalog(deployment.definitions, origins if sound else None, deployment.faulty_tools, BUILTIN_TOOLS)
    policy = Policy(deployment.policy, _compile_sets(deployment, catalog, catalog.problems))
    policy.background_tools = [tool for tool in catalog.tools.values() if tool.background]
    offerings = build_offerings(deployment, upstreams, origins, catalog, pins, changes)
    grants = Grants(offerings, deployment.policy, policy)
    problems = [*deployment.problems, *catalog.problems, *lint_steps(deployment, catalog, policy)]
    if sound:
        problems += lint_policy(deployment, catalog, policy, grants)
    for name, upstream in upstreams.items():
        for problem in upstream.listing_problems:
            problems.append(origins[name].source.warning(f"{name}: {problem}"))
        if upstream.document_error:
            problems.append(origins[name].source.at("openapi").error(upstream.document_error))
    for name, tools in _presumed_destructive(deployment, catalog).items():
        message = (
            f"{name} does not say whether these tools are destructive, so they count as such: {', '.join(tools)}. "
            "In a tool file, give each `effect: read`, `destructive: false` or `destructive: true`"
        )
        problems.append(origins[name].source.warning(message))
    expectations = _compile_expectations(deployment, problems)
    return Snapshot(
        deployment,
        upstreams,
        catalog.tools,
        policy,
        Redactor(deployment.secrets, deployment.settings.audit),
        sorted(set(problems)),
        expectations,
        changes,
        catalog.unlisted_prefixes,
        grants,
    )


def _compile_expectations(deployment: Deployment, problems: list[Problem]) -> dict[str, Expression]:
    compiled = {}
    for entry in deployment.definitions:
        try:
            if entry.definition.expect is not None:
                compiled[entry.definition.name] = Expression(entry.definition.expect, on_result=True)
        except InvalidExpression as error:
            problems.append(entry.source.at("expect").error(f"expect: bad condition: {error}"))
    return compiled


def _compile_sets(deployment: Deployment, catalog: Catalog, problems: list[Problem]) -> list[Expression]:
    compiled = []
    for entry in deployment.definitions:
        for name, text in entry.definition.set.items():
            try:
                compiled.append(supplying.compiled(text))
            except InvalidExpression as error:
                problems.append(entry.source.at("set", name).error(f"set: {name}: bad expression: {error}"))
                continue
            tool = catalog.tools.get(entry.definition.name)
            if tool and supplying.is_refused_constant(tool, name, compiled[-1]):
                message = f"set: {name}: {tool.name} does not take this value, so every call would be denied"
                problems.append(entry.source.at("set", name).warning(message))
    return compiled


def _presumed_destructive(deployment: Deployment, catalog: Catalog) -> dict[str, list[str]]:
    """By upstream, the tools that have the label although neither their server nor an operator has said so."""
    decided = {
        definition.name
        for definition in (entry.definition for entry in deployment.definitions)
        if definition.destructive or DESTRUCTIVE in definition.labels or definition.effect is Effect.IRREVERSIBLE
    }
    names: dict[str, list[str]] = {}
    for name, tool in catalog.tools.items():
        is_presumed = isinstance(tool, McpTool) and tool.presumed_destructive and not tool.originals
        if is_presumed and DESTRUCTIVE in tool.labels and name not in decided:
            names.setdefault(tool.upstream, []).append(name)
    return names


def _imported(
    upstream: Upstream, settings: UpstreamSettings, pins: Pins | None, changes: list[Change]
) -> Imported | None:
    if upstream.mcp is None and pins and settings.pin:
        return pins.review_document(upstream.name, upstream.imported(), changes)
    if upstream.mcp is None or upstream.mcp.tools is None:
        return upstream.imported()
    listing = [tool for tool in upstream.mcp.tools if is_chosen(tool["name"], settings)]
    if pins is None or not settings.pin:
        return import_mcp(upstream.name, listing, trust_hints=settings.trust_hints)
    if (review := pins.review(upstream.name, listing)) is None:
        return None
    pinned, found = review
    changes += found
    imported = import_mcp(upstream.name, pinned, trust_hints=settings.trust_hints, pinned=True)
    for change in found:
        if change.pinned and upstream.mcp.offers(change.name, definition_digest(change.pinned)):
            continue  # Only the sessions in which it changed refuse it.
        what = "its definition changed" if change.pinned else "it is new"
        imported.set_aside[change.name] = f"{what}; review it with `callgate tools diff`, then `callgate tools accept`"
    # A changed tool keeps its place, so that a caller is told why it cannot be used.
    imported.tools = [replace(tool, held_back=tool.name in imported.set_aside) for tool in imported.tools]
    return imported


def is_chosen(name: str, settings: UpstreamSettings) -> bool:
    return matches(settings.include_tools, name) and not matches(settings.exclude_tools, name)


def _origin(deployment: Deployment, upstream: Upstream, imported: Imported | None) -> Origin:
    settings = deployment.settings.upstreams[upstream.name]
    return Origin(
        upstream.name,
        deployment.source.at("upstreams", upstream.name),
        combine(deployment.settings.defaults, settings),
        serves_http=settings.url is not None,
        prefix=(f"{upstream.name}_" if settings.prefix is None else settings.prefix) if settings.imports else None,
        imported=imported,
        repeat_prefix=settings.repeat_prefix,
        marks=settings,
    )
