"""Steps a vector env in any autoreset mode, with the policy's connectors around it."""

from collections.abc import Sequence

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array

from headrace.core import nest
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest
from headrace.policies.connectors.chain import Connectors
from headrace.policies.masks import allow_all, mask_of_batch
from headrace.policies.spaces import Space, clipper
from headrace.workers.envs import Vector, autoreset_mode


def batched(space: Space, items: Sequence[Nest]) -> Nest:
    """Single observations as one batch, in the space's dtypes."""
    out: Nest = create_empty_array(space, len(items))
    return concatenate(space, items, out)


def _put(target: Nest, rows: Array, values: Nest) -> Nest:
    def put(leaf: Array, value: Array) -> Array:
        leaf = np.array(leaf)
        leaf[rows] = value
        return leaf

    return nest.map_leaves(put, target, values)


def _merged_info(info: Nest, reset_info: Nest, rows: Array) -> Nest:
    if isinstance(info, dict) and isinstance(reset_info, dict):
        return info | {key: _merged_info(info.get(key), value, rows) for key, value in reset_info.items()}
    if isinstance(info, np.ndarray) and isinstance(reset_info, np.ndarray) and info.shape == reset_info.shape:
        return nest.where(rows, reset_info, info)
    return reset_info


class Stepper:
    """After `reset` or `step`, `obs`, `mask` and `info` are what the policy is to see next.

    If `fillers` is true, the step after an episode's last is no transition: its `obs` is the final observation, and
    its action is ignored. Otherwise `step` returns the final observations, and `obs` opens the next episode.
    """

    def __init__(self, env: Vector, connectors: Connectors | None) -> None:
        self.num_envs: int = env.num_envs
        self.obs: Nest = None
        self.mask: Nest = None
        self.info: Nest = None
        self.learn = True
        self._env = env
        self._mode = autoreset_mode(env)
        self.fillers = self._mode is AutoresetMode.NEXT_STEP
        self._connectors = connectors
        self._clip = clipper(env.single_action_space)
        self._connector_state: Nest = ()
        self._ended = np.zeros(self.num_envs, bool)

    def reset(self, seed: int | None) -> None:
        self.obs, self.info = self._env.reset(seed=seed)
        self._ended = np.zeros(self.num_envs, bool)
        self.mask = self._given_mask()
        if self._connectors:
            fresh = self._connectors.initial_state(self.num_envs)
            self.obs, self._connector_state = self._connectors.observe(self.obs, fresh, learn=self.learn)

    def step(self, actions: Nest) -> tuple[Array, Array, Array, Nest]:
        """Returns rewards, terminateds, truncateds, and None or the final observations of the envs that ended."""
        sent = self._connectors.act(actions) if self._connectors else actions
        self.obs, rewards, terminateds, truncateds, self.info = self._env.step(self._clip(sent) if self._clip else sent)
        if self.mask is None and "action_mask" in self.info and self._given_mask() is not None:
            raise BatchError("The env's step() gives info['action_mask'], but its reset() does not. Give it in both.")
        if self.fillers and self.mask is None and not self._connectors:
            return rewards, terminateds, truncateds, None
        ended, finals = np.logical_or(terminateds, truncateds), None
        if not self.fillers and ended.any():
            # The reset may write to the arrays that the step returned.
            rewards, terminateds, truncateds = np.array(rewards), np.array(terminateds), np.array(truncateds)
            finals = self._reported_finals(ended) if self._mode is AutoresetMode.SAME_STEP else self._restart(ended)
        if self.mask is not None:
            self.mask = self._mask(ended)
        if self._connectors:
            finals = self._connect(self._connectors, actions, np.asarray(rewards), ended, finals)
        self._ended = ended
        return rewards, terminateds, truncateds, finals

    def _reported_finals(self, ended: Array) -> Nest:
        reported = self.info["final_obs"]
        if isinstance(reported, list) or (isinstance(reported, np.ndarray) and reported.dtype == object):
            return batched(self._env.single_observation_space, [reported[row] for row in ended.nonzero()[0]])
        return nest.take(reported, ended)

    def _restart(self, ended: Array) -> Nest:
        stepped = nest.map_leaves(np.array, self.obs)
        obs, info = self._env.reset(options={"reset_mask": ended.copy()})
        self.obs, self.info = nest.where(ended, obs, stepped), _merged_info(self.info, info, ended)
        return nest.take(stepped, ended)

    def _given_mask(self) -> Nest:
        return mask_of_batch(self._env.single_action_space, self.obs, self.info, self.num_envs)

    def _mask(self, ended: Array) -> Nest:
        if (mask := self._given_mask()) is None:
            return nest.map_leaves(np.ones_like, self.mask)
        if self.fillers:
            allow_all(mask, ended)  # A final observation may allow nothing, yet the policy must answer.
        return mask

    def _connect(self, connectors: Connectors, actions: Nest, rewards: Array, ended: Array, finals: Nest) -> Nest:
        state = self._connector_state
        if self.fillers and self._ended.any():
            state = nest.where(self._ended, connectors.initial_state(self.num_envs), state)
            actions = nest.where(self._ended, nest.map_leaves(np.zeros_like, actions), actions)
            rewards = np.where(self._ended, 0, rewards)
        successors = self.obs if finals is None else _put(self.obs, ended, finals)
        seen, state = connectors.observe(successors, state, actions, rewards, learn=self.learn)
        if finals is not None:
            finals, fresh = nest.take(seen, ended), connectors.initial_state(int(ended.sum()))
            first, fresh = connectors.observe(nest.take(self.obs, ended), fresh, learn=self.learn)
            seen, state = _put(seen, ended, first), _put(state, ended, fresh)
        self.obs, self._connector_state = seen, state
        return finals
