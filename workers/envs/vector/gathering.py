"""Makes Gymnasium's SyncVectorEnv and AsyncVectorEnv gather what their envs return without harming it.

Left alone, they cut a value to the first env's dtype, fail on infos that differ between envs, and in same-step mode
keep an env's own array as `final_obs`, which its reset may then write to.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from headrace.core.dtypes import with_rows
from headrace.core.nest import Array, Nest
from headrace.core.rewards import one_reward
from headrace.policies.conform import Conform, conformer
from headrace.policies.infos import join_exactly
from headrace.policies.spaces import Space
from headrace.workers.envs.info_keys import DEEPEST_INFO
from headrace.workers.envs.step_results import as_info, checked_result
from headrace.workers.envs.vector.layers import Vector, layers
from headrace.workers.envs.vector.making import autoreset_mode


class RawInfos:
    """Each env's info as the env itself gave it."""

    def __init__(self, num_envs: int, is_all: bool, whole: bool) -> None:
        self.latest: list[Nest] = [{}] * num_envs
        self.finals: list[Nest] = [{}] * num_envs
        """In same-step mode, those of each env's latest end."""
        self.is_all = is_all
        """Whether nothing around the envs can add to these."""
        self._whole = whole

    def gather(self, infos: dict[str, Nest], info: Nest, index: int) -> dict[str, Nest]:
        """Stands for Gymnasium's `_add_info`. Unless the `whole` is wanted, it passes on only what Headrace needs."""
        if not (isinstance(info, (dict, Mapping)) and info):
            self.latest[index] = _NO_INFO
            return infos
        self.latest[index] = dict(info)  # The envs may share one dict.
        if "final_info" in info and "final_obs" in info:
            self.finals[index] = _kept(info["final_info"], 0)
        if self._whole:
            return _gather(len(self.latest), infos, info, index)
        if "action_mask" in info or "final_obs" in info:
            needed = {key: info[key] for key in ("action_mask", "final_obs") if key in info}
            _gather(len(self.latest), infos, needed, index)
        return infos


_NO_INFO: Mapping[str, Nest] = {}


def _kept(value: Nest, depth: int) -> Nest:
    """A copy of what the reset might write to, which spares all that might refuse to be copied."""
    if isinstance(value, (dict, Mapping)) and depth <= DEEPEST_INFO:
        return {key: _kept(item, depth + 1) for key, item in value.items() if item is not value}
    return value.copy() if type(value) in (np.ndarray, list) else value


def patch_gathering(env: Vector, wants_info: bool) -> RawInfos | None:
    """A vector wrapper or a subclass may read any part of the info, so for them all of it is kept."""
    for layer in layers(env):
        if type(layer) is RecordEpisodeStatistics and autoreset_mode(env) is AutoresetMode.SAME_STEP:
            vars(layer)["step"] = partial(_step_counting_all, layer)
    inner = env.unwrapped
    if not isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return None
    is_plain = type(env) in (SyncVectorEnv, AsyncVectorEnv)
    raw = RawInfos(env.num_envs, is_plain, whole=wants_info or not is_plain)
    vars(inner)["_add_info"] = raw.gather  # They offer no public way in.
    if env is not inner:
        vars(inner)["reset"] = partial(_reset_sparing_options, inner.reset)
    if isinstance(inner, SyncVectorEnv):
        same_step = inner.autoreset_mode is AutoresetMode.SAME_STEP
        guarded: list[Any] = [Guarded(one, same_step) for one in inner.envs]
        inner.envs = guarded
        if is_plain and same_step and env.single_observation_space.shape is not None:
            vars(env)["step"] = partial(_step_all, guarded, env.action_space, raw.gather)
    return raw


def _step_counting_all(wrapper: RecordEpisodeStatistics, actions: Nest) -> Nest:
    """Before Gymnasium 1.4, the wrapper leaves the step after an end out of the score, even in same-step mode."""
    result = RecordEpisodeStatistics.step(wrapper, actions)
    ended = wrapper.prev_dones
    wrapper.episode_returns[ended] = wrapper.episode_lengths[ended] = 0
    wrapper.prev_dones = np.zeros_like(ended)
    return result


def _reset_sparing_options(reset: Callable[..., Nest], *, seed: Nest = None, options: Nest = None) -> Nest:
    """It would take `reset_mask` out, and RecordEpisodeStatistics would then start every env's score afresh."""
    return reset(seed=seed, options=options and dict(options))


