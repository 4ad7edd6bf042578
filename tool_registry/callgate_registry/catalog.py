"""Putting written definitions and imported tools together into the one table that calls are routed by."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from callgate_registry.aliases import alias_of, key_faults
from callgate_registry.definition import VALID_NAME, Definition, Effect, Step, Written
from callgate_registry.files import Problem, Source
from callgate_registry.interning import interned
from callgate_registry.mcp_import import Imported
from callgate_registry.nearest import did_you_mean
from callgate_registry.paths import Siblings
from callgate_registry.prefixes import prefixed
from callgate_registry.routes import McpRoute, WrittenRoute
from callgate_registry.schemas import Schema, SchemaError
from callgate_registry.settings import CallSettings, Marks, combine, for_background
from callgate_registry.supplying import supplying
from callgate_registry.tool import DESTRUCTIVE, Tool, effect_of_method

_ANY_OBJECT = Schema({"type": "object"})


@dataclass(frozen=True)
class Origin:
    """What the catalogue needs to know of an upstream."""

    name: str
    source: Source
    settings: CallSettings
    serves_http: bool
    prefix: str | None = None  # None when it imports nothing.
    imported: Imported | None = None  # None until it has been reached.
    repeat_prefix: bool = True
    marks: Marks = field(default_factory=Marks)

    @property
    def stem(self) -> str:
        """What every name that it imports starts with."""
        return (self.prefix or "") if self.repeat_prefix else (self.prefix or "").rstrip("_-")

    def prefixed(self, name: str) -> str:
        return prefixed(self.prefix or "", name, repeat=self.repeat_prefix)


@dataclass
class Catalog:
    tools: dict[str, Tool] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    unlisted_prefixes: tuple[str, ...] = ()
    faulty_names: set[str] = field(default_factory=set)

    def may_have(self, name: str) -> bool:
        """False only when it is sure, so that one fault is not reported again wherever the name is used."""
        return name in self.tools or name in self.faulty_names or name.startswith(self.unlisted_prefixes)

    def unknown(self, name: str) -> str:
        return f'no tool is named "{name}".{did_you_mean(name, self.tools)}'


def build_catalog(
    written: Sequence[Written],
    origins: Mapping[str, Origin] | None,
    faulty_names: set[str],
    builtin: Sequence[Tool] = (),
) -> Catalog:
    """With no `origins`, as when callgate.yaml has faults of its own, it finds those that need no upstream."""
    if origins is None:
        named = {entry.definition.upstream for entry in written}
        origins = {name or "": Origin(name or "", Source(""), CallSettings(), True, prefix="") for name in named}
    unlisted = (origin.stem for origin in origins.values() if origin.prefix is not None and origin.imported is None)
    catalog = Catalog(
        {tool.name: tool for tool in builtin}, unlisted_prefixes=tuple(unlisted), faulty_names=set(faulty_names)
    )
    own_names = {entry.definition.name for entry in written if entry.definition.http or entry.definition.from_}
    for origin in origins.values():
        _add_imported(catalog, origin, origins, own_names)
    first_seen: dict[str, Source] = {}
    aliases: dict[str, Written] = {}
    for entry in written:
        name = entry.definition.name
        if first_seen.setdefault(name, entry.source) is not entry.source:
            catalog.problems.append(entry.source.at("name").error(f"{name} is already defined at {first_seen[name]}"))
        elif entry.definition.from_ is not None:
            aliases[name] = entry
        else:
            _add_written(catalog, entry, origins)
    _add_aliases(catalog, aliases)
    for entry in written:
        for index, alternative in enumerate(entry.definition.alternatives):
            if not catalog.may_have(alternative.tool):
                place = entry.source.at("alternatives", index)
                catalog.problems.append(place.error(f"alternatives: {catalog.unknown(alternative.tool)}"))
        if (tool := catalog.tools.get(entry.definition.name)) and (fault := _fallback_fault(catalog, tool)):
            if not tool.originals:
                catalog.problems.append(entry.source.at("fallback").error(f"fallback: {fault}"))
            catalog.tools[tool.name] = replace(tool, fallback=None)
    catalog.tools |= {
        name: _timed(tool, catalog.tools) for name, tool in catalog.tools.items() if tool.before or tool.verify
    }
    siblings = {name: _siblings(origin, written) for name, origin in origins.items()}
    catalog.tools = {
        name: replace(tool, siblings=routes) if (routes := siblings.get(tool.upstream)) else tool
        for name, tool in sorted(catalog.tools.items())
    }
    return catalog


def _timed(tool: Tool, tools: Mapping[str, Tool]) -> Tool:
    def timeout(step: Step | None) -> float:
        return tools[step.tool].settings.timeout if step and step.tool in tools else 0

    # One read may begin just before the lag ends, and then another must follow it.
    after = tool.verify.within + 2 * timeout(tool.verify) if tool.verify else 0
    return replace(tool, reading_seconds=(timeout(tool.before) + timeout(tool.verify), after))


def _siblings(origin: Origin, written: Sequence[Written]) -> Siblings | None:
    if not origin.serves_http or (origin.prefix is not None and origin.imported is None):
        return None
    definitions = (entry.definition for entry in written if entry.definition.upstream == origin.name)
    own = [definition.http.path for definition in definitions if definition.http]
    return Siblings([*own, *(origin.imported.paths if origin.imported else ())])


def _fallback_fault(catalog: Catalog, tool: Tool) -> str | None:
    if tool.fallback is None:
        return None
    if not catalog.may_have(tool.fallback):
        return catalog.unknown(tool.fallback)
    if tool.fallback == tool.first_name:
        return "a tool cannot stand in for itself"
    for each in filter(None, (tool, catalog.tools.get(tool.fallback))):
        if each.effect is not Effect.READ:
            return f"only a read can stand in for a read, and the effect of {each.name} is {each.effect}"
    return None


def public_name(upstream: str, prefix: str, name: str, *, contested: bool = False, repeat: bool = True) -> str:
    """`prefix + name` where that is valid and nobody else's; else a cleaned form that ends in a hash of its origin."""
    plain = prefixed(prefix, name, repeat=repeat)
    if VALID_NAME.fullmatch(plain) and not contested:
        return plain
    cleaned = re.sub(r"[^A-Za-z0-9_-]", "_", plain)
    if not VALID_NAME.match(cleaned):
        cleaned = "_" + cleaned
    digest = hashlib.sha256(f"{upstream}\0{name}".encode()).hexdigest()
    return f"{cleaned[:55]}_{digest[:8]}"


