"""Copying a state folder while its gateway serves, and putting the copy back."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from callgate_gateway.audit.log import FILE_NAME, NO_SLOT, record_alone
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.audit.sources import delete_indexes
from callgate_gateway.config.state_location import NOTES
from callgate_gateway.core.call import new_id
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.locks import folder_locked, is_locked
from callgate_gateway.store.sqlite import connect, sync_file

MANIFEST = "backup.json"
STORE = "state.db"
KEY = "token.key"  # Left out, so that a backup alone opens no upstream token.
# A call reserves in the store before it is logged. Read in this order, the store knows of every call in the log.
_DATABASES = FILE_NAME, STORE
_PLAIN_FILES = NOTES
_JOURNALS = [name + suffix for name in _DATABASES for suffix in ("-wal", "-shm")]
_BUSY_SECONDS = 30


class BackupError(Exception):
    pass


class Manifest(msgspec.Struct):
    time: str
    files: dict[str, str]  # The SHA-256 of each.
    needs_key: bool = False


def back_up(folder: Path, target: Path, now: float) -> Manifest:
    """`target` appears whole or not at all."""
    if not (folder / FILE_NAME).exists():
        raise BackupError(f"there is no state in {folder}; it is made when the gateway first starts")
    if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
        raise BackupError(f"{target} exists, and a backup overwrites nothing; name a new folder")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with _draft_in(target.parent) as draft:
        _copy_databases(folder, draft)
        for name in _PLAIN_FILES:
            if (folder / name).exists():
                _copy(folder / name, draft / name)
        digests = {path.name: _digest(path) for path in sorted(draft.iterdir())}
        manifest = Manifest(timestamp(now), digests, needs_key=(folder / KEY).exists())
        (draft / MANIFEST).touch(0o600)
        (draft / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        for path in (*draft.iterdir(), draft):
            sync_file(path)
        draft.rename(target)  # This fails if anything has been put there meanwhile.
    sync_file(target.parent)
    return manifest


def restore(backup: Path, folder: Path, now: float, operator: str, *, replace: bool) -> tuple[Manifest, Path | None]:
    """Also returns where the state that it replaced is kept."""
    manifest, kept = _read_manifest(backup), None
    if backup.resolve() == folder:
        raise BackupError(f"{backup} is the state folder itself")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A gateway that starts meanwhile waits for this lock to open its databases.
    with folder_locked(folder), _draft_in(folder) as draft:
        if any(map(is_locked, folder.glob("*.lock"))):
            raise BackupError(f"a gateway is using {folder}; stop it first")
        present = [folder / name for name in (*_DATABASES, *_JOURNALS, *_PLAIN_FILES) if (folder / name).exists()]
        if present and not replace:
            raise BackupError(f"{folder} holds state, which may be newer; --replace sets it aside, and deletes nothing")
        for name, digest in manifest.files.items():
            _copy(backup / name, draft / name)
            if _digest(draft / name) != digest:
                raise BackupError(f"{backup / name} has changed since the backup was made; nothing was restored")
            sync_file(draft / name)
        if present:
            (kept := folder / f"replaced-{timestamp(now).replace(':', '')}").mkdir(mode=0o700)
            for path in present:
                path.rename(kept / path.name)
        delete_indexes(folder)  # They are made again from the restored log.
        for name in manifest.files:
            (draft / name).rename(folder / name)
        sync_file(folder)
    detail = {"backup_time": manifest.time, "replaced": bool(kept)}
    event = EventRecord(event_id=new_id(now), time=timestamp(now), operator=operator, action="restore", detail=detail)
    record_alone(folder, event)
    return manifest, kept


def _copy_databases(folder: Path, draft: Path) -> None:
    with ExitStack() as stack:
        sources = {
            name: stack.enter_context(closing(connect(folder / name, busy_seconds=_BUSY_SECONDS, writable=False)))
            for name in _DATABASES
            if (folder / name).exists()
        }
        for source in sources.values():  # Both are fixed at one moment, however long the copying takes.
            source.execute("BEGIN; SELECT count(*) FROM sqlite_schema").fetchall()
        for name, source in sources.items():
            (draft / name).touch(0o600)
            with closing(connect(draft / name, busy_seconds=0)) as copy:
                with copy.backup("main", source, "main") as backup:
                    backup.step()
                if (damage := copy.pragma("quick_check", 1)) != "ok":
                    raise BackupError(f"{folder / name} is damaged: {damage}")
                if name == FILE_NAME:
                    # The original goes on. A copy that went on too would fork chains that are shipped or have heads.
                    copy.execute("UPDATE chains SET slot = ?", (NO_SLOT,))


def _read_manifest(backup: Path) -> Manifest:
    try:
        manifest = msgspec.json.decode((backup / MANIFEST).read_bytes(), type=Manifest)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        raise BackupError(f"{backup} is not a folder that `callgate backup` made: it has no valid {MANIFEST}") from None
    if FILE_NAME not in manifest.files or manifest.files.keys() - {*_DATABASES, *_PLAIN_FILES}:
        raise BackupError(f"{backup / MANIFEST} does not list the files that this Callgate backs up")
    return manifest


@contextmanager
def _draft_in(parent: Path) -> Iterator[Path]:
    with TemporaryDirectory(prefix=".callgate-draft-", dir=parent) as holder:
        (draft := Path(holder, "files")).mkdir(mode=0o700)
        yield draft


def _copy(source: Path, target: Path) -> None:
    target.touch(0o600)
    shutil.copyfile(source, target)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
