"""Steps and resets only some of a SyncVectorEnv's envs, so that the others can wait for their next episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import iterate

from headrace.core.nest import Nest
from headrace.policies.conform import batched
from headrace.workers.envs.vector.gathering import patch_gathering


class Pausing:
    """Takes over the `step` and `reset` of a vector env without wrappers, which would take waiting for steps.

    An env is stepped only while it is `running`, and is never reset unasked. One that waits repeats its last
    observation, with no reward, end or info.
    """

    def __init__(self, env: SyncVectorEnv, wants_info: bool) -> None:
        env.autoreset_mode = AutoresetMode.DISABLED
        raw = patch_gathering(env, wants_info)
        assert raw
        self.raw_infos = raw
        self.running = [False] * env.num_envs
        self._envs: list[Any] = env.envs
        self._observation_space = env.single_observation_space
        self._action_space = env.action_space
        self._obs: list[Nest] = [None] * env.num_envs
        self._unplayed: dict[int, Nest] = {}
        """The info of each env that has not been asked for since all were reset. It needs no second reset."""
        vars(env)["step"] = self._step
        vars(env)["reset"] = self._reset

    def _step(self, actions: Nest) -> Nest:
        envs, obs, running, gather = self._envs, self._obs, self.running, self.raw_infos.gather
        rewards = [0.0] * len(envs)
        terminateds = [False] * len(envs)
        truncateds = [False] * len(envs)
        infos: dict[str, Nest] = {}
        each = actions if type(actions) is np.ndarray else iterate(self._action_space, actions)
        for index, action in enumerate(each):
            info = None
            if running[index]:
                obs[index], rewards[index], terminateds[index], truncateds[index], info = envs[index].step(action)
            gather(infos, info, index)
        return self._all_obs(), np.array(rewards), np.array(terminateds), np.array(truncateds), infos

    def _reset(self, *, seed: int | Sequence[int | None] | None = None, options: Nest = None) -> Nest:
        """As Gymnasium's, but the info is that of all envs, as the observations are."""
        count = len(self._envs)
        seeds = range(seed, seed + count) if isinstance(seed, int) else seed or [None] * count
        latest = list(self.raw_infos.latest)
        for index in options["reset_mask"].nonzero()[0].tolist() if options else range(count):
            if seeds[index] is None and index in self._unplayed:
                latest[index] = self._unplayed[index]
            else:
                self._obs[index], info = self._envs[index].reset(seed=seeds[index], options=None)
                latest[index] = dict(info)  # The envs may share one dict.
            self._unplayed.pop(index, None)
        if not options:
            self._unplayed = dict(enumerate(latest))
        infos: dict[str, Nest] = {}
        for index, info in enumerate(latest):
            if info or self.raw_infos.latest[index]:
                self.raw_infos.gather(infos, info, index)
        return self._all_obs(), infos

    def _all_obs(self) -> Nest:
        space = self._observation_space
        return batched(space, self._obs, "obs") if space.shape is None else np.array(self._obs)