def rival_prefixes(origin: Origin, origins: Mapping[str, Origin]) -> tuple[str, ...]:
    """A name belongs to the longest prefix that it starts with.

    Going by the settings alone keeps names the same whichever upstreams are up, and stops one upstream from taking a
    name that policy meant for another.
    """
    own = len(origin.prefix or "")
    return tuple(other.prefix for other in origins.values() if other.prefix and len(other.prefix) > own)


def _add_imported(catalog: Catalog, origin: Origin, origins: Mapping[str, Origin], own_names: set[str]) -> None:
    if origin.imported is None or origin.prefix is None:
        return
    rivals = rival_prefixes(origin, origins)
    for tool in origin.imported.tools:
        plain = origin.prefixed(tool.name)
        contested = plain in own_names or plain in catalog.tools or plain.startswith(rivals)
        name = public_name(origin.name, origin.prefix, tool.name, contested=contested, repeat=origin.repeat_prefix)
        catalog.tools[name] = replace(tool, name=name, settings=combine(origin.settings)).marked(origin.marks)
        if contested:
            catalog.problems.append(
                origin.source.warning(f"{plain} clashes with another name, so it is served as {name}")
            )
    for name, reason in origin.imported.set_aside.items():
        catalog.faulty_names.add(origin.prefixed(name))
        catalog.problems.append(origin.source.warning(f"{origin.name}: {name} is set aside: {reason}"))


def _add_written(catalog: Catalog, entry: Written, origins: Mapping[str, Origin]) -> None:
    definition, source = entry.definition, entry.source
    problems: list[Problem] = []
    schema = _compile(definition.input_schema, source.at(entry.schema_key), problems)
    output_schema = _compile(definition.output_schema, source.at("output_schema"), problems)
    base = _base_tool(catalog, entry, origins, problems)
    if schema and definition.input_schema and "object" not in definition.input_schema.get("type", "object"):
        problems.append(source.at(entry.schema_key, "type").error("arguments are always an object"))
    if base and (schema or not definition.input_schema):
        base = supplying(replace(base, schema=schema or base.schema), definition.set, source.at("set"), problems)
        problems += _example_faults(entry, base.shown, base.visible)
    elif schema and not definition.set:
        problems += _example_faults(entry, schema, dict)
    if base and isinstance(base.route, WrittenRoute):
        problems += map(source.at("http", "path").error, _path_faults(base.route, schema or _ANY_OBJECT))
    if base and definition.idempotency_header and isinstance(base.route, McpRoute):
        problems.append(source.at("idempotency_header").error("idempotency_header is only for an HTTP tool"))
    catalog.problems += problems
    if base is None or problems:
        # An imported tool is never served without what was written about it, such as its effect.
        catalog.tools.pop(definition.name, None)
        catalog.faulty_names.add(definition.name)
        return
    if definition.http and not definition.when_not_to_use:
        catalog.problems.append(source.warning(f"{base.name} has no when_not_to_use, to say when it is the wrong tool"))
    catalog.tools[base.name] = replace(
        base.marked(definition),
        description=definition.description or base.description,
        when_to_use=definition.when_to_use or "",
        when_not_to_use=definition.when_not_to_use or "",
        effect=definition.effect or base.effect,
        labels=_labels(base, definition),
        output_schema=output_schema,
        fallback=definition.fallback,
        before=definition.before,
        verify=definition.verify,
        undo=definition.undo,
        background=definition.background,
        polling=definition.polling,
        examples=tuple(map(base.visible, definition.examples)),
        alternatives=definition.alternatives,
        settings=for_background(combine(base.settings, definition), definition.background),
    )


