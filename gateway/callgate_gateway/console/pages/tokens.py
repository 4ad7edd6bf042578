"""The tokens that are stored for upstreams."""

from starlette.responses import Response

from callgate_gateway.console.browser import link, redirect
from callgate_gateway.console.context import Context, Page

_ROWS = 50


async def show(context: Context) -> Page:
    query = {name: context.typed(name) for name in ("upstream", "user")}
    stored = await context.operations.stored_tokens(query["upstream"], query["user"])
    upstreams = context.gateway.snapshots.snapshot.deployment.settings.upstreams
    names = [name for name, settings in upstreams.items() if settings.auth]
    return Page("tokens", sheet=context.sheet(stored, _ROWS), query=query, upstreams=names)


async def revoke(context: Context) -> Response:
    revoked = await context.operations.revoke_tokens(context.exact("upstream"), context.exact("user"))
    return redirect(link("/tokens", done="revoked" if all(each.at_issuer for each in revoked) else "deleted"))
