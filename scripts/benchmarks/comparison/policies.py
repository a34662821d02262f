"""The policies that Headrace and the no-transport limit act with."""

from itertools import pairwise
from typing import Any

import numpy as np

import headrace
from comparison.envs import vector_env
from comparison.workloads import Workload


class LeanPolicy:
    """Three matrix products and a Gumbel draw. It checks nothing and adds no column, so any overhead shows."""

    def __init__(self, inputs: int, outputs: int) -> None:
        random = np.random.default_rng(0)
        self._layers = [
            0.1 * random.standard_normal(shape, np.float32) for shape in pairwise((inputs, 64, 64, outputs))
        ]
        self.seed(0)

    def seed(self, seed: int | None) -> None:
        self._random = np.random.default_rng(seed)

    def compute_actions(self, obs: np.ndarray, state: Any, *, explore: bool = True, action_mask: Any = None) -> Any:
        first, second, last = self._layers
        logits = np.tanh(np.tanh(obs @ first) @ second) @ last
        return (logits + self._random.gumbel(size=logits.shape)).argmax(1), state, {}

    def get_weights(self) -> list[np.ndarray]:
        return self._layers

    def set_weights(self, weights: list[np.ndarray]) -> None:
        self._layers = [np.array(layer) for layer in weights]


def make_policy(workload: Workload, compiled: bool = False) -> headrace.Policy:
    env = vector_env(workload.env, workload.num_agents)
    observations, actions = env.single_observation_space, env.single_action_space
    env.close()
    if workload.policy == "lean":
        return LeanPolicy(observations.shape[0], int(actions.n))
    if workload.policy == "numpy":
        return headrace.MLPPolicy(observations, actions, {"seed": 0})
    from comparison.models import network  # It imports torch.

    return headrace.TorchPolicy(
        observations, actions, {"compile": True} if compiled else {}, module=network(workload.env)
    )
