import asyncio

from gateway import sqlite
from gateway.sqlite import GroupCommit, open_database


async def test_the_journal_stays_short_under_commits_that_never_pause(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_CHECKPOINT_COMMITS", 20)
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
