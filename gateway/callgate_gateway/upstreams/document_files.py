"""Reading the files that an OpenAPI document on disk refers to."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from callgate_registry.files import SUFFIXES
from callgate_registry.openapi import MAX_DOCUMENT_BYTES
from callgate_registry.openapi.references import NoFile

Stamp = tuple[int, int, int] | None


class DocumentFiles:
    """For one import. What they hold may be shown to agents, so they are never the gateway's own files."""

    def __init__(self, document: Path, own_files: Iterable[Path]) -> None:
        self._folder = document.parent
        self._real_folder = Path(os.path.realpath(self._folder))
        self._own = set(map(_identity, own_files)) - {None}
        self._stamps: dict[str, Stamp] = {}

    def read(self, name: str) -> bytes:
        path = os.path.join(self._folder, name)
        self._stamps[path] = _stamp(path)  # Of a missing file too, so that its arrival is seen.
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self._real_folder):
            raise NoFile("is a link that leaves the document's folder")
        steps = real.relative_to(self._real_folder).parts
        if any(_identity(each) in self._own for each in (real, *real.parents[: max(len(steps) - 1, 0)])):
            raise NoFile("is one of the gateway's own files")
        # Any text reads as YAML, a private key included.
        if real.suffix.lower() not in SUFFIXES or "/." in f"/{name}":
            raise NoFile(f"is hidden, or its name does not end with one of {', '.join(SUFFIXES)}")
        try:
            if real.exists() and not real.is_file():
                raise NoFile("is not a regular file")
            with real.open("rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, MAX_DOCUMENT_BYTES) + 1)
        except OSError as error:
            raise NoFile(f"cannot be read: {error.strerror}") from None

    def edits(self) -> dict[str, Stamp]:
        """The files that have changed since they were read, as they are now."""
        return {path: now for path, before in self._stamps.items() if (now := _stamp(path)) != before}

    def __len__(self) -> int:
        return len(self._stamps)


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        found = path.stat()
        return found.st_dev, found.st_ino
    return None


def _stamp(path: str) -> Stamp:
    with suppress(OSError):
        found = os.stat(path)
        return found.st_ino, found.st_size, found.st_ctime_ns
    return None
