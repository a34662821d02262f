"""Makes vector envs, and refuses those that could not be stepped rightly."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics, TransformReward

from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.core.spaces.values import is_text, leaf_spaces, same_space
from headrace.workers.envs.vector.atari import ale_interface_of
from headrace.workers.envs.vector.batched import adapted, single_spaces
from headrace.workers.envs.vector.layers import EnvCopies, Vector
from headrace.workers.envs.vector.modes import autoreset_mode
from headrace.workers.envs.vector.supersuit import SuperSuitEnvs, is_supersuit

_EnvT = TypeVar("_EnvT")
UNCLIPPED_ALE: dict[str, Any] = {"num_threads": 1, "reward_clipping": False}
"""The options for an Atari id. By default ALE would start a thread for each env."""


def vector_of(copies: list[gymnasium.Env[Nest, Nest]]) -> Vector:
    first = copies[0]
    for env in copies[1:]:
        observes_alike = same_space(env.observation_space, first.observation_space)
        if not observes_alike or not same_space(env.action_space, first.action_space):
            raise OptionError(
                f"All of a worker's envs need the same spaces, but one has {first.observation_space} and "
                f"{first.action_space}, and another {env.observation_space} and {env.action_space}."
            )
    return EnvCopies(copies)


def isolating_metadata(make_one: Callable[[], _EnvT]) -> _EnvT:
    """Makes an env that neither reads another's autoreset mode from `VectorEnv.metadata`, nor leaves its own there.

    A vector env without `metadata` of its own, such as ALE's, writes its mode to that dict, which all such envs share.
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


def is_from_ale(spec: EnvSpec) -> bool:
    return str(spec.vector_entry_point).startswith("ale_py")


def is_native(spec: EnvSpec, seeds_each: bool) -> bool:
    """Whether the id is stepped as its own vector env. With `seeds_each`, only if plain envs would not be the same."""
    if spec.vector_entry_point is None or spec.additional_wrappers:
        return False
    return not seeds_each or is_from_ale(spec) or spec.entry_point is None


def make_native(spec: EnvSpec, num_envs: int) -> Vector:
    make_vec = partial(gymnasium.make_vec, spec, num_envs, vectorization_mode="vector_entry_point")
    if not is_from_ale(spec):
        return make_vec()
    # The wrapper puts the unclipped score into the info, for `info_keys`.
    scored: Vector = RecordEpisodeStatistics(make_vec(**UNCLIPPED_ALE))
    return TransformReward(scored, np.sign) if spec.kwargs.get("reward_clipping", True) else scored


def is_vector(made: object) -> bool:
    """Whether what the user's callable returned is a batch of envs. It then has `num_envs` and `close`."""
    return isinstance(made, VectorEnv) or (isinstance(made, gymnasium.Env) and single_spaces(made) is not None)


def as_vector(made: Any) -> Vector:
    """Adapts and checks what `is_vector` accepts. If it raises, it has closed the env."""
    try:
        vector = SuperSuitEnvs(made) if is_supersuit(made) else adapted(made)
    except BaseException:
        made.close()
        raise
    return checked_vector(vector)


def checked_vector(vector: Vector) -> Vector:
    try:
        ale_interface_of(vector.unwrapped)
        autoreset_mode(vector)
        _check_shared_text(vector.unwrapped)
    except OptionError:
        vector.close()
        raise
    return vector


def _check_shared_text(core: Vector) -> None:
    if not (isinstance(core, AsyncVectorEnv) and core.shared_memory):
        return
    if any(map(is_text, leaf_spaces(core.single_observation_space, "obs").values())):
        raise OptionError("An AsyncVectorEnv never updates the text in its observations. Give it shared_memory=False.")
