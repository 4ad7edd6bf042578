"""The reverse proxy: /proxy/{upstream}/{path}. A request is read into arguments, and never forwarded as it came."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from yarl import URL

from callgate_gateway.api import requests
from callgate_gateway.api.proxy_routes import RouteTable, Target
from callgate_gateway.api.proxy_urls import through_gateway
from callgate_gateway.api.responses import answer, believe_proxies, turn_away
from callgate_gateway.api.routing import CALL_HEADERS, ApiRoute
from callgate_gateway.core.call import Agent, Api, Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused, shorten, unavailable
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.response_headers import bounded, with_urls
from callgate_gateway.core.result import HttpReply
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.upstreams.upstream import routes_unknown
from callgate_registry import incoming
from callgate_registry.incoming import Incoming, Pairs, Undeclared, Unreadable
from callgate_registry.routes import HttpRequest

log = logging.getLogger("callgate")

_PROXY = Api("proxy", keep_nulls=True, whole_results=True, resends=True)
_FIX = "Send each value once, in the place and form that the route takes."
_FIX_UNDECLARED = (
    "Leave it out. If the service gave it, as in a link to the next page, "
    "ask the operator to declare it in the OpenAPI document."
)
_MAX_NOTES, _MAX_NOTE_CHARS = 3, 200
_PRECONDITIONS = ("if-match", "if-none-match", "if-unmodified-since")


class ReverseProxy:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._table: RouteTable | None = None
        # fmt: off
        self.routes = [
            ApiRoute("GET HEAD POST PUT PATCH DELETE OPTIONS /proxy/{rest:anything}", self._call, "agent",
                     headers=CALL_HEADERS, name="proxy", published_path="/proxy/{upstream}/{path}",
                     summary="Call a tool by its upstream's own method and path, which may hold slashes."),
        ]
        # fmt: on

    async def _call(self, request: Request) -> Response:
        path = request.scope["raw_path"].decode("latin-1")
        line = f"{request.method} {path}"
        agent = await requests.identify(request, self._gateway)
        if not isinstance(agent, Agent):
            return await turn_away(request, self._gateway, "proxy", line)
        call = requests.read_call(request, agent, _PROXY, line)
        error = call.error
        try:
            if error is None:
                body = await requests.read_body(request)
                target, read = await self._find(call, request, path, body)
                size_bytes = len(body) + len(path) + len(request.scope["query_string"])
                call = replace(call, tool_name=target.tool.name, size_bytes=size_bytes)
                # What is wrong with the request would teach the schema of a forbidden tool, so that is left unread.
                if self._gateway.snapshots.snapshot.policy.could_call(agent, target.tool):
                    call = replace(call, arguments=await offload(len(body), read), request=_preconditions(request))
        except Refused as refusal:
            error = refusal.error
        except Unreadable as fault:
            error = requests.malformed(str(fault), _FIX_UNDECLARED if isinstance(fault, Undeclared) else _FIX).error
        except RecursionError:
            error = requests.too_large(f"{requests.MAX_DEPTH} levels deep").error
        except Exception:
            log.exception("A request to the reverse proxy could not be read")
            error = unavailable("the gateway failed while reading it")
        request.state.connection.watch(call.caller.leave)
        outcome = await self._gateway.call(replace(call, error=error))
        has_headers = outcome.result and outcome.result.headers
        return _respond(outcome, await self._passed_on(request, path, outcome) if has_headers else {})

    async def _passed_on(self, request: Request, path: str, outcome: Outcome) -> dict[str, str]:
        """The service's headers, with its own URLs leading back here."""
        assert outcome.result and outcome.tool
        snapshot = self._gateway.snapshots.snapshot
        name = snapshot.tools.get(outcome.answered_by or "", outcome.tool).upstream
        settings = snapshot.deployment.settings
        if name not in settings.upstreams or not (url := settings.upstreams[name].url):
            return {}  # It was removed during the call.
        await believe_proxies(request)
        origin = f"{request.base_url.scheme}://{quote(request.base_url.netloc, safe=':[]')}"
        proxy = f"{settings.public_url or (settings.jwt and settings.jwt.public_url) or origin}/proxy/{name}"
        # A key in the base path is redacted in the headers, so it must be here too.
        base, scrubber = URL(url), snapshot.deployment.secrets.for_reply(name, failed=outcome.error is not None)
        base = base.with_path(scrubber.text(base.raw_path), encoded=True)
        asked = "/" + "".join(path.split("/", 3)[3:])
        headers = with_urls(outcome.result.headers, partial(through_gateway, upstream=base, path=asked, proxy=proxy))
        if request.method != "HEAD":
            headers.pop("content-length", None)  # A HEAD tool may have answered as a fallback.
        return bounded(headers)

    async def _find(
        self, call: Call, request: Request, path: str, body: bytes
    ) -> tuple[Target, Callable[[], dict[str, Any]]]:
        """The tool that has this route, and what reads the request into its arguments."""
        upstream, segments = _split_path(path)
        query = incoming.read_pairs(request.scope["query_string"])
        if (known := self._gateway.snapshots.snapshot.upstreams.get(upstream)) and known.state == "connecting":
            await self._gateway.snapshots.first_listings()
        snapshot = self._gateway.snapshots.snapshot
        if self._table is None or self._table.snapshot is not snapshot:
            self._table = RouteTable(snapshot)
        permitted = partial(snapshot.offers, call.agent)
        targets = self._table.find(upstream, request.method, segments, query, permitted)
        # The document may have this route, or a more exact one than a hand-written placeholder.
        unread = known is not None and known.settings.openapi and known.state != "up"
        if unread and (not targets or targets[0].route.template.names):
            raise Refused(routes_unknown(upstream))
        if not targets:
            advice = "Only the routes of registered tools can be called. GET /v1/tools lists yours."
            if near := self._table.near(upstream, request.method, segments, query, permitted):
                advice = f"Did you mean {request.method} /proxy/{near.tool.upstream}{near.route.path}? {advice}"
            raise Refused(Error(Code.UNKNOWN_TOOL, f"No tool has the route {shorten(call.tool_name, 200)}.", advice))

        def given_to(target: Target) -> Incoming:
            headers = incoming.grouped(request.headers.items())
            if body and headers.get("content-encoding", ["identity"]) != ["identity"]:
                raise requests.malformed("The body is compressed.", "Send it with no Content-Encoding.")
            return Incoming(target.route.template.values(segments), _unfixed(query, target, snapshot), headers, body)

        target = targets[0]
        if len(targets) > 1:
            from callgate_registry.openapi.twins import meant  # Slow to import, and most deployments have none.

            tool = await offload(len(body), meant, [each.tool for each in targets], given_to(target))
            target = next(each for each in targets if each.tool is tool)
        return target, lambda: requests.read_arguments(_read(target, given_to(target)))


