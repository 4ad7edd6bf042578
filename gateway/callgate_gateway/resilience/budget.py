"""A budget on retries, so that an outage is not multiplied."""

from collections import deque

RETRY_SHARE = 0.2
FLOOR_PER_SECOND = 10
WINDOW_SECONDS = 10


class RetryBudget:
    """Over the last ten seconds, retries may number a fifth of the calls, plus the floor."""

    def __init__(self) -> None:
        self._seconds: deque[list[int]] = deque(maxlen=WINDOW_SECONDS)  # Of [second, calls, retries].

    def count_call(self, now: float) -> None:
        self._current(now)[1] += 1

    def take_retry(self, now: float) -> bool:
        current = self._current(now)
        recent = [second for second in self._seconds if second[0] > now - WINDOW_SECONDS]
        allowance = FLOOR_PER_SECOND * WINDOW_SECONDS + RETRY_SHARE * sum(second[1] for second in recent)
        if sum(second[2] for second in recent) + 1 > allowance:
            return False
        current[2] += 1
        return True

    def _current(self, now: float) -> list[int]:
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append([int(now), 0, 0])
        return self._seconds[-1]
