"""Steps a vector env in any autoreset mode, with the policy's connectors around it."""

from collections.abc import Callable
from functools import partial

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy import ndarray

from headrace.core import nest
from headrace.core.batch.next_masks import has_masks
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.conform import conformer
from headrace.core.spaces.masks import allow_all, mask_of_batch, mask_of_one
from headrace.core.spaces.rewards import all_rewards, one_each
from headrace.policies.pipeline import ConnectedEnvs, Pipeline, replace_rows
from headrace.workers.envs.position import add_position
from headrace.workers.envs.step_results import as_info, checked_result
from headrace.workers.envs.vector.autoreset import Autoreset
from headrace.workers.envs.vector.modes import FINAL_KEYS
from headrace.workers.envs.vector.stack import EnvStack
from headrace.workers.envs.vector.step_infos import StepInfos
from headrace.workers.envs.vector.tensors import step_with_tensors, tensor_maker, to_numpy

_FINAL_KEYS = frozenset(FINAL_KEYS)


def _merged_info(info: Nest, reset_info: Nest, rows: Array) -> Nest:
    if isinstance(info, dict) and isinstance(reset_info, dict) and info is not reset_info:
        return info | {key: _merged_info(info.get(key), value, rows) for key, value in reset_info.items()}
    if isinstance(info, np.ndarray) and isinstance(reset_info, np.ndarray) and info.shape == reset_info.shape:
        alike = info.dtype == reset_info.dtype or {info.dtype.kind, reset_info.dtype.kind} <= set("biuf")
        if info.shape[:1] == rows.shape:
            return nest.where(rows, reset_info, info if alike else info.astype(object))
    return reset_info


