"""Faults in policy that show only beside the tools and agents that it is about."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import permutations
from typing import Any

from callgate_gateway.config.deployment import Deployment
from callgate_gateway.policy.conditions import Expression
from callgate_gateway.policy.decision import Policy
from callgate_gateway.policy.files import Audience, Limit, Mask, Rule, Selector
from callgate_gateway.policy.matching import matches_any, selects_tool
from callgate_gateway.policy.offerings import Grants
from callgate_registry.catalog import Catalog
from callgate_registry.definition import Effect
from callgate_registry.files import Problem, Source
from callgate_registry.nearest import did_you_mean
from callgate_registry.offering import method_of
from callgate_registry.tool import Tool

_MAY_ADD_ARGUMENTS = ("$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "patternProperties")
_SOUGHT = {
    "tool.name": "tool",
    "tool.effect": "effect",
    "tool.labels": "label",
    "run.succeeded": "tool",
    "run.labels": "label",
    "agent.labels": "label",
}


def lint_policy(deployment: Deployment, catalog: Catalog, policy: Policy, grants: Grants) -> Iterator[Problem]:
    files = deployment.policy
    tools_of: dict[str, list[Tool]] = defaultdict(list)
    for tool in catalog.tools.values():
        for selector in (*policy.rules.for_tool(tool), *policy.limits.for_tool(tool), *policy.masks.for_tool(tool)):
            tools_of[selector.id].append(tool)
    known = _known_names(deployment, catalog, grants)
    all_listed = not catalog.unlisted_prefixes and not catalog.faulty_names
    entries: list[Audience] = [*files.rules, *files.pauses, *files.limits, *files.masks]
    for entry in entries:
        source, tools = files.sources[entry.id], tools_of[entry.id]
        yield from (strays := list(_stray_names(entry, source, known, catalog)))
        if isinstance(entry, Selector) and not (tools or strays) and all_listed and not _binds_offerings(entry, grants):
            yield source.warning(f"{entry.id} matches no tool")
        for index, alternative in enumerate(entry.alternatives if isinstance(entry, Rule) else ()):
            if not catalog.may_have(alternative.tool):
                yield source.at("alternatives", index).error(f"alternatives: {catalog.unknown(alternative.tool)}")
        for key, index, doubt in entry.doubts() if isinstance(entry, Mask) else ():
            yield source.at(key, index).warning(f"{entry.id}: {doubt}")
        if isinstance(entry, Rule) and entry.when:
            texts = _stray_texts(entry.when, catalog) if all_listed else ()
            for fault in (*_argument_faults(entry.when, tools, all_listed), *texts):
                yield source.at("when").warning(f"{entry.id}: {fault}")
        elif isinstance(entry, Limit):
            for expression in entry.expressions:
                place = source.at("by") if expression is entry.by else source.at("sum", "of")
                for fault in _argument_faults(expression, tools, all_listed):
                    yield place.warning(f"{entry.id}: {fault}")


def _binds_offerings(selector: Selector, grants: Grants) -> bool:
    """Whether it may be meant for resources or prompts alone, as a deny of a server that has no tools is."""
    return selector.names_offerings or any(selects_tool(selector, own.resource) for own in grants.offerings.values())


def _argument_faults(expression: Expression, tools: list[Tool], all_listed: bool) -> Iterator[str]:
    """Reading an absent argument is an error, which refuses the call."""
    for name, reads in sorted(expression.arguments.items()):
        lacking = [tool for tool in tools if lacks(tool.schema.abridged.document, name)]
        having = [tool for tool in tools if name in declared(tool.schema.abridged.document)]
        optional = [tool for tool in having if _may_be_absent(tool, name)]
        advice = f"Test it first with has(args.{name})." if name.isidentifier() else f'Test "{name}" in args first.'
        # A condition that reads `tool` may be telling its tools apart.
        unguarded = "presence" not in reads.uses and not (expression.reads("tool") and len(optional) < len(having))
        if lacking and len(lacking) == len(tools) and all_listed:
            known = {argument for tool in tools for argument in declared(tool.schema.abridged.document)}
            yield f'"{name}" is not an argument of {_some(lacking)}.{did_you_mean(name, known)}'
        elif lacking and unguarded:
            yield f'"{name}" is not an argument of {_some(lacking)}. {advice}'
        elif optional and unguarded:
            yield f'"{name}" is optional in {_some(optional)}, and has no default. {advice}'


def _stray_texts(condition: Expression, catalog: Catalog) -> Iterator[str]:
    """A deny that looks for a misspelt label never matches."""
    comparisons = [node.operands for node in condition.root.walk() if node.name in ("@in", "_==_", "_!=_")]
    sides = [each for pair in comparisons for each in permutations(pair)]
    for field, text in sorted({(".".join(one.path), other.text) for one, other in sides if other.text is not None}):
        if (kind := _SOUGHT.get(field)) and not method_of(text) and text not in (known := _every(kind, catalog)):
            yield f'"{text}" is never in {field}: there is no such {kind}.{did_you_mean(text, known)}'


def _every(kind: str, catalog: Catalog) -> Collection[str]:
    if kind == "label":
        return {"destructive", *(label for tool in catalog.tools.values() for label in tool.labels)}
    return catalog.tools if kind == "tool" else [effect.value for effect in Effect]


def declared(schema: dict[str, Any]) -> Collection[str]:
    return {*schema.get("properties", ()), *schema.get("required", ())}


def lacks(schema: dict[str, Any], name: str) -> bool:
    is_open = "properties" not in schema or schema.get("additionalProperties", False) is not False
    return name not in declared(schema) and not is_open and not any(key in schema for key in _MAY_ADD_ARGUMENTS)


def _may_be_absent(tool: Tool, name: str) -> bool:
    return name not in tool.schema.abridged.document.get("required", ()) and name not in tool.schema.with_defaults({})


def _some(tools: list[Tool]) -> str:
    names = sorted(tool.name for tool in tools)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _known_names(deployment: Deployment, catalog: Catalog, grants: Grants) -> dict[str, list[str]]:
    """By the key that selects them, in sorted order."""
    agents = deployment.keyring.agents
    known: dict[str, Collection[str]] = {
        "tools": catalog.tools,
        "prompts": [name for own in grants.offerings.values() for name in own.prompts],
        "upstreams": deployment.settings.upstreams,
        "agents": agents,
        "roles": {role for agent in agents.values() for role in agent.roles},
    }
    if deployment.settings.jwt:  # A token can bring any name or role.
        del known["agents"], known["roles"]
    return {key: sorted(names) for key, names in known.items()}


def _stray_names(
    selector: Audience, source: Source, known: dict[str, list[str]], catalog: Catalog
) -> Iterator[Problem]:
    """A misspelt name in a deny silently permits, so each is pointed out even when the rule matches something else."""
    for key, names in known.items():
        for index, pattern in enumerate(getattr(selector, key, None) or ()):
            if pattern == "*" or (key == "tools" and catalog.may_have(pattern)):
                continue
            if key == "prompts" and pattern.startswith(catalog.unlisted_prefixes):
                continue
            if not matches_any(pattern, names):
                message = f'{selector.id}: "{pattern}" matches no {key[:-1]}.{did_you_mean(pattern, names)}'
                yield source.at(key, index).warning(message)
