"""Telling a client where to get a token (RFC 9728)."""

from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.routing import ApiRoute
from callgate_gateway.config.jwt import JwtSettings
from callgate_gateway.pipeline.gateway import Gateway

_WELL_KNOWN = "/.well-known/oauth-protected-resource"
# A run's URL is no resource of its own: a provider would put it in `aud`, where no setting could foresee it.
_MCP_PATHS = ("/mcp", "/mcp/")


def metadata_routes(gateway: Gateway) -> list[Route]:
    async def get_resource(request: Request) -> Response:
        """Where to get a token, if jwt is set (RFC 9728)."""
        settings = gateway.snapshots.snapshot.deployment.settings.jwt
        if settings is None:
            raise HTTPException(404)
        document = {
            "resource": _origin(request, settings) + request.scope["path"].removeprefix(_WELL_KNOWN),
            "authorization_servers": [settings.issuer],
            "bearer_methods_supported": ["header"],
        }
        return JSONResponse(document | ({"scopes_supported": list(settings.scopes)} if settings.scopes else {}))

    for_mcp: dict[str, Any] = {"name": "get_mcp_resource", "summary": "The same, for /mcp."}
    return [
        ApiRoute(f"GET {_WELL_KNOWN}", get_resource, None, shapes.RESOURCE),
        ApiRoute(f"GET {_WELL_KNOWN}/mcp", get_resource, None, shapes.RESOURCE, **for_mcp),
        Route(f"{_WELL_KNOWN}/mcp/", get_resource),
    ]


def challenge(request: Request, gateway: Gateway) -> str:
    """The WWW-Authenticate header of a 401."""
    settings = gateway.snapshots.snapshot.deployment.settings.jwt
    if settings is None:
        return "Bearer"
    path = request.scope["path"]
    url = _origin(request, settings) + _WELL_KNOWN + (path if path in _MCP_PATHS else "")
    error = 'error="invalid_token", ' if "authorization" in request.headers else ""
    scope = f', scope="{" ".join(settings.scopes)}"' if settings.scopes else ""
    return f'Bearer {error}resource_metadata="{url}"{scope}'


def _origin(request: Request, settings: JwtSettings) -> str:
    return settings.public_url or f"{request.base_url.scheme}://{quote(request.base_url.netloc, safe=':[]')}"
