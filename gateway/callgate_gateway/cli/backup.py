"""callgate backup and restore"""

import time
from pathlib import Path
from typing import Annotated

import typer

from callgate_gateway.cli.audit import who_runs_this
from callgate_gateway.cli.audit_log import as_failure, audit_place
from callgate_gateway.cli.options import Config, Json, config_path
from callgate_gateway.cli.output import Failure, print_answer

_GOING_BACK = (
    "Whatever happened since is forgotten: a repeated call is sent again, an approval that was used can be used once "
    "more, limits count less, and later halts and revocations are gone."
)


def backup(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder for the backup.")],
    config: Config = None,
    json: Json = False,
) -> None:
    """Copy the audit log and the embedded store, whether or not the gateway is running."""
    from callgate_gateway.audit.backup import KEY, BackupError, back_up

    state = audit_place(config, local=True)[0]
    try:
        manifest = back_up(state, folder, time.time())
    except BackupError as error:
        raise Failure(str(error)) from None
    elsewhere = _kept_elsewhere(config_path(config))
    if manifest.needs_key:
        elsewhere.append(f"{state / KEY}, without which stored upstream tokens cannot be read; keep it apart")
    answer = {"folder": str(folder), "time": manifest.time, "files": list(manifest.files), "not_included": elsewhere}
    done = f"Backed up {state} to {folder}: {', '.join(manifest.files)}. Guard it as you would the state folder."
    print_answer(json, answer, done, *(f"Not included: {each}." for each in elsewhere))


def restore(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A folder that `callgate backup` made.")],
    replace: Annotated[bool, typer.Option("--replace", help="Set aside the state that is there now.")] = False,
    config: Config = None,
    json: Json = False,
) -> None:
    """Put a backup in the state folder, while no gateway is using it."""
    from callgate_gateway.audit import backup as backups

    state = audit_place(config, local=True, to_fill=True)[0]
    try:
        with as_failure():
            manifest, kept = backups.restore(folder, state, time.time(), who_runs_this(), replace=replace)
    except backups.BackupError as error:
        raise Failure(str(error)) from None
    lines = [f"Restored {state} as it was at {manifest.time}."]
    lines += [f"The state that was there is in {kept}."] if kept else []
    lines += [_GOING_BACK] if backups.STORE in manifest.files else []
    missing = [str(state / backups.KEY)] if manifest.needs_key and not (state / backups.KEY).exists() else []
    lines += [f"Put {key} back before the gateway starts, or users must sign in to upstreams again." for key in missing]
    answer = {"folder": str(state), "time": manifest.time, "replaced": kept and str(kept), "missing": missing}
    print_answer(json, answer, *lines)


def _kept_elsewhere(config: Path) -> list[str]:
    """By the settings as written, so that a backup needs none of their secrets."""
    from callgate_registry.files import parse_documents

    found = []
    for settings, _ in parse_documents(config.read_bytes(), config.name, [])[:1]:
        if isinstance(settings, dict) and settings.get("store"):
            found.append("Redis, which holds the limits, approvals, halts, pins, idempotency keys and tokens")
        if isinstance(settings, dict) and isinstance(audit := settings.get("audit"), dict) and audit.get("database"):
            found.append("PostgreSQL, which holds every replica's records")
    return found
