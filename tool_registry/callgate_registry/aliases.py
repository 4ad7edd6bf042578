"""`from`: another name for a tool. It can narrow the tool, and never loosen it."""

from dataclasses import replace

from callgate_registry.definition import Written
from callgate_registry.files import Problem
from callgate_registry.settings import combine, for_background
from callgate_registry.supplying import supplying
from callgate_registry.tool import Tool

# The rest say what the tool is, or how its service is protected. Rules about the original rely on those.
_OWN_KEYS = (
    *("name", "from_", "description", "when_to_use", "when_not_to_use", "set", "examples", "alternatives"),
    *("labels", "untrusted", "open_world", "timeout", "inline_limit", "background"),
)


def key_faults(entry: Written) -> list[Problem]:
    definition = entry.definition
    return [
        entry.source.at(entry.schema_key if key == "input_schema" else key).error(
            f"{key} cannot differ between the names of a tool; give it to {definition.from_}"
        )
        for key in sorted(definition.model_fields_set.difference(_OWN_KEYS))
    ]


def alias_of(original: Tool, entry: Written, problems: list[Problem]) -> Tool:
    definition, source = entry.definition, entry.source
    if original.route is None:
        problems.append(source.at("from").error(f"from: {original.name} is built in, and has only one name"))
    marked = original.marked(definition)
    for key in ("untrusted", "open_world"):
        if getattr(original, key) and not getattr(marked, key):
            problems.append(source.at(key).error(f"{original.name} is marked {key}, and so are its other names"))
    inherits_words = not definition.description
    alias = replace(
        marked,
        name=definition.name,
        originals=original.names,
        original_is_update=original.is_update,
        description=definition.description or original.description,
        when_to_use=definition.when_to_use or (original.when_to_use if inherits_words else ""),
        when_not_to_use=definition.when_not_to_use or (original.when_not_to_use if inherits_words else ""),
        labels=original.labels | definition.labels,
        untrusted=_union(original.untrusted, marked.untrusted),
        examples=definition.examples or original.examples,
        alternatives=definition.alternatives or original.alternatives,
        background=definition.background if "background" in definition.model_fields_set else original.background,
        settings=for_background(combine(original.settings, definition), definition.background),
        mcp_fields=_untitled(original),
    )
    alias = supplying(alias, definition.set, source.at("set"), problems)
    return replace(alias, examples=tuple(map(alias.visible, alias.examples)))


def _union(one: bool | frozenset[str], other: bool | frozenset[str]) -> bool | frozenset[str]:
    if isinstance(one, frozenset) and isinstance(other, frozenset):
        return one | other
    return one is True or other or one


def _untitled(original: Tool) -> dict[str, object]:
    """Clients show a title in place of the name, and would list two tools that look the same."""
    fields = {key: value for key, value in original.mcp_fields.items() if key != "title"}
    if isinstance(hints := fields.get("annotations"), dict):
        fields["annotations"] = {key: value for key, value in hints.items() if key != "title"}
    return fields
