"""The speed benchmark's counts of function calls, commits and processor time, against work of a known size."""

import asyncio
import subprocess
import sys
from contextlib import closing

import apsw
import pytest

from benchmarks.speed.cases import CASES
from benchmarks.speed.commits import REFUSALS, commits_so_far
from benchmarks.speed.findings import Options
from benchmarks.speed.function_calls import by_function, take_counts
from benchmarks.speed.stage import Process, open_stage, unused_port
from callgate_gateway import __file__ as gateway_file
from tests.support.needs import missing

COUNTED = """
import asyncio, socket, sys, threading

def numbers():
    yield 1
    yield 2

async def wait():
    await asyncio.sleep(0)

def in_thread():
    pass

with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
    while True:
        with server.accept()[0] as connection:
            if connection.recv(1):
                list(numbers())
                next(unfinished := numbers())
                unfinished.close()
                asyncio.run(wait())
                (thread := threading.Thread(target=in_thread)).start()
                thread.join()
"""
BUSY = """
import socket, subprocess, sys, threading, time

def spend():
    while time.thread_time() < 0.2:
        pass

if sys.argv[1] == "child":
    spend()
    print(flush=True)
    sys.stdin.read()
else:
    child = [sys.executable, __file__, "child"]
    subprocess.run(child, input="", text=True)
    (living := subprocess.Popen(child, stdin=subprocess.PIPE, stdout=subprocess.PIPE)).stdout.readline()
    (thread := threading.Thread(target=spend)).start()
    thread.join()
    with socket.create_server(("127.0.0.1", int(sys.argv[1]))):
        living.wait()
"""


@pytest.fixture(autouse=True)
def on_linux():
    if sys.platform != "linux":
        missing("the speed benchmark needs Linux")


@pytest.fixture
def start(tmp_path, request, monkeypatch):
    async def started(source, *python_options):
        (tmp_path / "program.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        port = unused_port()
        process = Process([sys.executable, *python_options, "-m", "program", port], port, tmp_path / "program.log")
        request.addfinalizer(process.stop)
        await process.listening()
        return process

    return started


async def test_starts_and_resumptions_are_counted_apart_in_every_thread(start, tmp_path):
    file = tmp_path / "counts.json"
    process = await start(COUNTED, "-m", "benchmarks.speed.counter", file)
    await take_counts(process.pid, file)

    reader, writer = await asyncio.open_connection("127.0.0.1", process.port)
    with closing(writer):
        writer.write(b"!")
        await reader.read()
    counts = await take_counts(process.pid, file)

    assert {(name, resumed): n for path, _, name, resumed, n in counts if path.endswith("/program.py")} == {
        ("numbers", False): 2,
        ("numbers", True): 3,
        ("wait", False): 1,
        ("wait", True): 1,
        ("in_thread", False): 1,
    }


def test_only_the_projects_files_are_its_own():
    counts = [(gateway_file, 1, "f", False, 2), (gateway_file, 1, "f", True, 3), (pytest.__file__, 1, "f", False, 7)]

    starts, entries, elsewhere = by_function(counts)

    assert (starts.total(), entries.total(), elsewhere) == (2, 5, 7)


async def test_processor_time_includes_threads_and_children_whether_living_or_ended(start):
    process = await start(BUSY)

    assert process.cpu_seconds() > 0.55


def test_commits_are_counted_across_checkpoints_and_other_transactions_are_not(tmp_path):
    index = tmp_path / "state.db-shm"
    writes = f"""
import apsw
database = apsw.Connection({str(tmp_path / "state.db")!r})
database.execute("INSERT INTO t VALUES (1)")
database.execute("BEGIN; INSERT INTO t VALUES (zeroblob(99999)); INSERT INTO t VALUES (2); COMMIT")
database.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
database.execute("BEGIN IMMEDIATE; COMMIT; BEGIN; INSERT INTO t VALUES (3); ROLLBACK; INSERT INTO t VALUES (4)")
database.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
"""
    with closing(apsw.Connection(str(tmp_path / "state.db"))) as database:
        database.pragma("journal_mode", "WAL")
        database.execute("CREATE TABLE t (x)")

    subprocess.run([sys.executable, "-c", writes], check=True)

    assert commits_so_far([index]) == {"state.db": 3}


async def test_every_kind_of_refusal_is_provoked_and_commits_its_record(tmp_path):
    async with open_stage(tmp_path) as stage:
        *_, table = [finding async for finding in CASES["commits"](stage, Options(refusals=4, rest_seconds=0))]

    assert {row[0] for row in table.rows} == {refusal.name for refusal in REFUSALS}
    assert all(float(row[2]) >= 1 for row in table.rows)
