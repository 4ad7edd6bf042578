"""The request for a call to an HTTP tool, whether it was written by hand or imported."""

from typing import Any

from callgate_registry import routes
from callgate_registry.definition import Effect
from callgate_registry.routes import HttpRequest, HttpRoute, Unsendable, as_text, overrides_method
from callgate_registry.tool import Tool

_OTHER_ROUTE = "This value would lead to another operation of the service."
_NO_NULL_IN_FORMS = "A form cannot carry a null, so nothing would be cleared. To keep the present value, leave it out."


def build_request(tool: Tool, route: HttpRoute, arguments: dict[str, Any]) -> HttpRequest:
    """Raises Unsendable where the service would read the request as another call than the one that policy judges."""
    request = route.build(arguments, encoded_slashes=tool.settings.encoded_slashes)
    if tool.response_headers or tool.settings.response_headers:
        request.response_headers = tool.response_headers.union(map(str.lower, tool.settings.response_headers))
    if request.lost or request.nulls:
        _refuse_losses(tool, arguments, request)
    if not arguments.keys() <= tool.schema.properties.keys():
        _refuse_undeclared(tool, route, request.path, arguments)
    may_stray = tool.is_contested or (route.template.names and request.path.endswith("/"))
    if may_stray and tool.siblings and (placeholder := tool.siblings.captor(route.template, request.path)):
        raise Unsendable(route.argument_for(placeholder), _OTHER_ROUTE)
    return request


def _refuse_losses(tool: Tool, arguments: dict[str, Any], request: HttpRequest) -> None:
    for name, value in arguments.items():
        # A null is how a model in strict mode leaves an argument out.
        matters = name in tool.schema.required or (tool.effect is not Effect.READ and value is not None)
        if matters and name in request.lost:
            raise Unsendable(name, routes.WOULD_BE_LOST)
        if (name in request.lost or name in request.nulls) and tool.null_may_clear(name):
            raise Unsendable(name, _NO_NULL_IN_FORMS)


def _refuse_undeclared(tool: Tool, route: HttpRoute, path: str, arguments: dict[str, Any]) -> None:
    selectors = tool.siblings.selectors(path) if tool.siblings else {}
    for name in sorted(arguments.keys() - tool.schema.properties.keys()):
        if overrides_method(name):
            raise Unsendable(name, routes.CANNOT_BE_SET)
        if (chosen := selectors.get(name.casefold())) and name not in route.template.names:
            items = arguments[name] if isinstance(arguments[name], list) else [arguments[name]]
            if any(as_text(item).casefold() in chosen for item in items):
                raise Unsendable(name, _OTHER_ROUTE)
