"""The drop-in door: /proxy/{upstream}/{path}. A request is read into arguments, and never forwarded as it came."""

import json
import logging
from functools import partial
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from callgate_gateway.api import requests
from callgate_gateway.api.patience import WhenSlow, abandon_on_hang_up
from callgate_gateway.api.proxy_routes import RouteTable, Target
from callgate_gateway.api.responses import answer, turn_away
from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused, shorten, unavailable
from callgate_gateway.core.offload import offload
from callgate_gateway.core.result import HttpReply
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy import refusals
from callgate_gateway.upstreams.upstream import routes_unknown
from callgate_registry import incoming
from callgate_registry.incoming import Incoming, Pairs, Unreadable

log = logging.getLogger("callgate")

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_MEND = "Send each value once, in the place and form that the route takes."
_MAX_NOTES, _MAX_NOTE_CHARS = 3, 200


class ReverseProxy:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._table: RouteTable | None = None
        self.routes = [Route("/proxy/{rest:anything}", self._call, methods=_METHODS)]

    async def _call(self, request: Request) -> Response:
        path = request.scope["raw_path"].decode("latin-1")
        line = f"{request.method} {path}"
        agent = await requests.identify(request, self._gateway)
        if not isinstance(agent, Agent):
            return await turn_away(request, self._gateway, "proxy", line)
        call = Call(agent, "proxy", line)
        try:
            requests.read_labels(call, request)
            await self._read(call, request, path)
        except Refused as refusal:
            call.error = refusal.error
        except Unreadable as fault:
            call.error = requests.malformed(str(fault), _MEND).error
        except RecursionError:
            call.error = requests.too_large(f"{requests.MAX_DEPTH} levels deep").error
        except Exception:
            log.exception("A request to the drop-in door could not be read")
            call.error = unavailable("the gateway failed while reading it")
        with WhenSlow(partial(abandon_on_hang_up, request.receive, call)):
            await self._gateway.call(call)
        return _respond(call)

    async def _read(self, call: Call, request: Request, path: str) -> None:
        body = await requests.read_body(request)
        upstream, segments = _split_path(path)
        query = incoming.read_pairs(request.scope["query_string"])
        if (known := self._gateway.snapshots.snapshot.upstreams.get(upstream)) and known.state == "connecting":
            await self._gateway.snapshots.first_listings()
        snapshot = self._gateway.snapshots.snapshot
        if self._table is None or self._table.snapshot is not snapshot:
            self._table = RouteTable(snapshot)
        target = self._table.find(upstream, request.method, segments, query, partial(snapshot.offers, call.agent))
        # The document may have this route, or a more exact one than a hand-written placeholder.
        unread = known is not None and known.settings.openapi and known.state != "up"
        if unread and (target is None or target.route.template.names):
            raise Refused(routes_unknown(upstream))
        if target is None:
            advice = "Only the routes of registered tools can be called. GET /v1/tools lists yours."
            raise Refused(Error(Code.UNKNOWN_TOOL, f"No tool has the route {shorten(call.tool_name, 200)}.", advice))
        call.tool_name, call.tool = target.tool.name, target.tool
        # Before the request is read, since what is wrong with it would teach the schema of a forbidden tool.
        if always_denied := snapshot.policy.compile(call.agent, target.tool).always_denied:
            call.rule = always_denied.rule_id
            raise Refused(refusals.denied(target.tool, always_denied, always_denied=True))
        headers = incoming.grouped(request.headers.items())
        if body and headers.get("content-encoding", ["identity"]) != ["identity"]:
            raise requests.malformed("The body is compressed.", "Send it with no Content-Encoding.")
        given = Incoming(target.route.template.values(segments), _unfixed(query, target, snapshot), headers, body)
        read = partial(target.route.read, given, target.shape)
        call.arguments = await offload(len(body), lambda: requests.read_arguments(read()))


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


def _respond(call: Call) -> Response:
    reply = call.result.reply if call.result else None
    if isinstance(reply, HttpReply) and (not call.error or call.error.code in (Code.TOOL_ERROR, Code.UPSTREAM_FAILED)):
        response = Response(reply.body, reply.status)
        if reply.content_type:
            response.headers["Content-Type"] = reply.content_type
        if reply.retry_after is not None:
            response.headers["Retry-After"] = str(reply.retry_after)
    else:
        response = answer(call)
    response.headers["Callgate-Call-Id"] = call.id
    response.headers["Callgate-Executed"] = (call.error.executed if call.error else Executed.YES).value
    if call.answered_by:
        response.headers["Callgate-Answered-By"] = call.answered_by
    if call.error:
        response.headers["Callgate-Error"] = call.error.code.value
    if call.notes:
        notes = [shorten(note, _MAX_NOTE_CHARS) for note in call.notes[:_MAX_NOTES]]
        response.headers["Callgate-Notes"] = json.dumps(notes)
    return response
