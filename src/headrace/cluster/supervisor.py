"""How often, and how soon, something that failed is started again."""

import time

_HEALTHY_AFTER_S = 60.0
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 10.0


class RestartBudget:
    """Allows `limit` restarts in a row. A minute of good work clears the count, so rare faults never add up."""

    def __init__(self, limit: int) -> None:
        self.used = 0
        self.limit = limit
        self._working_since: float | None = None

    def note_work(self, now: float | None = None) -> None:
        now = time.monotonic() if now is None else now
        if self._working_since is None:
            self._working_since = now
        elif now - self._working_since >= _HEALTHY_AFTER_S:
            self.used = 0

    def spend(self) -> float | None:
        """The pause before the next start, in seconds, or None if there is to be none."""
        self._working_since = None
        if self.used >= self.limit:
            return None
        self.used += 1
        return min(_FIRST_PAUSE_S * 2.0 ** min(self.used - 1, 20), _LONGEST_PAUSE_S)
