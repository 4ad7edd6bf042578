"""A full garbage collection stops every call in its process, for as long as it has objects to walk."""

import json
import signal
import subprocess
import sys

from tests.support.commands import environment, read_until
from tests.support.gateway import write_deployment

SERVE_THEN_COUNT = """
import gc, runpy, signal
signal.signal(signal.SIGUSR1, lambda *_: print([len(gc.get_objects()), gc.get_freeze_count()], flush=True))
runpy.run_module("callgate_gateway.cli", run_name="__main__")
"""


def test_a_serving_process_keeps_most_of_its_objects_from_the_collector(tmp_path):
    command = [sys.executable, "-c", SERVE_THEN_COUNT, "serve", "-c", write_deployment(tmp_path, rules=[])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as server:
        try:
            read_until(server.stderr, "Serving on")
            server.send_signal(signal.SIGUSR1)
            walked, spared = json.loads(server.stdout.readline())
        finally:
            server.terminate()
        server.communicate()
    assert walked * 4 < spared
