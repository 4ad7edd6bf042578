"""The routes as an OpenAPI 3.1 document."""

import re
from collections import defaultdict
from importlib.metadata import version
from typing import Any

import msgspec

from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.openapi.routes import OPERATIONS, Operation
from callgate_gateway.core.errors import HTTP_STATUS

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_KEYS = {
    "agent": "An agent's key or token.",
    "operator": "An operator's key or token. Each operation names the least role: auditor, approver or admin.",
}


class _Schemas:
    def __init__(self) -> None:
        self.named: Json = {}

    def of(self, *types: Any) -> Json:
        schemas, named = msgspec.json.schema_components(types, ref_template=_REFERENCE)
        self.named |= named
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}

    def content(self, *types: Any) -> Json:
        return {"content": {"application/json": {"schema": self.of(*types)}}}


def build() -> Json:
    schemas, paths = _Schemas(), defaultdict[str, Json](dict)
    for operation in OPERATIONS:
        method, path = operation.route.split()
        paths[path][method.lower()] = _describe(operation, schemas)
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


def _describe(operation: Operation, schemas: _Schemas) -> Json:
    described: Json = {"operationId": operation.id, "summary": operation.summary}
    if operation.key:
        described["security"] = [{"agent": []} if operation.key == "agent" else {"operator": [operation.key]}]
    in_path = dict.fromkeys(re.findall(r"\{(\w+)\}", operation.route), str)
    described["parameters"] = [
        {"name": name, "in": place, "required": place == "path", "schema": schemas.of(kind)}
        for place, given in (("path", in_path), ("query", operation.query), ("header", operation.headers))
        for name, kind in given.items()
    ]
    if operation.body:
        fields = msgspec.structs.fields(operation.body) if issubclass(operation.body, msgspec.Struct) else ()
        described["requestBody"] = schemas.content(operation.body) | {"required": any(f.required for f in fields)}
    return described | {"responses": _responses(operation, schemas)}


def _responses(operation: Operation, schemas: _Schemas) -> Json:
    if operation.answers is None:
        return {"default": {"description": "An answer in that protocol, or a Failure.", "content": {"*/*": {}}}}
    if isinstance(operation.answers, str):
        content = {"content": {operation.answers: {"schema": {"type": "string"}}}}
    else:
        content = schemas.content(*operation.answers)
    responses = {"200": {"description": "Done."} | content, "default": {"$ref": "#/components/responses/Failure"}}
    if operation.answers == (shapes.READINESS,):
        responses["503"] = {"description": "Not ready."} | content
    return responses
