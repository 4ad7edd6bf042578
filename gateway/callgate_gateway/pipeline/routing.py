"""Finding the upstream that a read, a subscription, a prompt or a completion is for.

Policy is asked first, and only the upstreams that it leaves are looked at, so no answer tells what else exists.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy import refusals, uris
from callgate_gateway.policy.decision import Decision
from callgate_gateway.upstreams.upstream import has_template_for
from callgate_registry.offering import COMPLETE, GET_PROMPT, READ, SUBSCRIBE, Offering, qualified, unqualified

if TYPE_CHECKING:
    from callgate_gateway.upstreams.mcp.listing import Resources


class _Resource(msgspec.Struct):
    uri: str


class _Prompt(msgspec.Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _Reference(msgspec.Struct, omit_defaults=True):
    type: Literal["ref/prompt", "ref/resource"]
    name: str = ""
    uri: str = ""


class _Argument(msgspec.Struct):
    name: str
    value: str


class _Context(msgspec.Struct):
    arguments: dict[str, str] = {}


class _Completion(msgspec.Struct, omit_defaults=True):
    ref: _Reference
    argument: _Argument
    context: _Context | None = None


_PARAMS = {READ: _Resource, SUBSCRIBE: _Resource, GET_PROMPT: _Prompt, COMPLETE: _Completion}


class Route(NamedTuple):
    entry: Offering
    arguments: dict[str, Any]  # In the upstream's own names.


class Known(NamedTuple):
    """What an agent has been shown."""

    listings: "Mapping[str, Resources]"  # By upstream. One that is not here counts as its common listing.
    giver: str | None = None  # The upstream that gave it this URI as a link.


def as_call(call: Call, method: str, params: Any) -> Call:
    """The call that an MCP request for a resource, a prompt or a completion makes."""
    call = replace(call, method=method, tool_name=method, idempotency_key=None)
    try:
        return replace(call, arguments=msgspec.to_builtins(msgspec.convert(params, _PARAMS[method])))
    except msgspec.ValidationError as fault:
        error = Error(Code.INVALID_ARGUMENTS, f"{method} has bad params: {fault}.", "Correct them and ask again.")
        return replace(call, error=call.error or error)


def route(snapshot: Snapshot, agent: Agent, method: str, params: dict[str, Any], known: Known) -> Route:
    """Raises Refused."""
    if method == GET_PROMPT:
        return Route(_prompt(snapshot, agent, params["name"], method), params.get("arguments") or {})
    if method != COMPLETE:
        entry, uri = _resource(snapshot, agent, params["uri"], method, known)
        return Route(entry, {"uri": uri})
    ref = params["ref"]
    if ref["type"] == "ref/resource":
        entry, template = _template(snapshot, agent, ref.get("uri", ""), known)
        return Route(entry, params | {"ref": ref | {"uri": template}})
    entry = _prompt(snapshot, agent, ref.get("name", ""), method)
    return Route(entry, params | {"ref": ref | {"name": entry.own_name}})


def candidates(snapshot: Snapshot, given: str) -> tuple[list[str], str]:
    """The upstreams that a URI or template may mean, and what they would know it as. Raises Refused."""
    upstream, uri = unqualified(given)
    if fault := uris.fault_in(uri):
        message = f'The URI "{shorten(given, 200)}" is refused: {fault}.'
        raise Refused(Error(Code.INVALID_ARGUMENTS, message, "Give the URI as it was listed or linked."))
    return [name for name in snapshot.grants.offerings if upstream in (None, name)], uri


def _resource(snapshot: Snapshot, agent: Agent, given: str, method: str, known: Known) -> tuple[Offering, str]:
    grants, (among, uri) = snapshot.grants, candidates(snapshot, given)
    named_by = grants.naming_uri(uri)
    entries = {name: grants.resource(name, named_by, method) for name in among}
    decisions = {name: grants.best(agent, entry, {"uri": uri}) for name, entry in entries.items()}
    granted = _granted("resource", given, decisions)
    listing = _listings(snapshot, known)
    owners = [
        name
        for name in granted
        if uri in listing(name).resources or uri in grants.offerings[name].apps or name == known.giver
    ]
    if known.giver in owners and uri in listing(known.giver).resources:
        owners = [known.giver]  # Lists now say whose each is, so only the link can have been bare.
    if not owners and known.giver in decisions:  # The link is to an upstream that the agent may not read.
        raise Refused(refusals.not_granted("resource", given, decisions[known.giver]))
    owners = owners or [name for name in granted if has_template_for(listing(name), uri)]
    if not owners:
        # A server may have more than it lists. It is asked if no other could be meant.
        serving = [name for name in granted if snapshot.upstreams[name].may_serve("resources")] or granted
        owners = serving if len(serving) == 1 else []
    return entries[_only(snapshot, "resource", given, owners, granted)], uri


def _template(snapshot: Snapshot, agent: Agent, given: str, known: Known) -> tuple[Offering, str]:
    grants, (among, template) = snapshot.grants, candidates(snapshot, given)
    if len(template) > uris.MAX_TEMPLATE_CHARS:
        message = f"A template of more than {uris.MAX_TEMPLATE_CHARS} characters is not completed."
        raise Refused(Error(Code.INVALID_ARGUMENTS, message, "Give the template as it was listed."))
    listing = _listings(snapshot, known)
    named_by = grants.naming_template(template)
    entries = {name: grants.resource(name, named_by, COMPLETE) for name in among}
    granted = _granted("template", given, {name: grants.best(agent, entry) for name, entry in entries.items()})
    owners = [name for name in granted if template in listing(name).templates or template in listing(name).resources]
    return entries[_only(snapshot, "template", given, owners, granted)], template


def _prompt(snapshot: Snapshot, agent: Agent, name: str, method: str) -> Offering:
    grants = snapshot.grants
    entries = {upstream: grants.prompt(upstream, name, method) for upstream in grants.may_have_prompt(name)}
    if not any(name in grants.offerings[each].prompts and grants.permits(agent, entries[each]) for each in entries):
        _refuse_own_name(snapshot, agent, name)
    granted = _granted("prompt", name, {upstream: grants.best(agent, entry) for upstream, entry in entries.items()})
    owners = [upstream for upstream in granted if name in grants.offerings[upstream].prompts]
    return entries[_only(snapshot, "prompt", name, owners, granted)]


def _refuse_own_name(snapshot: Snapshot, agent: Agent, name: str) -> None:
    """A server's instructions speak of its prompts without their prefix. Only a granted one is suggested."""
    grants = snapshot.grants
    for upstream in grants.upstreams(agent, "prompts"):
        meant = grants.offerings[upstream].stem + name
        if meant in grants.offerings[upstream].prompts and snapshot.offers(agent, grants.prompt(upstream, meant)):
            raise Refused(replace(refusals.no_such("prompt", name), next_step=f'Did you mean "{meant}"?'))


def _listings(snapshot: Snapshot, known: Known) -> "Callable[[str], Resources]":
    return lambda name: known.listings[name] if name in known.listings else snapshot.upstreams[name].resources


def _granted(what: str, given: str, decisions: Mapping[str, Decision]) -> list[str]:
    if granted := [name for name, decision in decisions.items() if decision.verdict != "deny"]:
        return granted
    ruled = [decision for decision in decisions.values() if decision.rule]
    nearest = max(ruled, key=lambda each: bool(each.rule and each.rule.names_offerings), default=Decision("deny"))
    raise Refused(refusals.not_granted(what, given, nearest))


def _only(snapshot: Snapshot, what: str, given: str, owners: list[str], granted: list[str]) -> str:
    if len(owners) > 1:
        choices = " or ".join(qualified(name, shorten(given, 200)) for name in owners)
        message = f'Several servers have the {what} "{shorten(given, 200)}".'
        raise Refused(Error(Code.INVALID_ARGUMENTS, message, f"Say which one you mean: {choices}"))
    if not owners:
        unreached = any(not snapshot.upstreams[name].has_listed for name in granted)
        raise Refused(refusals.no_such(what, given, unreached=unreached))
    return owners[0]
