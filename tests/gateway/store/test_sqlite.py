import asyncio
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.sqlite import GroupCommit, open_database


async def test_the_journal_stays_short_under_commits_that_never_pause(tmp_path):
    path = tmp_path / "test.db"
    database = open_database(path, "CREATE TABLE rows (body)", 1)
    commits = GroupCommit(database, path, lambda: database.execute("INSERT INTO rows VALUES (1)"), lambda _: None)

    def restarts():
        with open(f"{path}-wal", "rb") as journal:
            return int.from_bytes(journal.read(16)[12:])

    database.execute("PRAGMA wal_autocheckpoint = 0")
    count = 0
    async with asyncio.timeout(30):
        while restarts() < 2:
            await commits.commit()
            count += 1
    assert database.execute("SELECT count(*) FROM rows").fetchone() == (count,)
    await commits.close()


async def test_a_commit_that_races_closing_is_written_or_refused(tmp_path):
    path = tmp_path / "test.db"
    database = open_database(path, "CREATE TABLE rows (body)", 1)
    pending = []

    def write():
        database.executemany("INSERT INTO rows VALUES (?)", pending)
        pending.clear()

    commits = GroupCommit(database, path, write, lambda _: None)
    closing, written = asyncio.create_task(commits.close()), 0
    with pytest.raises(Unavailable, match="is closed"):
        for written in itertools.count():
            pending.append((written,))
            await commits.commit()
            await asyncio.wait([closing], timeout=0 if written < 50 else None)
    await closing
    with contextlib.closing(open_database(path, "", 1)) as database:
        assert database.execute("SELECT count(*) FROM rows").fetchone() == (written,)


def test_many_can_make_one_database_at_once(tmp_path):
    together = threading.Barrier(4)

    def open_each(_):
        for number in range(20):
            together.wait(10)
            open_database(tmp_path / f"{number}.db", "CREATE TABLE IF NOT EXISTS rows (body)", 1).close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(open_each, range(4)))
    assert len(list(tmp_path.glob("*.db"))) == 20
