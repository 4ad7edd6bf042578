"""Where a deployment keeps its state, and whether a start would leave some behind.

A gateway that starts with no state sends again what it has sent, and forgets halts and limits. So a start leaves a note
of its state folder where the next will look: beside the settings, and beside each link on the way to them.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from yarl import URL

from callgate_gateway.config.store import StoreSettings
from callgate_gateway.core.errors import CannotStart

log = logging.getLogger("callgate")

STATE_FOLDER = ".callgate"
VARIABLE = "CALLGATE_STATE_DIR"

_EMBEDDED = "the embedded store"
_KEPT = "the idempotency keys, approvals, halts and limits"
_STORE_NOTE = "store.txt"
_IDENTITY_NOTE = "store-identity.txt"
_RELEASE_LINK = "current"

NOTES = _STORE_NOTE, _IDENTITY_NOTE


def state_folder(config: Path, state_dir: str) -> Path:
    """With its links resolved, so that it stays the same folder when one of them is moved."""
    return Path(os.path.realpath(config.parent / os.path.expanduser(os.environ.get(VARIABLE) or state_dir)))


def folder_in_use(config: Path, state_dir: str) -> Path:
    """For reading. The folder that the settings name, unless it is empty and the last start used another."""
    folder = state_folder(config, state_dir)
    if _last_written(folder) or os.environ.get(VARIABLE):
        return folder
    return next(filter(_last_written, _noted_folders(config)), folder)


@dataclass(frozen=True)
class State:
    """What one start opens. Its workers share it, however late they are started."""

    config: Path
    folder: Path
    store: StoreSettings | None
    leave_earlier: bool = False
    checked: bool = False  # By the first of several workers.

    def check(self) -> None:
        """Raises CannotStart."""
        if not self.checked:
            self._check_folder()
            self._check_store()
            self._check_writable()

    def check_redis(self, identity: str) -> None:
        """`identity` goes with the data, to whatever host. Raises CannotStart."""
        if self.checked:
            return
        note = self.folder / _IDENTITY_NOTE
        note.touch(mode=0o600)
        if (before := note.read_text()) == identity:
            return
        if before:
            loss = f"this Redis lacks {_KEPT} that {self.folder} last used"
            self._leave(loss, "Point `store` at the Redis that has them, or restore its data")
        note.write_text(identity)

    def _leave(self, loss: str, remedy: str) -> None:
        if not self.leave_earlier:
            raise CannotStart(f"{loss}. {remedy}. To start without it, pass --leave-state once")
        log.warning("As --leave-state allows: %s", loss)

    def remember(self) -> None:
        if self.checked:
            return
        if self._last_store() != _describe(self.store):
            (self.folder / _STORE_NOTE).touch(mode=0o600)
            (self.folder / _STORE_NOTE).write_text(_describe(self.store) + "\n")
        if self._per_replica:
            return
        notes = _notes(self.config)
        if self.folder == self.config.parent.resolve() / STATE_FOLDER and not notes[0].exists():
            del notes[0]  # The default folder is looked in anyway.
        for note in notes:
            with suppress(OSError):  # The settings may be read-only. `_likely_folders` then stands in.
                note.write_bytes(os.fsencode(self.folder) + b"\n")

    @property
    def _per_replica(self) -> bool:
        """Replicas may share their settings, and each be given a folder for its own log."""
        return bool(self.store and os.environ.get(VARIABLE))

    def _check_folder(self) -> None:
        written = _last_written(self.folder)
        noted = [] if self._per_replica else list(_noted_folders(self.config))
        for other in noted or (() if written else _likely_folders(self.config, self.folder)):
            if _last_written(other) > written:
                loss = f"this deployment's state is in {other}, but this start would use {self.folder}"
                self._leave(loss, "Set state_dir to the first, or move it to the second while no gateway is running")
                return
            if not written and not other.parent.exists():
                loss = f"this deployment's state was in {other}, which is gone, and {self.folder} has none"
                self._leave(loss, "Restore it, and set state_dir to a folder that outlives a release")
                return

    def _check_writable(self) -> None:
        nearest = next(each for each in (self.folder, *self.folder.parents) if os.path.exists(each))
        if nearest.is_dir() and not os.access(nearest, os.W_OK | os.X_OK):
            remedy = f"Set state_dir, or {VARIABLE}, to a folder that this user can write"
            raise CannotStart(f"the state folder {self.folder} cannot be written. {remedy}")

    def _last_store(self) -> str:
        with suppress(FileNotFoundError):
            return (self.folder / _STORE_NOTE).read_text().strip() or _EMBEDDED
        return _EMBEDDED

    def _check_store(self) -> None:
        before, now = self._last_store(), _describe(self.store)
        if before != now and (before != _EMBEDDED or (self.folder / "state.db").exists()):
            loss = f"{_KEPT} of {self.folder} are in {before}, and are not carried to {now}"
            self._leave(loss, "Put `store` back as it was")


def _describe(store: StoreSettings | None) -> str:
    """With no host, since the same Redis often gets a new one."""
    return f"Redis database {int(URL(store.url).name or 0)} under the prefix {store.prefix}" if store else _EMBEDDED


def _last_written(folder: Path) -> float:
    """0 if it holds no state. A reader makes an empty journal, which does not count."""
    times = [0.0]
    for name in ("state.db", "state.db-wal", "audit.db", "audit.db-wal"):
        with suppress(OSError):
            found = (folder / name).stat()
            times.append(found.st_mtime if found.st_size else 0)
    return max(times)


def _links(config: Path) -> list[tuple[Path, Path]]:
    """Each link on the way to the settings, with the rest of the way."""
    config = config.absolute()
    with suppress(KeyError, OSError, ValueError):
        # After `cd current`, only the shell knows of the link.
        if Path(shell := os.environ["PWD"]).samefile("."):
            config = shell / config.relative_to(Path.cwd())
    named = [(folder, config.relative_to(folder)) for folder in config.parents if folder.is_symlink()]
    return named or list(_hidden_links(config))


def _hidden_links(config: Path) -> Iterator[tuple[Path, Path]]:
    """A service manager's working directory hides its link. One that leads here counts if it is a release's."""
    for folder in config.parents:
        with suppress(OSError), os.scandir(folder) as entries:
            for link in [Path(entry) for entry in entries if entry.is_symlink()]:
                if (target := Path(os.path.realpath(link))) in config.parents:
                    rest = config.relative_to(target)
                    if link.name == _RELEASE_LINK or _note_beside(link, rest).exists():
                        yield link, rest


def _note_beside(link: Path, rest: Path) -> Path:
    return link.with_name(f".{'-'.join((link.name, *rest.parts))}.state")


def _notes(config: Path) -> list[Path]:
    beside_links = [_note_beside(link, rest) for link, rest in _links(config)]
    return [config.with_name(f".{config.name}.state"), *beside_links]


def _noted_folders(config: Path) -> Iterator[Path]:
    for note in _notes(config):
        with suppress(OSError):
            if noted := note.read_bytes().removesuffix(b"\n"):
                yield Path(os.fsdecode(noted))


def _likely_folders(config: Path, folder: Path) -> list[Path]:
    """With no note to go by: the default folder, and those of the releases beside this one. The latest is first."""
    likely = [config.parent.resolve() / STATE_FOLDER]
    for link, rest in _links(config):
        release = link.resolve()
        inner = [rest.parent / STATE_FOLDER, *([folder.relative_to(release)] if folder.is_relative_to(release) else [])]
        with suppress(OSError):
            likely += [other / each for other in release.parent.iterdir() for each in inner]
    return sorted(filter(_last_written, likely), key=_last_written, reverse=True)
