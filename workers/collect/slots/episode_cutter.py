"""Cuts the play of envs into groups of whole episodes."""

from collections import deque
from collections.abc import Collection

import numpy as np

from headrace.core.codec.items import NEVER_STALE
from headrace.core.interfaces import UnderWay
from headrace.core.nest import Array
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.groups import Groups, check_pending
from headrace.workers.collect.interfaces import ActingMode, Order
from headrace.workers.collect.slots.columns import grown
from headrace.workers.collect.slots.cutter import Cut, deliverable
from headrace.workers.collect.slots.loop import Progress, SlotLoop
from headrace.workers.collect.slots.rounds import Rounds
from headrace.workers.collect.slots.trajectories import ACTED, FINISHED
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.env_info import EnvInfo

_NONE = np.zeros(0, np.int64)


class EpisodeCutter:
    """Episodes go on from one call to the next, and are cut once their whole group has ended.

    A frozen policy's rows are kept until then even if they are not to be delivered, since it may be unfrozen.
    """

    def __init__(
        self, loop: SlotLoop, info: EnvInfo, counters: WorkerCounters, config: WorkerConfig, lockstep: bool
    ) -> None:
        self._loop = loop
        self._lockstep = lockstep
        self._deliver_frozen = config.deliver_frozen
        self._groups = Groups(counters, config.group_size)
        self._seeds_each_episode = info.multi_agent or config.group_size > 1
        """Gymnasium's envs are otherwise seeded once. A seed can make a reset slow, or end a game with lives left."""
        self._rounds = Rounds(loop, info.takes_turns) if config.keep_agents_together else None
        self._order = Order(config.rollout_fragment_length, ActingMode(), 0)
        self._work_left = 0
        """What this call may still do: a number of forward passes in lockstep, and otherwise of env steps."""
        self.abandon()

    def abandon(self) -> None:
        self._groups.abandon()
        self._playing: set[int] = set()
        self._idle = deque(range(self._loop.num_envs))
        """The env that has waited longest begins the next episode, so that they take turns."""
        self._seeded: set[int] = set()
        self._whole_groups: list[int] = []
        self._first_versions = np.full(len(self._loop.current), NEVER_STALE)
        """By slot, the oldest version among the rows that it has finished in the present episode."""

    def begin(self, order: Order) -> None:
        self._order = order
        self._work_left = order.length * (1 if self._lockstep else self._loop.num_envs)
        self._groups.allow(order.allowance.may_begin)
        self._begin_episodes()

    def _begin_episodes(self) -> None:
        while self._idle and self._groups.can_begin:
            env = self._idle.popleft()
            self._playing.add(env)
            self._reset(env, self._groups.begin())

    def _reset(self, env: int, eps_id: int) -> None:
        if self._rounds:
            self._rounds.restart(env)
        needs_seed = self._seeds_each_episode or env not in self._seeded
        self._seeded.add(env)
        self._loop.reset(env, eps_id, self._groups.seed_of(eps_id) if needs_seed else None)

    def wants_more(self) -> bool:
        return self._work_left > 0 and bool(self._playing)

    def may_act(self, envs: Array) -> None:
        self._work_left -= 1 if self._lockstep else len(set(envs.tolist()))

    def note(self, progress: Progress) -> None:
        loop = self._loop
        if self._rounds:
            self._rounds.note(progress)
        added = len(loop.current) - len(self._first_versions)
        if added > 0:
            self._first_versions = grown(self._first_versions, len(loop.current))
            self._first_versions[-added:] = NEVER_STALE
        versions = loop.rows.version[progress.rows]
        self._first_versions[progress.slots] = np.minimum(self._first_versions[progress.slots], versions)
        for env in progress.ended:
            self._end(env)
        for env in progress.lost:
            self._play_again(env)
        # In lockstep an episode that began now would only wait, on weights that may be old by the next call.
        if progress.ended and (self._work_left > 0 or not self._lockstep):
            self._begin_episodes()

    def _end(self, env: int) -> None:
        eps_id = self._loop.eps_ids[env]
        if self._groups.finish(*self._so_far(env)):
            self._whole_groups.append(self._groups.group_of(eps_id))
        self._first_versions[self._loop.seating.slots_of[env]] = NEVER_STALE
        self._loop.dismiss(env)
        self._playing.remove(env)
        self._idle.append(env)

    def _play_again(self, env: int) -> None:
        """An episode that was lost with its env begins anew, with the same id and group, so that its group is whole."""
        loop = self._loop
        self._first_versions[loop.seating.slots_of[env]] = NEVER_STALE
        self._seeded.discard(env)
        if env in self._playing:
            rows = (loop.rows.status == FINISHED).nonzero()[0]
            loop.free(rows[loop.rows.eps_id[rows] == loop.eps_ids[env]])
            self._reset(env, loop.eps_ids[env])

    def _so_far(self, env: int) -> tuple[int, int, int]:
        """Its episode's id, the steps that it would deliver, and the oldest version that counts toward the lag."""
        loop = self._loop
        steps = 0
        oldest = NEVER_STALE
        for slot in loop.seating.slots_of[env]:
            is_trained = loop.seating.member_of(slot).is_trained
            if is_trained or self._deliver_frozen:
                steps += loop.steps_so_far(slot)
            if is_trained:
                row = loop.current.item(slot)
                unfinished = loop.rows.version.item(row) if loop.rows.status[row] == ACTED else NEVER_STALE
                oldest = min(oldest, self._first_versions.item(slot), unfinished)
        return loop.eps_ids[env], steps, oldest

    def cut(self, stalled: Collection[int]) -> Cut:
        loop = self._loop
        longest = max([sum(map(loop.steps_so_far, loop.seating.slots_of[env])) for env in self._playing], default=0)
        rows, num_dropped = self._take_whole_groups() if self._whole_groups else (_NONE, 0)
        # The limit on memory counts only the rows that stay here after this call.
        held_share = 1 - len(rows) / max(int(np.count_nonzero(loop.rows.status)), 1)
        nbytes = loop.rows.nbytes + sum(policy.nbytes for policy in loop.seating.policies.values())
        check_pending(longest, int(nbytes * held_share))
        return Cut(rows, _NONE, num_dropped)

    def _take_whole_groups(self) -> tuple[Array, int]:
        trajectories = self._loop.rows
        rows = (trajectories.status == FINISHED).nonzero()[0]
        rows = rows[np.isin(self.groups_of(rows), self._whole_groups)]
        self._whole_groups = []
        trajectories.stretch[rows] = trajectories.eps_id[rows]
        is_kept, num_dropped = deliverable(self._loop, rows, self.groups_of(rows), self._deliver_frozen)
        return rows[is_kept], num_dropped

    def groups_of(self, rows: Array) -> Array:
        return self._groups.groups_of(self._loop.rows.eps_id[rows])

    def first_open_id(self) -> int:
        return 0

    def under_way(self, stalled: Collection[int]) -> UnderWay:
        stalled_ids = [self._loop.eps_ids[env] for env in self._playing.intersection(stalled)]
        return self._groups.under_way(map(self._so_far, self._playing), stalled_ids)
