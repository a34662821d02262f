"""Notices a vector env that does not reset as its autoreset mode says."""

import warnings
from collections.abc import Mapping

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from headrace.core import nest
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest
from headrace.policies.conform import batched, conformer
from headrace.policies.spaces import Space
from headrace.workers.envs import Vector, autoreset_mode, declared_mode

FINAL_KEYS = frozenset(("final_obs", "final_observation", "terminal_observation"))
"""Gymnasium's name, its earlier one, and that of Stable-Baselines3."""
_ENDS_WATCHED = 3
_AS_SAME_STEP = (
    "If it resets in the step that ends an episode, set metadata['autoreset_mode'] = AutoresetMode.SAME_STEP and give "
    "the last observations as info['final_obs']."
)


class AutoresetWarning(UserWarning):
    """The final observations look wrong, though an unusual env could give such."""


def same_obs(one: Nest, other: Nest) -> bool:
    pairs = zip(nest.leaves(one), nest.leaves(other), strict=True)
    return all(a.dtype == object or np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs)


class Autoreset:
    """A vector env's mode, and the signs that it follows another."""

    def __init__(self, env: Vector, space: Space) -> None:
        self.mode, declared = autoreset_mode(env), declared_mode(env) is not None
        self._space = space
        self._conform = conformer(self._space, "info['final_obs']")
        self._said = f"The vector env {'declares' if declared else 'names no autoreset mode, so it was taken for'}"
        self._said += f" AutoresetMode.{self.mode.name}"
        """How each error and warning begins."""
        self._is_from_gymnasium = type(env.unwrapped) in (SyncVectorEnv, AsyncVectorEnv)
        self._resets_give_no_reward = env is env.unwrapped or not declared  # A wrapper may shift every reward.
        self.ends_to_watch = 0 if self._is_from_gymnasium else _ENDS_WATCHED
        self._ended = np.zeros(env.num_envs, bool)
        is_ale = type(env.unwrapped).__module__.startswith("ale_py")
        self.counts_frames = is_ale and self.mode is AutoresetMode.NEXT_STEP
        self._frames_at_end = np.full(env.num_envs, np.inf)

    def _reported(self, reported: Nest, ended: Array) -> Nest:
        """There is an entry for each env: row by row, or as a batch."""
        if isinstance(reported, list) or (isinstance(reported, np.ndarray) and reported.dtype == object):
            rows = [row for row, over in zip(reported, ended, strict=False) if over and row is not None]
            whole = len(reported) == len(ended) and len(rows) == np.count_nonzero(ended)
            return batched(self._space, rows, "info['final_obs']") if whole else None
        return None if reported is None else nest.take(self._conform(reported, ended.shape), ended)

    def finals(self, info: Mapping[str, Nest], ended: Array, before: Nest, after: Nest) -> Nest:
        """In same-step mode. `before` and `after` are the observations around the step."""
        finals = self._reported(info.get("final_obs"), ended)
        if finals is None or not np.asarray(info.get("_final_obs", ended))[ended].all():
            raise BatchError(
                f"{self._said}, but an episode ended without its last observation in info['final_obs'] (the info has "
                f"{list(info)}). Give it there, with an entry for each env; or declare the mode that the env has."
            )
        if self.ends_to_watch:
            self._note_end(
                same_obs(finals, nest.take(after, ended)) and not same_obs(finals, nest.take(before, ended)),
                ended,
                "info['final_obs'] was the observation that step() returned. Either it resets a step later, so declare "
                "NEXT_STEP; or its reset writes to the array that is final_obs, so give a copy.",
            )
        return finals

    def watch_next_step(self, first: Nest, obs: Nest, ended: Array) -> None:
        """Notices an early reset that shows in no reward, where each episode starts as the `first` observation does."""
        if self._ended.any():
            moved_on = not same_obs(nest.take(obs, self._ended), nest.take(first, self._ended))
            self._note_end(moved_on, self._ended, f"step() returned an episode's first observation. {_AS_SAME_STEP}")
        if ended.any() and not same_obs(nest.take(obs, ended), nest.take(first, ended)):
            self.ends_to_watch = 0
        self._ended = ended

    def _note_end(self, is_suspect: bool, ended: Array, sign: str) -> None:
        """Warns after several suspect ends in a row. One ordinary end clears the env for good."""
        self.ends_to_watch = max(self.ends_to_watch - int(ended.sum()), 0) if is_suspect else 0
        if is_suspect and not self.ends_to_watch:
            warnings.warn(f"{self._said}, but at each episode's end so far, {sign}", AutoresetWarning, stacklevel=2)

    def check_not_yet_reset(self, info: Mapping[str, Nest], ended: Array, obs: Nest) -> None:
        """In the other two modes, for an info that has one of FINAL_KEYS."""
        for key in FINAL_KEYS if ended.any() and not self._is_from_gymnasium else ():
            try:
                finals = self._reported(info.get(key), ended)
            except BatchError:
                continue  # It holds no observations, so it tells nothing of the mode.
            if finals is not None and not same_obs(finals, nest.take(obs, ended)):
                raise BatchError(
                    f"{self._said}, but its info[{key!r}] shows that it has reset already. {_AS_SAME_STEP}"
                )

    def check_new_game(self, info: Mapping[str, Nest], terminateds: Array) -> None:
        """For ALE's vector env, at every step."""
        if (frames := info.get("episode_frame_number")) is None:
            return
        if np.count_nonzero(frames > self._frames_at_end):
            raise BatchError(
                f"{self._said}, but its game went on after an episode's end, so a real step would pass for a reset. "
                "That is what life_loss_info=True does. Use episodic_life=True, or a wrapper around each single env."
            )
        self._frames_at_end = np.where(terminateds, frames, np.inf)

    def check_fillers(self, fillers: Array, ends: Array, rewards: Array) -> None:
        """In next-step mode, for any number of steps."""
        if np.count_nonzero(fillers & (ends | (rewards != 0) if self._resets_give_no_reward else ends)):
            raise BatchError(
                f"{self._said}, where the step after an episode's last only resets, with a reward of 0 and no end "
                f"flag. But that step {'ended an episode' if (fillers & ends).any() else 'gave a reward'}. "
                f"{_AS_SAME_STEP} If it never resets by itself, declare DISABLED."
            )

    def reset_some(self, env: Vector, ended: Array) -> Nest:
        """In disabled mode."""
        try:
            return env.reset(options={"reset_mask": ended.copy()})
        except (TypeError, NotImplementedError) as error:
            raise BatchError(
                f"{self._said}, so its reset() must take options={{'reset_mask': flags}} and reset only those envs. "
                f"It raised {error!r}."
            ) from error

    def check_others_go_on(self, ended: Array, before: Nest, after: Nest) -> None:
        if not (self._is_from_gymnasium or same_obs(nest.take(before, ~ended), nest.take(after, ~ended))):
            raise BatchError(
                f"{self._said}, but reset(options={{'reset_mask': flags}}) changed the observations of envs that were "
                "not flagged. It must reset only the flagged ones, and return the others' observations as they were."
            )
