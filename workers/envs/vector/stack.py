"""Joins a vector env's wrappers to what Headrace puts between them: its own loop, and watchers."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from headrace.core.nest import Array, Nest
from headrace.core.process.stages import ENV_RESET, running_clock
from headrace.workers.envs.position import IN_RESET, LockstepPositions, add_position
from headrace.workers.envs.vector.atari import ale_interface_of
from headrace.workers.envs.vector.layers import EnvCopies, StandIn, Vector, VectorAdapter, layers
from headrace.workers.envs.vector.loops import Loop, PlainLoop, ProcessLoop
from headrace.workers.envs.vector.modes import autoreset_mode
from headrace.workers.envs.vector.pools import seeded_pools
from headrace.workers.envs.vector.raw_infos import RawInfos

_STEPPING_METHODS = ("step", "reset", "step_async", "step_wait", "reset_async", "reset_wait")
_STEPS_AFTER_END = {AutoresetMode.NEXT_STEP: IN_RESET, AutoresetMode.SAME_STEP: 0, AutoresetMode.DISABLED: None}


class EnvStack:
    """A vector env, ready to be stepped through `top`, and reset by the methods here.

    Headrace gets between two layers by setting the outer one's `env` to a `StandIn`.

    With `may_wait`, plain envs without vector wrappers wait between episodes, as `PlainLoop` describes.
    """

    def __init__(self, env: Vector, wants_info: bool = False, may_wait: bool = False) -> None:
        self.env = env
        self.top: Any = env
        found = layers(env)
        for outer, inner in pairwise(found):
            outer.env = inner  # An earlier worker may have left its stand-ins.
        self.wrappers = found[:-1]
        self.core = found[-1]
        self.is_wrapped = any(not isinstance(layer, VectorAdapter) for layer in self.wrappers)
        """Whether a wrapper of the user's may change what the core returns."""
        self.pools = seeded_pools(env)
        self.mode = autoreset_mode(env)
        self.waits = False
        self.loop: Loop | None = None
        """What steps the single envs in the core's place. None if the core has a `step` of its own."""
        infos = RawInfos(env.num_envs, not self.wrappers, wants_info)
        if isinstance(self.core, EnvCopies) or _steps_as(SyncVectorEnv, self.core):
            self.waits = may_wait and not self.wrappers
            self.loop = PlainLoop(self.core, self.core.envs, self.core.autoreset_mode, infos, self.waits)
        elif _steps_as(AsyncVectorEnv, self.core):
            self.loop = ProcessLoop(self.core, infos)
        if self.loop:
            self._put(self.core, StandIn(self.core, self.loop.step, self.loop.reset))
        if self.waits:
            self.mode = AutoresetMode.DISABLED
        self.bare_loop = None if self.wrappers else self.loop
        """Our own loop, if nothing stands around it."""
        self.positions = None if self.bare_loop else LockstepPositions(env.num_envs, _STEPS_AFTER_END[self.mode])
        """For the errors of a wrapper, or of a core with its own `step`. Whoever steps `top` tells it of each step."""
        for wrapper, inner in pairwise(found):
            if type(wrapper) is RecordEpisodeStatistics and self.mode is AutoresetMode.SAME_STEP:
                self.watch(inner, partial(_count_first_steps, wrapper))

    def reset_all(self, seed: int | None) -> Nest:
        if seed is not None:
            for place, pool in enumerate(self.pools):
                pool.seed(seed + place * self.env.num_envs)
            if self.positions:
                self.positions.note_seed(seed)
        return self._reset(np.arange(self.env.num_envs), {}, seed=seed)

    def reset_some(self, flags: Array) -> Nest:
        return self._reset(flags.nonzero()[0], {}, options={"reset_mask": flags.copy()})

    def reset_with(self, seeds: Mapping[int, int | None]) -> Nest:
        """Resets the envs that `seeds` names.

        If the stack `waits`, an env that has not played since all were reset is reset again only if it is given a seed.
        """
        flags = np.zeros(self.env.num_envs, bool)
        flags[list(seeds)] = True
        seed: Nest = [seeds.get(env) for env in range(len(flags))]
        if ale_interface_of(self.env.unwrapped):  # ALE takes a seed only for each env that is reset.
            seed = np.array([seeds[env] for env in sorted(seeds)])
        return self._reset(flags.nonzero()[0], seeds, seed=seed, options={"reset_mask": flags})

    def _reset(self, envs: Array, seeds: Mapping[int, int | None], **keywords: Nest) -> Nest:
        positions = self.positions
        if positions:
            positions.note_resets(envs, seeds)
        try:
            with running_clock().in_stage(ENV_RESET):
                result = self.top.reset(**keywords)
        except Exception as error:
            if positions:
                add_position(error, positions.in_reset(envs))
            raise
        if positions:
            positions.note_resets_done(envs)
        return result

    def _holder_of(self, layer: object) -> Any:
        """The wrapper around the layer, or None for the outermost layer."""
        found = [*self.wrappers, self.core]
        return next((outer for outer, inner in pairwise(found) if inner is layer), None)

    def _put(self, layer: object, stand_in: StandIn) -> None:
        holder = self._holder_of(layer)
        if holder is None:
            self.top = stand_in
        else:
            holder.env = stand_in

    def watch(
        self, layer: object, see_step: Callable[..., None], see_reset: Callable[[Nest], None] | None = None
    ) -> None:
        """From now on, shows what this layer does before a wrapper changes it.

        `see_step` gets the five values of each step, and `see_reset` an index of the envs that each reset is for.
        """
        holder = self._holder_of(layer)
        watched = self.top if holder is None else holder.env

        def step(*args: object, **kwargs: object) -> Nest:
            result = watched.step(*args, **kwargs)
            if len(result) == 5:  # `checked_result` refuses any other length later.
                see_step(*result)
            return result

        def reset(*args: object, **kwargs: Nest) -> Nest:
            if see_reset:
                see_reset((kwargs.get("options") or {}).get("reset_mask", slice(None)))
            return watched.reset(*args, **kwargs)

        self._put(layer, StandIn(layer, step, reset))


def _steps_as(kind: type, env: object) -> bool:
    """Whether it is of that class, and neither a subclass nor its maker has changed how it steps."""
    if not isinstance(env, kind):
        return False
    names = [name for name in _STEPPING_METHODS if hasattr(kind, name)]
    return all(name not in vars(env) and getattr(type(env), name) is getattr(kind, name) for name in names)


def _count_first_steps(wrapper: RecordEpisodeStatistics, *result: Nest) -> None:
    """Before Gymnasium 1.4, the wrapper leaves the step after an end out of the score, even in same-step mode."""
    ended = wrapper.prev_dones
    wrapper.episode_returns[ended] = 0
    wrapper.episode_lengths[ended] = 0
    wrapper.prev_dones = np.zeros_like(ended)
