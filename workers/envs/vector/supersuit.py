"""Adapts SuperSuit's vector envs, in which each agent of a PettingZoo env is one env."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from headrace.core.nest import Nest
from headrace.core.spaces.infos import batch_infos
from headrace.workers.envs.vector.layers import VectorAdapter

_FINAL_KEY = "terminal_observation"


def is_supersuit(env: object) -> bool:
    module = sys.modules.get("supersuit.vector")
    return module is not None and isinstance(env, (module.MarkovVectorEnv, module.ConcatVecEnv, module.ProcConcatVec))


def games_in(env: Any) -> list[Any] | None:
    """The PettingZoo env behind each env of the batch. None if they are out of reach, as in other processes."""
    if hasattr(env, "par_env"):
        return [env.par_env] * int(env.num_envs)
    parts = [games_in(part) for part in getattr(env, "vec_envs", ())]
    return [game for part in parts for game in part or ()] if parts and all(parts) else None


class SuperSuitEnvs(VectorAdapter):
    """They follow Stable-Baselines3: their spaces are one env's, and their list of infos has the final obs."""

    def __init__(self, env: Any) -> None:
        super().__init__(env, env.observation_space, env.action_space, AutoresetMode.SAME_STEP)
        self._keys_of_resets: set[str] = set()

    def reset(self, *, seed: Nest = None, options: Nest = None) -> Nest:
        obs, infos = self.env.reset(seed=seed, options=options)
        if not isinstance(infos[0], Mapping):  # With processes, each gives a list of (index, info).
            rows: list[Nest] = [{}] * self.num_envs
            for first, pairs in zip(self.env.idx_starts, infos, strict=False):
                for index, info in pairs:
                    rows[first + index] = info
            infos = rows
        self._keys_of_resets.update(*infos)
        return obs, batch_infos(infos)

    def step(self, actions: Nest) -> Nest:
        obs, rewards, terminateds, truncateds, infos = self.env.step(actions)
        ended = np.logical_or(terminateds, truncateds).nonzero()[0].tolist()
        rows = [{key: value for key, value in info.items() if key != _FINAL_KEY} for info in infos]
        final_obs = [None] * self.num_envs
        for env in ended:
            final_obs[env] = infos[env].get(_FINAL_KEY)
            # The reset's info was merged into the step's, and has overwritten the keys that both have.
            of_step = {key: value for key, value in rows[env].items() if key not in self._keys_of_resets}
            rows[env]["final_info"] = of_step
        info = batch_infos(rows)
        if ended:
            info["final_obs"] = final_obs
        return obs, rewards, terminateds.astype(bool), truncateds.astype(bool), info
