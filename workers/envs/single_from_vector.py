"""Makes a plain env from an id's native vector env, so that the id means the same in every `env_stepping`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward

from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.workers.envs.vector.layers import Vector
from headrace.workers.envs.vector.making import UNCLIPPED_ALE, checked_vector, is_from_ale, is_native, make_native
from headrace.workers.envs.vector.modes import autoreset_mode
from headrace.workers.envs.vector.step_infos import info_of_row


def needs_vector(spec: EnvSpec) -> bool:
    """Gymnasium's own ids have plain envs that play as their vector envs do. ALE's, for one, preprocess otherwise."""
    return is_native(spec, seeds_each=False) and not str(spec.vector_entry_point).startswith("gymnasium.")


def _sign(reward: Nest) -> Nest:
    return np.sign(reward)


def single_from_vector(spec: EnvSpec) -> gymnasium.Env[Nest, Nest]:
    if not is_from_ale(spec):
        return _OnlyEnvOf(checked_vector(make_native(spec, 1)))
    vector = gymnasium.make_vec(spec, 1, vectorization_mode="vector_entry_point", **UNCLIPPED_ALE)
    scored = RecordEpisodeStatistics(_OnlyEnvOf(checked_vector(vector)))
    return TransformReward(scored, _sign) if spec.kwargs.get("reward_clipping", True) else scored


class _OnlyEnvOf(gymnasium.Wrapper[Nest, Nest, Nest, Nest]):
    """A wrapper, so that `call` and `set_attr` find the vector env's attributes as they do in lockstep."""

    def __init__(self, vector: Vector) -> None:
        self.env: Any = vector  # `Wrapper.__init__` takes no vector env.
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata = dict(vector.metadata)
        self._cached_spec = vector.spec
        self._resets_in_step = autoreset_mode(vector) is AutoresetMode.SAME_STEP

    def _only(self, batch: Nest) -> Nest:
        return next(iter(iterate(self.env.observation_space, batch)))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Nest, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed)
        return self._only(obs), info_of_row(info, 0, 1)

    def step(self, action: Nest) -> tuple[Nest, Nest, bool, bool, dict[str, Any]]:
        empty: Nest = create_empty_array(self.action_space, 1)
        actions = concatenate(self.action_space, [action], empty)
        batch, rewards, terminateds, truncateds, infos = self.env.step(actions)
        obs = self._only(batch)
        info = info_of_row(infos, 0, 1)
        if self._resets_in_step and (terminateds[0] or truncateds[0]):
            if "final_obs" not in info:
                raise OptionError(
                    "The id's vector env resets in the step that ends an episode, but gives no final_obs."
                )
            obs = info["final_obs"]
            info = info.get("final_info", {})
        return obs, rewards[0], bool(terminateds[0]), bool(truncateds[0]), info
