"""A real PostgreSQL on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.support.gateway import unused_port
from tests.support.needs import module, program

PASSWORD = "canary-postgres-password"


class PostgresServer:
    def __init__(self):
        self._psycopg = module("psycopg")
        self._programs = Path(program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin")))).resolve().parent
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self.port = unused_port()

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="postgres"))
        if self._user:
            shutil.chown(self._folder, self._user)
        command = [self._programs / "initdb", "-D", self._folder, "-U", "callgate", "-A", "trust", "-E", "UTF8", "-N"]
        subprocess.run(command, user=self._user, cwd="/", check=True, capture_output=True)
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        options = ["-D", self._folder, "-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-F", "-B", "16MB"]
        self.process = subprocess.Popen(
            [self._programs / "postgres", *options], user=self._user, cwd="/", stderr=subprocess.DEVNULL
        )
        while self.process.poll() is None:
            with suppress(self._psycopg.OperationalError):
                self.execute("postgres", "SELECT 1")
                return self
            time.sleep(0.02)
        raise AssertionError("PostgreSQL did not start")

    def stop(self):
        """At once, as in a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def url(self, database):
        return f"postgresql://callgate:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        self.execute("postgres", f"CREATE DATABASE {(name := f'test{os.urandom(4).hex()}')}")
        return name

    def execute(self, database, sql):
        with self._psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None
