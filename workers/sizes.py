"""Refuses more envs, and larger fragments, than any real use has, before memory is spent on them."""

import math

from headrace.core import limits
from headrace.core.errors import OptionError
from headrace.core.spaces.values import Space, leaf_spaces
from headrace.workers.envs.env_info import EnvInfo


def check_total_envs(num_workers: int, envs_per_worker: int) -> None:
    if (total := num_workers * envs_per_worker) > limits.ENVS:
        raise OptionError(
            f"num_workers={num_workers:,} with {envs_per_worker:,} envs each makes {total:,} envs, and the limit is "
            f"{limits.ENVS:,}. Lower num_workers or num_envs_per_worker."
        )


def check_steps(steps: int, options: str, info: EnvInfo | None = None) -> None:
    """`options` names those that ask for so many steps at once. Their bytes are checked too, given the spaces."""
    if steps > limits.STEPS:
        raise OptionError(f"{options} asks for {steps:,} steps at once, and the limit is {limits.STEPS:,}.")
    if info is None:
        return
    step_bytes = max(bytes_of_steps(info), default=0)
    if steps * step_bytes > limits.BYTES:
        raise OptionError(
            f"{options} asks for {steps:,} steps of {step_bytes:,} bytes at once, and the limit is "
            f"{limits.BYTES >> 30} GiB."
        )


def bytes_of_steps(info: EnvInfo) -> list[int]:
    """For each agent, those of one observation and one action."""
    return [_nbytes(obs) + _nbytes(actions) for obs, actions in info.spaces.values()]


def _nbytes(space: Space) -> int:
    """Of one value. Text, and other parts without a fixed size, count as nothing."""
    total = 0
    for leaf in leaf_spaces(space, "").values():
        if leaf.shape is not None and leaf.dtype is not None:
            total += math.prod(leaf.shape) * leaf.dtype.itemsize
    return total
