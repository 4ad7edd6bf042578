import json
from hashlib import sha256

import pytest
from aiohttp import web

from tests.support.gateway import tool

TOKENS = [
    "ghp_" + "canary" * 6,
    "sk-proj-" + "canary" * 6,
    "AKIA" + "CANARY1234567890",
    "eyJcanary12345.eyJcanary12345.canary",
    "postgres://app:canary@db/x",
    "Bearer " + "canary" * 4,
    "-----BEGIN RSA PRIVATE KEY-----\ncanary\n-----END RSA PRIVATE KEY-----",
    "ACME-canary-42",
]


async def test_long_values_are_stored_cut_with_their_size_and_hash(start, api):
    gateway = await start(tool("save", "POST"))
    body = json.dumps({"rows": list(range(100_000)), "total": 5}).encode()
    api.next("/save", web.Response(body=body, content_type="application/json"))
    await gateway.call("save", {"text": "x" * 500_000, "path": "/a"})
    [record] = gateway.audit()
    assert record["arguments"]["path"] == "/a"
    assert record["arguments"]["text"].endswith("x[cut: 500,000 characters in all]")
    assert record["arguments_cut"]["bytes"] == len(api.received[0].body)
    assert (record["result"]["total"], record["result"]["rows"][-1][:5]) == (5, "[cut:")
    assert record["result_cut"] == {"bytes": len(body), "sha256": sha256(body).hexdigest()}
    assert len(json.dumps(record)) < 20_000


@pytest.mark.parametrize("token", TOKENS)
async def test_tokens_are_known_by_their_shape_or_a_teams_own_pattern(start, token):
    gateway = await start(tool("save", "POST"), audit={"redact_patterns": [r"ACME-\w+-\d+"]})
    await gateway.call("save", {"note": f"use {token} to log in"})
    assert b"canary" not in gateway.stored_bytes().lower()
    assert gateway.audit()[0]["arguments"]["note"].endswith(" to log in")


async def test_a_cut_never_leaves_half_of_a_secret(start, api):
    gateway = await start(tool("read", loop=False), audit={"max_bytes": 256})
    for offset in [*range(230, 260, 3), *range(1250, 1280, 3)]:
        api.next("/read", web.Response(text=" " * offset + TOKENS[0] + " " * 5000))
        await gateway.call("read")
    assert b"ghp_c" not in gateway.stored_bytes()
