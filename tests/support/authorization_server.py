"""A real authorization server (oidc-provider) on loopback, and upstreams that ask it about every token."""

import base64
import hashlib
import re
import secrets
import subprocess
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import parse_qsl, urlsplit

import httpx
from aiohttp import web
from starlette.responses import JSONResponse

from tests.support import needs
from tests.support.gateway import CLIENT_SECONDS, NO_TLS
from tests.support.http_service import HttpService
from tests.support.mcp_server import Fixture, http_server

PEERS = needs.ROOT / "tests" / "conformance"
EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
METADATA = "/.well-known/oauth-protected-resource"
_NOWHERE = "http://127.0.0.1/callback"  # Read from a redirect, and never opened.


def web_client(**options):
    return httpx.AsyncClient(timeout=CLIENT_SECONDS, verify=NO_TLS, trust_env=False, **options)


@contextmanager
def authorization_server_process():
    """Yields the issuer."""
    if not (PEERS / "node_modules" / "oidc-provider").exists():
        needs.missing("oidc-provider is not installed: run `npm install --prefix tests/conformance`")
    command = [PEERS / "node_modules" / ".bin" / "node", PEERS / "authorization_server.js"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line.split()[1] for line in process.stdout if line.startswith("issuer "))
        finally:
            process.kill()


@asynccontextmanager
async def authorization_server(url):
    async with web_client(base_url=url) as http:
        server = AuthorizationServer(url, http)
        await server.control("reset")
        server.inspector = await server.register()
        yield server


class AuthorizationServer:
    def __init__(self, url, http):
        self.url = url
        self.token_url = f"{url}/token"
        self.jwt_settings = {"issuer": url, "audience": "callgate"}
        self._http = http

    async def control(self, name, **query):
        return (await self._http.get(f"/test/{name}", params=query)).raise_for_status().json().get("value")

    async def register(self, *redirect_uris, **metadata):
        """A new client that may use every grant, as `auth` settings. `metadata` is that of RFC 7591."""
        grants = ["client_credentials", EXCHANGE, *(["authorization_code", "refresh_token"] if redirect_uris else [])]
        usual = {
            "grant_types": grants,
            "redirect_uris": redirect_uris,
            "response_types": ["code"] * bool(redirect_uris),
        }
        answer = await self._http.post("/reg", json=usual | metadata)
        assert answer.status_code == 201, answer.text
        return {name: value for name, value in answer.json().items() if name in ("client_id", "client_secret")}

    async def requests(self, route="token"):
        """This test's requests to the `token` or `revocation` endpoint: each form, with `status` and `answer`."""
        return [request for request in await self.control("requests") if request["route"] == route]

    async def outage(self, status=503):
        """Everything but introspection answers with this status. 0 ends the outage."""
        await self.control("outage", status=status)

    async def expire(self, token):
        """Ends one access token early, and leaves its refresh token good."""
        await self.control("expire", token=token)

    async def introspect(self, token):
        answer = await self._http.post("/token/introspection", data={"token": token}, auth=_basic(self.inspector))
        return answer.json() if answer.status_code == 200 else {"active": False}

    async def approve(self, authorization_url, user):
        """Signs in and consents as a person would. Gives the address that the browser is sent back to."""
        async with web_client() as browser:
            answer = await browser.get(authorization_url)
            while True:
                if not answer.is_redirect:
                    prompt = re.search(r'name="prompt" value="(\w+)"', answer.text)
                    assert prompt, answer.text
                    answer = await browser.post(answer.url, data={"prompt": prompt[1], "login": user, "password": "x"})
                elif (onward := str(answer.next_request.url)).startswith(f"{self.url}/"):
                    answer = await browser.get(onward)
                else:
                    return onward

    async def jwt(self, user, **claims):
        """A token for calling the gateway, which that user gets by signing in. It lasts an hour by the real clock."""
        client, verifier = await self.register(_NOWHERE, token_claims=claims), secrets.token_urlsafe(32)
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
        query = {"client_id": client["client_id"], "response_type": "code", "scope": "read", "resource": "urn:callgate"}
        query |= {"redirect_uri": _NOWHERE, "code_challenge": challenge, "code_challenge_method": "S256"}
        back = await self.approve(httpx.URL(f"{self.url}/auth", params=query), user)
        form = {"grant_type": "authorization_code", "redirect_uri": _NOWHERE, "code_verifier": verifier}
        form["code"] = dict(parse_qsl(urlsplit(back).query))["code"]
        answer = await self._http.post("/token", data=form, auth=_basic(client))
        return answer.raise_for_status().json()["access_token"]

    @asynccontextmanager
    async def http_upstream(self):
        """An `HttpService` with a `guard`. It receives only the requests that have a good token."""
        service = HttpService()

        async def handle(request):
            if answer := await service.guard.answer(request.path, request.headers):
                return web.json_response(answer[0], status=answer[1], headers=answer[2])
            return await service.handle(request)

        runner = web.ServerRunner(web.Server(handle, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        service.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        service.guard = Guard(self, service.url, needs_audience=False)
        try:
            yield service
        finally:
            service.release()
            await runner.cleanup()

    @asynccontextmanager
    async def mcp_upstream(self, legacy=False):
        """The MCP `Fixture` with a `guard`."""
        async with http_server(legacy, kind=_GuardedFixture) as fixture:
            fixture.guard = Guard(self, fixture.url, needs_audience=True)
            yield fixture


class Guard:
    """Publishes an upstream's metadata (RFC 9728), and turns away tokens that are not live or not meant for it."""

    def __init__(self, server, resource, needs_audience):
        self.accepted = []  # What introspection said of each request's token, with `token` and `method`.
        self.rejected = []  # Tokens, or "" for none.
        self._server = server
        self._resource = resource
        self._audiences = {resource, f"{resource}/", *([] if needs_audience else [None])}

    async def answer(self, path, headers, method=None):
        """A body, status and headers, or None to let the request through."""
        if path.startswith(METADATA):
            about = {"resource": self._resource, "authorization_servers": [self._server.url]}
            return about | {"scopes_supported": ["read", "write"]}, 200, {}
        token = headers.get("authorization", "").removeprefix("Bearer ")
        facts = await self._server.introspect(token)
        if facts["active"] and facts.get("token_type") == "Bearer" and facts.get("aud") in self._audiences:
            self.accepted.append(facts | {"token": token, "method": method})
            return None
        self.rejected.append(token)
        place = urlsplit(self._resource)
        challenge = f'Bearer resource_metadata="http://{place.netloc}{METADATA}{place.path}"'
        return (
            {"error": "invalid_token"},
            401,
            {"WWW-Authenticate": challenge + ', error="invalid_token"' * bool(token)},
        )


class _GuardedFixture(Fixture):
    async def serve_request(self, manager, scope, receive, send):
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        if answer := await self.guard.answer(scope["path"], headers, scope["method"]):
            return await JSONResponse(*answer)(scope, receive, send)
        return await super().serve_request(manager, scope, receive, send)


def _basic(client):
    return client["client_id"], client["client_secret"]
