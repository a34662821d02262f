"""Resets single envs of a vector env with seeds of their own, as `group_size` needs."""

from collections.abc import Mapping

import numpy as np

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.core.process.stages import ENV_RESET, running_clock
from headrace.core.spaces.conform import conformer
from headrace.workers.envs.vector.atari import ale_interface_of
from headrace.workers.envs.vector.autoreset import same_obs
from headrace.workers.envs.vector.layers import Vector, layers
from headrace.workers.envs.vector.pools import is_pool
from headrace.workers.envs.vector.stack import EnvStack


def reset_some(stack: EnvStack, seeds: Mapping[int, int | None]) -> Nest:
    """Resets the envs that `seeds` names, and returns what the vector env's `reset` returns.

    If the stack `waits`, an env that has not played since all were reset is reset again only if it is given a seed.
    """
    env = stack.env
    flags = np.zeros(env.num_envs, bool)
    flags[list(seeds)] = True
    seed: Nest = [seeds.get(index) for index in range(env.num_envs)]
    if ale_interface_of(env.unwrapped):  # ALE takes a seed only for each env that is reset.
        seed = np.array([seeds[index] for index in sorted(seeds)])
    with running_clock().in_stage(ENV_RESET):
        return stack.top.reset(seed=seed, options={"reset_mask": flags})


def check_seeds_single_envs(stack: EnvStack) -> None:
    """Raises unless single envs can be reset with a seed. It tries, since no vector env says whether they can."""
    env = stack.env
    if is_pool(env.unwrapped):
        raise group_refusal(env, "EnvPool takes its seeds only when a pool is made")
    conform = conformer(env.single_observation_space, "obs")
    last = env.num_envs - 1
    try:
        results = [stack.top.reset(seed=0), reset_some(stack, {0: 1}), reset_some(stack, {last: 1})]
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
