"""What one agent is shown of the upstreams' resources, templates, prompts and instructions."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec

from callgate_gateway.core.call import Agent
from callgate_gateway.core.pacing import paced
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy import uris
from callgate_gateway.runs.inheritance import Scope, in_scope
from callgate_gateway.upstreams.upstream import expands_to
from callgate_registry.offering import Entry, Offering, qualified, unqualified

if TYPE_CHECKING:
    from callgate_gateway.upstreams.mcp.listing import Resources

_BATCH = 200  # Entries that are encoded and scrubbed at a time.

_ByUpstream = dict[str, dict[str, Entry]]  # And then by URI, template or name.


@dataclass(frozen=True)
class Offered:
    resources: list[Entry]
    templates: list[Entry]
    prompts: list[Entry]
    digests: dict[str, bytes]  # Of what each `list_changed` is about: "resources" and "prompts".


async def offered_to(snapshot: Snapshot, agent: Agent, scope: Scope, listings: "Mapping[str, Resources]") -> Offered:
    resources = {name: await _resources(snapshot, agent, name, each) for name, each in listings.items()}
    templates = {name: await _templates(snapshot, agent, name, each) for name, each in listings.items()}
    await _qualify_contested(snapshot, resources, templates)
    for name in listings:
        if not in_scope(scope, snapshot.grants.offerings[name].resource):
            del resources[name], templates[name]
    prompts: _ByUpstream = {}
    for prompt in await prompts_for(snapshot, agent, scope):
        prompts.setdefault(prompt.upstream, {})[prompt.name] = dict(prompt.mcp_fields)
    (of_resources, first), (of_templates, second), (of_prompts, third) = [
        await _scrubbed(snapshot, each) for each in (resources, templates, prompts)
    ]
    return Offered(of_resources, of_templates, of_prompts, {"resources": first + second, "prompts": third})


async def prompts_for(snapshot: Snapshot, agent: Agent, scope: Scope) -> list[Offering]:
    grants = snapshot.grants
    names = ((each, name) for each in grants.upstreams(agent, "prompts") for name in grants.offerings[each].prompts)
    prompts = (grants.prompt(upstream, name) for upstream, name in names)
    return [prompt async for prompt in paced(prompts) if snapshot.offers(agent, prompt) and in_scope(scope, prompt)]


def instructions_of(snapshot: Snapshot, upstreams: set[str]) -> str | None:
    """A server's words are about its own names, so each part says how those are known here."""
    parts = []
    for name, own in snapshot.grants.offerings.items():
        if name in upstreams and own.instructions and own.instructions.strip():
            names = f'have names that start with "{own.stem}"' if own.stem else "have the names that it gives them"
            text = snapshot.deployment.secrets.for_reply(name, failed=False).text(own.instructions.strip())
            parts.append(f'# Instructions from the server "{name}"\nIts tools and prompts {names}.\n\n{text}')
    return "\n\n".join(parts) or None


async def _resources(snapshot: Snapshot, agent: Agent, upstream: str, listing: "Resources") -> dict[str, Entry]:
    grants = snapshot.grants
    return {
        uri: entry
        async for uri, entry in paced(listing.resources.items())
        if not uris.fault_in(uri) and grants.readers(agent, uri, (upstream,))
    }


async def _templates(snapshot: Snapshot, agent: Agent, upstream: str, listing: "Resources") -> dict[str, Entry]:
    grants = snapshot.grants
    accepted = listing.templates if (pinned := grants.offerings[upstream].templates) is None else pinned
    return {
        template: accepted[template]
        async for template in paced(listing.templates)
        if template in accepted
        and not uris.fault_in(template)
        and grants.permits(agent, grants.resource(upstream, grants.naming_template(template)))
    }


async def _qualify_contested(snapshot: Snapshot, resources: _ByUpstream, templates: _ByUpstream) -> None:
    """A listed URI outranks a template, so of those two it is the template that must say whose it is."""
    owners: Counter[str] = Counter()
    for name, own in resources.items():
        async for uri in paced(own.keys() | snapshot.grants.offerings[name].apps if len(resources) > 1 else ()):
            owners[uri] += 1
    for name, own in resources.items():
        async for uri in paced(own):
            if owners[uri] > 1 or unqualified(uri)[0]:
                own[uri] = own[uri] | {"uri": qualified(name, uri)}
    for name, own in templates.items():
        for template in own:
            if unqualified(template)[0] or await _is_shared(name, template, resources, templates):
                own[template] = own[template] | {"uriTemplate": qualified(name, template)}


async def _is_shared(upstream: str, template: str, resources: _ByUpstream, templates: _ByUpstream) -> bool:
    shape, start = uris.shape_of(template), template.partition("{")[0]
    for other in resources.keys() - {upstream}:
        async for each in paced(templates[other]):
            if uris.overlap(shape, uris.shape_of(each)):
                return True
        async for uri in paced([uri for uri in resources[other] if uri.startswith(start)]):
            if expands_to(template, uri):
                return True
    return False


async def _scrubbed(snapshot: Snapshot, entries: _ByUpstream) -> tuple[list[Entry], bytes]:
    """All of them without the gateway's secrets, and a digest of that."""
    clean: list[Entry] = []
    digest = sha256()
    for name, by_key in entries.items():
        scrubber, own = snapshot.deployment.secrets.for_reply(name, failed=False), list(by_key.values())
        async for start in paced(range(0, len(own), _BATCH)):
            text = scrubber.text(sent := msgspec.json.encode(batch := own[start : start + _BATCH]).decode())
            clean += batch if text is sent else msgspec.json.decode(text)
            digest.update(text.encode())
    return clean, digest.digest()
