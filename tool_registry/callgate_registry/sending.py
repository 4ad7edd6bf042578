"""The request for a call to an HTTP tool, whether it was written by hand or imported."""

from typing import Any

from callgate_registry.definition import Effect
from callgate_registry.paths import Siblings
from callgate_registry.routes import (
    CANNOT_BE_SET,
    WOULD_BE_LOST,
    HttpRequest,
    HttpRoute,
    Unsendable,
    as_text,
    overrides_method,
)
from callgate_registry.tool import Tool

_OTHER_ROUTE = "This value would lead to another operation of the service."
_NO_NULL_IN_FORMS = "A form cannot carry a null, so nothing would be cleared. To keep the present value, leave it out."


def build_request(tool: Tool, route: HttpRoute, arguments: dict[str, Any]) -> HttpRequest:
    """Raises Unsendable where the service would read the request as another call than the one that policy judges."""
    request = route.build(arguments, encoded_slashes=tool.settings.encoded_slashes)
    if request.lost or request.nulls:
        _refuse_losses(tool, arguments, request)
    declared = tool.schema.properties
    undeclared = (
        {}
        if arguments.keys() <= declared.keys()
        else {name: value for name, value in arguments.items() if name not in declared}
    )
    for name in undeclared:
        if overrides_method(name):
            raise Unsendable(name, CANNOT_BE_SET)
    if tool.siblings:
        _refuse_other_routes(tool.siblings, route, request.path, undeclared)
    return request


def _refuse_losses(tool: Tool, arguments: dict[str, Any], request: HttpRequest) -> None:
    for name, value in arguments.items():
        # A null is how a model in strict mode leaves an argument out.
        matters = name in tool.schema.required or (tool.effect is not Effect.READ and value is not None)
        if matters and name in request.lost:
            raise Unsendable(name, WOULD_BE_LOST)
        if (name in request.lost or name in request.nulls) and tool.null_may_clear(name):
            raise Unsendable(name, _NO_NULL_IN_FORMS)


def _refuse_other_routes(siblings: Siblings, route: HttpRoute, path: str, undeclared: dict[str, Any]) -> None:
    if route.template.names and (placeholder := siblings.captor(route.template, path)):
        raise Unsendable(route.argument_for(placeholder), _OTHER_ROUTE)
    if undeclared and (selectors := siblings.selectors(path)):
        for name, value in undeclared.items():
            if (chosen := selectors.get(name.casefold())) and name not in route.template.names:
                items = value if isinstance(value, list) else [value]
                if any(as_text(item).casefold() in chosen for item in items):
                    raise Unsendable(name, _OTHER_ROUTE)
