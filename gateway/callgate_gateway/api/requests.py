"""Reading what every API needs from a request: its key, its run and its body."""

import asyncio
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request

from callgate_gateway.auth.identity import Operator
from callgate_gateway.auth.tokens import BadToken
from callgate_gateway.core.call import IMPLICIT_RUN, Agent, Api, Call, Caller
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.core.offload import LARGE_BYTES, caller, decode_in_pieces
from callgate_gateway.core.prefer import read_prefer
from callgate_gateway.core.trace import Trace, read_trace
from callgate_gateway.pipeline.gateway import Gateway
from callgate_registry.incoming import Inexact, read_fraction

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
    """Also keeps the gateway and the first header of each name in the scope, for whatever reads the request next."""
    headers = request.scope["first_headers"] = dict(reversed(request.scope["headers"]))
    request.scope["gateway"] = gateway
    scheme, _, key = str(headers.get(b"authorization", b""), errors="surrogateescape").partition(" ")
    if scheme.lower() != "bearer" or not key.isascii():
        return None
    deployment, key = gateway.snapshots.snapshot.deployment, key.strip()
    try:
        holder = deployment.keyring.holder(key) or await gateway.tokens.holder(key, deployment.settings)
    except BadToken as fault:
        request.state.token_fault = fault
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


def read_call(
    request: Request,
    agent: Agent,
    api: Api,
    name: str,
    *run_ids: object,
    key: object = None,
    trace: Trace | None = None,
) -> Call:
    """With its trace, run and idempotency key: from the headers, or else from what else the API was given."""
    headers, run_id = request.scope["first_headers"], IMPLICIT_RUN
    if trace is None and b"traceparent" in headers:
        trace = read_trace(header(request, b"traceparent"))
    try:
        named = headers.get(b"x-run-id")
        run_id = read_id("run id", str(named, errors="surrogateescape")) if named else read_run_id(*run_ids)
        if b"idempotency-key" in headers:
            key = header(request, b"idempotency-key") or key
        key = None if key is None else read_id("idempotency key", key)
    except Refused as refusal:
        return Call(agent, api, name, run_id=run_id, trace=trace, error=refusal.error)
    prefer = read_prefer(request.headers.getlist("prefer")) if b"prefer" in headers else None
    asker = Caller(identify=partial(identify, request, request.scope["gateway"]))
    return Call(agent, api, name, {}, run_id, key, trace, caller=asker, prefer=prefer)


def read_id(what: str, given: object) -> str:
    text = str(given) if isinstance(given, str) or type(given) is int else ""
    advice = "This is set by the program that runs you. Report it to the user."
    if not text or len(text) > MAX_ID_CHARS or not text.isprintable():
        raise malformed(f"The {what} should be text of up to {MAX_ID_CHARS} printable characters.", advice)
    if "${" in text:
        raise malformed(f"The {what} holds an unexpanded variable, so unrelated work would share it.", advice)
    return text


def header(request: Request, name: bytes) -> str | None:
    """The first of that name, as UTF-8. Only after `identify`."""
    value = request.scope["first_headers"].get(name)
    return None if value is None else str(value, errors="surrogateescape")


async def read_body(request: Request) -> bytes:
    cycle = request.scope["state"]["connection"].cycle
    if cycle.scope is request.scope and not cycle.more_body and len(cycle.body) <= MAX_BODY_BYTES:
        message = await request.receive()  # It is all here, so no timer is needed.
        if "body" in message:
            return bytes(message["body"])
    if int(request.headers.get("content-length") or 0) > MAX_BODY_BYTES:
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


def parse_json(body: bytes) -> Any:
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        if not body or body.isspace():
            return None
        return _decode(body) if len(body) < LARGE_BYTES else decode_in_pieces(body, _decode)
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
        parents, level = level, []
        for parent in parents:
            for item in parent.values() if type(parent) is dict else parent:
                if type(item) is dict or type(item) is list:
                    level.append(item)
                elif type(item) is Inexact:
                    advice = "Send it with at most 17 significant digits, or as a string if the tool takes one."
                    raise malformed(f"The number {shorten(item.text)} cannot be sent on without changing it.", advice)
        if not level:
            return value
    raise too_large(f"{MAX_DEPTH} levels deep")


def parse_arguments(body: bytes) -> dict[str, Any]:
    return read_arguments(parse_json(body))


async def read_form(request: Request, form: type[Form]) -> Form:
    """The body of a request that is not a tool call."""
    value = parse_json(await read_body(request))
    try:
        return msgspec.convert({} if value is None else value, form)
    except msgspec.ValidationError as error:
        raise malformed(f"{error}.", "Correct the request and send it again.") from None
