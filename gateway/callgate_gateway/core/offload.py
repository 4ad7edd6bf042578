"""Work whose cost a caller chooses, kept off the event loop when it is large."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import msgspec

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

LARGE_BYTES = 32 * 1024
_PIECE_BYTES = 1 << 20
_PIECE_DEPTH = 5  # Each level reads the text once more.

_split = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode

# Not the loop's own threads, which sync intents. More of them would only take more of the GIL from the loop.
_threads = ThreadPoolExecutor(2, "large")
# A caller has one piece of work with the threads at a time, so that its backlog is not ahead of everyone else.
caller = ContextVar("caller", default="")
_turns: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = WeakValueDictionary()


async def offload(size_bytes: int, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
    if size_bytes <= LARGE_BYTES:
        return work(*arguments)
    return await in_thread(work, *arguments)


async def in_thread(work: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """For work whose size says little of its cost."""
    loop = asyncio.get_running_loop()
    async with _turns.setdefault((loop, caller.get()), asyncio.Lock()):
        return await loop.run_in_executor(_threads, work, *arguments)


def decode_in_pieces(data: bytes | str | msgspec.Raw, decode: Callable[[Any], Any], depth: int = 0) -> Any:
    """The same as `decode(data)`, which would hold the GIL, and so the event loop, for all of a long document."""
    if len(data) <= _PIECE_BYTES or depth >= _PIECE_DEPTH:
        return decode(data)
    try:
        parts = _split(data)
    except msgspec.ValidationError:  # One long string.
        return decode(data)
    if isinstance(parts, dict):
        return {key: decode_in_pieces(part, decode, depth + 1) for key, part in parts.items()}
    return [decode_in_pieces(part, decode, depth + 1) for part in parts]
