"""PufferLib's Multiprocessing backend, around the same native vector env.

It differs most: its workers only step envs, through shared memory, and the learner's process chooses every action. So
it sends no weights, has no policy lag, and samples nothing while the learner computes. Its processes wait by
spinning, so it does better where each has a core. In its favour: fillers stay in the data and are only left out of
the count, and one buffer is reused for every batch.
"""

import os
from typing import Any

import numpy as np
import pufferlib
import pufferlib.vector
import torch

from comparison.envs import vector_env
from comparison.models import choose, network
from comparison.timing import Sampler, Tally, Totals
from comparison.workloads import FRAGMENT_LENGTH, NUM_WORKERS, Workload


class NativeEnv(pufferlib.PufferEnv):
    def __init__(self, env: str, num_envs: int, niceness: int, buf: Any = None) -> None:
        if buf is not None:  # Only a worker's env gets a buffer.
            os.nice(niceness)
        self._env = vector_env(env, num_envs)
        self.single_observation_space = self._env.single_observation_space
        self.single_action_space = self._env.single_action_space
        self.num_agents = num_envs
        super().__init__(buf)

    def reset(self, seed: Any = None) -> tuple[np.ndarray, list[Any]]:
        self.observations[:] = self._env.reset()[0]
        return self.observations, []

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        self.observations[:], self.rewards[:], self.terminals[:], self.truncations[:], _ = self._env.step(actions)
        return self.observations, self.rewards, self.terminals, self.truncations, []

    def close(self) -> None:
        self._env.close()


class EnvPool(Sampler):
    def __init__(
        self,
        workload: Workload,
        workers: int = NUM_WORKERS,
        per_step: int = 1,
        niceness: int = 0,
        compiled: bool = False,
    ) -> None:
        """Each pass of the network serves the first `per_step` workers that are ready.

        The workers' `niceness` keeps those that spin from taking the core of the learner's process.
        """
        self._envs = pufferlib.vector.make(
            NativeEnv,
            env_args=[workload.env, workload.slots(workers), niceness],
            backend=pufferlib.vector.Multiprocessing,
            num_envs=workers,
            num_workers=workers,
            batch_size=per_step,
            zero_copy=False,  # With it, a pass waits for a block of neighbours.
            overwork=True,
        )
        self._envs.async_reset()
        self._network, self._rng = network(workload.env), np.random.default_rng()
        if compiled:
            self._network = torch.compile(self._network)
        self._tally = Tally()
        shape = FRAGMENT_LENGTH * workers // per_step, workload.slots(workers) * per_step
        space = self._envs.single_observation_space
        dtypes = np.int64, np.float32, np.float32, np.float32, bool, bool, np.int64
        self._batch = [np.zeros(shape + space.shape, space.dtype), *(np.zeros(shape, dtype) for dtype in dtypes)]

    @torch.inference_mode()
    def next_batch(self) -> list[np.ndarray]:
        self._tally.advance_if_due()
        obs, actions, logp, values, rewards, terminateds, truncateds, env_ids = self._batch
        for row in range(len(obs)):
            obs[row], rewards[row], terminateds[row], truncateds[row], _, env_ids[row], _ = self._envs.recv()
            actions[row], logp[row], values[row] = choose(*self._network(torch.from_numpy(obs[row])), self._rng)
            self._envs.send(actions[row])
        for ended in np.split((terminateds | truncateds).ravel(), NUM_WORKERS):
            self._tally.take(ended.size - int(ended.sum()), self._tally.version)
        return self._batch

    def totals(self) -> Totals:
        return self._tally.totals()

    def close(self) -> None:
        self._envs.close()
