"""A worker's envs as one object, wherever they run."""

import math
from contextlib import ExitStack, closing
from typing import Protocol

from headrace.core.process.context import WorkerContext, worker_context
from headrace.workers.config import WorkerConfig
from headrace.workers.envs import making
from headrace.workers.envs.access import EnvAccess, EnvRequest
from headrace.workers.envs.adapted import AdaptedEnvs, InlineRunner
from headrace.workers.envs.adapters import adapter_for
from headrace.workers.envs.async_pool import AsyncPool
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.envs.interfaces import AsyncEnvs
from headrace.workers.envs.runners.host import EnvRecipe
from headrace.workers.envs.runners.processes import ProcessRunner
from headrace.workers.envs.runners.threads import ThreadRunner
from headrace.workers.envs.vector.layers import Vector
from headrace.workers.envs.vector.seeding import group_refusal
from headrace.workers.envs.wrapper_statistics import Statistics


class WorkerEnvs(Protocol):
    info: EnvInfo
    normalises: bool
    """Whether they have one of Gymnasium's normalising wrappers."""

    def for_collector(self, info: EnvInfo, use_masks: bool) -> Vector | AsyncEnvs:
        """A vector env is for the vector collector, and all else for the slot collector. Call it once.

        `info` is `self.info`, or a copy with the declared spaces, whose order of keys counts.
        """

    def serve(self, request: EnvRequest, worker_index: int) -> list[object]:
        """What each env answers to a call. A setting gives the values of `worker_index`."""

    def read_statistics(self) -> Statistics: ...

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None: ...

    def set_context(self, context: WorkerContext) -> None:
        """For envs that do not run in the caller's thread, and so do not see its `worker_context()`."""

    def close(self) -> None: ...


def open_envs(config: WorkerConfig, any_size: bool = False) -> WorkerEnvs:
    """Makes the envs in the present `worker_context()`. With `any_size`, a vector env need not have `num_envs`."""
    if config.env_stepping == "lockstep":
        return _LocalEnvs(config, any_size)
    recipe = EnvRecipe(config.env, config.env_stepping, config.include_state)
    num_envs = config.num_envs or 1
    if config.env_stepping == "threads":
        return ThreadRunner(recipe, num_envs, worker_context(), config.env_timeout_s)
    steps_of_progress = math.inf if config.whole_episodes else config.rollout_fragment_length
    return ProcessRunner(recipe, num_envs, worker_context(), config.env_timeout_s, steps_of_progress)


class _LocalEnvs:
    """Envs that are made, stepped and called in the worker's own thread."""

    def __init__(self, config: WorkerConfig, any_size: bool) -> None:
        self._include_state = config.include_state
        made = making.make_all(config.env, config.num_envs, seeds_each=config.group_size > 1, any_size=any_size)
        self._made = made
        with ExitStack() as cleanup:
            cleanup.enter_context(closing(made.ownership()))  # First, so that another worker's envs stay open.
            cleanup.enter_context(closing(made))
            self.info = made.describe()
            if made.vector is not None and self.info.steps_as_ready and config.group_size > 1:
                raise group_refusal(made.vector, "EnvPool takes its seeds only when a pool is made")
            self._access = EnvAccess(made.singles, made.vector)
            self.normalises = bool(self._access.normalisers)
            self._cleanup = cleanup.pop_all()

    def for_collector(self, info: EnvInfo, use_masks: bool) -> Vector | AsyncEnvs:
        singles, vector = self._made
        if vector is None:
            adapters = [adapter_for(env, self._include_state) for env in singles]
            return AdaptedEnvs(InlineRunner(adapters), info, use_masks)
        return AsyncPool(vector, info, use_masks) if self.info.steps_as_ready else vector

    def serve(self, request: EnvRequest, worker_index: int) -> list[object]:
        return self._access.serve(request, worker_index)

    def read_statistics(self) -> Statistics:
        return self._access.normalisers.read()

    def load_statistics(self, statistics: Statistics, frozen: bool) -> None:
        self._access.normalisers.load(statistics, frozen=frozen)

    def set_context(self, context: WorkerContext) -> None:
        return None

    def close(self) -> None:
        self._cleanup.close()
