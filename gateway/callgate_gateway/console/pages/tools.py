"""The tools, who may call each, and the changes to them that are held back."""

import asyncio
from hashlib import sha256
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec

from callgate_gateway.console.actions import Done
from callgate_gateway.console.browser import link
from callgate_gateway.console.context import Context, Page
from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import conflict, not_found, shorten
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.decision import decide
from callgate_gateway.policy.files import Rule
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

PAGE_TOOLS = 50
AGENTS_IN_LIST = 20  # Policy is asked about each of these for each tool on the page.
_PAGE_AGENTS = 100
_PAGE_CHANGES = 20


class Access(NamedTuple):
    agent: Agent
    level: Literal["always", "sometimes", "approval", "approval_sometimes", "never"]
    rule: str | None


def access(snapshot: Snapshot, agent: Agent, tool: Tool) -> Access:
    """Policy's answer for the best arguments and for the worst."""
    compiled = snapshot.policy.compile(agent, tool)
    if compiled.always_denied:
        return Access(agent, "never", compiled.always_denied.rule_id)
    best, worst = decide(compiled.rules, compiled.facts, partial=True), decide(compiled.rules, compiled.facts)
    if best.verdict == "require_approval":
        return Access(agent, "approval_sometimes" if worst.verdict == "deny" else "approval", best.rule_id)
    return Access(agent, "always" if worst.verdict == "allow" else "sometimes", worst.rule_id)


async def search(context: Context) -> Page:
    await context.gateway.snapshots.first_listings()
    snapshot = context.gateway.snapshots.snapshot
    query = {name: context.typed(name) for name in ("q", "upstream", "effect")}
    words = set((query["q"] or "").casefold().split())

    def wanted(tool: Tool) -> bool:
        said = f"{tool.name} {tool.description} {' '.join(tool.labels)}".casefold() if words else ""
        chosen = query["upstream"] in (None, tool.upstream) and query["effect"] in (None, tool.effect)
        return chosen and all(word in said for word in words)

    found = sorted(filter(wanted, snapshot.tools.values()), key=lambda tool: (not tool.upstream, tool.name))
    sheet, agents = context.sheet(found, PAGE_TOOLS), snapshot.deployment.keyring.agents
    asked = list(islice(agents.values(), AGENTS_IN_LIST))
    return Page(
        "tools",
        query=query,
        sheet=sheet,
        callers={tool.name: [access(snapshot, agent, tool) for agent in asked] for tool in sheet.items},
        agents_left_out=len(agents) - len(asked),
        tokens=snapshot.deployment.settings.jwt is not None,
        upstreams=list(snapshot.upstreams),
        effects=[effect.value for effect in Effect],
        circuits=context.gateway.circuits.not_closed(),
        unchecked=await context.operations.unchecked_upstreams(),
    )


async def show(context: Context) -> Page:
    await context.gateway.snapshots.first_listings()
    snapshot = context.gateway.snapshots.snapshot
    if (tool := snapshot.tools.get(context.exact("name"))) is None:
        raise not_found(f'No tool is named "{shorten(context.exact("name"))}".')
    sheet = context.sheet(list(snapshot.deployment.keyring.agents.values()), _PAGE_AGENTS)
    return Page(
        "tool",
        tool=tool,
        sheet=sheet,
        callers=[access(snapshot, agent, tool) for agent in sheet.items],
        rules=_rules_about(snapshot, tool),
        tokens=snapshot.deployment.settings.jwt is not None,
        circuit=context.gateway.circuits.not_closed().get(tool.first_name),
    )


async def changes(context: Context) -> Page:
    await context.gateway.snapshots.first_listings()
    sheet = context.sheet(context.gateway.snapshots.snapshot.held_back, _PAGE_CHANGES)
    reviews = await asyncio.to_thread(lambda: list(map(context.operations.review, sheet.items)))
    unchecked = await context.operations.unchecked_upstreams()
    return Page(
        "changes", sheet=sheet, unchecked=unchecked, changes=[(change, _as_shown(change)) for change in reviews]
    )


async def whole_change(context: Context) -> Page:
    await context.gateway.snapshots.first_listings()
    digest, held = context.exact("digest"), context.gateway.snapshots.snapshot.held_back
    if (change := await asyncio.to_thread(next, (each for each in held if each.digest == digest), None)) is None:
        raise not_found("That definition is no longer held back. It was accepted, or its server has changed it again.")
    return Page("change", change=await asyncio.to_thread(context.operations.review, change, whole=True))


async def accept(context: Context) -> Done:
    digest, held = context.exact("digest"), context.gateway.snapshots.snapshot.held_back
    # The upstream chooses its tools' names, and a name is accepted wherever a digest is.
    named = [change for change in held if digest in (change.digest, change.name, change.upstream)]
    entries = await asyncio.to_thread(context.operations.held_back)
    shown = [_as_shown(entry) for entry in entries if digest in (entry["digest"], entry["tool"])]
    if shown != [context.exact("shown")]:
        raise conflict("That is no longer the change that is held back, so nothing was accepted. Review it again.")
    if len(named) > 1:
        raise conflict("Another held-back tool is named after this change's digest, so nothing was accepted.")
    if not (accepted := await context.operations.accept_tools([digest])):
        raise conflict("Someone has just accepted that definition.")
    return Done(link("/changes"), "Accepted {}. Agents now get that definition.", (accepted[0]["tool"],))


def _rules_about(snapshot: Snapshot, tool: Tool) -> list[Rule]:
    """Without those whose condition is false of this tool, whoever calls it and with whatever."""
    facts = {"tool": snapshot.policy.compile(Agent(""), tool).facts["tool"]}
    rules = snapshot.policy.rules.for_tool(tool)
    return [rule for rule in rules if rule.when is None or rule.when.test(facts) is not False]


def _as_shown(change: dict[str, Any]) -> str:
    """A change's own digest is short enough to type, so an upstream could find two definitions that share one."""
    return sha256(msgspec.json.encode([change[part] for part in ("tool", "upstream", "digest", "diff")])).hexdigest()