def _read(target: Target, request: Incoming) -> dict[str, Any]:
    """A path cannot leave a segment out, so one that `set` supplies is written as its placeholder."""
    route, arguments = target.route, target.route.read(request, target.shape)
    for placeholder in route.template.names if target.tool.supplied else ():
        name = route.argument_for(placeholder)
        if name in target.tool.supplied and arguments.get(name) == f"{{{placeholder}}}":
            del arguments[name]
    return arguments


def _split_path(path: str) -> tuple[str, list[str]]:
    """Divided before it is decoded, so that %2F stays inside its segment."""
    try:
        _, _, upstream, *rest = [unquote(segment, errors="strict") for segment in path.split("/")]
    except ValueError:
        raise Unreadable("The path is not /proxy/{upstream}/{path} in UTF-8.") from None
    return upstream, ["", *(rest or [""])]


def _unfixed(query: Pairs, target: Target, snapshot: Snapshot) -> Pairs:
    """Without what the route and the upstream's URL put back anyway."""
    fixed = {*target.route.fixed_query, *snapshot.upstreams[target.tool.upstream].fixed_query}
    return [pair for pair in query if pair not in fixed]


def _preconditions(request: Request) -> HttpRequest | None:
    """Without its precondition, a write would overwrite what its caller meant to keep. A read loses nothing."""
    if request.method in ("GET", "HEAD"):
        return None
    given = {name: ", ".join(values) for name in _PRECONDITIONS if (values := request.headers.getlist(name))}
    for name, value in given.items():
        if not (value.isascii() and value.isprintable()):
            raise Unreadable(f"The header {name} is not printable ASCII.")
    return HttpRequest(request.method, "", headers=given) if given else None


def _respond(outcome: Outcome, headers: dict[str, str]) -> Response:
    reply = outcome.result.reply if outcome.result else None
    if isinstance(reply, HttpReply) and (
        not outcome.error or outcome.error.code in (Code.TOOL_ERROR, Code.UPSTREAM_FAILED)
    ):
        response = Response(reply.body, reply.status)
        for name, value in headers.items():
            response.headers[name] = value.encode().decode("latin-1")  # Starlette writes Latin-1.
        if reply.content_type:
            response.headers["Content-Type"] = reply.content_type
        if reply.retry_after is not None:
            response.headers["Retry-After"] = str(reply.retry_after)
    else:
        response = answer(outcome)
    response.headers["Callgate-Call-Id"] = outcome.call_id
    response.headers["Callgate-Executed"] = (outcome.error.executed if outcome.error else Executed.YES).value
    if outcome.answered_by:
        response.headers["Callgate-Answered-By"] = outcome.answered_by
    if outcome.error:
        response.headers["Callgate-Error"] = outcome.error.code.value
    if outcome.notes:
        notes = [shorten(note, _MAX_NOTE_CHARS) for note in outcome.notes[:_MAX_NOTES]]
        response.headers["Callgate-Notes"] = json.dumps(notes)
    return response
