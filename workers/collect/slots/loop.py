"""Takes the envs' news into rows, and answers the slots that wait with actions. It cuts nothing."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import STATE
from headrace.core.errors import BatchError
from headrace.core.nest import Array, Nest
from headrace.core.process.stages import ENV_RESET, ENV_STEP, PACKING, POLICY, running_clock
from headrace.core.spaces.rewards import NAN_REWARD
from headrace.workers.collect.acting import acting
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.interfaces import ActingMode
from headrace.workers.collect.slots.columns import EVERY, NO_ROW, Places, grown, select
from headrace.workers.collect.slots.scores import Scores
from headrace.workers.collect.slots.seating import NO_ROLE, Policies, Role, Seating
from headrace.workers.collect.slots.trajectories import CUT, FINISHED, Trajectories
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.adapted import rows_of
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.interfaces import AsyncEnvs, Began, Ended, Steps

_NONE = np.zeros(0, np.int64)


class Progress(NamedTuple):
    """What one round of news brought."""

    rows: Array
    """The rows that now have their reward and successor."""
    slots: Array
    """The slot of each of those rows."""
    ended: Sequence[int]
    """The envs whose episode is over. Each waits for `reset`."""
    lost: Sequence[int]
    """The envs that crashed or hung. Each waits for `reset`, and its slots' last finished rows count as truncated."""


