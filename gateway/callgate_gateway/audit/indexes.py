"""Every index of the audit log, and the thread that keeps them current while a gateway serves."""

import asyncio
import logging
import threading
import time
from contextlib import closing
from pathlib import Path

from callgate_gateway.audit.index import SPAN_ROWS, Index, advance
from callgate_gateway.audit.rollups import ROLLUPS
from callgate_gateway.audit.run_tables import RUNS
from callgate_gateway.audit.search_index import SEARCH
from callgate_gateway.audit.sources import Source, open_source

log = logging.getLogger("callgate")

INDEXES: list[Index] = [
    ROLLUPS,
    SEARCH,
    RUNS,
]

POLL_SECONDS = 1
_RETRY_SECONDS = 5
_CLOSING_SECONDS = 5


class Indexer:
    """No answer depends on it, since a reader adds what is missing. It keeps that little."""

    def __init__(self, folder: Path, database: str | None) -> None:
        self._folder = folder
        self._database = database
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="indexer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    async def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join, _CLOSING_SECONDS)

    def _run(self) -> None:
        told = None
        while not self._closing.wait(_RETRY_SECONDS if told else POLL_SECONDS):
            try:
                with closing(open_source(self._folder, self._database)) as source:
                    while not self._closing.wait(self._round(source)):
                        told = None
            except Exception as error:
                if told != (told := str(error)):
                    log.warning("The audit log is not being indexed: %s", error)

    def _round(self, source: Source) -> float:
        """Returns how long to rest. With a backlog, that is as long as it worked, which gives others their turn."""
        began = time.monotonic()
        behind = [advance(source.with_index(index.name), index) for index in INDEXES]
        return time.monotonic() - began if max(behind, default=0) > SPAN_ROWS else POLL_SECONDS
