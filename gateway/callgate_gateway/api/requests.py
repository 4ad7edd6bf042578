"""Reading what every door needs from a request: its key, its run and its body."""

import asyncio
from typing import Any, TypeVar

import msgspec
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request

from callgate_gateway.auth.identity import Operator
from callgate_gateway.auth.tokens import BadToken
from callgate_gateway.core.call import IMPLICIT_RUN, Agent, Call
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.core.offload import caller, decode_in_pieces
from callgate_gateway.core.trace import read_trace
from callgate_gateway.pipeline.gateway import Gateway
from callgate_registry.numbers import Inexact, read_fraction

Form = TypeVar("Form")

MAX_BODY_BYTES = 4 * 1024 * 1024
BODY_SECONDS = 10
MAX_DEPTH = 64
MAX_ID_CHARS = 200


class _Anything(PathConvertor):
    regex = "(?s:.*)"  # A name with a line break in it must still reach the pipeline, and the audit log.


register_url_convertor("anything", _Anything())


def malformed(message: str, next_step: str = "Send the arguments as one JSON object.") -> Refused:
    return Refused(Error(Code.MALFORMED_REQUEST, message, next_step))


def too_large(limit: str) -> Refused:
    return Refused(Error(Code.TOO_LARGE, f"The request is over {limit}.", "Send less at once, or in a flatter form."))


async def identify(request: Request, gateway: Gateway) -> Agent | Operator | None:
    scheme, _, key = (header(request, b"authorization") or "").partition(" ")
    if scheme.lower() != "bearer" or not key.isascii():
        return None
    deployment, key = gateway.snapshots.snapshot.deployment, key.strip()
    try:
        holder = deployment.keyring.holder(key) or await gateway.tokens.holder(key, deployment.settings)
    except BadToken as fault:
        request.state.token_fault = str(fault)
        return None
    if holder:
        caller.set(holder.name)
    return holder


def read_run_id(*candidates: object) -> str:
    """The first id that was given."""
    for candidate in candidates:
        if candidate is not None and candidate != "":
            return read_id("run id", candidate)
    return IMPLICIT_RUN


def read_labels(call: Call, request: Request, *run_ids: object, key: object = None) -> None:
    """The trace, the run and the idempotency key: from the headers, or else from what else the door was given."""
    call.trace = call.trace or read_trace(header(request, b"traceparent"))
    call.run_id = read_run_id(header(request, b"x-run-id"), *run_ids)
    if (key := header(request, b"idempotency-key") or key) is not None:
        call.idempotency_key = read_id("idempotency key", key)


def read_id(what: str, given: object) -> str:
    text = str(given) if isinstance(given, str) or type(given) is int else ""
    advice = "This is set by the program that runs you. Report it to the user."
    if not text or len(text) > MAX_ID_CHARS or not text.isprintable():
        raise malformed(f"The {what} should be text of up to {MAX_ID_CHARS} printable characters.", advice)
    if "${" in text:
        raise malformed(f"The {what} holds an unexpanded variable, so unrelated work would share it.", advice)
    return text


def header(request: Request, name: bytes) -> str | None:
    """The first of that name, as UTF-8."""
    for key, value in request.scope["headers"]:
        if key == name:
            return str(value, errors="surrogateescape")
    return None


async def read_body(request: Request) -> bytes:
    if int(header(request, b"content-length") or 0) > MAX_BODY_BYTES:
        raise too_large(f"{MAX_BODY_BYTES >> 20} MiB")
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while True:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise malformed("The connection closed before the whole request arrived.")
                chunks.append(message.get("body", b""))
                size += len(chunks[-1])
                if size > MAX_BODY_BYTES:
                    raise too_large(f"{MAX_BODY_BYTES >> 20} MiB")
                if not message.get("more_body"):
                    return b"".join(chunks)
    except TimeoutError:
        raise malformed(f"The whole request did not arrive within {BODY_SECONDS} s.", "Send it again.") from None


_decode = msgspec.json.Decoder(float_hook=read_fraction).decode
_NOT_PLAIN = (dict, list, Inexact)


def parse_json(body: bytes) -> Any:
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        return decode_in_pieces(body, _decode) if body and not body.isspace() else None
    except RecursionError:
        raise too_large(f"{MAX_DEPTH} levels deep") from None
    except (ValueError, ArithmeticError) as error:
        raise malformed(f"The body is not valid JSON ({str(error).removeprefix('JSON is malformed: ')}).") from None


def read_arguments(value: Any) -> dict[str, Any]:
    if value is None or value == "":
        return {}
    if not isinstance(value, dict):
        kind = {list: "an array", str: "a string", bool: "a boolean"}.get(type(value), "a number")
        raise malformed(f"The arguments are {kind}, not a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for parent in level
            for item in (parent.values() if type(parent) is dict else parent)
            if type(item) in _NOT_PLAIN
        ]
        if not level:
            return value
        if rounded := next((item for item in level if type(item) is Inexact), None):
            advice = "Send it with at most 17 significant digits, or as a string if the tool takes one."
            raise malformed(f"The number {shorten(rounded.text)} cannot be sent on without changing it.", advice)
    raise too_large(f"{MAX_DEPTH} levels deep")


async def read_form(request: Request, form: type[Form]) -> Form:
    """The body of a request that is not a tool call."""
    value = parse_json(await read_body(request))
    try:
        return msgspec.convert({} if value is None else value, form)
    except msgspec.ValidationError as error:
        raise malformed(f"{error}.", "Correct the request and send it again.") from None
