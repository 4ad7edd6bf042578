import pytest

from tests.support.mcp_wire import initialize_params, legacy

PAGE = "https://app.example"
ASKED = "authorization,content-type,mcp-param-region,mcp-session-id,x-run-id"


@pytest.fixture
async def gateway(start):
    return await start(allowed_origins=[PAGE])


def preflight(gateway, path, origin=PAGE, method="POST"):
    headers = {"origin": origin, "access-control-request-method": method, "access-control-request-headers": ASKED}
    return gateway.http.options(path, headers=headers)


async def test_a_preflight_needs_no_key_and_is_not_counted_as_a_bad_one(gateway):
    for path in ("/mcp", "/mcp/", "/runs/a/b/mcp", "/.well-known/oauth-protected-resource/mcp"):
        for origin, method in [(PAGE, "POST"), (PAGE, "DELETE"), ("http://localhost:6274", "GET")]:
            response = await preflight(gateway, path, origin, method)
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)
            assert response.headers["access-control-allow-headers"] == ASKED
            assert "access-control-allow-credentials" not in response.headers
    assert gateway.audit() == []


async def test_other_origins_and_other_routes_are_granted_nothing(gateway):
    for origin in ("https://app.example.test", "http://app.example", "null"):
        response = await preflight(gateway, "/mcp", origin)
        assert (response.status_code, response.headers.get("access-control-allow-origin")) == (403, None)
    for path in ("/admin/status", "/console", "/v1/tools"):
        assert "access-control-allow-origin" not in (await preflight(gateway, path)).headers
    await gateway.reload(allowed_origins=[])
    assert (await preflight(gateway, "/mcp")).status_code == 403


@pytest.mark.parametrize(
    ("agent", "status", "needed"), [("alice", 200, "mcp-session-id"), ("nobody", 401, "www-authenticate")]
)
async def test_a_page_can_read_the_answer_and_the_header_that_it_needs(gateway, agent, status, needed):
    request = legacy(None, agent=agent, id=0, method="initialize", params=initialize_params())
    request["headers"]["origin"] = PAGE
    response = await gateway.http.post("/mcp", **request)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, PAGE)
    assert needed in response.headers and needed in response.headers["access-control-expose-headers"].lower()
    assert response.headers["vary"] == "Origin"
