"""openapi-core, reading the vendor's own document, accepts what a running gateway sent.

SAMPLE=all tries every operation. It takes minutes, and also reports the few where the generator or the validator errs.
"""

import gzip
import json
import os
import tarfile
from functools import partial
from random import Random
from urllib.parse import parse_qsl, unquote, urlencode

import pytest

from callgate_registry.openapi.document import parse
from tests.support.gateway import bearer
from tests.support.generated_arguments import generate
from tests.support.needs import module, shared_data

SAMPLE = os.environ.get("SAMPLE", "25")
METHODS = ("get", "head", "post", "put", "patch", "delete", "options")
JSON_PATCH = "application/json-patch+json"
PATCHES = (
    JSON_PATCH,
    "application/merge-patch+json",
    "application/strategic-merge-patch+json",
    "application/apply-patch+yaml",
)
# Their schemas have a $ref in place of a map of properties, which is not OpenAPI, and the validator cannot read them.
UNREADABLE = {f"loadBalancers_{name}" for name in ("create", "update", "add_droplets", "remove_droplets")}
SWAGGER_SCHEMA = ("type", "format", "enum", "items")


def stripe(folder):
    document = parse(gzip.decompress(shared_data("openapi-large/stripe.yaml.gz").read_bytes()))
    (folder / "stripe.json").write_text(json.dumps(document))
    return folder / "stripe.json", module("jsonschema_path").SchemaPath.from_dict(document)


def digitalocean(folder):
    with tarfile.open(shared_data("openapi-large/digitalocean.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    path = folder / "specification" / "DigitalOcean-public.v2.yaml"
    return path, module("jsonschema_path").SchemaPath.from_file_path(str(path), resolved_cache_maxsize=4096)


def kubernetes(folder):
    """The validator does not read Swagger 2.0, so it is given the same facts in OpenAPI 3.0's places."""
    (folder / "kubernetes.json").write_bytes(
        gzip.decompress(shared_data("openapi-large/kubernetes.json.gz").read_bytes())
    )
    document = json.loads((folder / "kubernetes.json").read_bytes())
    paths = {}
    for path, item in document["paths"].items():
        for method in item.keys() & METHODS:
            operation = paths.setdefault(path, {})[method] = {
                "operationId": item[method]["operationId"],
                "parameters": [],
            }
            for each in item.get("parameters", []) + item[method].get("parameters", []):
                each = document["parameters"][each["$ref"].rpartition("/")[2]] if "$ref" in each else each
                if each["in"] == "body":
                    content = {name: {"schema": each["schema"]} for name in item[method]["consumes"]}
                    if JSON_PATCH in content:  # RFC 6902 says what Swagger 2.0 cannot.
                        content[JSON_PATCH] = {"schema": {"type": "array", "items": {"required": ["op"]}}}
                    operation["requestBody"] = {"content": content, "required": each.get("required", False)}
                else:
                    operation["parameters"].append(
                        each | {"schema": {key: each[key] for key in SWAGGER_SCHEMA if key in each}}
                    )
    for schema in document["definitions"].values():
        if schema.get("format") == "int-or-string":
            schema.pop("type")
    upgraded = {
        "openapi": "3.0.3",
        "servers": [{"url": "https://cluster"}],
        "paths": paths,
        "definitions": document["definitions"],
    }
    return folder / "kubernetes.json", module("jsonschema_path").SchemaPath.from_dict(upgraded)


def as_texts(value):
    if isinstance(value, dict):
        return {key: as_texts(member) for key, member in value.items()}
    if isinstance(value, list):
        return [as_texts(item) for item in value]
    return value if isinstance(value, str) else json.dumps(value)


def read_brackets(arguments, explode, name, schema_type, location):
    """openapi-core reads one level of a[b][0]. qs reads them all, but as text, so the types are taken from the call."""
    qs = module("qs_codec")
    pairs = [(key, text) for key, text in location.items(multi=True) if key.partition("[")[0] == name]
    read = qs.decode(urlencode(pairs), qs.DecodeOptions(depth=32, parameter_limit=10_000))[name]
    given = arguments.get(f"body_{name}", arguments.get(name))
    assert read == as_texts(given)
    return given


def faults(spec, server, received, arguments):
    core, styles = module("openapi_core"), module("openapi_core.deserializing.styles")
    casters = module("openapi_core.casting.schemas").oas30_write_schema_casters_factory
    readers = styles.style_deserializers | {"deepObject": partial(read_brackets, arguments)}
    validator = core.V30RequestValidator(
        spec,
        style_deserializers_factory=styles.StyleDeserializersFactory(casters, readers),
        extra_media_type_deserializers=dict.fromkeys((*PATCHES, "*/*"), json.loads),
    )
    path, _, query = received.target.partition("?")
    request = module("openapi_core.testing").MockRequest(
        server,
        received.method,
        unquote(path),
        args=parse_qsl(query, keep_blank_values=True),
        headers=dict(received.headers),
        data=received.body,
        content_type=received.headers.get("Content-Type", ""),
    )
    return [f"{error}: {error.__cause__}"[:600] for error in validator.iter_errors(request)]


@pytest.mark.parametrize("load", [stripe, kubernetes, digitalocean])
async def test_an_independent_validator_accepts_what_was_sent(start, api, tmp_path, load):
    path, spec = load(tmp_path)
    random = Random(1)
    routes = [(route, method) for route, item in (spec / "paths").items() for method in METHODS if method in item]
    servers = {}
    for route, method in routes if SAMPLE == "all" else random.sample(routes, int(SAMPLE)):
        operation = spec / "paths" / route / method
        holder = operation if "servers" in operation else spec
        servers[(operation / "operationId").read_value()] = (holder / "servers" / 0 / "url").read_value().rstrip("/")
    servers = {name: url for name, url in servers.items() if name not in UNREADABLE}
    upstream = {"url": api.url, "openapi": str(path), "prefix": "", "operations": list(servers)}
    gateway = await start(upstreams={"api": upstream | {"headers": {"Authorization": "Bearer upstream-token-0123"}}})
    tools = (await gateway.http.get("/v1/tools", headers=bearer("alice"))).json()["tools"]
    assert len(tools) == len(servers)
    found = {}
    for tool in tools:
        arguments = generate(tool["input_schema"], Random(tool["name"]))
        if arguments and isinstance(arguments.get("body"), list) != (arguments.get("content_type") == JSON_PATCH):
            arguments.pop("content_type", None)  # The schema lists bodies and media types, but does not pair them.
        answer = await gateway.call(tool["name"], arguments)
        if not answer["success"]:
            found[tool["name"]] = [arguments is None, answer["error"].get("violations") or answer["error"]]
        elif errors := faults(
            spec, servers.get(tool["name"]) or (spec / "servers" / 0 / "url").read_value(), api.received[-1], arguments
        ):
            found[tool["name"]] = errors
    assert not found
