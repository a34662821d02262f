"""A rollout worker that has a process to itself."""

import random
import sys
from typing import Any

import numpy as np

from headrace.workers.config import WorkerConfig
from headrace.workers.rollout_worker import RecorderFactory, RolloutWorker


class RemoteRolloutWorker(RolloutWorker[Any]):
    """With a seed it also seeds the global generators, which many envs and policies draw from."""

    def __init__(self, config: WorkerConfig, worker_index: int, recorder: RecorderFactory | None) -> None:
        self._entropy = None if config.seed is None else (config.seed, worker_index)
        self._seed_process()
        super().__init__(**vars(config), worker_index=worker_index, recorder=recorder)

    def _begin(self, run: int) -> None:
        super()._begin(run)
        self._seed_process(run + 1)  # By now the policy may have imported torch.

    def _seed_process(self, stage: int = 0) -> None:
        if self._entropy is None:
            return
        seeds = np.random.SeedSequence(self._entropy, spawn_key=(stage,)).generate_state(3).tolist()
        random.seed(seeds[0])
        np.random.seed(seeds[1])
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seeds[2])
