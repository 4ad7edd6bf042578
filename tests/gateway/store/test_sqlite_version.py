"""SQLite before 3.51.3 can corrupt a database when a checkpoint races a commit: the "WAL-reset bug"."""

from tests.support.gateway import tool

FIRST_FIXED = 3_051_003


async def test_every_database_is_written_by_a_sqlite_that_can_checkpoint_beside_a_writer(start):
    gateway = await start(tool("save", "POST"))
    assert await gateway.outcome("save") == "success"
    await gateway.stop()
    # A database's header has the version of the library that last wrote it.
    versions = [int.from_bytes(path.read_bytes()[96:100]) for path in gateway.folder.rglob("*.db")]
    assert len(versions) >= 2
    assert min(versions) >= FIRST_FIXED
