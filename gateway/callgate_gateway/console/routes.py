"""The console's routes, and what every request to them passes through."""

import asyncio
import hmac
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from callgate_gateway.api.operations import may
from callgate_gateway.auth.identity import Operator
from callgate_gateway.console import browser
from callgate_gateway.console.actions import Actions, Done, banner_shown
from callgate_gateway.console.connect_links import ConnectLinks
from callgate_gateway.console.consent import Consent
from callgate_gateway.console.context import Context, Page
from callgate_gateway.console.pages import (
    agent,
    approvals,
    calls,
    compare,
    events,
    halts,
    health,
    overview,
    rollback,
    runs,
    tokens,
    tools,
)
from callgate_gateway.console.sessions import Sessions, form_token
from callgate_gateway.console.sign_in import SignIn, to_sign_in
from callgate_gateway.core.errors import HTTP_STATUS, Refused, Unavailable, not_found
from callgate_gateway.pipeline.gateway import Gateway

Handler = Callable[[Context], Awaitable[Page | Response | Done]]
Endpoint = Callable[[Request], Awaitable[Page | Response]]

_STATIC = Path(__file__).with_name("static")


async def _no_such_page(_: Context) -> Page:
    raise not_found("The console has no such page.")


_SIGNED_IN: list[tuple[str, str, Handler]] = [
    ("GET", "", overview.show),
    ("GET", "/", overview.show),
    ("GET", "/calls", calls.search),
    ("GET", "/calls/{id}", calls.show),
    ("GET", "/agent", agent.show),
    ("GET", "/runs", runs.recent),
    ("GET", "/compare", compare.show),
    ("GET", "/run", runs.show),
    ("POST", "/run/resume", runs.resume),
    ("POST", "/run/rollback", rollback.roll_back),
    ("GET", "/approvals", approvals.show),
    ("GET", "/inbox", approvals.refresh),
    ("POST", "/approvals/reject", approvals.reject_many),
    ("GET", "/approvals/{id}", approvals.show),
    ("POST", "/approvals/{id}/approve", partial(approvals.decide, "approved")),
    ("POST", "/approvals/{id}/reject", partial(approvals.decide, "rejected")),
    ("GET", "/tools", tools.search),
    ("GET", "/tool", tools.show),
    ("GET", "/changes", tools.changes),
    ("GET", "/change", tools.whole_change),
    ("POST", "/changes/accept", tools.accept),
    ("GET", "/halts", halts.show),
    ("POST", "/halts", halts.halt),
    ("POST", "/halts/{id}/lift", halts.lift),
    ("GET", "/health", health.show),
    ("POST", "/health/verify", health.verify),
    ("GET", "/events", events.search),
    ("GET", "/tokens", tokens.show),
    ("POST", "/tokens/revoke", tokens.revoke),
    ("GET", "/{rest:path}", _no_such_page),
]


class Console:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._sessions = Sessions(gateway)
        self._actions = Actions(gateway.store)
        sign_in = SignIn(gateway, self._sessions)
        self.links = ConnectLinks(gateway)
        gateway.authorizer.link_for = self.links.link_for
        gateway.inbox.link_to = lambda approval_id: self.links.public_url + browser.link(f"/approvals/{approval_id}")
        consent = Consent(gateway, self.links)
        self.routes = [
            *(_static_route(name) for name in ("console.css", "icon.svg", "inbox.js")),
            Route(f"{browser.ROOT}/banner.css", banner_shown),
            self._route("GET", "/sign-in", sign_in.show),
            self._route("POST", "/sign-in", sign_in.submit),
            self._route("GET", "/enter", sign_in.follow_link),
            self._route("POST", "/sign-out", self._sign_out),
            self._route("GET", "/connect/{id}", consent.show),
            self._route("POST", "/connect/{id}", consent.submit),
            self._route("GET", "/connect/{upstream}/callback", consent.callback),
            self._route("GET", "/connected", consent.connected),
            *(self._route(method, path, partial(self._signed_in, handler)) for method, path, handler in _SIGNED_IN),
        ]

    def _route(self, method: str, path: str, endpoint: Endpoint) -> Route:
        async def respond(request: Request) -> Response:
            request.state.frame = {}  # What surrounds a page. It fills as far as the request gets.
            try:
                answer = await endpoint(request)
            except Refused as refusal:
                answer = Page("problem", HTTP_STATUS[refusal.error.code], error=refusal.error)
            except Unavailable as cause:
                scrub = self._gateway.snapshots.snapshot.deployment.secrets.elsewhere.text
                answer = Page("unavailable", 503, cause=scrub(str(cause)), sent_form=method == "POST")
            headers = dict(browser.HEADERS)
            if isinstance(answer, Page):
                headers.update(answer.headers)
                values = {"now": self._gateway.clock.now(), **request.state.frame, **answer.values}
                answer = HTMLResponse(await asyncio.to_thread(_render, answer.template, values), answer.status)
            answer.headers.update(headers)
            return answer

        return Route(browser.ROOT + path, respond, methods=[method])

    async def _signed_in(self, handler: Handler, request: Request) -> Page | Response:
        cookie, gateway = request.cookies.get(browser.COOKIE, ""), self._gateway
        operator = await self._sessions.operator(cookie)
        if operator is None:
            return to_sign_in(request)
        frame = request.state.frame
        frame.update(operator=operator, may=partial(may, operator), form_token=form_token(cookie))
        frame["form_id"] = secrets.token_hex(8)
        if request.method == "POST":
            form = await _own_form(request, cookie)
            act = partial(handler, Context(gateway, operator, form | request.path_params, []))
            answer = await self._actions.once(cookie, request.url.path, form, act)
        else:
            answer = await handler(await self._for_page(request, operator, cookie))
        return await self._actions.announce(cookie, answer) if isinstance(answer, Done) else answer

    async def _for_page(self, request: Request, operator: Operator, cookie: str) -> Context:
        gateway, banner_id = self._gateway, request.query_params.get("done")
        await gateway.halts.refresh()
        context = Context(
            gateway, operator, {**request.query_params, **request.path_params}, await gateway.inbox.open()
        )
        request.state.frame.update(
            halts=gateway.halts.active,
            pending=[approval for approval in context.approvals if approval.status == "pending"],
            held_back=len(gateway.snapshots.snapshot.held_back),
            done=await self._actions.take_banner(cookie, banner_id) if banner_id else None,
        )
        return context

    async def _sign_out(self, request: Request) -> Response:
        response = browser.redirect(browser.link("/sign-in"))
        if cookie := request.cookies.get(browser.COOKIE):
            await _own_form(request, cookie)
            if operator := await self._sessions.close(cookie):
                await self._gateway.events.record("sign_out", operator, {})
            browser.set_cookie(request, response, "", 0)
        return response


async def _own_form(request: Request, cookie: str) -> dict[str, str]:
    form = await browser.read_form(request)
    if not hmac.compare_digest(form.get("form_token", "").encode(), form_token(cookie).encode()):
        raise browser.forged()
    return form


def _static_route(name: str) -> Route:
    async def respond(_: Request) -> Response:
        return FileResponse(_STATIC / name, headers=browser.HEADERS | {"Cache-Control": "max-age=300"})

    return Route(f"{browser.ROOT}/static/{name}", respond)


def _render(template: str, values: dict[str, Any]) -> str:
    from callgate_gateway.console.rendering import render  # Most gateways never show a page.

    return render(template, values)
