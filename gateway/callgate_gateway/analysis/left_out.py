"""What the servers offer and no agent is given, and the policy that is about nothing that they offer."""

from collections.abc import Collection, Iterator

from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.plurals import counted
from callgate_gateway.pipeline.snapshot import Snapshot, is_chosen
from callgate_gateway.policy import uris
from callgate_gateway.policy.decision import Policy
from callgate_gateway.policy.files import Limit, PolicyFiles, Rule
from callgate_gateway.policy.matching import matches
from callgate_gateway.policy.offerings import Grants
from callgate_gateway.upstreams.upstream import Upstream
from callgate_registry.exports.portable import ANTHROPIC
from callgate_registry.files import Problem
from callgate_registry.nearest import did_you_mean
from callgate_registry.offering import app_of, unqualified

_SHOWN = 8
_MAX_HINT_CHOICES = 2000


def left_out(snapshot: Snapshot) -> list[Problem]:
    """It goes through every resource, so it is for `check` and not for each reload."""
    if not snapshot.deployment.settings_sound:
        return []
    problems = [*_stray_patterns(snapshot), *_rejected_names(snapshot)]
    audience = _Audience(snapshot)
    for name in snapshot.grants.offerings:
        upstream, source = snapshot.upstreams[name], snapshot.deployment.source.at("upstreams", name)
        if upstream.has_listed:
            scrub = snapshot.deployment.secrets.for_reply(name, failed=True).text
            said = (*_ungranted(snapshot, upstream, audience), *_unusable(upstream))
            problems += [source.warning(f"{name}: {scrub(each)}") for each in said]
    return problems


class _Audience:
    """Every agent in the settings and, where tokens can bring others, anyone whom an allow is for."""

    def __init__(self, snapshot: Snapshot) -> None:
        deployment = snapshot.deployment
        agents = {snapshot.grants.audience(agent): agent for agent in deployment.keyring.agents.values()}
        self._asked = [(snapshot.grants, agent) for agent in agents.values()]
        if deployment.settings.jwt:
            anyone = {"agents": None, "roles": None, "when": None}
            rules = [
                rule.model_copy(update=anyone) if rule.grants else rule
                for rule in deployment.policy.rules
                if rule.grants or not (rule.when and rule.when.reads("agent"))
            ]
            files = PolicyFiles(rules)
            self._asked.append((Grants(snapshot.grants.offerings, files, Policy(files)), Agent("")))

    def may_read(self, upstream: str, uri: str) -> bool:
        return any(grants.readers(agent, uri, (upstream,)) for grants, agent in self._asked)

    def may_expand(self, upstream: str, template: str) -> bool:
        return any(
            grants.permits(agent, grants.resource(upstream, grants.naming_template(template)))
            for grants, agent in self._asked
        )

    def may_get(self, upstream: str, prompt: str) -> bool:
        return any(grants.permits(agent, grants.prompt(upstream, prompt)) for grants, agent in self._asked)


def _ungranted(snapshot: Snapshot, upstream: Upstream, audience: _Audience) -> Iterator[str]:
    name, listing, own = upstream.name, upstream.resources, snapshot.grants.offerings[upstream.name]
    sound = (uri for uri in listing.resources if not uris.fault_in(uri))
    for noun, key, missing in (
        ("resource", "resources", [uri for uri in sound if not audience.may_read(name, uri)]),
        ("resource template", "resources", [each for each in listing.templates if not audience.may_expand(name, each)]),
        ("prompt", "prompts", [prompt for prompt in own.prompts if not audience.may_get(name, prompt)]),
    ):
        if missing:
            reason = f"policy grants {_them(missing)} to no agent (see `{key}` in an allow)"
            yield f"{_counted(missing, noun)} left out, since {reason}: {_some(missing)}"
    apps = [(tool, app) for tool in snapshot.tools.values() if tool.upstream == name and (app := app_of(tool))]
    for tool, app in apps:
        uri = unqualified(app)[1]
        agents = [agent for agent in snapshot.deployment.keyring.agents.values() if snapshot.offers(agent, tool)]
        lacking = [agent.name for agent in agents if not snapshot.grants.readers(agent, uri, (name,))]
        if lacking or (snapshot.deployment.settings.jwt and not audience.may_read(name, uri)):
            whom = _some(lacking) or "every agent"
            yield f"the app of {tool.name} is left out for {whom}, since no allow has `resources` that grant {uri}"


def _unusable(upstream: Upstream) -> Iterator[str]:
    assert upstream.mcp
    yield from upstream.mcp.left_out
    faults = {uri: fault for uri in upstream.resources.resources if (fault := uris.fault_in(uri))}
    for fault in dict.fromkeys(faults.values()):
        refused = [uri for uri in faults if faults[uri] == fault]
        yield f"{_counted(refused, 'resource')} left out, since a URI is refused if {fault}: {_some(refused)}"
    tools = [tool for tool in upstream.mcp.tools or () if is_chosen(tool["name"], upstream.settings)]
    needing = [tool["name"] for tool in tools if (tool.get("execution") or {}).get("taskSupport") == "required"]
    if needing:
        needs = "it requires" if len(needing) == 1 else "they require"
        reason = f"{needs} MCP tasks, which the gateway does not pass on"
        yield f"{_counted(needing, 'tool')} unusable, since {reason}: {_some(needing)}"


def _rejected_names(snapshot: Snapshot) -> Iterator[Problem]:
    """An OpenAPI import chooses its arguments' names. Those of a server or a definition are not ours to change."""
    for tool in snapshot.tools.values():
        if names := [ascii(name) for name in tool.shown.properties if not ANTHROPIC.property_name.fullmatch(name)]:
            scrub = snapshot.deployment.secrets.for_reply(tool.upstream, failed=True).text
            yield snapshot.deployment.source.at("upstreams", tool.upstream).warning(
                f"{tool.upstream}: Anthropic's models and Claude Code cannot use {tool.name} as it is, since an"
                f" argument's name must be at most 64 letters, digits, `_`, `.` or `-`: {scrub(_some(names))}"
            )


def _stray_patterns(snapshot: Snapshot) -> Iterator[Problem]:
    """A misspelt pattern in a deny silently permits."""
    files = snapshot.deployment.policy
    entries: list[Rule | Limit] = [*files.rules, *files.limits]
    for entry in entries:
        servers = [snapshot.upstreams[name] for name in snapshot.grants.offerings if matches(entry.upstreams, name)]
        if not (entry.resources and all(each.has_listed for each in servers)):
            continue
        listed = [
            uri for each in servers for uri in (*each.resources.resources, *snapshot.grants.offerings[each.name].apps)
        ]
        templates = [template for each in servers for template in each.resources.templates]
        shapes = [uris.readings(uris.shape_of(template)) for template in templates]
        test = uris.grants if entry.grants else uris.restricts
        for index, pattern in enumerate(entry.resources):
            if pattern == "*" or any(uris.may_match(pattern, shape, loosely=not entry.grants) for shape in shapes):
                continue
            if not any(test(pattern, uris.readings(uri)) for uri in listed):
                hint = did_you_mean(pattern, listed[:_MAX_HINT_CHOICES])
                message = f'{entry.id}: "{pattern}" matches no resource or template that is listed.{hint}'
                yield files.sources[entry.id].at("resources", index).warning(message)


def _counted(names: Collection[str], noun: str) -> str:
    return counted(len(names), f"{noun} is", f"{noun}s are")


def _them(names: Collection[str]) -> str:
    return "it" if len(names) == 1 else "them"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(shorten(name, 120) for name in names[:_SHOWN]) + more
