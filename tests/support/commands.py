"""Running `callgate`, in this process for speed or in its own for signals and pipes."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.needs import ROOT

CALLGATE = [sys.executable, "-m", "callgate_gateway.cli"]


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def failed_with(self, words):
        """One line of error that holds these words."""
        return self.status == 1 and self.err.count("\n") == 1 and words in self.err


def environment(**more):
    return {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", **more}


@contextmanager
def process(*arguments, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen([*CALLGATE, *map(str, arguments)], env=environment(**env or {}), **options) as started:
        try:
            yield started
        finally:
            started.kill()


def read_until(stream, words):
    text = ""
    for line in stream:
        text += line
        if words in line:
            return text
    raise AssertionError(f"it ended without saying {words!r}:\n{text}")
