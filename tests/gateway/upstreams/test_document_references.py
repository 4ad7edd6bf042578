import gzip
import json
import os
import tarfile

import pytest

from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.pipeline.snapshot_manager import inspect
from callgate_registry.openapi import document as documents
from tests.support.gateway import write_deployment
from tests.support.needs import shared_data
from tests.support.openapi import INTEGER, STRING, body, document, imported, operation, parameter, record

PRIVATE = {"description": "private words", "type": "string"}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def using(*references, **more):
    uses = {f"/r{n}": {"post": operation(id=f"r{n}", body=body({"$ref": each}))} for n, each in enumerate(references)}
    return document({"/ping": {"get": operation(id="ping")}, **uses}) | more


async def inspected(folder, name="api.json", **settings):
    config = write_deployment(folder, upstreams={"api": {"url": "http://127.0.0.1:1", "openapi": name}}, **settings)
    snapshot = await inspect(load_deployment(config))
    tools = {name.removeprefix("api_"): tool for name, tool in snapshot.tools.items() if tool.upstream == "api"}
    return tools, "\n".join(problem.message for problem in snapshot.problems)


async def test_each_reference_is_relative_to_the_file_that_holds_it(tmp_path):
    node = record(next={"$ref": "#/a~1b%20c"}, owner={"$ref": "../api.json#/components/schemas/Owner"})
    put = operation({"$ref": "../id.json"}, id="put", body=body({"$ref": "../my%20models/node.json#/a~1b%20c"}))
    files = {
        "api.json": document({"/nodes/{id}": {"$ref": "paths/node.json"}}, schemas={"Owner": INTEGER}),
        "paths/node.json": {"put": {"$ref": "put.json"}},
        "paths/put.json": put | {"description": {"$ref": "../words.json#/put"}},
        "words.json": {"put": "Replaces a node."},
        "id.json": parameter("id", "path", INTEGER),
        "my models/node.json": {"a/b c": node},
    }
    write(tmp_path, files)
    tools, problems = await inspected(tmp_path)
    assert tools["put"].description == "Replaces a node.", problems
    assert not tools["put"].schema.violations({"id": 1, "next": {"next": {"owner": 2}}})
    assert tools["put"].schema.violations({"id": 1, "next": {"next": {"owner": "x"}}})


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        ("../outside.json", "outside"),
        ("a/../../outside.json", "outside"),
        ("%2e%2e/outside.json", "outside"),
        ("..%2Foutside.json", "outside"),
        ("{folder}/inside.json", "outside"),
        ("file://{folder}/inside.json", "outside"),
        ("http://127.0.0.1:1/inside.json", "outside"),
        ("in%00side.json", "outside"),
        ("link.json", "leaves"),
        ("callgate.yaml", "gateway's own"),
        ("alias.json#/agents", "gateway's own"),
        ("callgate.env", "gateway's own"),
        ("state/kept.json", "gateway's own"),
        ("key.pem", "does not end with"),
        (".hidden.json", "hidden"),
        ("pipe.json", "not a regular file"),
        ("missing.json", '"missing.json" cannot be read'),
        ("inside.json#/nothing", "is not in the document"),
        ("loop.json", "refers only to itself"),
    ],
)
async def test_a_reference_that_cannot_be_followed_costs_only_its_operation(tmp_path, reference, reason):
    folder = tmp_path / "settings"
    private = dict.fromkeys(["../outside.json", "inside.json", "state/kept.json", "key.pem", ".hidden.json"], PRIVATE)
    write(folder, {"api.json": using(reference.format(folder=folder)), "loop.json": {"$ref": "loop.json"}, **private})
    (folder / "callgate.env").write_text("A=b\n")
    (folder / "link.json").symlink_to("../outside.json")
    (folder / "alias.json").symlink_to("callgate.yaml")
    os.mkfifo(folder / "pipe.json")
    tools, problems = await inspected(folder, state_dir="state")
    assert list(tools) == ["ping"]
    assert reason in problems


