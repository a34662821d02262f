"""Numbers the lives of agents. One that respawns starts again at t == 0, so its ids and `t` repeat in an episode."""

import itertools
import secrets
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from headrace.core.batch.columns import END_FLAGS
from headrace.replay.recordings.episodes.joiner import episode_spans
from headrace.replay.recordings.rows import AGENT_INDEX, IDS, LIFE, Rows, is_flat, obs_checksum

_MOST_OPEN_LIVES = 1 << 17
_MOST_LIVES_AT_ONE_T = 64


class _OpenLife(NamedTuple):
    number: int
    next_obs: int | None
    """The checksum of the observation that it goes on with."""


class LifeCounter:
    """Gives each life a number of its own. It remembers only the lives that have not ended.

    A life that was forgotten, or that another Recorder began, goes on under a new number. Readers join the two by
    `t` and the observation.
    """

    def __init__(self) -> None:
        # The start is random, since another Recorder may go on with the same run. The numbers stay exact as floats.
        self._numbers = itertools.count(secrets.randbits(48))
        self._open: OrderedDict[Hashable, list[_OpenLife]] = OrderedDict()
        """By the agent's ids and its next `t`, oldest first."""

    def numbered(self, rows: Rows) -> Rows:
        """The rows with the column `LIFE`, if they are the steps of agents in episodes."""
        if LIFE in rows or not _may_respawn(rows):
            return rows
        t = rows["t"]
        id_names = [name for name in IDS if is_flat(rows, name)]
        # Only ids, `t` and end flags count here, so that a life keeps its number across a break in its observations.
        marks = {name: rows[name] for name in (*id_names, "t", *END_FLAGS) if name in rows}
        numbers = np.empty(len(t), np.int64)
        for agent, span, ended in episode_spans(marks, id_names):
            number = self._take((agent, t.item(span.start)), rows, span.start)
            numbers[span] = number
            if not ended:
                last = span.stop - 1
                self._keep((agent, t.item(last) + 1), _OpenLife(number, obs_checksum(rows, "new_obs", last)))
        return rows | {LIFE: numbers}

    def _take(self, key: Hashable, rows: Rows, row: int) -> int:
        """The number of the life that goes on with that row, or else a new one."""
        lives = self._open.get(key)
        if not lives:
            return next(self._numbers)
        if len(lives) == 1:
            return self._open.pop(key)[0].number
        # Two lives of one agent stopped at the same t, which happens if they lie in different unrolls.
        obs = obs_checksum(rows, "obs", row)
        life = next((life for life in lives if life.next_obs == obs), lives[0])
        lives.remove(life)
        return life.number

    def _keep(self, key: Hashable, life: _OpenLife) -> None:
        lives = self._open.setdefault(key, [])
        lives.append(life)
        del lives[:-_MOST_LIVES_AT_ONE_T]
        if len(self._open) > _MOST_OPEN_LIVES:
            self._open.popitem(last=False)


def _may_respawn(rows: Rows) -> bool:
    if AGENT_INDEX in rows:  # RLlib's `t` counts the env's steps, so it never starts again.
        return False
    return all(is_flat(rows, name) for name in ("eps_id", "agent_id", "t")) and rows["t"].dtype.kind in "iuf"
