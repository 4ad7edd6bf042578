"""The catalogues, and the deployment that serves one beside another agent's small tool."""

import gzip
import json
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.speed.service import SCHEMA, Json
from benchmarks.speed.traffic import KEY
from benchmarks.stalls.inputs import HEAVY_KEY

DOCUMENTS = {"stripe": "stripe.yaml.gz", "kubernetes": "kubernetes.json.gz", "digitalocean": "digitalocean.tar.gz"}
GENERATED = ("written", "imported")

_LOOKUP = {"effect": "read", "http": {"method": "GET", "path": "/items/{item}"}, "when_not_to_use": "For prices."}


@dataclass(frozen=True)
class Catalogue:
    document: Path | None = None
    tools: list[Json] = field(default_factory=list)

    def write(self, folder: Path, reader_port: int, heavy_port: int) -> Path:
        heavy = {"url": f"http://127.0.0.1:{heavy_port}"} | ({"openapi": str(self.document)} if self.document else {})
        settings = {
            "agents": {"reader": {"key": KEY}, "heavy": {"key": HEAVY_KEY}},
            "upstreams": {"light": {"url": f"http://127.0.0.1:{reader_port}"}, "api": heavy},
        }
        rules = [
            {"id": "reader", "decision": "allow", "agents": ["reader"], "upstreams": ["light"]},
            {"id": "heavy", "decision": "allow", "agents": ["heavy"], "upstreams": ["api"]},
        ]
        tools = [_tool("lookup", "light", SCHEMA), *self.tools]
        files = {"callgate.yaml": settings, "tools/stock.json": tools, "policies/stock.json": {"rules": rules}}
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=1))
        return folder / "callgate.yaml"


def unpacked(archive: Path, folder: Path) -> Catalogue:
    if archive.name.endswith(".tar.gz"):
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        return Catalogue(next(folder.glob("*/*.yaml")))
    (document := folder / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    return Catalogue(document)


def generated(kind: str, count: int, folder: Path) -> Catalogue:
    """No two schemas are the same."""
    schemas = [SCHEMA | {"maxProperties": 3 + n} for n in range(count)]
    if kind == "written":
        return Catalogue(tools=[_tool(f"lookup_{n}", "api", schema) for n, schema in enumerate(schemas)])
    paths = {}
    for n, schema in enumerate(schemas):
        body = {"content": {"application/json": {"schema": schema}}}
        paths[f"/orders{n}"] = {"post": {"operationId": f"order_{n}", "requestBody": body, "responses": {"200": body}}}
    (document := folder / "openapi.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    return Catalogue(document)


def _tool(name: str, upstream: str, schema: Json) -> Json:
    return {"name": name, "description": "Stock.", "upstream": upstream, "input_schema": schema, **_LOOKUP}
