"""Answers over plain HTTP."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from callgate_gateway.api.oauth import challenge
from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import HTTP_STATUS, Code, Error
from callgate_gateway.pipeline.gateway import Gateway


async def send_json(send: Send, status: int, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def error_response(error: Error, **fields: Any) -> Response:
    headers = {} if error.retry_after is None else {"Retry-After": str(error.retry_after)}
    return json_response({"success": False, **fields, "error": error.to_json()}, HTTP_STATUS[error.code], headers)


def identify_answer(call: Call) -> dict[str, str]:
    ids = {"call_id": call.id, "run_id": call.run_id}
    if call.replay_of:
        ids["replay_of"] = call.replay_of
    if call.answered_by:
        ids["answered_by"] = call.answered_by
    return ids


def answer(call: Call) -> Response:
    if call.error:
        return error_response(call.error, **identify_answer(call), **({"notes": call.notes} if call.notes else {}))
    return Response(success_body(call), media_type="application/json")


def success_body(call: Call) -> bytes:
    assert call.result
    result = (call.preview or call.result).for_http()
    return msgspec.json.encode({"success": True, "result": result, "notes": call.notes, **identify_answer(call)})


async def turn_away(request: Request, gateway: Gateway, door: str, tool: str | None = None) -> Response:
    address = request.client.host if request.client else "an unknown address"
    gateway.observer.metrics.unauthenticated += 1
    call_id = await gateway.unauthenticated.record(gateway.snapshots.snapshot, door, tool, address)
    token_fault = getattr(request.state, "token_fault", None)
    error = Error(
        Code.UNAUTHENTICATED,
        f"The token {token_fault}." if token_fault else "The request has no valid key for this route.",
        "Send the header Authorization: Bearer <key>. If you have no key, report it to the user.",
    )
    response = error_response(error, call_id=call_id, run_id=None)
    response.headers["WWW-Authenticate"] = challenge(request, gateway)
    return response
