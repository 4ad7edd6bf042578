"""Finding the entry for a read, prompt or completion that a test, a command or a record describes."""

from typing import Any

from callgate_gateway.core.call import Agent, Api, Call
from callgate_gateway.core.errors import Code, Refused
from callgate_gateway.pipeline.routing import Known, Route, as_call, candidates, route
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy import refusals
from callgate_registry.offering import COMPLETE, GET_PROMPT, READ, SUBSCRIBE, UNROUTED, Offering, qualified


def locate(snapshot: Snapshot, agent: Agent, name: str, arguments: dict[str, Any]) -> Route:
    """`name` is a method, perhaps with its upstream or prompt. Raises Refused for a request that policy never sees."""
    method, _, target = name.partition(":")
    call = as_call(Call(agent, Api("dry run"), ""), method, _params(method, target, arguments))
    if call.error:
        raise Refused(call.error)
    try:
        return route(snapshot, agent, method, call.arguments, Known({}))
    except Refused as refusal:
        if refusal.error.code is Code.INVALID_ARGUMENTS:
            raise
    # Policy has its say on what is denied, and on what only a session or a link would show.
    entries, arguments = _every_entry(snapshot, method, call.arguments)
    permitted = [entry for entry in entries if snapshot.grants.permits(agent, entry, arguments)]
    return Route(next(iter(permitted or entries), UNROUTED[method]), arguments)


def require_prompt(snapshot: Snapshot, name: str) -> None:
    """Raises Refused, so that a misspelt name is never taken for a denial."""
    if not any(name in own.prompts for own in snapshot.grants.offerings.values()):
        raise Refused(refusals.no_such("prompt", name, unreached=name.startswith(snapshot.unlisted_prefixes)))


def _params(method: str, target: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """As the agent would have sent them."""
    if not target:
        return arguments
    if method == GET_PROMPT:
        return {"name": target, "arguments": arguments}
    if method != COMPLETE:
        return {"uri": qualified(target, str(arguments.get("uri", "")))}
    ref = arguments.get("ref")
    if isinstance(ref, dict) and "uri" in ref:
        return arguments | {"ref": ref | {"uri": qualified(target, str(ref["uri"]))}}
    return arguments | {"ref": {"type": "ref/prompt", "name": target}}


def _every_entry(snapshot: Snapshot, method: str, params: dict[str, Any]) -> tuple[list[Offering], dict[str, Any]]:
    """Those of upstreams that have it come first."""
    grants, ref = snapshot.grants, params.get("ref", params)
    if method == GET_PROMPT or ref.get("type") == "ref/prompt":
        name = ref.get("name", "")
        among = sorted(grants.may_have_prompt(name), key=lambda each: name not in grants.offerings[each].prompts)
        return [grants.prompt(each, name, method) for each in among], params.get("arguments") or {}
    among, uri = candidates(snapshot, ref.get("uri", ""))
    named_by = grants.naming_uri(uri) if method in (READ, SUBSCRIBE) else grants.naming_template(uri)
    among.sort(key=lambda each: not snapshot.upstreams[each].has(uri))
    return [grants.resource(each, named_by, method) for each in among], {"uri": uri}
