"""The pages that need no session."""

from starlette.requests import Request
from starlette.responses import Response

from callgate_gateway.auth.tokens import BadToken
from callgate_gateway.console import browser
from callgate_gateway.console.context import Page
from callgate_gateway.console.sessions import SESSION_SECONDS, Sessions
from callgate_gateway.pipeline.gateway import Gateway

_WHY = {
    "unsent": "Your session had ended, so nothing was done. Sign in, and do it again.",
    "ended": "Your session has ended. Sign in to go back to where you were.",
}


def to_sign_in(request: Request) -> Response:
    """With the way back to the page that was asked for, or that the form was on."""
    came_from = browser.came_from(request)
    if request.method == "POST":
        if came_from == browser.link("/run/rollback"):  # Only a form opens a dry run.
            came_from = browser.link("/runs")
        return browser.redirect(browser.link("/sign-in", why="unsent", next=came_from))
    asked = browser.own_address(str(request.url))
    why = "ended" if came_from or browser.COOKIE in request.cookies else None
    return browser.redirect(browser.link("/sign-in", why=why, next=None if asked == browser.ROOT else asked))


async def single_use_link(gateway: Gateway, operator: str, key: str) -> str:
    return browser.link("/enter", ticket=await Sessions(gateway).issue_ticket(operator, key))


class SignIn:
    def __init__(self, gateway: Gateway, sessions: Sessions) -> None:
        self._gateway = gateway
        self._sessions = sessions

    async def show(self, request: Request) -> Page:
        query = request.query_params
        return self._page(200, query.get("next", ""), _WHY.get(query.get("why", "")))

    async def submit(self, request: Request) -> Page | Response:
        form = await browser.read_form(request)
        onward, problem = form.get("next", ""), "That is not an operator's key or token."
        try:
            if cookie := await self._sessions.open(browser.credential(form)):
                return await self._admit(request, cookie, onward)
        except BadToken as fault:
            problem = f"The token {fault}."
        return await self._turn_away(request, onward, problem)

    async def follow_link(self, request: Request) -> Page | Response:
        # A link checker's HEAD must not use the link up.
        if request.method == "HEAD" or await self._sessions.operator(request.cookies.get(browser.COOKIE, "")):
            return browser.redirect(browser.ROOT)
        if cookie := await self._sessions.redeem(request.query_params.get("ticket", "")):
            return await self._admit(request, cookie, browser.ROOT)
        return await self._turn_away(request, "", "That link has been used, or has expired. Sign in with your key.")

    async def _admit(self, request: Request, cookie: str, onward: str) -> Response:
        if replaced := request.cookies.get(browser.COOKIE):
            await self._sessions.close(replaced)
        response = browser.redirect(onward)
        browser.set_cookie(request, response, cookie, SESSION_SECONDS)
        return response

    async def _turn_away(self, request: Request, onward: str, problem: str) -> Page:
        await self._gateway.unauthenticated.record("console", None, browser.address(request))
        return self._page(401, onward, problem)

    def _page(self, status: int, onward: str, problem: str | None = None) -> Page:
        settings = self._gateway.snapshots.snapshot.deployment.settings
        return Page("sign_in", status, onward=onward, problem=problem, tokens=settings.jwt is not None)
