"""Cuts each env's play into stretches that give each of its agents about one unroll."""

from collections.abc import Collection

import numpy as np

from headrace.core.codec.items import NEVER_STALE
from headrace.core.errors import OptionError
from headrace.core.interfaces import UnderWay
from headrace.core.nest import Array
from headrace.core.size_forecast import SizeForecast
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.interfaces import ActingMode, Order
from headrace.workers.collect.slots.columns import grown
from headrace.workers.collect.slots.cutter import Cut, deliverable
from headrace.workers.collect.slots.loop import Progress, SlotLoop
from headrace.workers.collect.slots.rounds import Rounds
from headrace.workers.collect.slots.stale_rows import StaleRows
from headrace.workers.collect.slots.trajectories import ACTED, CUT, FINISHED
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.env_info import EnvInfo

# A worker must come back for new weights and changes to its league, even if only frozen policies play.
_MOST_UNROLLS_WITHHELD = 4
_MOST_EPISODES_WITHOUT_STEPS = 1000
_NONE = np.zeros(0, np.int64)


class UnrollCutter:
    """A stretch is the rows of one env that are cut together.

    It is full once one of the env's agents has an unroll's number of rows. For teams, and for agents that the env does
    not list, it is full after that number of rounds.

    A fragment is about one stretch for each env. In lockstep each env plays just one in a call, and then waits for the
    others. Otherwise it begins its next at once, if the lag bound permits, and that may last into a later call.

    Env i of n plays the episodes i, i + n, i + 2n, ...
    """

    def __init__(
        self, loop: SlotLoop, info: EnvInfo, counters: WorkerCounters, config: WorkerConfig, lockstep: bool
    ) -> None:
        self._loop = loop
        self._info = info
        self._counters = counters
        self._config = config
        self._lockstep = lockstep
        self._stale_rows = StaleRows(loop, info.takes_turns)
        self._forecast = SizeForecast()
        self._num_begun = 0
        self._order = Order(config.rollout_fragment_length, ActingMode(), 0)
        self._permits: int | None = 0
        """How many more stretches may begin in this call. None is any number."""
        self._has_started = False
        self.abandon()

    def abandon(self) -> None:
        loop = self._loop
        if self._has_started:
            self._counters.next_episode_id = max(self._counters.next_episode_id, max(loop.eps_ids) + 1)
        self._has_started = False
        # Agents that the env does not list may all be short-lived, and then their rows would never fill a stretch.
        counts_rounds = self._config.keep_agents_together or not self._info.lists_all_agents
        self._rounds = Rounds(loop, self._info.takes_turns) if counts_rounds else None
        self._num_rows = np.zeros(len(loop.current), np.int64)
        """By slot, its rows in the present stretch that will be delivered."""
        self._num_withheld = np.zeros(len(loop.current), np.int64)
        """By slot, its rows in the present stretch that will not be, because their policy is frozen."""
        self._is_open = np.zeros(loop.num_envs, bool)
        """By env, whether a stretch is under way."""
        self._oldest_useful = np.zeros(loop.num_envs, np.int64)
        """By env, the oldest version that the lag bound lets through in its stretch."""
        self._first_round = np.zeros(loop.num_envs, np.int64)
        """By env, the round in which its stretch began."""
        self._overtime: dict[int, int] = {}
        """By env, the turns that it has played beyond a full stretch, to be fair to its seats."""
        self._full: list[int] = []
        """The envs whose stretch is full, and not cut yet."""
        self._forget_cuts()

    def _forget_cuts(self) -> None:
        self._cut_rows: list[Array] = []
        self._stale: list[Array] = []
        self._num_stretches = 0
        self._num_steps = 0

    def begin(self, order: Order) -> None:
        self._order = order
        self._permits = self._loop.num_envs if self._lockstep else order.allowance.may_begin
        if not self._has_started:
            self._has_started = True
            first_id = self._counters.next_episode_id
            self._loop.eps_ids = list(range(first_id, first_id + self._loop.num_envs))
            for env in range(self._loop.num_envs):
                self._loop.reset(env, first_id + env, self._counters.next_seed())

    def wants_more(self) -> bool:
        if self._order.steps is None:
            has_enough = self._num_stretches + len(self._full) >= self._loop.num_envs
        else:
            has_enough = self._has_steps(self._order.steps)
        return not has_enough and (self._permits != 0 or bool(self._is_open.item(self._is_open.argmax())))

    def _has_steps(self, steps: int) -> bool:
        if self._lockstep:
            if self._permits or self._is_open.any():
                return False
            self._permits = self._loop.num_envs
        self._cut_full_stretches()
        if not self._num_steps and len(self._loop.scores.results) >= _MOST_EPISODES_WITHOUT_STEPS:
            raise OptionError(
                f"{len(self._loop.scores.results)} episodes gave no step toward num_timesteps. With "
                "deliver_frozen=False, policy_mapping_fn must choose one of policies_to_train for some agent."
            )
        return self._num_steps >= steps

    def may_act(self, envs: Array) -> Array | None:
        is_open: Array = self._is_open[envs]
        if not len(envs) or is_open.item(is_open.argmin()):
            return None
        if self._permits == 0:
            return is_open
        self._cut_full_stretches()
        opened = [env for env in dict.fromkeys(envs.tolist()) if not self._is_open[env]][: self._permits]
        self._is_open[opened] = True
        self._oldest_useful[opened] = self._order.allowance.oldest_useful
        self._num_begun += len(opened)
        if self._permits is not None:
            self._permits -= len(opened)
        return self._is_open.take(envs)

    def note(self, progress: Progress) -> None:
        loop = self._loop
        if self._rounds:
            self._rounds.note(progress)
            envs = np.concatenate([loop.table.envs[progress.slots], np.array(progress.lost, np.int64)])
            full = envs[self._rounds.counts[envs] - self._first_round[envs] >= self._order.length]
        else:
            full = self._count_rows(progress.slots)
        for env in (*progress.ended, *progress.lost):
            # Gymnasium's envs are seeded once. A seed can make a reset slow, or end a game that has lives left.
            needs_seed = self._info.multi_agent or env in progress.lost
            loop.reset(env, loop.eps_ids[env] + loop.num_envs, self._counters.next_seed() if needs_seed else None)
        if len(full) or self._overtime:
            self._close(full)

    def _count_rows(self, slots: Array) -> Array:
        """Returns the envs in which a slot has a whole unroll, perhaps several times each."""
        loop = self._loop
        if len(self._num_rows) < len(loop.current):
            self._num_rows = grown(self._num_rows, len(loop.current))
            self._num_withheld = grown(self._num_withheld, len(loop.current))
        if self._config.deliver_frozen:
            num_rows = self._num_rows[slots] + 1
            is_full = num_rows >= self._order.length
        else:
            is_trained = loop.seating.are_trained(loop.seating.policy_of[slots])
            num_rows = self._num_rows[slots] + is_trained
            self._num_withheld[slots] += ~is_trained
            is_full = num_rows >= self._order.length
            is_full |= self._num_withheld[slots] >= _MOST_UNROLLS_WITHHELD * self._order.length
        self._num_rows[slots] = num_rows
        return loop.table.envs[slots[is_full]] if len(slots) and is_full.item(is_full.argmax()) else _NONE

    def _close(self, full: Array) -> None:
        waiting_envs = set(self._loop.table.envs[self._loop.waiting].tolist()) if self._overtime else set()
        for env in sorted({*full.tolist(), *waiting_envs.intersection(self._overtime)}):
            turns = self._overtime.pop(env, 0)
            # Play on while stopping would be unfair to a seat, but for at most one turn of each other agent.
            has_turns_left = turns < len(self._loop.seating.slots_of[env]) - 1
            if self._stale_rows.any_lost and has_turns_left and self._is_unfair(env):
                self._overtime[env] = turns + 1
            elif env not in self._full:
                self._is_open[env] = False
                self._full.append(env)

    def _is_unfair(self, env: int) -> bool:
        left_over = _NONE
        if self._rounds:
            rows = self._finished_rows([env])
            left_over = rows[self._loop.rows.round[rows] >= self._first_round[env] + self._order.length]
        return self._stale_rows.is_unfair_to_stop(env, left_over.tolist())

    def _finished_rows(self, envs: list[int]) -> Array:
        loop = self._loop
        is_chosen = np.zeros(loop.num_envs, bool)
        is_chosen[envs] = True
        rows = (loop.rows.status == FINISHED).nonzero()[0]
        chosen: Array = rows[is_chosen[loop.table.envs[loop.rows.slot[rows]]]]
        return chosen

    def _cut_full_stretches(self) -> None:
        if not self._full:
            return
        loop, trajectories = self._loop, self._loop.rows
        length = self._order.length
        envs = sorted(self._full)
        self._full = []
        rows = self._finished_rows(envs)
        env_of = loop.table.envs[trajectories.slot[rows]]
        numbers = np.zeros(loop.num_envs, np.int64)
        numbers[envs] = [self._counters.next_team() for _ in envs]
        if self._rounds:
            is_inside = trajectories.round[rows] < self._first_round[env_of] + length
            rows, env_of = rows[is_inside], env_of[is_inside]
            trajectories.round[rows] -= self._first_round[env_of]
            self._first_round[envs] += length
        else:
            self._num_rows[trajectories.slot[rows]] = 0
            self._num_withheld[trajectories.slot[rows]] = 0
        trajectories.stretch[rows] = numbers[env_of]
        if self._oldest_useful.any():
            is_stale = self._stale_rows.find(rows, self._oldest_useful[env_of])
            trajectories.status[rows[is_stale]] = CUT
            self._stale.append(rows[is_stale])
            if not self._info.multi_agent:
                # A single agent's unrolls are never padded. An env that lost rows plays on until it has a whole unroll.
                short = np.unique(env_of[is_stale])
                goes_on = np.isin(env_of, short) & ~is_stale
                np.add.at(self._num_rows, trajectories.slot[rows[goes_on]], 1)
                is_stale |= goes_on
                envs = sorted(set(envs).difference(short.tolist()))
            rows, env_of = rows[~is_stale], env_of[~is_stale]
        trajectories.status[rows] = CUT
        self._cut_rows.append(rows)
        if not self._config.deliver_frozen:
            env_of = env_of[loop.seating.are_trained(trajectories.policy[rows])]
        self._num_stretches += len(envs)
        self._num_steps += len(env_of)
        self._forecast.note((0, size) for size in np.bincount(env_of).tolist() if size)

    def cut(self, stalled: Collection[int]) -> Cut:
        """A call that ended early keeps its rows: replay slots and broadcasts count on fragments of one size."""
        self._cut_full_stretches()
        self._is_open[list(stalled)] = False
        more_will_come = self._is_open.any() or (self._permits != 0 and len(self._loop.waiting))
        if more_will_come and self.wants_more() and not self._lockstep:
            return Cut(_NONE, _NONE, 0)
        rows = np.concatenate([_NONE, *self._cut_rows])
        stale = np.concatenate([_NONE, *self._stale])
        self._forget_cuts()
        both = np.concatenate([rows, stale])
        teams = self._loop.rows.stretch[both] if self._config.keep_agents_together else None
        is_kept, num_dropped = deliverable(self._loop, both, teams, self._config.deliver_frozen)
        return Cut(rows[is_kept[: len(rows)]], stale[is_kept[len(rows) :]], num_dropped)

    def groups_of(self, rows: Array) -> None:
        return None

    def first_open_id(self) -> int:
        return min(self._loop.eps_ids)

    def under_way(self, stalled: Collection[int]) -> UnderWay | None:
        """Stretches that are cut count too, until they are handed over."""
        if self._lockstep:
            return None
        loop, trajectories = self._loop, self._loop.rows
        rows = trajectories.with_status(ACTED, CUT)
        env_of = loop.table.envs[trajectories.slot[rows]]
        versions = trajectories.version[rows]
        counts = np.where(
            trajectories.status[rows] == CUT,
            ~np.isin(rows, np.concatenate([_NONE, *self._stale])),
            self._is_open[env_of] & (versions >= self._oldest_useful[env_of]),
        )
        versions = versions[counts & loop.seating.are_trained(trajectories.policy[rows])]
        num_open = int(np.count_nonzero(self._is_open))
        mean = self._forecast.mean() or self._order.length * len(self._info.spaces)
        oldest = int(versions.min()) if len(versions) else NEVER_STALE
        expected_steps = num_open * mean + self._num_steps
        return UnderWay(self._num_begun, num_open + self._num_stretches, expected_steps, mean, oldest)