class SlotLoop:
    """The part of a slot collector that runs at every step.

    On arrays this small, `x.item(x.argmax())` is several times quicker than `x.any()` or `x.max()`.

    ```python
    loop.reset(env, eps_id, seed)
    while True:
        progress = loop.receive(timeout_s)
        loop.act(None, version)
    ```
    """

    def __init__(
        self,
        envs: AsyncEnvs,
        policies: Policies,
        counters: WorkerCounters,
        info_columns: InfoColumns,
        config: WorkerConfig,
        keep_env_obs: bool,
    ) -> None:
        self._envs = envs
        self._counters = counters
        self.info_columns = info_columns
        self.table = envs.slots
        self.num_envs = len(self.table.by_env)
        self.seating = Seating(policies, self.table, config.optional_columns(), keep_env_obs)
        self.scores = Scores(self.table, self.seating)
        self.rows = Trajectories()
        self.mode = ActingMode()
        self.eps_ids = [0] * self.num_envs
        """By env, the id of its present episode."""
        self.silent_s = np.zeros(self.num_envs)
        """By env, the seconds spent waiting for its news. Counted only where envs may wait for ever."""
        self.waiting: Array = _NONE
        """The slots that wait for an action, longest first."""
        self.current: Array = _NONE
        """By slot, its row that is not finished yet, or NO_ROW."""
        self._eps_id_of: Array = _NONE
        self._resetting: set[int] = set()
        """The envs whose reset has not answered yet."""
        self._grow()

    def _grow(self) -> None:
        num_slots = len(self.table.envs)
        self.current = grown(self.current, num_slots)
        self._eps_id_of = grown(self._eps_id_of, num_slots)
        self.seating.grow(num_slots)
        self.scores.grow(num_slots)

    def reset(self, env: int, eps_id: int, seed: int | None) -> None:
        self.dismiss(env)
        self.eps_ids[env] = eps_id
        self.silent_s[env] = 0
        self._resetting.add(env)
        clock = running_clock()
        outer_stage = clock.switch(ENV_RESET)
        self._envs.reset(env, seed)
        clock.switch(outer_stage)

    def dismiss(self, env: int) -> None:
        self.scores.clear(self.seating.slots_of[env])
        self.seating.dismiss(env)

    def abandon(self) -> None:
        """Forgets every row and episode. Each env must be reset before it is heard again."""
        self._envs.abandon()
        self._resetting.clear()
        for env in range(self.num_envs):
            self.dismiss(env)
        self.seating.forget_rows()
        self.scores.abandon()
        self.rows = Trajectories()
        self.waiting = _NONE
        self.current[:] = NO_ROW

    def free(self, rows: Array) -> None:
        """Frees finished rows, and the final observations of those that end an episode."""
        self.seating.free_rows(self.rows, self.rows.with_finals(rows))

    # News

    def receive(self, timeout_s: float) -> Progress | None:
        clock = running_clock()
        if timeout_s:
            clock.log.extend((ENV_STEP, perf_counter()))
        steps = self._envs.recv(timeout_s)
        if timeout_s and self._resetting:  # The wait was for all envs, so resets get their share of it.
            clock.split(ENV_RESET, len(self._resetting) / self.num_envs)
        clock.log.extend((PACKING, perf_counter()))
        if steps is None:
            return None
        if len(self.current) < len(self.table.envs):
            self._grow()
        rows, slots = self._take(steps) if len(steps.slots) else (_NONE, _NONE)
        ended = []
        lost = []
        for env, event in steps.events:
            self._resetting.discard(env)
            if isinstance(event, Began):
                self.scores.note_reset(env, event.game_goes_on)
            elif isinstance(event, Ended):
                self.scores.end(env, self.eps_ids[env], event.game)
                ended.append(env)
            else:
                self._cut_short(env)
                lost.append(env)
        return Progress(rows, slots, ended, lost)

    def _take(self, steps: Steps) -> tuple[Array, Array]:
        """Returns the rows that the news finishes, and their slots."""
        slots, rewards = steps.slots, steps.rewards
        if math.isnan(rewards.item(rewards.argmax())):  # `argmax` finds any NaN.
            raise BatchError(NAN_REWARD)
        previous = self.current[slots]
        done = steps.terminateds | steps.truncateds
        finished, finished_slots = previous, slots
        if previous.item(previous.argmin()) != NO_ROW:  # As is usual, each slot has news of its last action.
            self._finish(steps, EVERY, previous)
        else:
            self._seat(slots[self.seating.role_of[slots] == NO_ROLE])
            going_on = previous.nonzero()[0]
            finished, finished_slots = previous[going_on], slots[going_on]
            if len(going_on):
                self._finish(steps, going_on, finished)
            entering = ((previous == NO_ROW) & ~done).nonzero()[0]
            if len(entering):
                self._observe(steps, entering, np.full(len(entering), NO_ROW))
        self.scores.add(slots, rewards)
        if done.item(done.argmax()):
            self._note_exits(steps, done.nonzero()[0], previous)
            slots = slots[~done]
        self.waiting = np.concatenate([self.waiting, slots]) if len(self.waiting) else slots
        return finished, finished_slots

    def _finish(self, steps: Steps, chosen: Places, rows: Array) -> None:
        self.rows.finish(rows, self._observe(steps, chosen, rows), steps.rewards[chosen])
        if self.info_columns.keys:
            self._note_infos(rows, _infos(steps, chosen))

    def _seat(self, slots: Array) -> None:
        self.seating.seat(slots, self.eps_ids)
        self._eps_id_of[slots] = [self.eps_ids[env] for env in self.table.envs[slots].tolist()]

    def _observe(self, steps: Steps, chosen: Places, previous: Array) -> Array:
        """Opens a row for each of the chosen slots. Either all have a `previous` row, or all enter."""
        rows = self.rows
        slots = steps.slots[chosen]
        opened = rows.open(slots, previous, self._eps_id_of[slots])
        self.current[slots] = opened
        for number, own in self.seating.by_role(slots):
            role = self.seating.roles[number]
            policy = role.policy
            places = own if isinstance(chosen, slice) else chosen[own]
            own_slots, own_rows = slots[own], opened[own]
            obs = role.conform_obs(select(steps.obs, places), own_slots, self.table.agents)
            if previous.item(0) == NO_ROW:
                policy_rows = policy.enter(own_slots, obs, len(self.current), self.mode.learns)
            elif policy.connectors:
                last_rows = rows.policy_row[previous[own]]
                policy_rows = policy.connect(own_slots, obs, last_rows, steps.rewards[places], self.mode.learns)
            else:
                policy_rows = policy.observe(obs, len(own_slots))
            if steps.masks is not None or policy.column_types.open_mask is not None:
                policy.note_masks(policy_rows, select(steps.masks, places))
            if policy.caller.wants_info:
                policy.note_infos(own_slots, _infos(steps, places))
            rows.policy_row[own_rows] = policy_rows
            rows.policy[own_rows] = role.policy_number
        if steps.states:
            rows.optional.put(STATE, opened, nest.stack(select(steps.states, chosen)), rows.capacity)
        return opened

    def _note_infos(self, rows: Array, infos: Sequence[Nest]) -> None:
        for key in self.info_columns.keys:
            values = key.read(infos)
            dtype = key.fill.dtype
            values = values.astype(np.promote_types(dtype, values.dtype) if dtype.kind == "U" else dtype)
            self.rows.optional.put(key.name, rows, values, self.rows.capacity)

    def _note_exits(self, steps: Steps, places: Array, previous: Array) -> None:
        slots, last_rows = steps.slots[places], previous[places]
        have_played = last_rows != NO_ROW
        played = places[have_played]
        self.rows.mark_ends(last_rows[have_played], steps.terminateds[played], steps.truncateds[played])
        self.current[slots] = NO_ROW
        lengths = self.rows.t[last_rows] + 1
        exits = slots.tolist(), lengths.tolist(), steps.terminateds[places].tolist(), _infos(steps, places)
        for slot, length, terminated, info in zip(*exits, strict=True):
            self.scores.note_exit(slot, length, terminated, info)

    def steps_so_far(self, slot: int) -> int:
        """The number of rows that the slot has finished in the present episode."""
        row = self.current.item(slot)
        return self.scores.steps_of_past_lives(slot) + (0 if row == NO_ROW else int(self.rows.t.item(row)))

    def _cut_short(self, env: int) -> None:
        """Truncates a lost env's episode. Its unanswered actions are dropped, and their observations become final."""
        rows = self.rows
        slots = self.seating.slots_of[env]
        unfinished = self.current[slots]
        unfinished = unfinished[unfinished != NO_ROW]
        self.current[slots] = NO_ROW
        self.waiting = self.waiting[self.table.envs[self.waiting] != env]
        finished = rows.with_status(FINISHED, CUT)
        lasts = finished[np.isin(rows.successor[finished], unfinished)]
        rows.mark_ends(lasts, terminateds=False, truncateds=True)
        self.seating.free_rows(rows, np.setdiff1d(unfinished, rows.successor[lasts]))

    # Actions

    def act(self, may_act: Array | None, version: int) -> None:
        """One forward pass for each policy. `may_act` marks the slots of `waiting` that get an action; None is all."""
        if may_act is None:
            slots = self.waiting
            self.waiting = _NONE
        else:
            slots = self.waiting[may_act]
            self.waiting = self.waiting[~may_act]
        if not len(slots):
            return
        stage_log = running_clock().log
        stage_log.extend((POLICY, perf_counter()))
        blocks = self.seating.by_policy(slots)
        if len(blocks) == 1:
            actions = self._decide(blocks[0][0], slots, version)
        else:
            parts = [(own, self._decide(number, slots[own], version)) for number, own in blocks]
            actions = _interleaved(parts, len(slots))
        stage_log.extend((ENV_STEP, perf_counter()))
        self._envs.send(slots, actions)

    def _decide(self, policy_number: int, slots: Array, version: int) -> Sequence[Nest] | Nest:
        """Returns the actions for the envs, which may write to them."""
        policy, counters = self.seating.policies[policy_number], self._counters
        roles = self.seating.by_role(slots)
        first = self.seating.roles[roles[0][0]]
        rows = self.current[slots]
        policy_rows = self.rows.policy_row[rows]
        act = acting(policy.caller, self.mode, first.env_action_space, counters.next_seed)
        actions, versions = policy.ask(act, slots, policy_rows, self.mode, counters.timestep)
        actions = first.conform_actions(actions, slots.shape)
        policy.columns.put("actions", policy_rows, actions, policy.pool.capacity)
        self.rows.note_actions(rows, version if versions is None else versions)
        counters.timestep += len(slots)
        if len(roles) == 1:
            return _for_env(first, actions)
        parts = [(own, _for_env(self.seating.roles[number], select(actions, own))) for number, own in roles]
        return _interleaved(parts, len(slots))


def _infos(steps: Steps, places: Places) -> Sequence[Nest]:
    return steps.infos if isinstance(places, slice) else [steps.infos[place] for place in places.tolist()]


def _for_env(role: Role, actions: Nest) -> Nest:
    return role.to_env(actions) if role.to_env else actions


def _interleaved(parts: Sequence[tuple[Places, Nest]], count: int) -> list[Nest]:
    """A value for each slot, from lists or batches for some of them."""
    values: list[Nest] = [None] * count
    for places, part in parts:
        assert not isinstance(places, slice)
        own = part if isinstance(part, list | np.ndarray) else rows_of(part, len(places))
        for place, value in zip(places.tolist(), own, strict=True):
            values[place] = value
    return values
