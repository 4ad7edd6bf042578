"""Answers over plain HTTP."""

import os
from http.client import responses
from typing import Any, cast

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from callgate_gateway.api.oauth import challenge
from callgate_gateway.auth.tokens import KeysUnavailable
from callgate_gateway.core.errors import HTTP_STATUS, Code, Error
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: Error, **fields: Any) -> Response:
    headers = {} if error.retry_after is None else {"Retry-After": str(error.retry_after)}
    return json_response({"success": False, **fields, "error": error.to_json()}, HTTP_STATUS[error.code], headers)


def identify_answer(outcome: Outcome) -> dict[str, str]:
    ids = {"call_id": outcome.call_id, "run_id": outcome.run_id}
    if outcome.replay_of:
        ids["replay_of"] = outcome.replay_of
    if outcome.answered_by:
        ids["answered_by"] = outcome.answered_by
    return ids


def http_fields(outcome: Outcome) -> dict[str, Any]:
    """What an HTTP service said besides its body. A plain 200 has nothing, and an error's message has its status."""
    result = outcome.result
    if result is None or not (result.headers or (result.status != 200 and outcome.error is None)):
        return {}
    return {"status": result.status, "headers": result.headers}


def http_notes(outcome: Outcome) -> list[str]:
    """The same for a model, which reads only a result's content. The headers are quoted: they are not our words."""
    result = outcome.result
    if result is None or not (result.headers or result.status in (202, 206, 304)):
        return []
    status = f"{result.status} {responses.get(result.status, '')}".strip()
    headers = f", with the headers {msgspec.json.encode(result.headers).decode()}" if result.headers else ""
    return [f"The service answered HTTP {status}{headers}."]


def answer(outcome: Outcome) -> Response:
    if outcome.error:
        notes = {"notes": outcome.notes} if outcome.notes else {}
        return error_response(outcome.error, **http_fields(outcome), **identify_answer(outcome), **notes)
    return Response(success_body(outcome), media_type="application/json")


def accepted(outcome: Outcome) -> Response:
    """For a call that goes on in the background, as its caller preferred."""
    response = answer(outcome)
    response.status_code = 202
    response.headers.update({"Location": f"/v1/calls/{outcome.call_id}", "Preference-Applied": "respond-async"})
    return response


def success_body(outcome: Outcome) -> bytes:
    assert outcome.result
    result = (outcome.preview or outcome.result).for_http()
    body = {"success": True, "result": result, "notes": outcome.notes, **identify_answer(outcome)}
    if outcome.result.headers or outcome.result.status != 200:
        body |= http_fields(outcome)
    return msgspec.json.encode(body)


def behind_proxies(app: Any) -> ASGIApp:
    """Believes trusted proxies' `X-Forwarded-*` headers. A call needs them only for a refusal or a URL."""
    return cast(ASGIApp, ProxyHeadersMiddleware(app, os.environ.get("FORWARDED_ALLOW_IPS", "127.0.0.1,::1")))


async def believe_proxies(request: Request) -> None:
    await behind_proxies(_nothing)(request.scope, request.receive, _nothing)


async def turn_away(request: Request, gateway: Gateway, api: str, tool: str | None = None) -> Response:
    await believe_proxies(request)
    address = request.client.host if request.client else "an unknown address"
    gateway.observer.metrics.unauthenticated += 1
    call_id = await gateway.unauthenticated.record(api, tool, address)
    token_fault = getattr(request.state, "token_fault", None)
    if isinstance(token_fault, KeysUnavailable):  # A 401 would make the client throw a good token away.
        advice = "Wait a moment and send the same request again."
        error = Error(Code.GATEWAY_UNAVAILABLE, f"The token {token_fault}.", advice, retryable=True, retry_after=10)
        return error_response(error, call_id=call_id, run_id=None)
    error = Error(
        Code.UNAUTHENTICATED,
        f"The token {token_fault}." if token_fault else "The request has no valid key for this route.",
        "Send the header Authorization: Bearer <key>. If you have no key, report it to the user.",
    )
    response = error_response(error, call_id=call_id, run_id=None)
    response.headers["WWW-Authenticate"] = challenge(request, gateway)
    return response


async def _nothing(*_: object) -> None:
    pass
