"""Decides how long the envs that are ready wait for others, so that they share a forward pass."""

import math
from collections.abc import Mapping

_PASSES = 1.5
"""How many passes a step may last and still be waited for. It is above 1 because sharing also saves a pass."""
_LONGEST_WAIT_S = 0.05


class Gathering:
    """An env that misses a pass has to sit through it before its own begins, so waiting pays if steps are quicker.

    The runner gathers answers from `begin` to `end`, and all the time until the next `begin` counts as the pass.
    An env is waited for if its last step was quick, and only while its present step still is. So a slow step or reset
    costs the others at most one short wait.
    """

    def __init__(self, num_envs: int, now: float) -> None:
        self._last_step_s = [math.inf] * num_envs
        self._is_gathering = False
        self._ended_at = now
        self._quick_s = 0.0
        """A step is quick if it takes less than this."""

    def note_step(self, env: int, began_at: float, now: float) -> None:
        """A step that ended during a pass counts as having ended when that pass began.

        Otherwise a quick env that has missed one pass would seem slow, and so go on missing them.
        """
        ended_at = now if self._is_gathering else self._ended_at
        self._last_step_s[env] = ended_at - began_at

    def begin(self, now: float) -> None:
        """Call it after noting the steps that ended during the pass."""
        self._is_gathering = True
        pass_s = now - self._ended_at
        self._quick_s = min(_PASSES * pass_s, _LONGEST_WAIT_S)

    def deadline(self, began_at: Mapping[int, float]) -> float:
        """Until when the ready envs wait. `began_at` says when each step under way began."""
        quick = [began for env, began in began_at.items() if self._last_step_s[env] < self._quick_s]
        return max(quick, default=-math.inf) + self._quick_s

    def end(self, now: float) -> None:
        self._is_gathering = False
        self._ended_at = now
