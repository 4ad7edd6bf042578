"""A program that runs one stdio server, and ends it and all that it started once the gateway lets go or dies.

A gateway that is killed can clean up nothing, but the kernel closes its end of the socket that this program watches.
The command and environment arrive on that socket as a line of JSON. One line goes back: `errno N` if the server could
not be started, `malformed`, or `status N` when it has exited.

It runs as a script that leads its own process group, and imports only the standard library, so as to start quickly.
"""

import ctypes
import json
import os
import selectors
import signal
import subprocess
import sys
import time
from contextlib import suppress

GRACE_SECONDS = 1.0

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def main(gateway: int) -> None:
    with open(gateway, "rb", closefd=False) as incoming:
        if not (line := incoming.readline()).endswith(b"\n"):
            return
    command, environment = json.loads(line)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans come to this process, so that none can get out of sight.
    try:
        server = subprocess.Popen(
            command, env=environment, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        )
    except OSError as error:
        _report(gateway, f"errno {error.errno}")
    except ValueError:
        _report(gateway, "malformed")
    else:
        try:
            for stream in (0, 1):  # The gateway must see it when the server closes these.
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            _watch(server.pid, gateway, signals)
        finally:
            _end_all()


def _watch(server: int, gateway: int, signals: int) -> None:
    selector = selectors.DefaultSelector()
    for descriptor in (gateway, signals):
        selector.register(descriptor, selectors.EVENT_READ)
    while all(key.fd == signals for key, _ in selector.select()) and signal.SIGTERM not in os.read(signals, 4096):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == server:
                _report(gateway, f"status {os.waitstatus_to_exitcode(exited[1])}")
                return


def _end_all() -> None:
    os.killpg(0, signal.SIGTERM)
    for pid in _descendants():
        with suppress(OSError):
            if os.getpgid(pid) != os.getpid():
                os.kill(pid, signal.SIGTERM)
    began = time.monotonic()
    while _has_children() and (waited := time.monotonic() - began) < 2 * GRACE_SECONDS:
        if waited > GRACE_SECONDS:
            for pid in _descendants():  # Each time anew, since they may be forking.
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    os.killpg(0, signal.SIGKILL)  # This process too. Beyond Linux, the group is all that can be found.


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.exists("/proc/self/stat") else ()):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, ())
    return found[1:]


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _report(gateway: int, line: str) -> None:
    with suppress(OSError):
        os.write(gateway, line.encode())


if __name__ == "__main__":
    main(int(sys.argv[1]))
