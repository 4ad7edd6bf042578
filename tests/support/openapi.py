"""Small OpenAPI documents, and a gateway in front of one."""

import json

import pytest

from callgate_registry.openapi import Options, import_openapi

STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"


def array(items):
    return {"type": "array", "items": items}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def parameter(name, place="query", schema=STRING, **more):
    return {"name": name, "in": place, "schema": schema, **more}


def body(schema, media="application/json", required=True, **more):
    return {"required": required, "content": {media: {"schema": schema, **more}}}


def operation(*parameters, id="op", body=None, **more):
    return {"operationId": id, "parameters": list(parameters), **({"requestBody": body} if body else {}), **more}


def document(paths, version="3.0.3", **components):
    return {"openapi": version, "paths": paths, "components": components}


def imported(document, **options):
    return import_openapi("api", json.dumps(document).encode(), Options(**options))


@pytest.fixture
def start_with(start, api, tmp_path):
    """Starts a gateway whose upstream `api` has this document. Its tools keep their own names."""

    async def start_with(document, *tools, upstream=None, **files):
        path = tmp_path / "document.json"
        path.write_text(json.dumps(document))
        settings = {"url": api.url, "openapi": "../document.json", "prefix": "", **(upstream or {})}
        return await start(*tools, upstreams={"api": settings}, **files)

    return start_with
