"""Adapts the batched envs of GPU simulators, such as those of Isaac Lab, ManiSkill and gymnax."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from headrace.core import nest
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.nest import Nest
from headrace.core.spaces.rewards import one_each
from headrace.core.spaces.values import Space
from headrace.workers.envs.step_results import as_info, checked_result
from headrace.workers.envs.vector.layers import VectorAdapter, attribute
from headrace.workers.envs.vector.modes import FINAL_KEYS, declared_mode
from headrace.workers.envs.vector.tensors import step_with_tensors, tensor_maker, to_numpy


def single_spaces(env: Any) -> tuple[Space, Space] | None:
    """The observation and action space of one env of a batch. None if `env` is not known to be a batch."""
    num_envs = attribute(env, "num_envs")
    if not isinstance(num_envs, int | np.integer):
        return None
    num_envs = int(num_envs)
    observations = attribute(env, "single_observation_space")
    actions = attribute(env, "single_action_space")
    if observations is None or actions is None:
        if num_envs == 1:
            return None
        observations = _row_space(attribute(env, "observation_space"), num_envs)
        actions = _row_space(attribute(env, "action_space"), num_envs)
    elif num_envs == 1 and not isinstance(env, VectorEnv) and attribute(env, "action_space") == actions:
        return None  # The env takes one action without a batch axis, as ManiSkill's does with one env.
    return None if observations is None or actions is None else (observations, actions)


def _row_space(space: object, num_envs: int) -> Space | None:
    """Undoes Gymnasium's `batch_space`. None unless the space has that many rows, all alike."""
    if isinstance(space, spaces.Dict):
        rows = {key: _row_space(part, num_envs) for key, part in space.items()}
        parts = {key: row for key, row in rows.items() if row is not None}
        return spaces.Dict(list(parts.items())) if len(parts) == len(space) else None
    if isinstance(space, spaces.Box) and len(space.shape) > 1 and space.shape[0] == num_envs:
        is_alike = (space.low == space.low[0]).all() and (space.high == space.high[0]).all()
        return spaces.Box(space.low[0], space.high[0], dtype=space.low.dtype.type) if is_alike else None
    if isinstance(space, spaces.MultiDiscrete) and space.shape == (num_envs,):
        is_alike = len(set(space.nvec)) == len(set(space.start)) == 1
        return spaces.Discrete(space.nvec[0], start=space.start[0]) if is_alike else None
    return None


def _spaces_of(env: Any) -> tuple[Space, Space]:
    found = single_spaces(env)
    if found is None:
        raise OptionTypeError(
            f"A batch of envs needs num_envs, single_observation_space and single_action_space, but {env!r} lacks some."
        )
    return found


def adapted(env: Any) -> Any:
    """For a gymnasium.Env that is a batch, or a VectorEnv. It returns one that needs nothing as it is.

    Simulators seldom name their mode, and reset in the step that ends an episode. That is safe to assume, since each
    end must then come with a final observation.
    """
    observations, actions = _spaces_of(env)
    mode = declared_mode(env)
    if isinstance(env, VectorEnv):
        if mode is None and _gives_tensors(env):
            mode = AutoresetMode.SAME_STEP
        elif mode is None or hasattr(env, "single_observation_space"):
            return env
    return VectorAdapter(env, observations, actions, mode or AutoresetMode.SAME_STEP)


def _gives_tensors(env: Any) -> bool:
    result = env.reset(seed=0)
    return isinstance(result, tuple | list) and tensor_maker(result[0]) is not None


class WithoutFinalObs(VectorAdapter):
    """Wraps a batch of envs that resets in the step that ends an episode, and keeps no last observation.

    ```python
    stream = sample_stream(lambda: WithoutFinalObs(gymnasium.make("Isaac-Ant-v0", cfg=cfg)), policy)
    ```

    Every end then counts as terminated, a time limit too, so nothing bootstraps from a successor that nobody knows.
    `final_obs` repeats the last row's `obs`. `info["truncated"]` is true on a last step that the env had truncated.

    Args:
        env: A `VectorEnv`, or a `gymnasium.Env` with `num_envs`. It may take and give torch or JAX tensors.

    Raises:
        OptionError: The env names another autoreset mode.
    """

    def __init__(self, env: gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]) -> None:
        observations, actions = _spaces_of(env)
        mode = declared_mode(env)
        if mode not in (None, AutoresetMode.SAME_STEP):
            raise OptionError(f"An env in {mode} shows each last observation, so pass it without WithoutFinalObs.")
        super().__init__(env, observations, actions, AutoresetMode.SAME_STEP)
        self._step: Callable[[Nest], Nest] = self._step_with_arrays
        self._obs: Nest = None

    def _step_with_arrays(self, actions: Nest) -> Nest:
        return checked_result(5, "step", self.env.step(actions))

    def reset(self, *, seed: Nest = None, options: Nest = None) -> Nest:
        """As the env's, but it gives NumPy arrays."""
        obs, info = checked_result(2, "reset", super().reset(seed=seed, options=options))
        if make_tensor := tensor_maker(obs):
            self._step = partial(step_with_tensors, self.env.step, make_tensor)
        obs = to_numpy(obs)
        self._obs = nest.copy(obs)
        return obs, to_numpy(info)

    def step(self, actions: Nest) -> Nest:
        """As the env's, but it takes and gives NumPy arrays, and no episode is truncated."""
        obs, rewards, terminateds, truncateds, info = self._step(actions)
        terminateds = one_each("end flags", terminateds, self.num_envs).astype(bool)
        truncateds = one_each("end flags", truncateds, self.num_envs).astype(bool)
        ended = terminateds | truncateds
        if ended.any():
            given = as_info(self.single_observation_space, obs, info, is_batch=True)
            info = {key: value for key, value in given.items() if str(key).lstrip("_") not in FINAL_KEYS}
            last = info["final_info"] if isinstance(info.get("final_info"), Mapping) else {}
            info["final_obs"] = self._obs
            info["final_info"] = {**last, "truncated": truncateds & ~terminateds}
        self._obs = nest.copy(obs)
        return obs, rewards, ended, np.zeros_like(ended), info
