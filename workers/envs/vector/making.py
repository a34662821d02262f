"""Makes vector envs, and refuses those that could not be stepped rightly."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics, TransformReward

from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.policies.spaces import is_text, leaf_spaces
from headrace.workers.envs.vector.atari import emulators_of
from headrace.workers.envs.vector.layers import Vector
from headrace.workers.envs.vector.pools import is_pool

_Made = TypeVar("_Made")
AS_SAME_STEP = (
    "If it resets in the step that ends an episode, set metadata['autoreset_mode'] = AutoresetMode.SAME_STEP and give "
    "the last observations as info['final_obs']."
)


def vector_of(copies: list[gymnasium.Env[Nest, Nest]]) -> Vector:
    # Older versions of Gymnasium write the mode into the first env's metadata, which its whole class shares.
    stand_in: gymnasium.Env[Nest, Nest] = gymnasium.Wrapper(copies[0])
    stand_in.metadata = dict(copies[0].metadata)
    envs = [stand_in, *copies[1:]]
    makers = [partial(envs.__getitem__, index) for index in range(len(envs))]
    vector = SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
    vector.envs = list(copies)
    return vector


def sparing_metadata(make_one: Callable[[], _Made]) -> _Made:
    """A vector env without `metadata` of its own, such as ALE's, writes its mode to the dict that all such envs share.

    So this one neither finds another's mode there, nor leaves its own behind.
    """
    shared = VectorEnv.metadata
    anothers_mode = shared.pop("autoreset_mode", None)
    try:
        made = make_one()
        if isinstance(made, VectorEnv) and made.unwrapped.metadata is shared:
            made.unwrapped.metadata = dict(shared)
        return made
    finally:
        shared.pop("autoreset_mode", None)
        if anothers_mode is not None:
            shared["autoreset_mode"] = anothers_mode


def _is_from_ale(spec: EnvSpec) -> bool:
    return str(spec.vector_entry_point).startswith("ale_py")


def is_native(spec: EnvSpec, seeds_each: bool) -> bool:
    if spec.vector_entry_point is None or spec.additional_wrappers:
        return False
    return not seeds_each or _is_from_ale(spec) or spec.entry_point is None


def native(spec: EnvSpec, num_envs: int) -> Vector:
    make_vec = partial(gymnasium.make_vec, spec, num_envs, vectorization_mode="vector_entry_point")
    if not _is_from_ale(spec):
        return make_vec()
    # ALE would start a thread for each env. The wrapper puts the unclipped score into the info, for `info_keys`.
    scored: Vector = RecordEpisodeStatistics(make_vec(num_threads=1, reward_clipping=False))
    return TransformReward(scored, np.sign) if spec.kwargs.get("reward_clipping", True) else scored


def is_vector(made: object) -> bool:
    """Whether what the user's callable returned is a batch of envs. It then has `num_envs` and `close`."""
    return isinstance(made, VectorEnv)


def as_vector(made: Any) -> Vector:
    """For what `is_vector` accepts. If it raises, it has closed the env."""
    return checked(made)


def checked(vector: Vector) -> Vector:
    try:
        emulators_of(vector.unwrapped)
        autoreset_mode(vector)
        _check_async(vector)
    except OptionError:
        vector.close()
        raise
    return vector


def _check_async(vector: Vector) -> None:
    """Its envs are in other processes, where nothing can be mended."""
    if not isinstance(inner := vector.unwrapped, AsyncVectorEnv):
        return
    if inner.shared_memory and any(map(is_text, leaf_spaces(inner.single_observation_space, "obs").values())):
        raise OptionError("An AsyncVectorEnv never updates the text in its observations. Give it shared_memory=False.")
    if inner.autoreset_mode is AutoresetMode.SAME_STEP:
        warnings.warn(
            "A same-step AsyncVectorEnv reports the wrong final observation if an env's reset() writes to the array "
            "that its step() returned. The default autoreset mode is safe; headrace.testing.check_env can tell.",
            AsyncSameStepWarning,
            stacklevel=2,
        )


class AsyncSameStepWarning(UserWarning):
    """It can be filtered by this class, once the env is known to return new arrays."""


def autoreset_mode(env: Vector) -> AutoresetMode:
    # `metadata` is often a class attribute that another env has written to, so the attribute comes first.
    mode = getattr(env, "autoreset_mode", None) or getattr(env.unwrapped, "autoreset_mode", None)
    mode = mode or env.metadata.get("autoreset_mode")
    if mode is None and is_pool(env.unwrapped):
        return AutoresetMode.NEXT_STEP
    if mode is None:
        raise OptionError(
            f"The vector env {type(env.unwrapped).__name__} names no autoreset mode, and a wrong guess would lose or "
            "invent a step in each episode. If it resets in the step after an episode's last, as Gymnasium's do, give "
            f"it `metadata = {{'autoreset_mode': AutoresetMode.NEXT_STEP}}`. {AS_SAME_STEP} If it never resets by "
            "itself, declare DISABLED."
        )
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise OptionError(f"The vector env's autoreset_mode must be a Gymnasium AutoresetMode, not {mode!r}.") from None
