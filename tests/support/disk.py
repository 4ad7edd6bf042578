"""A disk that keeps only what a process has synced, so that a test can cut its power.

A file keeps the bytes that it had when its last sync began, and a folder the names. As on Linux, a sync that fails
drops the blocks that it should have written: no later sync stores them unless they are written again.
"""

import asyncio
import errno
import os
import shutil
import subprocess
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.needs import missing, program

BLOCK = 4096


def build_library(folder):
    if not Path("/proc/self/fd").exists():
        missing("intercepting a process's syncs needs Linux")
    command = [program("gcc"), "-shared", "-fPIC", "-o", folder / "disk.so", Path(__file__).with_suffix(".c")]
    subprocess.run(command, check=True)
    return folder / "disk.so"


class Disk:
    def __init__(self, root, stack):
        """All that is under `root` now is stored."""
        self.env = {}  # For the process.
        self.delays = repeat(0)  # The seconds that each coming sync takes.
        self.failing = lambda path: False
        self._root = root
        self._stack = stack
        self._stored = {}  # By inode: a file's bytes, or a folder's names.
        self._offered = {}  # A file's bytes at its last sync, whether or not that failed.
        for path in (root, *root.rglob("*")):
            self._store(self._hold(path), self._read(path), failed=False)

    def image(self):
        """What a loss of power would leave at this moment."""
        return dict(self._stored)

    def restore(self, image):
        top = self._hold(self._root)
        for path in self._root.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self._write_folder(self._root, image, top)

    async def sync(self, reader, writer):
        with closing(writer), suppress(OSError):  # The process was killed during the sync, which stores nothing.
            path = Path((await reader.readline()).decode().strip())
            inode, content, failed = self._hold(path), self._read(path), self.failing(path.resolve())
            await asyncio.sleep(next(self.delays))
            self._store(inode, content, failed=failed)
            if not writer.is_closing():
                writer.write(bytes([errno.EIO if failed else 0]))

    def _hold(self, path):
        """While it is open, no other file can get its inode."""
        descriptor = os.open(path, os.O_PATH)
        self._stack.callback(os.close, descriptor)
        return os.fstat(descriptor).st_ino

    def _read(self, path):
        if not path.is_dir():
            return path.read_bytes()
        if not path.resolve().is_relative_to(self._root):
            return {}
        names = {}
        for entry in path.iterdir():
            with suppress(FileNotFoundError):  # Another thread has just removed it.
                names[entry.name] = self._hold(entry), entry.is_dir()
        return names

    def _store(self, inode, content, *, failed):
        if isinstance(content, bytes):
            offered, self._offered[inode] = self._offered.get(inode, b""), content
            stored = self._stored.get(inode, b"").ljust(len(content), b"\0")[: len(content)]
            blocks = [slice(start, start + BLOCK) for start in range(0, len(content), BLOCK)]
            content = b"".join(stored[each] if content[each] == offered[each] else content[each] for each in blocks)
        if not failed:
            self._stored[inode] = content

    def _write_folder(self, folder, image, inode):
        for name, (child, is_folder) in image.get(inode, {}).items():
            if is_folder:
                (folder / name).mkdir()
                self._write_folder(folder / name, image, child)
            else:
                (folder / name).write_bytes(image.get(child, b""))


@asynccontextmanager
async def simulated_disk(root, library):
    with ExitStack() as stack:
        address = stack.enter_context(TemporaryDirectory()) + "/disk"  # A test's own folder has too long a name.
        disk = Disk(root.resolve(), stack)
        disk.env = {"LD_PRELOAD": str(library), "TEST_DISK": address}
        with closing(await asyncio.start_unix_server(disk.sync, address)):
            yield disk
