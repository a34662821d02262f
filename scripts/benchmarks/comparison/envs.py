"""The envs that Headrace and the peers share. Importing this registers those of our own with Gymnasium."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium
import numpy as np

from comparison.workloads import CHEAP_AGENTS, SPREAD, UNEVEN

_ENVS_TIMED_ALONE = 64


def env_options(env: str) -> dict[str, int]:
    """As Headrace makes it: ALE would otherwise start a thread for each env."""
    if not env.startswith("ALE/"):
        return {}
    import ale_py

    gymnasium.register_envs(ale_py)
    return {"num_threads": 1}


def vector_env(env: str, num_envs: int) -> gymnasium.vector.VectorEnv:
    """The native vector env, or one with a row for each agent.

    After each episode's end it spends one step, a filler, on the reset.
    """
    return gymnasium.make_vec(env, num_envs, vectorization_mode="vector_entry_point", **env_options(env))


class Uneven(gymnasium.Env):
    """Waits as a simulator in another process makes one wait, and uses next to no CPU.

    A step takes 5 ms, but one in 50 takes 100 ms. An episode has 50 to 150 steps, and a reset takes 0.5 s.
    """

    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps_left = int(self.np_random.integers(50, 151))
        time.sleep(0.5)
        return self.np_random.random(4, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        time.sleep(0.1 if self.np_random.random() < 1 / 50 else 0.005)
        self._steps_left -= 1
        return self.np_random.random(4, np.float32), 1.0, self._steps_left == 0, False, {}


def _steps_alone(seconds: float) -> tuple[int, float]:
    """Steps and seconds. Only whole episodes are timed, so that each step bears its share of a reset."""
    env = Uneven()
    steps = 0
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        env.reset()
        terminated = False
        while not terminated:
            terminated = env.step(0)[2]
            steps += 1
    return steps, elapsed


def own_rate(seconds: float) -> float:
    """The steps a second of one uneven env that waits for nobody. It is the mean of many, each on a thread."""
    with ThreadPoolExecutor(_ENVS_TIMED_ALONE) as pool:
        steps, elapsed = zip(*pool.map(_steps_alone, [seconds] * _ENVS_TIMED_ALONE), strict=True)
    return sum(steps) / sum(elapsed)


def _uneven_vector(num_envs: int) -> gymnasium.vector.VectorEnv:
    return gymnasium.vector.SyncVectorEnv([Uneven] * num_envs)


gymnasium.register(UNEVEN, Uneven, vector_entry_point=_uneven_vector, order_enforce=False, disable_env_checker=True)
for _name in (SPREAD, CHEAP_AGENTS):
    gymnasium.register(_name, vector_entry_point="comparison.parallel_envs:AgentRows", kwargs={"env": _name})
