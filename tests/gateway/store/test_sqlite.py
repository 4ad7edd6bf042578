import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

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


def test_many_can_make_one_database_at_once(tmp_path):
    together = threading.Barrier(4)

    def open_each(_):
        for number in range(20):
            together.wait(10)
            open_database(tmp_path / f"{number}.db", "CREATE TABLE IF NOT EXISTS rows (body)", 1).close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(open_each, range(4)))
    assert len(list(tmp_path.glob("*.db"))) == 20
