"""Notices those of `info_keys` that an env never gives."""

import logging
from collections.abc import Collection

logger = logging.getLogger("headrace")

# Many keys come only with an episode's last step.
_ENOUGH_EPISODES, _ENOUGH_STEPS = 10, 100_000


class MissingKeys:
    """Warns once, of the keys that no worker has seen."""

    def __init__(self) -> None:
        self._missing: set[str] | None = None
        self._episodes = self._steps = 0

    def note(self, unseen: Collection[str], episodes: int, steps: int) -> None:
        """Takes what one worker has yet to see, after it has sampled that much more."""
        if self._missing is None or self._missing:
            self._missing = set(unseen) if self._missing is None else self._missing.intersection(unseen)
            self._episodes, self._steps = self._episodes + episodes, self._steps + steps
            if self._episodes >= _ENOUGH_EPISODES or self._steps >= _ENOUGH_STEPS:
                self.close()

    def close(self) -> None:
        for key in sorted(self._missing or ()):
            logger.warning(
                "info_keys names %s, but no step() has given it in %d steps and %d episodes, so its column holds only "
                "the value that fills gaps.",
                *(key, self._steps, self._episodes),
            )
        self._missing = set()
