"""Options that several commands share."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from callgate_gateway.cli.output import Failure

DEFAULT_CONFIG = Path("callgate.yaml")

Config = Annotated[
    Path | None,
    typer.Option("--config", "-c", metavar="PATH", help="The deployment's settings.", show_default="./callgate.yaml"),
]
UnreadConfig = Annotated[
    Path | None, typer.Option("--config", "-c", metavar="PATH", help="Every command takes this; this one needs none.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Local = Annotated[bool, typer.Option("--local", help="This machine's own log, though there is an audit.database.")]
Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The address to serve on.")]
Since = Annotated[
    str | None, typer.Option(metavar="WHEN", help="A duration ago (30m, 7d) or an ISO time; UTC unless it says.")
]


def default_config(folder: Path = Path()) -> Path:
    """The settings in that folder, under either spelling. They need not exist."""
    usual = folder / DEFAULT_CONFIG
    other = usual.with_suffix(".yml")
    if usual.exists() and other.exists():
        raise Failure(f"there are both {usual} and {other}; remove one, or choose with -c")
    return other if other.exists() else usual


def config_path(config: Path | None) -> Path:
    path = config or default_config()
    if path.is_dir():
        raise Failure(f"{path} is a folder; -c takes the file, such as {default_config(path)}")
    if not path.exists():
        raise Failure(f"{path} does not exist; name the file with -c, or make one with `callgate init`")
    return path


def ask_gateway(config: Path | None, method: str, path: str, **options: Any) -> dict[str, Any]:
    """The running gateway's answer. A refusal ends the command."""
    from callgate_gateway.cli.remote import Remote, refused

    answer = Remote(config).send(method, path, **options)
    if answer.get("success") is False:
        raise refused(path, answer["error"])
    return answer


def read_address(address: str) -> tuple[str, int]:
    from callgate_gateway.config.address import split_address

    try:
        return split_address(address)
    except ValueError as error:
        raise Failure(f'the address "{address}" {error}') from None


def read_since(text: str | None) -> float | None:
    from callgate_gateway.audit.filters import parse_time

    try:
        return None if text is None else parse_time(text, time.time())
    except ValueError as error:
        raise Failure(str(error)) from None
