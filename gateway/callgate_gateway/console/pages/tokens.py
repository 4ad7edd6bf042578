"""The tokens that are stored for upstreams."""

from callgate_gateway.console.actions import Done
from callgate_gateway.console.browser import link
from callgate_gateway.console.context import Context, Page

_ROWS = 50


async def show(context: Context) -> Page:
    query = {name: context.typed(name) for name in ("upstream", "user")}
    stored = await context.operations.stored_tokens(query["upstream"], query["user"])
    upstreams = context.gateway.snapshots.snapshot.deployment.settings.upstreams
    names = [name for name, settings in upstreams.items() if settings.auth]
    return Page("tokens", sheet=context.sheet(stored, _ROWS), query=query, upstreams=names)


async def revoke(context: Context) -> Done:
    revoked = await context.operations.revoke_tokens(context.exact("upstream"), context.exact("user"))
    names = tuple(name for name in (context.exact("user"), context.exact("upstream")) if name)
    token = "The token of {} at {}" if names[1:] else "The token for {}"
    if all(each.at_issuer for each in revoked):
        return Done(link("/tokens"), f"{token} is revoked, here and at the issuer.", names)
    message = f"{token} is deleted, so the gateway no longer uses it. The issuer did not confirm revoking it."
    return Done(link("/tokens"), message, names, "refused")
