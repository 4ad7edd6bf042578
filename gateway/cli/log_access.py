"""For commands that read the audit log. They import it inside their bodies, and need no server code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gateway.audit.reader import AuditReader
from gateway.cli.options import config_path
from gateway.cli.output import Failure
from gateway.config.deployment import STATE_FOLDER, read_audit_database
from gateway.errors import CannotStart, Unavailable
from tool_registry.files import Problem


def audit_place(config: Path | None) -> tuple[Path, str | None]:
    """The state folder and the fleet's database. No other setting is read, so no other secret is needed."""
    path = config_path(config)
    problems: list[Problem] = []
    database = read_audit_database(path, problems)
    if problems:
        raise Failure(f"{problems[0]}. To read only this machine's log, use `callgate audit` with --local")
    return path.parent / STATE_FOLDER, database


@contextmanager
def open_audit_log(config: Path | None, *, local: bool = False) -> Iterator[AuditReader]:
    place = (config_path(config).parent / STATE_FOLDER, None) if local else audit_place(config)
    with as_failure(), AuditReader(*place) as reader:
        yield reader


@contextmanager
def as_failure() -> Iterator[None]:
    try:
        yield
    except (Unavailable, CannotStart) as error:
        raise Failure(str(error)) from None
