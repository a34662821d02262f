"""Gives out a worker's seeds, episode ids and team ids, which no other worker of any run or rank shares."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from headrace.core.process.seeds import seed_of_rank

NUM_SEEDS = 1 << 30
"""Vector envs add each env's index to a seed, and ALE takes only 31 bits."""
_EPISODE_BITS = 34
_WORKER_BITS = 22
_RUN_BITS = 7


def _reversed_bits(number: int, bits: int) -> int:
    """A number that fills its field from the top, and so can share the field with one that counts from the bottom."""
    return int(f"{number % (1 << bits):0{bits}b}"[::-1], 2)


class WorkerCounters:
    """An episode's id holds, from its highest bits down, the run, the worker's number and a count."""

    def __init__(self, seed: int | None, launch_number: int, rank: int = 0) -> None:
        self._seed = seed_of_rank(seed, rank)
        self._launch_number = launch_number
        self._rank = rank
        self._given_seeds: Iterator[int] | None = None
        self.timestep = 0
        """The rows that the worker's policies have been asked about, also in the workers that it replaced."""
        self.begin(0)

    def begin(self, run: int) -> None:
        """`run` counts how often the stream has been resumed."""
        self.run = run
        self._random = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(self._launch_number, run)))
        half = 1 << (_WORKER_BITS - 1)
        number = self._launch_number % half
        if not number:  # No WorkerSet has numbered this worker, so it draws a number from the upper half.
            number = half + self.next_seed() % half
        number ^= _reversed_bits(self._rank, _WORKER_BITS - 1)
        laps, run = divmod(run, 1 << _RUN_BITS)
        self.next_episode_id = (run << _WORKER_BITS | number) << _EPISODE_BITS | _reversed_bits(laps, _EPISODE_BITS)
        self.next_team = count(self.next_episode_id).__next__

    def count_seeds_from(self, first: int | None) -> None:
        """From now on the seeds are `first`, `first + 1` and so on. With None they are random again."""
        self._given_seeds = None if first is None else count(first)

    def next_seed(self) -> int:
        if self._given_seeds:
            return next(self._given_seeds)
        return int(self._random.integers(NUM_SEEDS))