async def test_the_links_of_a_config_map_are_followed(tmp_path):
    write(tmp_path / "..2027_01_01", {"api.json": using("models/pet.json"), "models/pet.json": record(name=STRING)})
    (tmp_path / "..data").symlink_to("..2027_01_01")
    for name in ("api.json", "models"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    assert set((await inspected(tmp_path))[0]) == {"ping", "r0"}


async def test_a_document_names_itself_and_its_neighbours_by_self(tmp_path):
    own = {"openapi": "3.2.0", "$self": "https://example.com/v1/api", "components": {"schemas": {"A": STRING}}}
    references = "https://example.com/v1/api#/components/schemas/A", "/v1/pet.json", "pet.json", "/v2/pet.json"
    write(tmp_path, {"api.json": using(*references, **own), "pet.json": STRING})
    assert set((await inspected(tmp_path))[0]) == {"ping", "r0", "r1", "r2"}


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_TOTAL_BYTES"])
async def test_the_files_are_bounded(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(documents, limit, 1)
    write(tmp_path, {"api.json": using("a.json", "b.json"), "a.json": STRING, "b.json": STRING})
    tools, problems = await inspected(tmp_path)
    assert set(tools) == {"ping", "r0"} and "past the limit" in problems


async def test_a_file_that_arrives_or_is_edited_is_read(start, api, tmp_path):
    write(tmp_path, {"api.json": document({"/a": {"get": {"$ref": "a.json"}}})})
    gateway = await start(upstreams={"api": {"url": api.url, "openapi": "../api.json"}})
    for name in ("first", "second"):
        write(tmp_path, {"a.json": operation(id=name)})
        await gateway.until_listed(f"api_{name}")
    assert await gateway.outcome("api_second") == "success"


def test_openapi_3_2_has_more_methods_and_shared_media_types():
    shared = {"required": True, "content": {"application/json": {"$ref": "#/components/mediaTypes/Filter"}}}
    others = {method: operation(id=method.lower()) for method in ("PURGE", "CONNECT", "GET /x")}
    item = {"query": operation(id="find", body=shared), "additionalOperations": others}
    result = imported(document({"/a": item}, "3.2.0", mediaTypes={"Filter": {"schema": record(text=STRING)}}))
    find, purge = result.tools
    assert (find.route.method, find.effect, list(find.schema.properties)) == ("QUERY", "read", ["text"])
    assert (purge.route.method, purge.effect) == ("PURGE", "write")
    assert set(result.set_aside) == {"connect", "get /x"}


def test_a_suffix_tells_operations_apart_and_is_not_sent():
    result = imported(document({"/a": {"post": {}}, "/a#again": {"post": {}}}))
    sent = {tool.name: tool.route.build({}, encoded_slashes=False).path for tool in result.tools}
    assert sent == {"post_a": "/a", "post_a_again": "/a"}


def test_an_operation_with_a_server_of_its_own_is_a_warning():
    usual, other = [{"url": "https://api.example"}], [{"url": "https://files.example"}]
    paths = {"/a": {"get": operation(id="a", servers=usual)}, "/b": {"servers": other, "get": operation(id="b")}}
    (warning,) = imported(document(paths) | {"servers": usual}).warnings
    assert 'gives b the server "https://files.example"' in warning


@pytest.mark.parametrize(
    ("archive", "operations"), [("digitalocean.tar.gz", 659), ("kubernetes.json.gz", 1123), ("stripe.yaml.gz", 468)]
)
async def test_nearly_every_operation_of_a_large_document_is_imported(tmp_path, archive, operations):
    source, name = shared_data(f"openapi-large/{archive}"), archive.removesuffix(".gz")
    if name.endswith(".tar"):
        with tarfile.open(source) as files:
            files.extractall(tmp_path, filter="data")
        name = "specification/DigitalOcean-public.v2.yaml"
    else:
        (tmp_path / name).write_bytes(gzip.decompress(source.read_bytes()))
    tools, problems = await inspected(tmp_path, name)
    assert operations * 0.99 <= len(tools) <= operations, problems
