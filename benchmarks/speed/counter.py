"""Runs a module as `python -m` would, and counts its Python function calls, in every thread.

python -m benchmarks.speed.counter FILE -m MODULE ARGUMENTS

Each SIGUSR1 writes to FILE what was counted since the last. The main thread is counted from the first one on.
"""

import dis
import inspect
import json
import runpy
import signal
import sys
import threading
from collections import defaultdict
from pathlib import Path
from types import FrameType

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RESUME = dis.opmap["RESUME"]
_counts: defaultdict[tuple[str, int, str, bool], int] = defaultdict(int)


def _count(frame: FrameType, event: str, _: object) -> None:
    if event != "call":
        return
    code, resumed = frame.f_code, False
    if code.co_flags & _RESUMABLE:
        # The low bits of RESUME's argument are 0 at a function's start. `throw` and `close` enter at no RESUME at all.
        resumed = code.co_code[frame.f_lasti] != _RESUME or code.co_code[frame.f_lasti + 1] & 3 != 0
    _counts[code.co_filename, code.co_firstlineno, code.co_qualname, resumed] += 1


def _write(file: Path) -> None:
    sys.setprofile(None)
    counts = _counts.copy()
    _counts.clear()
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps([[*function, count] for function, count in counts.items()]))
    draft.rename(file)
    sys.setprofile(_count)


if __name__ == "__main__":
    output, sys.argv = Path(sys.argv[1]), sys.argv[3:]
    signal.signal(signal.SIGUSR1, lambda *_: _write(output))
    threading.setprofile(_count)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
