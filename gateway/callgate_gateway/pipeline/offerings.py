"""The part of a snapshot that is not tools: prompts, templates and instructions, as they were accepted."""

from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace

from callgate_gateway.config.deployment import Deployment
from callgate_gateway.upstreams.pins import INSTRUCTIONS, PROMPT, TEMPLATE, Change, Pins, identity
from callgate_gateway.upstreams.upstream import Upstream
from callgate_registry.catalog import Catalog, Origin, rival_prefixes
from callgate_registry.mcp_import import definition_digest
from callgate_registry.offering import Entry, Offerings, app_of, app_places, prompt_name, qualified, unqualified
from callgate_registry.tool import Tool

_REVIEW = "review it with `callgate tools diff`, then `callgate tools accept`"


def build_offerings(
    deployment: Deployment,
    upstreams: Mapping[str, Upstream],
    origins: Mapping[str, Origin],
    catalog: Catalog,
    pins: Pins | None,
    changes: list[Change],
) -> dict[str, Offerings]:
    tools: dict[str, list[Tool]] = defaultdict(list)
    for tool in catalog.tools.values():
        tools[tool.upstream].append(tool)
    built: dict[str, Offerings] = {}
    for name, upstream in upstreams.items():
        if upstream.mcp is None:
            continue
        origin, held_to = origins[name], pins if deployment.settings.upstreams[name].pin else None
        accepted, found = _review(upstream, held_to)
        own = Offerings.of(origin, tools[name])
        own.instructions = next((entry["text"] for entry in accepted[INSTRUCTIONS]), None)
        own.templates = {identity(TEMPLATE, entry): entry for entry in accepted[TEMPLATE]} if held_to else None
        changed, rivals = {each.name for each in found if each.kind == PROMPT}, rival_prefixes(origin, origins)
        for entry in accepted[PROMPT]:
            plain = origin.prefixed(entry["name"])
            is_taken = any(plain in each.prompts for each in (own, *built.values()))
            public = prompt_name(origin, entry["name"], contested=is_taken or plain.startswith(rivals))
            # While some session has the accepted one, only those in which it changed refuse it.
            is_gone = entry["name"] in changed and not upstream.mcp.offers(
                entry["name"], definition_digest(entry), "prompts"
            )
            own.add_prompt(public, entry, pinned=held_to is not None, held_back=is_gone)
        for change in found:
            what = f"{change.subject} is held back: {'it changed' if change.pinned else 'it is new'}; {_REVIEW}"
            catalog.problems.append(origin.source.warning(f"{name}: {what}"))
        changes += found
        built[name] = own
    _qualify_shared_apps(catalog, built)
    return built


def _review(upstream: Upstream, pins: Pins | None) -> tuple[dict[str, list[Entry]], list[Change]]:
    accepted, changes = {}, []
    for kind, listing in upstream.steering().items():
        accepted[kind], found = (pins.review(upstream.name, listing, kind) or ([], [])) if pins else (listing, [])
        changes += found
    return accepted, changes


def _qualify_shared_apps(catalog: Catalog, offerings: Mapping[str, Offerings]) -> None:
    """Two copies of a server name the same `ui://` resource, and each tool must get its own server's."""
    for name, tool in catalog.tools.items():
        uri = app_of(tool)
        if uri and (unqualified(uri)[0] or sum(uri in each.apps for each in offerings.values()) > 1):
            meta = deepcopy(tool.mcp_fields["_meta"])
            for place, key in app_places(meta):
                place[key] = qualified(tool.upstream, place[key])
            catalog.tools[name] = replace(tool, mcp_fields={**tool.mcp_fields, "_meta": meta})
