"""callgate tokens"""

from typing import Annotated

import typer

from callgate_gateway.cli.options import Config, Json, ask_gateway
from callgate_gateway.cli.output import Failure, print_answer, print_table

app = typer.Typer(help="List and revoke the OAuth tokens that are stored for upstreams.", no_args_is_help=True)

Upstream = Annotated[str | None, typer.Option(metavar="NAME", help="Only those for this upstream.")]
User = Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's, as `auth.user` names them.")]

_OWN = "(the gateway)"


@app.command("list")
def list_tokens(upstream: Upstream = None, user: User = None, config: Config = None, json: Json = False) -> None:
    """Show whose tokens are stored. Their values are never shown."""
    answer = ask_gateway(config, "GET", "/admin/tokens", params=_given(upstream, user))
    if json or not answer["tokens"]:
        return print_answer(json, answer, "No token is stored.")
    rows = ((each["upstream"], each["user"] or _OWN, each["since"], each["renewed"]) for each in answer["tokens"])
    return print_table(["UPSTREAM", "USER", "SINCE", "RENEWED"], rows)


@app.command()
def revoke(upstream: Upstream = None, user: User = None, config: Config = None, json: Json = False) -> None:
    """Delete tokens on every replica, and ask their issuer to revoke them."""
    if not (chosen := _given(upstream, user)):
        raise Failure("say whose tokens with --upstream, --user, or both")
    answer = ask_gateway(config, "POST", "/admin/tokens/revoke", json=chosen)
    if json:
        return print_answer(json, answer, "")
    rows = (
        (each["upstream"], each["user"] or _OWN, "deleted", "revoked" if each["at_issuer"] else "not confirmed")
        for each in answer["revoked"]
    )
    return print_table(["UPSTREAM", "USER", "HERE", "AT THE ISSUER"], rows)


def _given(upstream: str | None, user: str | None) -> dict[str, str]:
    return {name: value for name, value in {"upstream": upstream, "user": user}.items() if value is not None}
