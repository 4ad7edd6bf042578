"""A budget on retries, so that an outage is not multiplied."""

from collections import deque

RETRY_SHARE = 0.2
FLOOR_PER_SECOND = 10
WINDOW_SECONDS = 10


class RetryBudget:
    """Over the last ten seconds, retries may number a fifth of the calls, plus the floor."""

    def __init__(self) -> None:
        self._seconds: deque[list[int]] = deque(maxlen=WINDOW_SECONDS)  # Of [second, calls, retries].

    def count_call(self, now: float, calls: int = 1) -> None:
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append([int(now), 0, 0])
        self._seconds[-1][1] += calls

    def take_retry(self, now: float) -> bool:
        self.count_call(now, 0)
        recent = [second for second in self._seconds if second[0] > now - WINDOW_SECONDS]
        allowance = FLOOR_PER_SECOND * WINDOW_SECONDS + RETRY_SHARE * sum(second[1] for second in recent)
        if sum(second[2] for second in recent) + 1 > allowance:
            return False
        self._seconds[-1][2] += 1
        return True
