"""The tokens obtained at run time, and finding them in text at a cost that does not grow with their number."""

import re
import threading

MAX_TOKENS = 60_000  # An access token, its predecessor and a refresh token, for each of 20,000 users.

_FEW = 64  # Up to this many, a search for each is quicker than splitting the text.
_MARK_BYTES = 12
_RUN = re.compile(rb"[A-Za-z0-9]+")
_ONLY_RUNS = bytes(byte if _RUN.match(bytes([byte])) else 32 for byte in range(256))


class IssuedTokens:
    """A token's mark ends one of its runs of letters and digits, so it is in each spelling, even after `Bearer%20`."""

    def __init__(self, most: int = MAX_TOKENS) -> None:
        self._most = most
        self._marks: dict[str, bytes] = {}  # By token. The least recently used comes first.
        self._marked: dict[bytes, set[str]] = {}
        self._lengths: frozenset[int] = frozenset()
        self._lock = threading.Lock()  # Large texts are searched in threads.

    @property
    def any(self) -> bool:
        return bool(self._marks)

    def add(self, token: str) -> None:
        with self._lock:
            mark = self._marks[token] = self._marks.pop(token, b"") or _mark_of(token)
            self._marked.setdefault(mark, set()).add(token)
            self._lengths |= {len(mark)}
            if len(self._marks) > self._most:
                mark = self._marks.pop(oldest := next(iter(self._marks)))
                self._marked[mark].remove(oldest)
                if not self._marked[mark]:
                    del self._marked[mark]

    def suspects(self, data: bytes) -> list[str]:
        """Those that may be in it."""
        if len(self._marked) <= _FEW:
            marks = {mark for mark in tuple(self._marked) if mark in data}
        else:
            runs = set(data.translate(_ONLY_RUNS).split())
            marks = {run[-length:] for length in self._lengths for run in runs if run[-length:] in self._marked}
        with self._lock:
            return [token for mark in marks for token in self._marked.get(mark, ())]


def _mark_of(token: str) -> bytes:
    """From its end, since tokens of one issuer start alike."""
    runs: list[bytes] = _RUN.findall(token.encode())
    return max(reversed(runs), key=lambda run: min(len(run), _MARK_BYTES), default=b"")[-_MARK_BYTES:]
