"""Checks that single envs of a vector env can be reset with seeds of their own, as `group_size` needs."""

import numpy as np

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.spaces.conform import conformer
from headrace.workers.envs.vector.autoreset import same_obs
from headrace.workers.envs.vector.layers import Vector, layers
from headrace.workers.envs.vector.pools import is_pool
from headrace.workers.envs.vector.stack import EnvStack


def check_seeds_single_envs(stack: EnvStack) -> None:
    """Raises unless single envs can be reset with a seed. It tries, since no vector env says whether they can."""
    env = stack.env
    if is_pool(env.unwrapped):
        raise group_refusal(env, "EnvPool takes its seeds only when a pool is made")
    conform = conformer(env.single_observation_space, "obs")
    last = env.num_envs - 1
    try:
        results = [stack.reset_all(0), stack.reset_with({0: 1}), stack.reset_with({last: 1})]
        before, between, after = (conform(obs, (env.num_envs,)) for obs, _ in results)
    except Exception as error:
        raise group_refusal(env, f"it raised {error!r}") from error
    if stack.loop:
        return  # Our loop passes each seed on, and the rest is up to the single env.
    others = np.arange(1, env.num_envs)
    if not same_obs(nest.take(before, others), nest.take(between, others)):
        raise group_refusal(env, "it changed the other envs too")
    if not same_obs(nest.take(between, np.array([0])), nest.take(after, np.array([last]))):
        raise group_refusal(env, "one seed gave two different observations")


def group_refusal(env: Vector, reason: str) -> OptionError:
    name = " around ".join(type(layer).__name__ for layer in layers(env))
    return OptionError(
        "group_size resets single envs, by reset(seed=[a seed or None for each], options={'reset_mask': flags}). The "
        f"vector env {name} cannot do that: {reason}. Let env make one plain env, and give num_envs_per_worker."
    )
