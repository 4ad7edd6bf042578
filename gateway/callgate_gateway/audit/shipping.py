"""Copying a replica's records to the fleet's database, each exactly once.

Only the database knows how far a chain has been shipped. Asking it and adding what follows is one transaction, so a
crash or a lost reply can neither skip a record nor repeat one.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from callgate_gateway.audit.log import FILE_NAME
from callgate_gateway.audit.reader import AuditReader, Chain
from callgate_gateway.audit.sources import Source, database_class
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.sqlite import sync_file

if TYPE_CHECKING:
    from callgate_gateway.audit.postgres import Database

log = logging.getLogger("callgate")

SHIP_SECONDS = 0.5
BEHIND_SECONDS = 10
_BATCH_ROWS = 1000
_ALIVE_SECONDS = 10  # With no word from a writer for this long, its calls in flight show as interrupted.
_CLOSING_SECONDS = 10
_HASH_AT = "SELECT hash FROM records WHERE chain = ? AND seq = ?"


def shipped_head(database: Source, chain: str) -> tuple[int, str]:
    last = database.query("SELECT seq, hash FROM records WHERE chain = ? ORDER BY seq DESC LIMIT 1", chain)
    last = last or database.query("SELECT pruned_through, pruned_hash FROM chains WHERE chain = ?", chain)
    return last[0] if last else (0, chain)


def shipped_through(local: Source, database: Source, chain: Chain) -> int:
    """The last of this folder's records that the database has, or has had. 0 if their chains differ."""
    seq, digest = shipped_head(database, chain.chain)
    our_seq, our_digest = shipped_head(local, chain.chain)
    if chain.closed and seq > our_seq:
        return our_seq if database.query(_HASH_AT, chain.chain, our_seq) in ([], [(our_digest,)]) else 0
    return seq if local.query(_HASH_AT, chain.chain, seq) == [(digest,)] else 0


def ship(folder: Path, database: "Database", chosen: Callable[[Chain], bool] = lambda _: True) -> int:
    """Returns how many records it added. Raises Unavailable."""
    total = 0
    with AuditReader(folder) as local:
        for chain in filter(chosen, local.chains()):
            while (count := _ship_batch(folder, local, chain, database)) == _BATCH_ROWS:
                total += count
            total += count
    return total


def _ship_batch(folder: Path, local: AuditReader, chain: Chain, database: "Database") -> int:
    alive_for = _ALIVE_SECONDS if local.source.is_written(chain.chain, chain.slot) else 0
    with database.transaction():
        # This also locks the chain against another shipper.
        database.query(
            "INSERT INTO writers VALUES (?, now() + ? * interval '1 second') "
            "ON CONFLICT (chain) DO UPDATE SET alive_until = excluded.alive_until",
            chain.chain,
            alive_for,
        )
        database.query(
            "INSERT INTO chains VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", *chain._replace(settled_through=0)
        )
        seq, digest = shipped_head(database, chain.chain)
        differs = seq > chain.pruned_through and local.source.query(_HASH_AT, chain.chain, seq) != [(digest,)]
        # It may only have been pruned here meanwhile, or be a backup's copy of a chain that went on.
        if differs and not _is_behind(local, chain, database, seq):
            raise Unavailable(
                f"the audit database's chain {chain.chain} differs from this replica's at record {seq}: "
                "the state folder was copied or restored. Export it with --local, and move it away"
            )
        if rows := list(islice(local.rows(chain.chain, seq), _BATCH_ROWS)):
            # A loss of power must not take back here what the database already has.
            sync_file(folder / f"{FILE_NAME}-wal")
            database.insert_records(rows)
        if len(rows) < _BATCH_ROWS:
            query = "UPDATE chains SET settled_through = ? WHERE chain = ? AND settled_through < ?"
            database.query(query, chain.settled_through, chain.chain, chain.settled_through)
    return len(rows)


def _is_behind(local: AuditReader, chain: Chain, database: Source, shipped: int) -> bool:
    pruned = local.source.query("SELECT 1 FROM chains WHERE chain = ? AND pruned_through >= ?", chain.chain, shipped)
    ours = shipped_head(local.source, chain.chain)[0]
    return bool(pruned) or (chain.closed and shipped_through(local.source, database, chain) == ours)


class Shipper:
    """Ships in a thread of its own, so that no state of the database can delay a call."""

    def __init__(self, folder: Path, url: str) -> None:
        """Raises CannotStart."""
        database_class().read_url(url)
        self._folder = folder
        self._url = url
        self._own_chain = ""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shipper", daemon=True)
        self._failing = False
        self._caught_up = time.monotonic()

    @property
    def problem(self) -> str | None:
        """Holds no address, for /readyz."""
        if self._failing:
            return "not shipping; records are kept on this replica, and the log says why"
        if (seconds := time.monotonic() - self._caught_up) > BEHIND_SECONDS:
            return f"behind by {seconds:.0f} s; the database is slow or frozen, and records are kept on this replica"
        return None

    def start(self, own_chain: str) -> None:
        self._own_chain = own_chain
        self._thread.start()

    async def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            await asyncio.to_thread(self._thread.join, _CLOSING_SECONDS)
        if self._failing or self._thread.is_alive():
            log.error("Some audit records are not shipped. Keep the state folder until `callgate audit ship` works")

    def _run(self) -> None:
        told, last_try = None, False
        while not last_try:
            last_try = self._closing.is_set()
            try:
                with closing(database_class()(self._url, writable=True)) as database:
                    self._ship_until_closed(database)
                return
            except Exception as error:
                self._failing = True
                if told != (told := str(error)):
                    log.error("Audit records are kept here for now: %s", error)
                self._closing.wait(SHIP_SECONDS)

    def _ship_until_closed(self, database: "Database") -> None:
        swept, last_round = 0.0, False
        while not last_round:
            last_round = self._closing.is_set()
            ship(self._folder, database, lambda chain: chain.chain == self._own_chain)
            # Now and then the others too, for those whose process has gone.
            if last_round or time.monotonic() > swept:
                ship(self._folder, database, lambda chain: chain.chain != self._own_chain)
                swept = time.monotonic() + _ALIVE_SECONDS
            self._caught_up = time.monotonic()
            if self._failing:
                self._failing = False
                log.warning("Audit records are being shipped again")
            self._closing.wait(SHIP_SECONDS)
