"""A worker's place in its WorkerSet."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace.core.process.context import WorkerContext
from headrace.core.process.seeds import seed_of_rank
from headrace.workers.envs.access import Setting


class Assignment(NamedTuple):
    worker_index: int = 0
    serial: int = 0
    """No other worker of the set has had it, so seeds and episode ids come from it."""
    num_workers: int = 0
    num_restarts: int = 0
    rank: int = 0
    run: int = 0
    """How often the stream has been resumed, as far as is known before its envs are made."""
    settings: Sequence[Setting] = ()

    def context(self, seed: int | None, num_envs: int | None) -> WorkerContext:
        if (seed := seed_of_rank(seed, self.rank)) is not None:
            # Vector envs add each env's index, and some take only 31 bits.
            seed = int(np.random.SeedSequence(seed, spawn_key=(self.serial, self.run, 0)).generate_state(1)[0] >> 2)
        return WorkerContext(
            self.worker_index, self.num_workers, None, num_envs or 1, seed, self.num_restarts, self.rank
        )
