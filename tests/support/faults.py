"""Real faults in a gateway's SQLite files. Each lasts for a `with` block."""

from contextlib import closing, contextmanager

import apsw


@contextmanager
def _refusing_inserts(path, table):
    with closing(apsw.Connection(str(path))) as database:
        database.set_busy_timeout(5000)
        database.execute(f"CREATE TRIGGER broken BEFORE INSERT ON {table} BEGIN SELECT RAISE(FAIL, 'no room'); END")
        try:
            yield
        finally:
            database.execute("DROP TRIGGER broken")


def audit_log_full(gateway):
    return _refusing_inserts(gateway.state_folder / "audit.db", "records")


def store_full(gateway):
    return _refusing_inserts(gateway.state_folder / "state.db", "entries")


@contextmanager
def audit_log_unreadable(gateway):
    """The gateway still writes it, through the file that it has open."""
    path = gateway.state_folder / "audit.db"
    moved = path.rename(path.with_name("moved.db"))
    try:
        yield
    finally:
        moved.rename(path)
