"""Says which envs of a vector env play an episode that is to be delivered, and begins those episodes."""

import numpy as np

from headrace.core.nest import Array, Nest
from headrace.core.spaces.masks import allow_all
from headrace.policies.pipeline import Pipeline
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.groups import Groups
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.vector.layers import Vector
from headrace.workers.envs.vector.seeding import check_seeds_single_envs
from headrace.workers.envs.vector.stack import EnvStack
from headrace.workers.envs.vector.step_infos import StepInfos
from headrace.workers.envs.vector.stepper import Stepper

NO_EPISODE = -1


class EpisodeSchedule:
    """An env is *running* while it plays an episode that `Groups` has allowed.

    Plain envs wait in between, and are reset when their next episode begins. Other vector envs step all their envs, so
    an env with no episode *idles*: it plays one that nobody keeps. It is free again when that episode ends, or when no
    env is running and all can be reset. With groups, each episode begins with a reset of its own env.
    """

    def __init__(
        self,
        vector: Vector,
        pipeline: Pipeline,
        groups: Groups,
        counters: WorkerCounters,
        columns: InfoColumns,
        use_masks: bool,
        wants_info: bool,
    ) -> None:
        stack = EnvStack(vector, wants_info, may_wait=True)
        self._stack = stack
        self._waits = stack.waits
        self._groups = groups
        self._counters = counters
        self._is_seeded = groups.size > 1
        if self._is_seeded and not self._waits:
            check_seeds_single_envs(stack)
        self.infos = StepInfos(stack, columns)
        self.stepper = Stepper(stack, pipeline, self.infos, use_masks, connects_obs=False)
        self._width: int = vector.num_envs
        self.ids = np.full(self._width, NO_EPISODE)
        """The episode that each env is running."""
        self.num_running = 0
        self.filling: list[int] = []
        """In next-step mode, the envs whose next step only resets them."""
        self._free: list[int] = []
        """The envs on which an episode can begin."""
        self._idling: set[int] = set()
        self._turns = list(range(-self._width, 0))
        """For each env, the number of the latest episode that it began."""
        self._num_begun = 0

    def reset(self) -> None:
        """Gives up all episodes."""
        self.stepper.reset(self._counters.next_seed())
        self.ids[:] = NO_EPISODE
        self.num_running = 0
        self._free_all()

    def _free_all(self) -> None:
        self._free = list(range(self._width))
        self.filling = []
        self._idling = set()

    @property
    def would_interrupt(self) -> bool:
        """Whether `begin` would reset an env whose episode has not just ended."""
        if self._waits:
            return False
        return bool(self._free) if self._is_seeded else bool(self._idling) and not self.num_running

    def begin(self) -> list[int]:
        """Begins as many episodes as it can, if `Groups` allows any. Returns their envs."""
        if self._idling and not self.num_running:
            self._reset_idlers()
        free = self._free
        groups = self._groups
        turns = self._turns
        if len(free) > 1:
            free.sort(key=turns.__getitem__)  # The env that has waited longest comes first.
        begun = []
        for env in free:
            if not groups.can_begin:
                break
            if self._is_seeded and env in self.filling:
                continue  # Some vector envs would still reset it in their next step.
            self.ids[env] = groups.begin()
            turns[env] = self._num_begun
            self._num_begun += 1
            begun.append(env)
        self.num_running += len(begun)
        self._free = [] if len(begun) == len(free) else [env for env in free if self.ids[env] == NO_EPISODE]
        if begun and (self._waits or self._is_seeded):
            self._reset_envs(begun)
        return begun

    def _reset_idlers(self) -> None:
        # EnvPool needs a new seed to be sure of new games. Other envs go on with their own random numbers.
        seed = self._counters.next_seed() if self._stack.pools else None
        self.stepper.follow_reset(self._stack.reset_all(seed), list(range(self._width)))
        self._free_all()

    def _reset_envs(self, envs: list[int]) -> None:
        seeds = {env: self._groups.seed_of(self.ids.item(env)) if self._is_seeded else None for env in envs}
        self.stepper.follow_reset(self._stack.reset_with(seeds), envs)

    def step(self, actions: Nest, number: int) -> tuple[Array, Array, Array, Nest]:
        """As `Stepper.step`. Afterwards the envs whose episodes ended are no longer running."""
        result = self.stepper.step(actions, number)
        ended: list[int] = np.logical_or(result[1], result[2]).nonzero()[0].tolist()
        finished = []
        for env in ended:
            if self.ids.item(env) != NO_EPISODE:
                self.ids[env] = NO_EPISODE
                finished.append(env)
        self.num_running -= len(finished)
        if self._waits:
            self._wait(finished)
        elif self._is_seeded:
            self._free += finished
        else:
            if self._free or self._idling:
                self._idling.update(self._free)
                self._idling.difference_update(ended)
            self._free = self.filling if self.stepper.fillers else ended
        if self.stepper.fillers:
            self.filling = ended
        return result

    def _wait(self, finished: list[int]) -> None:
        self._free += finished
        if self._free and self.stepper.mask is not None:
            # A final observation may allow nothing, yet the policy must answer.
            allow_all(self.stepper.mask, self.ids == NO_EPISODE)
