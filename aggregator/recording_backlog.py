"""What the workers have sampled and not yet recorded, and the storage outages that hold them back."""

import logging
import math
import time

from headrace.core.errors import StorageError
from headrace.core.report import Outage, Report

logger = logging.getLogger("headrace")

_WARN_AFTER_S = 1.0
_WARN_AT_MOST_EVERY_S = 10.0


class RecordingBacklog:
    """Not thread-safe: the engine holds its lock."""

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}
        """By worker, the steps that it has not yet written."""
        self.outages: dict[str, Outage] = {}
        self._raised_after_s = 0.0
        """How long the present outage had lasted when it was last raised."""
        self._warned = False
        self._warned_at = -math.inf

    @property
    def steps(self) -> int:
        return sum(self._steps.values())

    def note(self, report: Report) -> None:
        for name, news in report.recording.items():
            if isinstance(news, Outage):
                self._steps[name] = news.steps
                self.outages[name] = news
                self._warn_of(news)
            else:
                self._steps[name] = news
                if self.outages:
                    self._end_outage(name)
        for failure in report.failures:
            self._end_outage(failure.name)
            steps = self._steps.pop(failure.name, 0)
            if steps and not failure.alive:
                logger.warning("The recording lacks about %d steps that %s had not yet written.", steps, failure.name)

    def note_flushed(self) -> None:
        """All the steps that the workers have reported are now written."""
        self._steps.clear()

    def _warn_of(self, outage: Outage) -> None:
        now = time.monotonic()
        if not self._warned and outage.seconds >= _WARN_AFTER_S and now - self._warned_at > _WARN_AT_MOST_EVERY_S:
            self._warned = True
            self._warned_at = now
            logger.warning("%s The rows are kept, and sampling waits until they can be stored.", outage.reason)

    def _end_outage(self, name: str) -> None:
        if self.outages.pop(name, None) and not self.outages:
            self._raised_after_s = 0.0
            self._warned = False

    def raise_if_overdue(self) -> None:
        """Raises a StorageError once for each `write_timeout_s` that an outage lasts."""
        for outage in self.outages.values():
            if outage.seconds - self._raised_after_s >= outage.timeout_s:
                self._raised_after_s = max(other.seconds for other in self.outages.values())
                raise StorageError(
                    f"{outage.reason} That has lasted {outage.seconds:.0f} s, and output_write_timeout_s is "
                    f"{outage.timeout_s:g}. The rows are kept: ask again, and the stream goes on once storage is back."
                )
