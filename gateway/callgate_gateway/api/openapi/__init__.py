"""/openapi.json: the routes as an OpenAPI 3.1 document. It says nothing of a deployment, so it needs no key."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from inspect import cleandoc
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.routing import ApiRoute
from callgate_gateway.core.errors import HTTP_STATUS

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_KEYS = {
    "agent": "An agent's key or token.",
    "operator": "An operator's key or token. Each operation names the least role: auditor, approver or admin.",
}


def openapi_route() -> ApiRoute:
    encoded = b""

    async def get_openapi(request: Request) -> Response:
        """This document."""
        nonlocal encoded
        encoded = encoded or msgspec.json.encode(await asyncio.to_thread(_build, request.app.routes))
        return Response(encoded, media_type="application/json")

    return ApiRoute("GET /openapi.json", get_openapi, None, dict)


class _Schemas:
    def __init__(self) -> None:
        self.named: Json = {}

    def of(self, *types: Any) -> Json:
        schemas, named = msgspec.json.schema_components(types, ref_template=_REFERENCE)
        self.named |= named
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}

    def content(self, *types: Any) -> Json:
        return {"content": {"application/json": {"schema": self.of(*types)}}}


def _build(routes: Iterable[BaseRoute]) -> Json:
    schemas, paths = _Schemas(), defaultdict[str, Json](dict)
    for route in (route for route in routes if isinstance(route, ApiRoute)):
        for method in map(str.lower, route.published_methods):
            name = f"{route.name}_{method}" if len(route.published_methods) > 1 else route.name
            paths[route.published_path][method] = {"operationId": name} | _describe(route, schemas)
    statuses = ", ".join(f"{code} {status}" for code, status in HTTP_STATUS.items())
    retry_after = {"description": "The error's retry_after, if it has one.", "schema": {"type": "integer"}}
    failure = {"description": f"The status follows the code: {statuses}.", "headers": {"Retry-After": retry_after}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Callgate", "version": version("callgate")},
        "paths": paths,
        "components": {
            "responses": {"Failure": failure | schemas.content(shapes.FAILURE)},
            "schemas": schemas.named,
            "securitySchemes": {
                name: {"type": "http", "scheme": "bearer", "description": text} for name, text in _KEYS.items()
            },
        },
    }


def _describe(route: ApiRoute, schemas: _Schemas) -> Json:
    summary, _, description = cleandoc(route.summary or "").partition("\n\n")
    described: Json = {"summary": summary, "description": description} if description else {"summary": summary}
    if route.key:
        described["security"] = [{"agent": []} if route.key == "agent" else {"operator": [route.key]}]
    in_path = dict.fromkeys(re.findall(r"\{(\w+)\}", route.published_path), str)
    described["parameters"] = [
        {"name": name, "in": place, "required": place == "path", "schema": schemas.of(kind)}
        for place, given in (("path", in_path), ("query", route.query), ("header", route.headers))
        for name, kind in given.items()
    ]
    if route.body:
        fields = msgspec.structs.fields(route.body) if issubclass(route.body, msgspec.Struct) else ()
        described["requestBody"] = schemas.content(route.body) | {"required": any(f.required for f in fields)}
    return described | {"responses": _responses(route, schemas)}


def _responses(route: ApiRoute, schemas: _Schemas) -> Json:
    if not route.answers:
        return {"default": {"description": "An answer in that protocol, or a Failure.", "content": {"*/*": {}}}}
    if isinstance(route.answers[0], str):
        content = {"content": {route.answers[0]: {"schema": {"type": "string"}}}}
    else:
        content = schemas.content(*route.answers)
    responses = {"200": {"description": "Done."} | content, "default": {"$ref": "#/components/responses/Failure"}}
    if route.answers == (shapes.READINESS,):
        responses["503"] = {"description": "Not ready."} | content
    return responses
