"""Converts between NumPy and the tensors of a simulator that runs on torch or JAX, on whichever device."""

import sys
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from headrace.core import nest
from headrace.core.nest import Array, Nest
from headrace.policies.calling import as_numpy
from headrace.workers.envs.info_keys import DEEPEST_INFO
from headrace.workers.envs.step_results import checked_result
from headrace.workers.envs.vector.modes import END_KEYS


def _is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_jax(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def to_numpy(value: Nest, depth: int = 0) -> Nest:
    """Converts the tensors in an observation or an info, and leaves all else as it is. It may share their memory."""
    if _is_torch(value) or _is_jax(value):
        return as_numpy(value)
    if depth > DEEPEST_INFO:
        return value
    if isinstance(value, Mapping):
        return {key: to_numpy(item, depth + 1) for key, item in value.items() if item is not value}
    if type(value) in (tuple, list):
        return type(value)(to_numpy(item, depth + 1) for item in value)
    if type(value) is np.ndarray and value.dtype == object and value.ndim == 1:
        return np.fromiter((to_numpy(item, depth + 1) for item in value), object, len(value))
    return value


def tensor_maker(obs: Nest) -> Callable[[Array], Nest] | None:
    """What turns an array into a tensor of the kind, and on the device, of those in `obs`. None if it has none."""
    if _is_torch(obs):
        return partial(sys.modules["torch"].as_tensor, device=obs.device)
    if _is_jax(obs):
        return partial(sys.modules["jax"].device_put)  # Uncommitted, so it goes where the env's computation is.
    parts = obs.values() if isinstance(obs, Mapping) else obs if isinstance(obs, tuple) else ()
    return next(filter(None, map(tensor_maker, parts)), None)


def step_with_tensors(step: Callable[[Nest], Nest], make_tensor: Callable[[Array], Nest], actions: Nest) -> Nest:
    """Takes and gives arrays, for an env whose `step` takes and gives tensors."""
    *columns, info = checked_result(5, "step", step(nest.map_leaves(make_tensor, actions)))
    obs, rewards, terminateds, truncateds = map(to_numpy, columns)
    if isinstance(info, Mapping) and not (np.any(terminateds) or np.any(truncateds)):
        # Some simulators give these at every step, and each would be fetched from the device.
        info = {key: value for key, value in info.items() if key not in END_KEYS}
    return obs, rewards, terminateds, truncateds, to_numpy(info)
