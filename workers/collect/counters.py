"""A worker's seeds, episode ids and teams, which no other worker of any run or rank of the stream shares."""

from itertools import count

import numpy as np

from headrace.core.process.seeds import seed_of_rank

_EPISODE_BITS, _WORKER_BITS, _RUN_BITS = 34, 22, 7


def _from_the_top(number: int, bits: int) -> int:
    """Its bits in reverse, so that it shares a field with a number that counts up from the bottom."""
    return int(f"{number % (1 << bits):0{bits}b}"[::-1], 2)


class WorkerCounters:
    """An episode's id holds, from its highest bits down, the run, the worker's number and a count."""

    def __init__(self, seed: int | None, serial: int, rank: int = 0) -> None:
        self._seed = seed_of_rank(seed, rank)
        self._serial, self._rank = serial, rank
        self.timestep = 0
        """The rows that its policies have been asked about, its predecessors' included."""
        self.begin(0)

    def begin(self, run: int) -> None:
        """`run` counts how often the stream has been resumed."""
        self.run = run
        self._random = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(self._serial, run)))
        half = 1 << (_WORKER_BITS - 1)
        # Workers that no WorkerSet has numbered are told apart by their seeds.
        number = (self._serial % half or half + self.next_seed() % half) ^ _from_the_top(self._rank, _WORKER_BITS - 1)
        laps, run = divmod(run, 1 << _RUN_BITS)
        self.next_episode_id = (run << _WORKER_BITS | number) << _EPISODE_BITS | _from_the_top(laps, _EPISODE_BITS)
        self.next_team = count(self.next_episode_id).__next__

    def next_seed(self) -> int:
        # Vector envs add each env's index, and ALE takes 31 bits.
        return int(self._random.integers(1 << 30))
