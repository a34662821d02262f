"""Checks a vector env against its autoreset mode, and reads the final observations that it reports."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from headrace.core import nest
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.conform import batched, conformer
from headrace.core.spaces.values import Space, leaf_spaces
from headrace.workers.envs.vector.modes import AS_SAME_STEP, FINAL_KEYS, final_key
from headrace.workers.envs.vector.reused_arrays import reuse_check
from headrace.workers.envs.vector.stack import EnvStack
from headrace.workers.envs.vector.tensors import to_numpy

_MEND_WRAPPER = "A wrapper that changes observations must change info['final_obs'] too. Or use next-step mode."


def same_obs(one: Nest, other: Nest) -> bool:
    pairs = zip(nest.leaves(one), nest.leaves(other), strict=True)
    return all(a.dtype == object or np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs)


class _InnerStep(NamedTuple):
    """What the env within the wrappers returned at an end."""

    obs: Nest
    finals: Nest
    final_objects: list[object]
    """The objects that were in the info. `finals` is a copy of them."""


def _objects_of(reported: Nest) -> list[object]:
    return list(reported) if _is_row_by_row(reported) else nest.leaves(reported)


def _is_row_by_row(reported: Nest) -> bool:
    return isinstance(reported, list) or (isinstance(reported, np.ndarray) and reported.dtype == object)


def _generous_bounds(space: Space) -> tuple[Array, Array] | None:
    """The bounds, half their width wider on each side, since many episodes end by leaving them."""
    if isinstance(space, spaces.Box):
        low = space.low.astype(float)
        high = space.high.astype(float)
    elif isinstance(space, spaces.Discrete):
        low = np.array(space.start, float)
        high = np.array(space.start + space.n, float)
    else:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        margin = (high - low) / 2
        return low - margin, high + margin


class Autoreset:
    """Reads final observations, and raises if what a vector env returns contradicts its mode."""

    def __init__(self, stack: EnvStack, space: Space) -> None:
        self.mode = stack.mode
        self._stack = stack
        self._space = space
        self._conform = conformer(self._space, "info['final_obs']")
        self._said = f"The vector env declares AutoresetMode.{self.mode.name}"
        """How each error begins."""
        self._is_our_loop = stack.loop is not None
        self._bare_loop = stack.bare_loop
        self._reuse_check = reuse_check(stack)
        self._resets_give_no_reward = not stack.is_wrapped  # A wrapper may shift every reward.
        self._bounds = {name: _generous_bounds(part) for name, part in leaf_spaces(space, "info['final_obs']").items()}
        if self._is_our_loop and stack.env.single_observation_space == stack.core.single_observation_space:
            # The final observations come straight from an env's step(), so their bounds are not checked.
            self._bounds = {}
        self._doubts_wrappers = stack.is_wrapped and self.mode is AutoresetMode.SAME_STEP
        """Whether a wrapper may yet turn out to change the observations, and not the final ones."""
        self._inner: _InnerStep | None = None
        if self._doubts_wrappers:
            stack.watch(stack.core, self._see_inner_step)
            stack.watch(stack.env, self._see_outer_step)

    def _see_inner_step(self, obs: Nest, rewards: Nest, terminateds: Nest, truncateds: Nest, info: Nest) -> None:
        self._inner = None
        if not (self._doubts_wrappers and isinstance(info, Mapping)):
            return
        finals = info.get(final_key(info))
        if finals is not None and (np.any(to_numpy(terminateds)) or np.any(to_numpy(truncateds))):
            self._inner = _InnerStep(nest.copy(to_numpy(obs)), copy.deepcopy(to_numpy(finals)), _objects_of(finals))

    def _see_outer_step(self, obs: Nest, rewards: Nest, terminateds: Nest, truncateds: Nest, info: Nest) -> None:
        if self._inner and isinstance(info, Mapping):
            objects = _objects_of(info.get(final_key(info)))
            if list(map(id, objects)) != list(map(id, self._inner.final_objects)):
                self._stop_doubting()

    def _stop_doubting(self) -> None:
        """A wrapper has made new final observations, and so knows of them."""
        self._doubts_wrappers = False
        self._inner = None

    def _reported(self, reported: Nest, ended: Array) -> Nest:
        """The rows that `ended`, or None if one is missing. `reported` is a list by env, or a batch."""
        if _is_row_by_row(reported):
            rows = [row for row, over in zip(reported, ended, strict=False) if over and row is not None]
            whole = len(reported) == len(ended) and len(rows) == np.count_nonzero(ended)
            return batched(self._space, rows, "info['final_obs']") if whole else None
        return None if reported is None else nest.take(self._conform(reported, ended.shape), ended)

    def finals(self, info: Mapping[str, Nest], ended: Array, before: Nest, after: Nest) -> Nest:
        """The final observations in same-step mode. `before` and `after` are those around the step."""
        if self._bare_loop:
            return self.finals_of_loop(before, after)
        finals = self._finals_in(info, ended, before, after)
        if self._reuse_check:
            self._reuse_check.check(ended.nonzero()[0].tolist(), finals, before, after)
        return finals

    def finals_of_loop(self, before: Nest, after: Nest) -> Nest:
        """As `finals`, for our own loop without wrappers."""
        assert self._bare_loop
        rows = self._bare_loop.final_obs
        is_numbers = type(after) is np.ndarray and after.dtype.kind in "biuf"
        finals = np.array(rows, after.dtype) if is_numbers else batched(self._space, rows)
        if self._reuse_check:
            self._reuse_check.check(self._bare_loop.ended, finals, before, after)
        return finals

    def _finals_in(self, info: Mapping[str, Nest], ended: Array, before: Nest, after: Nest) -> Nest:
        key = final_key(info)
        finals = self._reported(info.get(key), ended)
        if finals is None or not np.asarray(info.get(f"_{key}", ended))[ended].all():
            raise BatchError(
                "An episode of a same-step vector env ended without its last observation in info['final_obs'] or "
                f"info['final_observation'] (the info has {list(info)}). Give it there, with an entry for each env: "
                "Isaac Lab does with compute_final_obs=True, and ManiSkill inside ManiSkillVectorEnv. If the env does "
                "not reset in that step, declare the mode that it has, as metadata['autoreset_mode']. If it cannot "
                "give that observation, let env return headrace.WithoutFinalObs(your_env), which counts every end as "
                "terminated."
            )
        if self._inner:
            self._check_wrappers_reach(self._inner, finals, ended, after)
        if self._bounds:
            self._check_inside(finals, nest.take(before, ended))
        return finals

    def _check_wrappers_reach(self, inner: _InnerStep, finals: Nest, ended: Array, after: Nest) -> None:
        """Raises if the wrappers changed the observations, and left the final ones as they were."""
        if not same_obs(finals, self._reported(inner.finals, ended)):
            self._stop_doubting()
            return
        try:
            is_changed = not same_obs(nest.take(self._conform(inner.obs, ended.shape), ended), nest.take(after, ended))
        except BatchError:  # The wrappers have changed even the observations' nesting or shape.
            is_changed = True
        if is_changed:
            raise BatchError(
                f"{self._said}, and a vector wrapper changed its observations but not the final ones. {_MEND_WRAPPER}"
            )

    def _check_inside(self, finals: Nest, before: Nest) -> None:
        """An env whose ordinary observations lie outside its space may have final ones there too."""
        final_leaves, before_leaves = (nest.flatten(obs, sorted_levels=0)[0] for obs in (finals, before))
        for (name, bounds), final, ordinary in zip(self._bounds.items(), final_leaves, before_leaves, strict=False):
            if bounds is None:
                continue
            low, high = bounds
            outside = ((final < low) | (final > high)) & (ordinary >= low) & (ordinary <= high)
            if outside.any():
                raise BatchError(
                    f"{name} holds {final[outside][0]}, which is far outside the observation space, unlike the "
                    f"observation before it. {_MEND_WRAPPER} If the value is right, widen the space."
                )

    def check_not_yet_reset(self, info: Mapping[str, Nest], ended: Array, obs: Nest) -> None:
        """Outside same-step mode, raises if one of FINAL_KEYS in the info shows that the env has reset already."""
        if self._is_our_loop or not ended.any():
            return
        for key in FINAL_KEYS:
            try:
                finals = self._reported(info.get(key), ended)
            except BatchError:
                continue  # This key holds no observations, so it tells nothing of the mode.
            if finals is not None and not same_obs(finals, nest.take(obs, ended)):
                raise BatchError(f"{self._said}, but its info[{key!r}] shows that it has reset already. {AS_SAME_STEP}")

    def check_fillers(self, fillers: Array, ends: Array, rewards: Array) -> None:
        """In next-step mode, raises if a step that should only have reset gave a reward or an end."""
        is_real = ends | (rewards != 0) if self._resets_give_no_reward else ends
        if np.count_nonzero(fillers & is_real):
            raise BatchError(
                f"{self._said}, where the step after an episode's last only resets, with a reward of 0 and no end "
                f"flag. But that step {'ended an episode' if (fillers & ends).any() else 'gave a reward'}. "
                f"{AS_SAME_STEP} If it never resets by itself, declare DISABLED."
            )

    def reset_some(self, ended: Array) -> Nest:
        """Resets the envs that ended, in disabled mode."""
        try:
            return self._stack.reset_some(ended)
        except (TypeError, NotImplementedError) as error:
            raise BatchError(
                f"{self._said}, so its reset() must take options={{'reset_mask': flags}} and reset only those envs. "
                f"It raised {error!r}."
            ) from error

    def check_others_go_on(self, ended: Array, before: Nest, after: Nest) -> None:
        if not (self._is_our_loop or same_obs(nest.take(before, ~ended), nest.take(after, ~ended))):
            raise BatchError(
                f"{self._said}, but reset(options={{'reset_mask': flags}}) changed the observations of envs that were "
                "not flagged. It must reset only the flagged ones, and return the others' observations as they were."
            )
