"""The pages on which a person connects their account at an upstream (the authorization code grant).

The visitor first proves that they are the link's user. A cookie then ties the issuer's answer to that browser, so
neither a forwarded link nor a forwarded authorization URL puts one person's token under another's name.
"""

import logging
import secrets
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from callgate_gateway.auth.identity import hash_key
from callgate_gateway.auth.tokens import BadToken
from callgate_gateway.console import browser
from callgate_gateway.console.connect_links import VISIT_SECONDS, ConnectLinks, Wanted
from callgate_gateway.console.context import Page
from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import Refused, Unavailable, not_found
from callgate_gateway.pipeline.gateway import Gateway

if TYPE_CHECKING:
    from mcp.client.oauth import OAuthError

    from callgate_gateway.upstreams.credentials import Credentials

log = logging.getLogger("callgate")

_ENDINGS = {
    "access_denied": ("denied", 403),
    "wrong_user": ("other_browser", 403),
    "wrong_session": ("other_browser", 403),
    "unknown_state": ("expired", 410),
    "expired": ("expired", 410),
}


class Consent:
    def __init__(self, gateway: Gateway, links: ConnectLinks) -> None:
        self._gateway = gateway
        self._links = links

    async def show(self, request: Request) -> Page:
        wanted = await self._links.of_link(request.path_params["id"])
        return self._form(wanted) if wanted else _ending("link_expired", 410)

    async def submit(self, request: Request) -> Page | Response:
        from mcp.client.oauth import OAuthError

        form = await browser.read_form(request)
        if (wanted := await self._links.of_link(request.path_params["id"])) is None:
            return _ending("link_expired", 410)
        credentials = self._credentials(wanted.upstream)
        if refusal := await self._check_visitor(request, browser.credential(form), wanted, credentials):
            return refusal
        assert credentials.oauth
        cookie, callback = secrets.token_urlsafe(32), self._callback_url(wanted.upstream)
        try:
            onward = await credentials.oauth.start_authorization(wanted.user, session_id=cookie, redirect_uri=callback)
        except OAuthError as error:
            return self._failure(error, wanted)
        await self._links.begin_visit(cookie, wanted)
        response = RedirectResponse(onward, 303)
        # It outlasts the visit, so that a late return is told that it is late.
        self._set_cookie(response, wanted.upstream, cookie, 24 * VISIT_SECONDS)
        return response

    async def callback(self, request: Request) -> Page | Response:
        from mcp.client.oauth import OAuthError

        oauth = self._credentials(upstream := request.path_params["upstream"]).oauth
        assert oauth
        if not (cookie := request.cookies.get(self._cookie_name(upstream))):
            return _ending("other_browser", 403)
        if (wanted := await self._links.of_visit(cookie)) is None or wanted.upstream != upstream:
            return _ending("expired", 410)
        if self._gateway.audit.problem:
            raise Unavailable(self._gateway.audit.problem)
        answer = f"{self._callback_url(upstream)}?{request.scope['query_string'].decode('latin-1')}"
        try:
            await oauth.finish_authorization(answer, user=wanted.user, session_id=cookie)
        except OAuthError as error:
            return self._failure(error, wanted)
        await self._gateway.events.record("connect", None, {"upstream": upstream, "user": wanted.user})
        await self._links.end_visit(cookie)
        response = browser.redirect(browser.link("/connected"))  # Takes the code out of the address bar.
        self._set_cookie(response, upstream, "", 0)
        return response

    async def connected(self, _: Request) -> Page:
        return _ending("connected", 200)

    def _credentials(self, name: str) -> "Credentials":
        upstream = self._gateway.snapshots.snapshot.upstreams.get(name)
        credentials = upstream.credentials if upstream else None
        if credentials and credentials.auth and credentials.auth.grant == "authorization_code":
            return credentials
        raise not_found("This gateway has no such service to connect an account to.")

    async def _check_visitor(
        self, request: Request, key: str, wanted: Wanted, credentials: "Credentials"
    ) -> Page | None:
        deployment, problem = self._gateway.snapshots.snapshot.deployment, "That key or token is not known here."
        try:
            visitor = deployment.keyring.holder(key) or await self._gateway.tokens.holder(key, deployment.settings)
        except BadToken as fault:
            visitor, problem = None, f"The token {fault}."
        if visitor is None:
            await self._gateway.unauthenticated.record("console", None, browser.address(request))
            return self._form(wanted, 401, problem)
        if not isinstance(visitor, Agent):
            return self._form(wanted, 403, "That is an operator's key or token. Use one that calls tools as you.")
        try:
            if credentials.user_of(visitor) == wanted.user:
                return None
        except Refused:
            pass  # `auth.user` gives this visitor no name, so not that one.
        detail = {"attempted": "connect", "upstream": wanted.upstream, "user": wanted.user, "agent": visitor.name}
        await self._gateway.events.record("refused", None, detail)
        problem = "This link is for another user, so nothing was connected. Ask your own agent for a link."
        return self._form(wanted, 403, problem)

    def _form(self, wanted: Wanted, status: int = 200, problem: str | None = None) -> Page:
        tokens = self._gateway.snapshots.snapshot.deployment.settings.jwt is not None
        page = Page("connect", status, wanted=wanted, problem=problem, tokens=tokens)
        page.headers = browser.FORM_LEADS_AWAY
        return page

    def _failure(self, error: "OAuthError", wanted: Wanted) -> Page:
        ending, status = _ENDINGS.get(error.reason, ("failed", 502))
        cause = self._gateway.snapshots.snapshot.deployment.secrets.elsewhere.text(str(error))
        if ending == "failed":
            log.warning("A user could not connect to %s: %s", wanted.upstream, cause)
        return _ending(ending, status, wanted.link_id, cause)

    def _callback_url(self, upstream: str) -> str:
        """One for each upstream, so that one issuer's answer cannot pass for another's (RFC 9700, 4.4.2)."""
        return self._links.public_url + browser.link(f"/connect/{upstream}/callback")

    @property
    def _secure(self) -> bool:
        return self._links.public_url.startswith("https:")

    def _cookie_name(self, upstream: str) -> str:
        """With the prefix, a neighbouring host cannot plant its own visit in someone's browser."""
        return f"{'__Host-' if self._secure else ''}callgate_connect_{hash_key(upstream)[:8]}"

    def _set_cookie(self, response: Response, upstream: str, value: str, seconds: int) -> None:
        name, path = self._cookie_name(upstream), "/" if self._secure else browser.link("/connect")
        response.set_cookie(name, value, seconds, path=path, secure=self._secure, httponly=True, samesite="lax")


def _ending(ending: str, status: int, link_id: str | None = None, cause: str = "") -> Page:
    return Page("connect_ending", status, ending=ending, link_id=link_id, cause=cause)