def _step_all(envs: list["Guarded"], space: Space, gather: Callable[..., object], actions: Nest) -> Nest:
    """The usual case of `SyncVectorEnv.step`. It is quicker by about what guarding the envs costs."""
    infos: dict[str, Nest] = {}
    rows = []
    for index, action in enumerate(actions if type(actions) is np.ndarray else iterate(space, actions)):
        obs, reward, terminated, truncated, info = envs[index].step(action)
        if terminated or truncated:
            gather(infos, {"final_obs": obs, "final_info": info}, index)
            obs, info = envs[index].reset()
        gather(infos, info, index)
        rows.append((obs, reward, terminated, truncated))
    return *map(np.array, zip(*rows, strict=True)), infos


class Guarded:
    """No Wrapper, since whoever holds the vector env must still reach the attributes of its envs."""

    def __init__(self, env: "gymnasium.Env[Nest, Nest] | Guarded", same_step: bool) -> None:
        if isinstance(env, Guarded):  # By an earlier worker, whose callback must not run on.
            env = env.guarded_env
        self.guarded_env: gymnasium.Env[Nest, Nest] = env
        self._space, self._same_step = env.observation_space, same_step
        self._conform = conformer(self._space, "obs")
        self.step = _guarded_step(env, self._conform)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("guarded_env"), name)

    def call_at_ends(self, callback: Callable[[], None]) -> None:
        """After each step that ends an episode, and so before the vector env can reset it."""
        self.step = _guarded_step(self.guarded_env, self._conform, callback)

    def reset(self, **options: Nest) -> tuple[Nest, Mapping[str, Nest]]:
        obs, info = checked_result(2, "reset", self.guarded_env.reset(**options))
        info = as_info(self._space, obs, info)
        if self._same_step and "final_obs" in info:  # It would replace the true one.
            info = {key: value for key, value in info.items() if key != "final_obs"}
        return self._conform(obs, ()), info


def _guarded_step(
    env: gymnasium.Env[Nest, Nest], conform: Conform, at_end: Callable[[], None] | None = None
) -> Callable[[Nest], Nest]:
    """A closure, with the usual case inline, since it runs for every step of every env."""
    space, array, numbers = env.observation_space, np.ndarray, (float, int, np.number)
    dtype, shape = space.dtype, space.shape

    def step(action: Nest) -> Nest:
        result = env.step(action)
        obs, reward, terminated, truncated, info = result if len(result) == 5 else checked_result(5, "step", result)
        if type(obs) is array and obs.dtype is dtype and obs.shape == shape:
            obs = obs.copy()
        else:
            obs, info = conform(obs, ()), as_info(space, obs, info)
        reward = reward if isinstance(reward, numbers) else one_reward(reward)
        if at_end and (terminated or truncated):
            at_end()
        return obs, reward, bool(terminated), bool(truncated), info

    return step


def _gather(num_envs: int, infos: dict[str, Nest], info: object, index: int, depth: int = 0) -> dict[str, Nest]:
    """As Gymnasium does it, but a column widens, to objects at last, where a value does not fit."""
    for key, value in info.items() if isinstance(info, (dict, Mapping)) else ():
        column, mark = infos.get(key), f"_{key}"
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue  # The name is taken, by another key's marks.
        if column is None or mark not in infos:
            infos[mark] = np.zeros(num_envs, bool)
        if key == "final_obs" or depth == DEEPEST_INFO:
            infos[key] = _with_object(column, infos[mark], index, value)
        elif isinstance(value, dict) and not isinstance(column, np.ndarray):
            infos[key] = _gather(num_envs, column or {}, value, index, depth + 1)
        else:
            infos[key] = _with_value(column, infos[mark], index, value)
        infos[mark][index] = True
    return infos


def _with_value(column: Nest, present: Array, index: int, value: Nest) -> Array:
    if isinstance(value, (float, int, np.number, np.bool_, np.ndarray)):
        array = np.asarray(value)
        column = np.zeros((len(present), *array.shape), array.dtype) if column is None else column
        if type(column) is np.ndarray and column.shape[1:] == array.shape:
            kinds = {column.dtype.kind, array.dtype.kind}
            if column.dtype == array.dtype or (kinds <= set("biufc") and join_exactly([column, array])):
                return with_rows(slice(index, index + 1), column, array)
    return _with_object(column, present, index, value)


def _with_object(column: Nest, present: Array, index: int, value: object) -> Array:
    objects: Array = column
    if not (isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1):
        objects = np.full(len(present), None, object)
        for row in present.nonzero()[0].tolist():
            objects[row] = _row(column, row)
    objects[index] = value
    return objects


def _row(column: Nest, row: int) -> object:
    if not isinstance(column, dict):
        return column[row]
    return {key: _row(part, row) for key, part in column.items() if f"_{key}" in column and column[f"_{key}"][row]}
