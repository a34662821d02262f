"""Reads rewards: one number for each env."""

import math

import numpy as np

from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest

NAN_REWARD = "The env gave a reward of NaN or None. A reward must be a number: give 0.0 for none."


def one_reward(value: Nest) -> float:
    if not isinstance(value, (float, int, np.number)):
        value = all_rewards([value], 1).item()
    if math.isnan(value):
        raise BatchError(NAN_REWARD)
    return float(value)


def all_rewards(values: Nest, num_envs: int) -> Array:
    """None becomes NaN, which the caller must look for."""
    try:
        rewards = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise BatchError(
            f"A reward must be one number, not a vector or an object, but the env gave {values!r}."
        ) from error
    if rewards.shape[:1] == (num_envs,) and rewards.size > num_envs:
        raise BatchError(
            f"The env gave a vector reward, of shape {rewards.shape[1:]}, but a reward must be one number. "
            "Weigh its parts and add them up, in a wrapper of the env."
        )
    return one_each("rewards", rewards, num_envs)


def one_each(name: str, values: Nest, num_envs: int) -> Array:
    array = np.asarray(values)
    if array.size != num_envs:
        raise BatchError(f"The env's {name} have shape {array.shape}, but need one for each of its {num_envs} envs.")
    return array.reshape(num_envs)
