"""Operations with one method and path, which a document tells apart by a suffix: /files/{id}#add_shared_link."""

from collections.abc import Sequence

from callgate_registry.incoming import Incoming, Unreadable
from callgate_registry.tool import Tool


def meant(twins: Sequence[Tool], request: Incoming) -> Tool:
    """The one that describes the request best, whoever sent it. Raises Unreadable if two do equally well."""
    ranked = sorted(((_fit(tool, request), tool) for tool in twins), key=lambda pair: pair[0], reverse=True)
    best, tool = ranked[0]
    if best and any(fit == best and _path(other) != _path(tool) for fit, other in ranked):
        raise Unreadable(
            "Several operations have this method and path, and the request fits more than one. Call the tool by name."
        )
    return tool


def _fit(tool: Tool, request: Incoming) -> tuple[int, ...]:
    """Empty if the request is not a call of this tool. Otherwise greater for a tool that says more about it."""
    try:
        arguments = tool.http.read(request, tool.schema.shape) if tool.http else {}
    except Unreadable:
        return ()
    if tool.supplied:
        checked = tool.shown.check(tool.visible(arguments), movable=lambda _: False)
    else:
        checked = tool.check(arguments, keep_nulls=True)
    if checked.violations:
        return ()
    declared = tool.schema.properties.keys()
    return len(arguments.keys() & declared), len(tool.schema.required), -len(declared)


def _path(tool: Tool) -> str:
    return tool.http.path if tool.http else ""
