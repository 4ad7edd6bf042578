"""An upstream's OpenAPI document, read or fetched in the background, and again when it changes."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path

from yarl import URL

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.tasks import BackgroundTasks, reconnect_delays
from callgate_gateway.upstreams.credentials import Credentials
from callgate_gateway.upstreams.document_files import DocumentFiles
from callgate_gateway.upstreams.document_urls import RemoteDocument
from callgate_registry.openapi import MAX_DOCUMENT_BYTES, BadDocument, ImportedDocument, Options, import_openapi
from callgate_registry.openapi.references import Folder

log = logging.getLogger("callgate")

POLL_SECONDS = 0.5
MIN_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 15.0


class DocumentLoader:
    """A fault in a file is for the operator to fix. One at a URL may be transient, so that is tried again."""

    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        headers: Mapping[str, str],
        folder: Path,
        on_listing: Callable[[], None],
        credentials: Credentials | None = None,
    ) -> None:
        assert settings.openapi and settings.url
        self.state = "connecting"
        self.problem: str | None = None
        self.imported: ImportedDocument | None = None
        self.is_file = "://" not in settings.openapi
        self.contacted = asyncio.Event()  # The first attempt to import it has ended.
        self._name = name
        self._address = settings.openapi
        self._settings = settings
        self._headers = headers
        self._folder = folder
        # Every caller gets the same tools, so no user's token may fetch them.
        self._oauth = credentials.oauth if credentials and not credentials.per_user else None
        supplied = [*headers, *settings.caller_headers]
        self._options = Options(
            settings.operations, settings.tags, supplied, list(URL(settings.url).query), outline=not self.is_file
        )
        self._on_listing = on_listing
        self._tasks = BackgroundTasks()

    def start(self, own_files: Sequence[Path]) -> None:
        """`own_files` are the gateway's, which no reference may read."""
        settings, headers, folder = self._settings, self._headers, self._folder
        assert settings.url
        if not self.is_file:
            # Compared as text, which leaves out a default port.
            same_origin = str(URL(self._address).origin()) == str(URL(settings.url).origin())
            network = settings.network(self._name, folder)
            headers, oauth = (headers, self._oauth) if same_origin else ({}, None)
            self._start(self._follow_url(RemoteDocument(self._address, headers, network, oauth)))
            return
        try:
            with (folder / self._address).open("rb") as file:
                self._start(self._follow_files(file.read(MAX_DOCUMENT_BYTES + 1), own_files))
        except OSError as error:
            self._fail(f"{self._address} cannot be read: {error.strerror}")

    async def close(self) -> None:
        await self._tasks.close()

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.spawn(work).add_done_callback(lambda _: self.contacted.set())

    async def _follow_files(self, content: bytes, own_files: Sequence[Path]) -> None:
        """An edit of the document itself reloads the deployment. Those of the files it refers to are seen here."""
        path = self._folder / self._address
        while True:
            files = DocumentFiles(path, own_files)
            try:
                folder = Folder(Path(os.path.abspath(path)).as_uri(), files.read)
                self.imported = await asyncio.to_thread(self._import, content, folder)
                self.state, self.problem = "up", None
            except BadDocument as fault:
                self._fail(f"{self._address}{f':{fault.line}' if fault.line else ''} {fault}")
            self._on_listing()
            self.contacted.set()
            if not files:
                return
            await _edited(files)
            log.info("%s: a file that its OpenAPI document refers to was edited", self._name)

    async def _follow_url(self, remote: RemoteDocument) -> None:
        delays = reconnect_delays(MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        while True:
            try:
                await self._read_url(remote)
            except Exception:  # Someone else writes the document, and the next one may be sound.
                log.exception("The OpenAPI document of %s could not be imported", self._name)
                self.state = "up" if self.imported else "down"
                self.problem = "Its OpenAPI document could not be imported. The log has the cause."
            self.contacted.set()
            await asyncio.sleep(self._settings.openapi_refresh if self.imported else next(delays))

    async def _read_url(self, remote: RemoteDocument) -> None:
        try:
            imported = await remote.read(self._import)
        except BadDocument as fault:
            problem = (
                f"Its OpenAPI document {str(fault).removesuffix('.')}{f' (line {fault.line})' if fault.line else ''}."
            )
            problem += " The last good one is still served." if self.imported else ""
            if problem != self.problem:
                log.warning("%s is %s. %s", self._name, "up" if self.imported else "down", problem)
            self.state, self.problem = "up" if self.imported else "down", problem
            return
        self.state, self.problem = "up", None
        if imported:
            before = {tool.name for tool in self.imported.tools} if self.imported else set()
            if gone := sorted(before - {tool.name for tool in imported.tools}):
                log.warning("%s: its OpenAPI document no longer gives %s", self._name, shorten(", ".join(gone), 500))
            self.imported = imported
            self._on_listing()

    def _import(self, content: bytes, folder: Folder) -> ImportedDocument:
        return import_openapi(self._name, content, self._options, folder)

    def _fail(self, problem: str) -> None:
        self.state, self.problem = "down", problem
        self.contacted.set()


async def _edited(files: DocumentFiles) -> None:
    """Returns when some have changed and come to rest."""
    previous = None
    while True:
        await asyncio.sleep(max(POLL_SECONDS, len(files) / 1000))
        if (edits := await asyncio.to_thread(files.edits)) and edits == previous:
            return
        previous = edits
