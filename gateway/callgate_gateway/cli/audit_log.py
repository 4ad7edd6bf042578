"""Finding and opening a deployment's audit log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from callgate_gateway.cli.options import config_path
from callgate_gateway.cli.output import Failure

if TYPE_CHECKING:
    from callgate_gateway.audit.reader import AuditReader
    from callgate_registry.files import Problem


def audit_place(config: Path | None, *, local: bool = False, to_fill: bool = False) -> tuple[Path, str | None]:
    """The state folder and the fleet's database. No other setting is read, so no other secret is needed."""
    from callgate_gateway.config.settings import read_setting
    from callgate_gateway.config.state_location import VARIABLE, folder_in_use, state_folder

    path = config_path(config)
    problems: list[Problem] = []
    database = None if local else read_setting(path, "audit", problems).audit.database
    if problems:
        raise Failure(f"{problems[0]}. To read only this machine's log, use `callgate audit` with --local")
    state_dir = os.environ.get(VARIABLE) or read_setting(path, "state_dir", problems).state_dir
    # Settings that are broken elsewhere must not hide the log.
    if problems and b"state_dir" in path.read_bytes():
        raise Failure(f"{problems[0]}. Name the state folder with {VARIABLE}")
    return (state_folder if to_fill else folder_in_use)(path, state_dir), database


@contextmanager
def open_audit_log(config: Path | None, *, local: bool = False) -> Iterator["AuditReader"]:
    from callgate_gateway.audit.reader import AuditReader

    with as_failure(), AuditReader(*audit_place(config, local=local)) as reader:
        yield reader


@contextmanager
def as_failure() -> Iterator[None]:
    from callgate_gateway.core.errors import CannotStart, Unavailable

    try:
        yield
    except (Unavailable, CannotStart) as error:
        raise Failure(str(error)) from None


def run_owner(log: "AuditReader", run: str, agent: str | None) -> str | None:
    from callgate_gateway.core.errors import shorten

    # A run that was opened and has made no call has only events.
    owners = [agent] if agent else log.owners(run) or sorted({e.detail["agent"] for e in log.events(run_id=run)})
    if len(owners) > 1:
        raise Failure(f'{", ".join(owners)} each have a run "{shorten(run)}"; choose one with --agent')
    return owners[0] if owners and run else None
