"""For commands that read the audit log. They import it inside their bodies, and need no server code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.cli.options import config_path
from callgate_gateway.cli.output import Failure
from callgate_gateway.config.settings import read_setting
from callgate_gateway.config.state import VARIABLE, folder_in_use
from callgate_gateway.core.errors import CannotStart, Unavailable
from callgate_registry.files import Problem


def audit_place(config: Path | None) -> tuple[Path, str | None]:
    """The state folder and the fleet's database. No other setting is read, so no other secret is needed."""
    path = config_path(config)
    problems: list[Problem] = []
    database = read_setting(path, "audit", problems).audit.database
    if problems:
        raise Failure(f"{problems[0]}. To read only this machine's log, use `callgate audit` with --local")
    return _state_folder(path), database


def _state_folder(path: Path) -> Path:
    problems: list[Problem] = []
    state_dir = os.environ.get(VARIABLE) or read_setting(path, "state_dir", problems).state_dir
    # Settings that are broken elsewhere must not hide the log.
    if problems and b"state_dir" in path.read_bytes():
        raise Failure(f"{problems[0]}. Name the state folder with {VARIABLE}")
    return folder_in_use(path, state_dir)


@contextmanager
def open_audit_log(config: Path | None, *, local: bool = False) -> Iterator[AuditReader]:
    place = (_state_folder(config_path(config)), None) if local else audit_place(config)
    with as_failure(), AuditReader(*place) as reader:
        yield reader


@contextmanager
def as_failure() -> Iterator[None]:
    try:
        yield
    except (Unavailable, CannotStart) as error:
        raise Failure(str(error)) from None
