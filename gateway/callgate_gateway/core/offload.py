"""Work whose cost a caller chooses, kept off the event loop when it is large."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import msgspec

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

LARGE_BYTES = 32 * 1024
PIECE_BYTES = 1 << 20
_PIECE_ITEMS = 256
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
    if len(data) <= PIECE_BYTES or depth >= _PIECE_DEPTH:
        return decode(data)
    try:
        parts = _split(data)
    except msgspec.ValidationError:  # One long string.
        return decode(data)
    if isinstance(parts, dict):
        return {key: decode_in_pieces(part, decode, depth + 1) for key, part in parts.items()}
    return [decode_in_pieces(part, decode, depth + 1) for part in parts]


def encode_in_pieces(value: Any) -> bytes:
    """The same as `msgspec.json.encode(value)`, for the same reason. Joining long bytes lets go of the GIL."""
    return b"".join(_pieces(value, 0))


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    kind, encode = type(value), msgspec.json.encode
    step = PIECE_BYTES if kind is str else _PIECE_ITEMS
    if kind not in (str, list, dict) or not value or depth > _PIECE_DEPTH or (kind is str and len(value) <= step):
        yield encode(value)
        return
    brackets, items = encode(kind()), list(value.items()) if kind is dict else value
    yield brackets[:1]
    if len(items) > step:
        for start in range(0, len(items), step):
            yield b"," * (start > 0 and kind is not str) + encode(kind(items[start : start + step]))[1:-1]
    else:
        for place, item in enumerate(items):
            yield b"," * (place > 0) + (encode({item[0]: 0})[1:-2] if kind is dict else b"")
            yield from _pieces(item[1] if kind is dict else item, depth + 1)
    yield brackets[1:]