class Stepper:
    """After `reset` or `step`, `obs`, `mask` and `info` are what the policy is to see next.

    If `fillers` is true, the step after an episode's last is no transition: its `obs` is the final observation, and
    its action is ignored. Otherwise `step` returns the final observations, and `obs` opens the next episode.

    If the stack `waits`, an env that has ended stays as it is, until its owner resets it and calls `follow_reset`.

    What the env returns is copied, in the form of its space, before a connector or the policy sees it.
    """

    def __init__(
        self,
        stack: EnvStack,
        pipeline: Pipeline,
        infos: StepInfos,
        use_masks: bool,
        connects_obs: bool = True,
    ) -> None:
        """With `connects_obs=False`, `obs` stays the env's own, and the owner runs the observation connectors."""
        space = pipeline.observation_space
        env = stack.env
        self.num_envs: int = env.num_envs
        self.obs: Nest = None
        self.mask: Nest = None
        self.final_masks: Nest = None
        """The masks of the last step's final observations. None without masks, or if it ended no episode."""
        self.knows_final_mask: Array | None = None
        """For each env, whether its latest end came with a mask. None for a vector env that cannot withhold one."""
        self.info: Nest = None
        self.learn = True
        self._stack = stack
        self._infos = infos
        self._use_masks = use_masks
        self._bare_loop = stack.bare_loop
        """It says which envs ended, which spares a look at the flags."""
        self._positions = stack.positions
        self._notes_all = bool(infos.columns.keys) or infos.scores.has_keeper
        """Whether `infos` must see each step, also one that has no info and ends nothing."""
        self.autoreset = Autoreset(stack, space)
        self._step_env: Callable[[Nest], Nest] = stack.top.step
        self.fillers = self.autoreset.mode is AutoresetMode.NEXT_STEP
        self._same_step = self.autoreset.mode is AutoresetMode.SAME_STEP
        self._space = space
        self._conform = conformer(space, "obs")
        self._lead = (self.num_envs,)
        self._dtype = space.dtype
        self._shape = (self.num_envs, *(space.shape or ()))
        self._is_simple = False
        """Whether a step needs nothing more if it has no info, and under `_bare_loop` no end."""
        self._env_obs: Nest = None
        self._to_env = pipeline.to_env
        self._connectors = pipeline.connectors if connects_obs else None
        self._connected: ConnectedEnvs | None = None
        self.raw_obs: Nest = None
        self.raw_successors: Nest = None
        """With connectors: `obs`, and the last step's true successors, as the env gave them."""
        self._ended = np.zeros(self.num_envs, bool)

    def reset(self, seed: int) -> None:
        result = checked_result(2, "reset", self._stack.reset_all(seed))
        if make_tensor := tensor_maker(result[0]):  # An env that gives tensors gets its actions as such.
            self._step_env = partial(step_with_tensors, self._stack.top.step, make_tensor)
        self._read_reset(result)
        self._infos.reset()
        self._is_simple = False
        self._ended = np.zeros(self.num_envs, bool)
        self.mask = self._given_mask()
        if self.mask is not None and self._same_step and not (has_masks(self.obs) or self._infos.by_env):
            self.knows_final_mask = np.ones(self.num_envs, bool)
        if self._connectors:
            self.raw_obs = self.obs
            self._connected = ConnectedEnvs(self._connectors, self.obs, self.num_envs, self.learn)
            self.obs = self._connected.obs

    def follow_reset(self, result: Nest, envs: list[int]) -> None:
        """Takes what the vector env's `reset` returned for these envs. It is not for a Stepper with connectors.

        An episode begins on each, but one that has not played yet may have had no new reset: see `reset_with`.
        """
        obs = self.obs
        info = self.info
        self._read_reset(result)
        # An env that waits is restarting if it has played an episode. Otherwise it has no game to lose.
        restarted = [env for env in envs if env in self._infos.scores.restarting] if self._stack.waits else envs
        self._infos.restarted(restarted)
        if self._stack.waits and self.mask is None:
            return
        is_reset = np.zeros(self.num_envs, bool)
        is_reset[envs] = True
        if not self._stack.waits and len(envs) < self.num_envs:
            self._keep_others(is_reset, obs, info)
        if self.mask is not None:
            self.mask = nest.where(is_reset, self._current_mask(), self.mask)

    def _read_reset(self, result: Nest) -> None:
        obs, info = checked_result(2, "reset", result)
        if type(obs) is not ndarray and tensor_maker(obs):
            obs = to_numpy(obs)
            info = to_numpy(info)
        self._read(obs, info)

    def _read(self, obs: Nest, info: Nest) -> None:
        self.obs = self._env_obs = self._conform(obs, self._lead)
        self.info = as_info(self._space, obs, info, True)

    def step(self, actions: Nest, number: int) -> tuple[Array, Array, Array, Nest]:
        """Returns rewards, terminateds, truncateds, and None or the final observations of the envs that ended.

        The env may write to `actions`, unless there are connectors, which still need them. `number` is the step's,
        as `StepInfos` logs it.
        """
        before = self._env_obs
        sent = self._to_env(actions) if self._to_env else actions
        try:
            result = self._step_env(sent)
        except Exception as error:
            if self._positions:
                add_position(error, self._positions.in_step(sent))
            raise
        obs, rewards, terminateds, truncateds, info = result if len(result) == 5 else checked_result(5, "step", result)
        if type(obs) is ndarray and obs.dtype is self._dtype and obs.shape == self._shape and type(info) is dict:
            self.obs = self._env_obs = obs.copy()  # What `_read` does, without the cost of its calls.
            self.info = info
        else:
            self._read(obs, info)
        plain = type(rewards) is type(terminateds) is type(truncateds) is ndarray
        if not (plain and rewards.shape == terminateds.shape == truncateds.shape == self._lead):
            rewards = all_rewards(rewards, self.num_envs)
            terminateds = one_each("end flags", terminateds, self.num_envs)
            truncateds = one_each("end flags", truncateds, self.num_envs)
        if self._positions:
            self._positions.note_step(terminateds, truncateds)
        loop = self._bare_loop
        if self._is_simple and not self.info:
            if loop is None or not loop.ended:
                return rewards, terminateds, truncateds, None
            self._infos.note_ends(number, loop.ended)
            finals = self.autoreset.finals_of_loop(before, self.obs) if self._same_step else None
            return rewards, terminateds, truncateds, finals
        return self._follow_up(actions, number, before, rewards, terminateds, truncateds)

    def _follow_up(
        self, actions: Nest, number: int, before: Nest, rewards: Array, terminateds: Array, truncateds: Array
    ) -> tuple[Array, Array, Array, Nest]:
        """The rest of a step: its info, its ends, masks and connectors. `before` is the env's observation before it."""
        if self.info and not self._same_step and not _FINAL_KEYS.isdisjoint(self.info):
            self.autoreset.check_not_yet_reset(self.info, np.logical_or(terminateds, truncateds), self.obs)
        if self.info or self._notes_all or self._bare_loop:
            if self._infos.scores.restarting and not self._stack.waits:  # In next-step mode, this step reset them.
                self._infos.scores.note_resets()
            self._infos.note(number, self.info, terminateds, truncateds)
        if self.mask is None and "action_mask" in self.info and self._given_mask() is not None:
            raise BatchError("The env's step() gives info['action_mask'], but its reset() does not. Give it in both.")
        if self.mask is None and not self._connectors:
            if self.fillers or self._stack.waits:
                self._is_simple = not self._notes_all
                return rewards, terminateds, truncateds, None
            if self._bare_loop and self._same_step:
                self._is_simple = not self._notes_all
        ended = np.logical_or(terminateds, truncateds)
        finals = None
        has_ends = np.count_nonzero(ended)
        self.final_masks = None
        if has_ends and self.mask is not None and not self._same_step:
            self.final_masks = nest.take(self._current_mask(), ended)
        if has_ends and not (self.fillers or self._stack.waits):
            # The reset may write to the arrays that the step returned.
            rewards = np.array(rewards)
            terminateds = np.array(terminateds)
            truncateds = np.array(truncateds)
            if self._same_step:
                finals = self.autoreset.finals(self.info, ended, before, self.obs)
            else:
                finals = self._restart(ended)
            if self._infos.scores.restarting:
                self._infos.scores.note_resets()
            if self.mask is not None and self._same_step:
                self._read_reported_masks(finals, ended)
        if self.mask is not None:
            self.mask = self._current_mask()
            if has_ends and self.fillers:
                allow_all(self.mask, ended)  # A final observation may allow nothing, yet the policy must answer.
        if self._connected:
            finals = self._connect(self._connected, actions, rewards, ended, finals)
        self._ended = ended
        return rewards, terminateds, truncateds, finals

    def _restart(self, ended: Array) -> Nest:
        stepped = self.obs
        info = self.info
        self._read_reset(self.autoreset.reset_some(ended))
        self._keep_others(ended, stepped, info)
        return nest.take(stepped, ended)

    def _keep_others(self, is_reset: Array, obs: Nest, info: Nest) -> None:
        """After a reset of some envs, restores the other envs' rows from the `obs` and `info` before that reset."""
        self.autoreset.check_others_go_on(is_reset, obs, self.obs)
        self.obs = nest.where(is_reset, self.obs, obs)
        self.info = _merged_info(info, self.info, is_reset)

    def _given_mask(self) -> Nest:
        if not self._use_masks:
            return None
        return mask_of_batch(self._stack.env.single_action_space, self.obs, self.info, self.num_envs)

    def _current_mask(self) -> Nest:
        mask = self._given_mask()
        return nest.map_leaves(np.ones_like, self.mask) if mask is None else mask

    def _read_reported_masks(self, finals: Nest, ended: Array) -> None:
        """In same-step mode, where `obs` and `info` already belong to the next episode."""
        space = self._stack.env.single_action_space
        if has_masks(finals):
            self.final_masks = mask_of_batch(space, finals, {}, int(np.count_nonzero(ended)))
            return
        envs = ended.nonzero()[0].tolist()
        masks = [mask_of_one(space, *self._infos.final_parts(self.info, env)) for env in envs]
        anything = nest.map_leaves(np.ones_like, nest.take(self.mask, 0))
        self.final_masks = nest.stack([anything if mask is None else mask for mask in masks])
        if self.knows_final_mask is not None:
            self.knows_final_mask[envs] = [mask is not None for mask in masks]

    def _connect(self, connected: ConnectedEnvs, actions: Nest, rewards: Array, ended: Array, finals: Nest) -> Nest:
        """Passes the step through the observation connectors. Returns `finals` as the policy would see them."""
        self.raw_obs = self.obs
        self.raw_successors = self.obs if finals is None else replace_rows(self.obs, ended, finals)
        connected.step(self.raw_successors, actions, rewards, self.learn, self._ended if self.fillers else None)
        if finals is not None:
            finals = nest.take(connected.obs, ended)
            connected.begin(ended.nonzero()[0], self.raw_obs, self.learn)
        self.obs = connected.obs
        return finals
