"""A real FastAPI app, through the document that it serves."""

from typing import Annotated

import httpx
import pytest
from pydantic import BaseModel

from callgate_gateway.app import listen, serve_asgi
from tests.support.gateway import NO_TLS, bearer
from tests.support.needs import module


class Item(BaseModel):
    name: str
    price: float | None = None
    parts: list["Item"] = []


@pytest.fixture
async def shop():
    fastapi = module("fastapi")
    module("python_multipart")
    app = fastapi.FastAPI(generate_unique_id_function=lambda route: route.name)

    @app.get("/items")
    async def search(
        tags: Annotated[list[int] | None, fastapi.Query()] = None,
        cheap: bool = False,
        x_trace: Annotated[str | None, fastapi.Header()] = None,
    ):
        return {"tags": tags, "cheap": cheap, "trace": x_trace}

    @app.put("/items/{name}", status_code=201)
    async def store(name: str, item: Item) -> dict[str, Item]:
        if name == "taken":
            raise fastapi.HTTPException(409, "Taken.")
        return {name: item}

    @app.post("/notes")
    async def note(text: Annotated[str, fastapi.Form()], stars: Annotated[int, fastapi.Form()]):
        return [text, stars]

    @app.post("/photos")
    async def upload(photo: fastapi.UploadFile, caption: Annotated[str, fastapi.Form()]):
        return [photo.filename, photo.content_type, (await photo.read()).hex(), caption]

    async with serve_asgi(app, listen("127.0.0.1:0")) as url:
        yield url


@pytest.fixture
async def gateway(shop, start):
    return await start(upstreams={"shop": {"url": shop, "openapi": f"{shop}/openapi.json", "repair": False}})


async def test_each_operation_works_as_a_tool(gateway):
    part = {"name": "leg", "price": None, "parts": []}
    photo = {"filename": "a.png", "content_type": "image/png", "base64": "/wA="}
    for name, arguments, result in [
        ("search", {"tags": [1, 2], "x-trace": "t"}, {"tags": [1, 2], "cheap": False, "trace": "t"}),
        ("store", {"name": "a b", "body_name": "leg", "parts": [part]}, {"a b": {**part, "parts": [part]}}),
        ("note", {"text": "é & +", "stars": 5}, ["é & +", 5]),
        ("upload", {"photo": photo, "caption": "é"}, ["a.png", "image/png", "ff00", "é"]),
    ]:
        answer = await gateway.call(f"shop_{name}", arguments)
        assert (answer.get("result"), answer.get("notes")) == (result, []), answer


async def test_a_client_changes_only_its_base_url_and_key(gateway, shop):
    async def session(base_url, headers):
        async with httpx.AsyncClient(base_url=base_url, headers=headers, verify=NO_TLS, trust_env=False) as client:
            responses = [
                await client.get("/items", params={"tags": [1], "cheap": True}, headers={"X-Trace": "t"}),
                await client.put(
                    "/items/a b", json={"name": "b", "price": 1.5, "parts": [{"name": "c", "price": None}]}
                ),
                await client.put("/items/taken", json={"name": "b"}),
                await client.post("/notes", data={"text": "é & +", "stars": 5}),
                await client.post(
                    "/photos", data={"caption": "é"}, files={"photo": ("é.png", b"\xff\r\n", "image/png")}
                ),
            ]
        return [(each.status_code, each.headers["Content-Type"], each.content) for each in responses]

    direct = await session(shop, {})
    assert [status for status, _, _ in direct] == [200, 201, 409, 200, 200]
    assert await session(f"{gateway.url}/proxy/shop", bearer("alice")) == direct