def _example_faults(entry: Written, schema: Schema, visible: Callable[[dict[str, Any]], Any]) -> Iterator[Problem]:
    for index, example in enumerate(entry.definition.examples):
        for violation in schema.violations(visible(example)):
            message = f"this example fails the schema at {violation.path or '/'}: {violation.message}"
            yield entry.source.at("examples", index).error(message)


def _add_aliases(catalog: Catalog, waiting: dict[str, Written]) -> None:
    """Each after the tool that it comes from, in whatever order they were written."""
    while ready := [name for name, entry in waiting.items() if entry.definition.from_ not in waiting]:
        for name in ready:
            _add_alias(catalog, waiting.pop(name))
    for name, entry in waiting.items():
        catalog.faulty_names.add(name)
        catalog.problems.append(entry.source.at("from").error(f"from: {name} leads round in a circle, and to no tool"))


def _add_alias(catalog: Catalog, entry: Written) -> None:
    name, wanted, problems = entry.definition.name, entry.definition.from_ or "", key_faults(entry)
    if name in catalog.tools:
        problems.append(entry.source.at("name").error(f"{name} is the name of a built-in tool"))
    elif original := catalog.tools.get(wanted):
        alias = alias_of(original, entry, problems)
        problems += _example_faults(entry, alias.shown, alias.visible)
        if not problems:
            catalog.tools[name] = alias
            return
    elif not catalog.may_have(wanted):
        problems.append(entry.source.at("from").error(f"from: {catalog.unknown(wanted)}"))
    elif wanted not in catalog.faulty_names:
        catalog.unlisted_prefixes += (name,)  # It comes when its upstream answers.
    catalog.problems += problems
    catalog.faulty_names.add(name)


def _path_faults(route: WrittenRoute, schema: Schema) -> Iterator[str]:
    if "$" not in route.path and "*" not in route.path and schema.plainly_declares(route.template.names):
        return
    properties = schema.properties
    for name in route.template.names:
        if name in properties:
            continue
        if (bare := re.search(r"[\w.-]+", name)) and bare[0] != name:
            yield f"{{{name}}} holds more than an argument's name; write {{{bare[0]}}}, and give its type in the schema"
        elif properties:
            yield f"{{{name}}} is not in the schema.{did_you_mean(name, properties)}"
    # Only the schema tells these from real segments, such as OData's /$count.
    for mark, name in re.findall(r"/([$*])(\w+)", route.path):
        if name in properties and name not in route.template.names:
            yield f"{mark}{name} would be sent as it stands; write {{{name}}} for the argument"


def _labels(base: Tool, definition: Definition) -> frozenset[str]:
    destructive = definition.destructive
    if destructive is None:
        destructive = DESTRUCTIVE in base.labels and definition.effect is not Effect.READ
    return interned(base.labels - {DESTRUCTIVE} | definition.labels | ({DESTRUCTIVE} if destructive else set()))


def _base_tool(catalog: Catalog, entry: Written, origins: Mapping[str, Origin], problems: list[Problem]) -> Tool | None:
    """The tool that a definition describes: a new one if it has `http`, else an imported one."""
    definition, source = entry.definition, entry.source
    origin = origins.get(definition.upstream or "")
    if definition.upstream and origin is None:
        message = f'no upstream is named "{definition.upstream}".{did_you_mean(definition.upstream, origins)}'
        problems.append(source.at("upstream").error(message))
    elif definition.http is None:
        imported = catalog.tools.get(definition.name)
        if imported and origin and imported.upstream != origin.name:
            problems.append(source.at("upstream").error(f"{imported.name} comes from {imported.upstream}"))
        elif imported is None and not catalog.may_have(definition.name):
            hint = did_you_mean(definition.name, catalog.tools)
            problems.append(source.error(f"{definition.name} has no http, and no imported tool has that name.{hint}"))
        return imported
    elif definition.name in catalog.tools and catalog.tools[definition.name].route is None:
        problems.append(source.at("name").error(f"{definition.name} is the name of a built-in tool"))
    elif origin is None or not definition.upstream:
        problems.append(source.error('the key "upstream" is missing'))
    elif not origin.serves_http:
        problems.append(source.at("http").error(f"{origin.name} is an MCP upstream, so its tools have no http"))
    else:
        effect, labels = effect_of_method(definition.http.method)
        route = WrittenRoute(definition.http.method, definition.http.path)
        tool = Tool(definition.name, origin.name, route, effect, _ANY_OBJECT, labels=labels, settings=origin.settings)
        return tool.marked(origin.marks)
    return None


def _compile(document: dict[str, Any] | None, source: Source, problems: list[Problem]) -> Schema | None:
    try:
        return None if document is None else Schema(document)
    except SchemaError as error:
        problems += [source.at(*location).error(f"bad schema: {message}") for location, message in error.faults]
        return None
