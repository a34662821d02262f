"""Turns the steps of a vector env into whole episodes, and groups of them."""

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import BOOTSTRAP_OBS, COLUMNS, FINAL_OBS, GROUP, INFO, INITIAL_STATE, WEIGHTS_VERSION
from headrace.core.batch.episodes import NO_EPISODES, RECORD, Episodes
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import BatchError
from headrace.core.interfaces import UnderWay
from headrace.core.nest import Array
from headrace.core.spaces.rewards import NAN_REWARD
from headrace.policies.pipeline import ConnectedEnvs, replace_rows
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.groups import Groups, check_pending
from headrace.workers.collect.interfaces import ActingMode, Collected, Order
from headrace.workers.collect.vector.numbering import EpisodeCounter
from headrace.workers.collect.vector.pending_rows import PendingRows
from headrace.workers.collect.vector.rollout_buffer import RolloutBuffer
from headrace.workers.collect.vector.schedule import NO_EPISODE, EpisodeSchedule
from headrace.workers.collect.vector.vector_policy import VectorPolicy
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.vector.layers import Vector

_IDLE_LENGTH = -(2**40)
"""The length of an idle episode. A game over several lives, of which one was idle, then has a negative length too."""


class EpisodeCollector:
    """The step loop only writes to a rollout buffer. Its real rows wait in `PendingRows` for their group.

    The policy is asked about every env, so that its inputs keep their shape. Its answers for idle ones are not kept.
    """

    def __init__(
        self, env: Vector, policy: VectorPolicy, counters: WorkerCounters, columns: InfoColumns, config: WorkerConfig
    ) -> None:
        self._policy = policy
        self._connectors = policy.pipeline.connectors
        self._config = config
        self._groups = Groups(counters, config.group_size)
        self._schedule = EpisodeSchedule(
            env, policy.pipeline, self._groups, counters, columns, config.use_action_mask, policy.wants_info
        )
        self._width: int = env.num_envs
        self._mode = ActingMode()
        self._connected: ConnectedEnvs | None = None
        self._num_ticks = 0
        """The ticks before the rollout buffer's first. Infos and scores go by the number of their step."""
        self.abandon()

    def abandon(self) -> None:
        self._groups.abandon()
        self._rollout: RolloutBuffer | None = None
        self._counter = EpisodeCounter(0, self._width)
        """Gives `t`, returns and lengths. The episode ids come from `Groups` instead."""
        self._steps = PendingRows()
        self._initial_states = PendingRows()
        self._final_obs = PendingRows()
        self._results: list[Episodes] = []
        """The episodes that have ended, and are not handed over yet."""
        self._first_versions: dict[int, int] = {}
        """By running episode, the weights' version at its first step."""
        self._whole_groups: list[int] = []

    def under_way(self) -> UnderWay:
        running = zip(self._schedule.ids.tolist(), self._counter.lengths.tolist(), strict=True)
        versions = self._first_versions
        return self._groups.under_way((eps_id, steps, versions[eps_id]) for eps_id, steps in running if steps)

    def collect(self, order: Order) -> Collected:
        if order.mode != self._mode:
            self._change_mode(order.mode)
        self._groups.allow(order.allowance.may_begin)
        self._policy.begin(order.mode)
        ticks_left = order.length
        while ticks_left and (self._first_versions or self._groups.can_begin):
            if self._rollout is None:
                self._rollout = self._reset(order.length + 1)
            rollout = self._rollout
            ticks = self._run(rollout, min(ticks_left, rollout.ticks - 1))
            self._read(rollout, ticks, order.version)
            ticks_left -= ticks
        collected = self._hand_over()
        pending_bytes = self._steps.nbytes + self._initial_states.nbytes + self._final_obs.nbytes
        check_pending(int(self._counter.lengths.max()), pending_bytes)
        return collected

    def _change_mode(self, mode: ActingMode) -> None:
        self._mode = mode
        if self.under_way().num_open:
            self.abandon()
        elif self._rollout:
            self._rollout.forget_policy()

    def _reset(self, ticks: int) -> RolloutBuffer:
        self._schedule.reset()
        stepper = self._schedule.stepper
        obs = stepper.obs
        if self._connectors:
            self._connected = ConnectedEnvs(self._connectors, obs, self._width, learn=False)
            obs = self._connected.obs
        self._policy.reset()
        examples = {"obs": obs, "finals": obs, "state": self._policy.state, "eps_id": self._schedule.ids}
        examples["fillers"] = np.zeros(self._width, bool)
        if self._policy.keeps_env_obs:
            examples["raw_obs"] = examples["raw_successors"] = stepper.obs
        has_connectors = self._connectors is not None
        return RolloutBuffer(stepper, self._config, self._schedule.infos.columns, examples, ticks, has_connectors)

    def _begin_episodes(self) -> None:
        begun = self._schedule.begin()
        if begun and self._connected:
            self._connected.begin(np.array(begun), self._schedule.stepper.obs, self._mode.learns)
        if begun and self._policy.is_recurrent:
            is_begun = np.zeros(self._width, bool)
            is_begun[begun] = True
            self._policy.restart(is_begun)

    def _run(self, rollout: RolloutBuffer, most_ticks: int) -> int:
        """Fills the rollout buffer from its start, and returns how many ticks that was: at least one."""
        schedule = self._schedule
        groups = self._groups
        connected = self._connected
        stepper = schedule.stepper
        infos = schedule.infos
        buffers = rollout.buffers
        observations = buffers["obs"].rows
        finals = buffers["finals"].rows
        eps_ids = buffers["eps_id"].rows
        rewards, terminateds, truncateds = (buffers[name].rows for name in ("rewards", "terminateds", "truncateds"))
        info_rows = [buffers[key.name].rows for key in infos.columns.keys]
        tick = 0
        while tick < most_ticks:
            if groups.can_begin:
                if tick and schedule.would_interrupt:
                    # Beginning now would reset an env in mid-episode. The scores of its earlier episodes must be read
                    # first.
                    break
                self._begin_episodes()
            elif not schedule.num_running:
                break
            if not tick:
                buffers["fillers"].rows[0] = False
                buffers["fillers"].rows[0, schedule.filling] = True
            obs = connected.obs if connected else stepper.obs
            observations[tick] = obs
            eps_ids[tick] = schedule.ids
            if self._policy.keeps_env_obs:
                buffers["raw_obs"].rows[tick] = stepper.obs
            mask = stepper.mask
            actions = self._policy.act(rollout, tick, obs, mask, stepper.info)
            paid, terminateds[tick], truncateds[tick], last_obs = schedule.step(actions, self._num_ticks + tick)
            rewards[tick] = paid
            successors = stepper.obs
            if last_obs is not None:  # The env has reset itself already.
                successors = replace_rows(successors, terminateds[tick] | truncateds[tick], last_obs)
            if connected:
                if self._policy.keeps_env_obs:
                    buffers["raw_successors"].rows[tick] = successors
                connected.step_running(eps_ids[tick] != NO_EPISODE, successors, actions, paid, self._mode.learns)
                successors = connected.obs
            finals[tick] = successors
            if info_rows:
                for rows, values in zip(info_rows, infos.values, strict=True):
                    rows[tick] = values
            if mask is not None and stepper.final_masks is not None:
                rollout.note_final_masks(tick, stepper)
            tick += 1
        self._policy.pause(rollout, tick, stepper.mask)
        return tick

    def _read(self, rollout: RolloutBuffer, ticks: int, version: int) -> None:
        """Takes the rows of episodes off the rollout buffer."""
        buffers = rollout.buffers
        width = self._width
        buffers["versions"].rows[:ticks] = version
        is_real = buffers["eps_id"].rows[:ticks] != NO_EPISODE
        all_ends = buffers["terminateds"].rows[:ticks] | buffers["truncateds"].rows[:ticks]
        if self._schedule.stepper.fillers:
            fillers = buffers["fillers"].rows[:ticks]
            fillers[1:] = all_ends[:-1]
            self._schedule.stepper.autoreset.check_fillers(fillers, all_ends, buffers["rewards"].rows[:ticks])
        envs, own_ticks = is_real.T.nonzero()
        cells = own_ticks * width + envs
        columns, ends = rollout.columns(cells)
        if np.count_nonzero(np.isnan(columns["rewards"])):
            raise BatchError(NAN_REWARD)
        last_rows = ends.nonzero()[0]
        quotas = np.bincount(envs, minlength=width)
        _, columns["t"], records = self._counter.number(quotas, last_rows, columns["rewards"], 1)
        if self._schedule.infos.columns.keys:
            columns[INFO] = rollout.info(cells)
        eps_ids = buffers["eps_id"].take(cells)
        groups = self._groups.groups_of(eps_ids)
        first_rows = (columns["t"] == 0).nonzero()[0]
        self._steps.add(columns, eps_ids, groups)
        self._final_obs.add(buffers["finals"].take(cells[last_rows]), eps_ids[last_rows], groups[last_rows])
        if self._policy.is_recurrent:
            self._initial_states.add(buffers["state"].take(cells[first_rows]), eps_ids[first_rows], groups[first_rows])
        first_versions = columns[WEIGHTS_VERSION][first_rows]
        self._first_versions.update(zip(eps_ids[first_rows].tolist(), first_versions.tolist(), strict=True))
        records["eps_id"] = eps_ids[last_rows]
        records["terminated"] = columns["terminateds"][last_rows]
        self._finish(records, groups[last_rows])
        self._score(records, cells[last_rows], (all_ends & ~is_real).ravel().nonzero()[0])
        self._num_ticks += ticks

    def _finish(self, records: Array, groups: Array) -> None:
        eps_ids = records["eps_id"].tolist()
        lengths = records["length"].tolist()
        for eps_id, steps, group in zip(eps_ids, lengths, groups.tolist(), strict=True):
            if self._groups.finish(eps_id, steps, self._first_versions.pop(eps_id)):
                self._whole_groups.append(group)

    def _score(self, records: Array, last_cells: Array, idle_cells: Array) -> None:
        """Adds the ended episodes to `_results`. `idle_cells` are the last cells of the episodes that nobody keeps."""
        infos = self._schedule.infos
        first_cell = self._num_ticks * self._width
        has_idle_games = len(idle_cells) and infos.scores.has_keeper
        if has_idle_games:  # A scorekeeper must be shown all of an env's ends, in order.
            idle = np.zeros(len(idle_cells), RECORD)
            idle["length"] = _IDLE_LENGTH
            last_cells = np.concatenate([last_cells, idle_cells])
            order = last_cells.argsort()
            records = np.concatenate([records, idle])[order]
            last_cells = last_cells[order]
        elif len(idle_cells):
            infos.log.take((idle_cells + first_cell).tolist())
        numbers = (last_cells + first_cell).tolist()
        ended = Episodes(records, infos.log.take(numbers) if infos.log else {})
        games, _ = infos.scores.whole_games(ended, numbers, last_cells % self._width)
        if infos.scores.has_keeper:
            games = _chosen(games, (games.table["length"] > 0).nonzero()[0])
        if len(games.table):
            self._results.append(games)

    def _hand_over(self) -> Collected:
        whole = self._whole_groups
        self._whole_groups = []
        if not whole:
            return Collected(SampleBatch({}), NO_EPISODES)
        eps_ids, groups, columns = self._steps.take(whole)
        columns["eps_id"] = eps_ids
        columns[GROUP] = groups
        ids_of_sequences, _, final_obs = self._final_obs.take(whole)
        parts = {COLUMNS: columns, BOOTSTRAP_OBS: nest.copy(final_obs), FINAL_OBS: final_obs}
        parts[INITIAL_STATE] = self._initial_states.take(whole)[2] if self._policy.is_recurrent else self._policy.state
        offsets = np.append(eps_ids.searchsorted(ids_of_sequences), len(eps_ids))
        batch = SampleBatch.from_parts(parts, len(eps_ids), None, offsets)
        return Collected(batch, self._results_for(ids_of_sequences))

    def _results_for(self, ids_of_sequences: Array) -> Episodes:
        """Takes the results of the groups that are whole. One whose score was known late comes after its rows."""
        if not self._results:
            return NO_EPISODES
        results = Episodes.concatenate(self._results)
        order = results.table["eps_id"].argsort()
        self._results = []
        if self._groups.size > 1:
            groups = self._groups.groups_of(results.table["eps_id"][order])
            waits = np.array([self._groups.is_open(group) for group in groups.tolist()])
            if waits.any():
                self._results.append(_chosen(results, order[waits]))
            order = order[~waits]
        results = _chosen(results, order)
        sequences = ids_of_sequences.searchsorted(results.table["eps_id"])
        results.table["place"] = np.minimum(sequences, len(ids_of_sequences) - 1)
        return results


def _chosen(episodes: Episodes, places: Array) -> Episodes:
    """A copy of those episodes, in that order."""
    details = {}
    if episodes.details:
        new_places = np.full(len(episodes.table), -1)
        new_places[places] = np.arange(len(places))
        for key, (old_places, values) in episodes.details.items():
            moved = new_places[old_places]
            order = moved.argsort()[np.count_nonzero(moved < 0) :]
            if len(order):
                details[key] = moved[order], values[order]
    return Episodes(episodes.table.take(places), details)
