"""What a server offers. A list that cannot be read does not cost the others."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Literal

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import METHOD_NOT_FOUND

from callgate_gateway.upstreams.mcp.channel import ChannelError, Message, describe
from callgate_gateway.upstreams.mcp.pages import PROMPTS, RESOURCES, TEMPLATES, TOOLS, Fetch, Kind, ListReader
from callgate_registry.mcp_import import definition_digest

Pinned = Literal["tools", "prompts"]


@dataclass
class Listing:
    """What steers a model, and so is pinned. Every session reads its own."""

    tools: dict[str, Message] = field(default_factory=dict)
    prompts: dict[str, Message] = field(default_factory=dict)
    instructions: str | None = None
    capabilities: Message = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    unread: frozenset[str] = frozenset()  # The noun of each list that failed.
    _digests: dict[tuple[Pinned, str], bytes] = field(default_factory=dict, init=False)

    @cached_property
    def checksum(self) -> bytes:
        return _checksum(self.tools, self.prompts, self.instructions, self.capabilities, self.problems)

    def digest(self, name: str, kind: Pinned = "tools") -> bytes | None:
        entries = self.tools if kind == "tools" else self.prompts
        if (kind, name) not in self._digests and name in entries:
            self._digests[kind, name] = definition_digest(entries[name])
        return self._digests.get((kind, name))


@dataclass
class Resources:
    """These may be many, and may be one session's own, so they are read apart and only where needed."""

    resources: dict[str, Message] = field(default_factory=dict)
    templates: dict[str, Message] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    unread: frozenset[str] = frozenset()

    @cached_property
    def checksum(self) -> bytes:
        return _checksum(self.resources, self.templates, self.problems)

    def sharing(self, other: "Resources") -> "Resources":
        """The same, with no second copy of what `other` holds."""
        if self.checksum == other.checksum:
            return other
        known = other.resources
        shared = {uri: known[uri] if known.get(uri) == entry else entry for uri, entry in self.resources.items()}
        return replace(self, resources=shared)


def _checksum(*parts: object) -> bytes:
    """Lists are compared as JSON, in which `true` is not `1`."""
    return sha256(msgspec.json.encode(parts)).digest()


def merge(listings: Sequence[Listing]) -> Listing:
    """Where two have an entry of one name, the later wins."""
    if len(listings) == 1:
        return listings[0]
    return replace(
        listings[-1],
        tools={name: tool for listing in listings for name, tool in listing.tools.items()},
        prompts={name: prompt for listing in listings for name, prompt in listing.prompts.items()},
        problems=list(dict.fromkeys(problem for listing in listings for problem in listing.problems)),
    )


async def read_listing(fetch: Fetch, before: Listing, seconds: float, *, check_headers: bool) -> Listing:
    """Raises if the tools cannot be read and there is nothing else to have. `seconds` bounds the prompts."""
    tools, prompts = ListReader(TOOLS, check_headers=check_headers), ListReader(PROMPTS)
    has_others = bool(before.capabilities.keys() & {"prompts", "resources"})
    is_expected = "tools" in before.capabilities or bool(before.tools)
    try:
        # Some servers have tools and do not declare them. Those that have none may not answer at all.
        async with asyncio.timeout(seconds if has_others and not is_expected else None):
            await tools.read(fetch)
    except TimeoutError:
        pass
    except MCPError as error:
        if is_expected and error.code != METHOD_NOT_FOUND:
            if not has_others:
                raise
            _note_failure(tools, before.tools, error)
    if "prompts" in before.capabilities:
        prompts = await _read_or_keep(PROMPTS, fetch, before.prompts, seconds)
    problems, unread = tools.problems + prompts.problems, _unread(tools, prompts)
    return replace(before, tools=tools.entries, prompts=prompts.entries, problems=problems, unread=unread)


async def read_resources(fetch: Fetch, before: Resources, seconds: float) -> Resources:
    resources, templates = await asyncio.gather(
        _read_or_keep(RESOURCES, fetch, before.resources, seconds),
        _read_or_keep(TEMPLATES, fetch, before.templates, seconds),
    )
    problems = resources.problems + templates.problems
    return Resources(resources.entries, templates.entries, problems, _unread(resources, templates))


def _unread(*readers: ListReader) -> frozenset[str]:
    return frozenset(reader.kind.noun for reader in readers if reader.failed)


async def _read_or_keep(kind: Kind, fetch: Fetch, before: dict[str, Message], seconds: float) -> ListReader:
    reader = ListReader(kind)
    try:
        async with asyncio.timeout(seconds):
            await reader.read(fetch)
    except (ChannelError, MCPError, TimeoutError) as error:
        if not isinstance(error, MCPError) or error.code != METHOD_NOT_FOUND:
            _note_failure(reader, before, error)
    return reader


def _note_failure(
    reader: ListReader, before: dict[str, Message], error: ChannelError | MCPError | TimeoutError
) -> None:
    reader.failed = True
    if len(reader.entries) <= len(before):
        reader.entries = before
    reader.problems.append(f"The {reader.kind.noun} list could not be read to its end. {describe(error)}")
