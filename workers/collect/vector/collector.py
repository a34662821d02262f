"""Turns the steps of a vector env into unrolls of real transitions."""

import math
from functools import lru_cache

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import (
    BOOTSTRAP_OBS,
    COLUMNS,
    FINAL_OBS,
    INFO,
    INITIAL_STATE,
)
from headrace.core.batch.episodes import Episodes
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import BatchError
from headrace.core.interfaces import NO_LEAGUE, Produced
from headrace.core.nest import Array
from headrace.core.spaces.rewards import NAN_REWARD
from headrace.workers.collect.counters import WorkerCounters
from headrace.workers.collect.interfaces import ActingMode, Collected, Order
from headrace.workers.collect.vector.numbering import EpisodeCounter
from headrace.workers.collect.vector.rollout_buffer import RolloutBuffer
from headrace.workers.collect.vector.vector_policy import VectorPolicy
from headrace.workers.config import WorkerConfig
from headrace.workers.envs.info_keys import InfoColumns
from headrace.workers.envs.vector.layers import Vector
from headrace.workers.envs.vector.stack import EnvStack
from headrace.workers.envs.vector.step_infos import StepInfos
from headrace.workers.envs.vector.stepper import Stepper


@lru_cache(maxsize=64)
def _cells_by_env(ticks: int, width: int) -> Array:
    return np.arange(ticks * width).reshape(ticks, width).T.ravel()


class VectorCollector:
    """The step loop only writes to buffers. Fillers, episodes and unrolls are worked out once a fragment.

    A filler is a cell of the rollout buffer in which an env in next-step mode only reset, and so is no transition.
    """

    def __init__(
        self, env: Vector, policy: VectorPolicy, counters: WorkerCounters, columns: InfoColumns, config: WorkerConfig
    ) -> None:
        self._policy = policy
        stack = EnvStack(env, policy.wants_info)
        self._infos = StepInfos(stack, columns)
        self._stepper = Stepper(stack, policy.pipeline, self._infos, config.use_action_mask)
        self._config = config
        self._counters = counters
        self._width: int = env.num_envs
        self._episodes: EpisodeCounter | None = None
        self._mode = ActingMode()
        self._rollout: RolloutBuffer
        self._start = 0
        """The tick of the oldest row that has not been handed over."""
        self._now = 0
        """The tick of the next step."""
        self._rewound = 0
        """Added to a tick of the buffers, it gives the number of that step."""
        self._counts: Array = np.zeros(self._width, np.int64)
        """Each env's rows that are pending: real, and not yet handed over."""

    def under_way(self) -> None:
        return None

    def _release_older_than(self, version: int) -> Produced | None:
        """Hands over the leftover rows, as dropped, if they are too old.

        Otherwise each would start a new unroll, and the lag bound would drop that whole unroll.
        """
        if not self._episodes or self._start == self._now:
            return None
        if self._rollout.buffers["versions"].rows[self._start, 0] >= version:
            return None
        batch, finished, _ = self._emit(self._episodes, self._counts, 1)
        return Produced(batch, finished, is_dropped=True)

    def abandon(self) -> None:
        if self._episodes:
            self._counters.next_episode_id = self._episodes.unused_id
        self._episodes = None
        self._start = self._now = 0

    def _reset(self, ticks: int) -> EpisodeCounter:
        self._stepper.reset(self._counters.next_seed())
        self._policy.reset()
        self._counts = np.zeros(self._width, np.int64)
        examples = {"obs": self._stepper.obs, "state": self._policy.state, "pending": np.zeros(self._width, bool)}
        if not self._stepper.fillers:
            examples["finals"] = self._stepper.obs
        if self._policy.keeps_env_obs:
            examples["raw_obs"] = examples["raw_successors"] = self._stepper.raw_obs
        has_connectors = self._policy.pipeline.connectors is not None
        self._rollout = RolloutBuffer(self._stepper, self._config, self._infos.columns, examples, ticks, has_connectors)
        self._rollout.buffers["obs"].rows[0] = self._stepper.obs
        self._rollout.buffers["pending"].rows[0] = True
        if self._policy.keeps_env_obs:
            self._rollout.buffers["raw_obs"].rows[0] = self._stepper.raw_obs
        return EpisodeCounter(self._counters.next_episode_id, self._width)

    def collect(self, order: Order) -> Collected:
        """Steps until there are `steps` rows in whole unrolls (by default one unroll an env), and returns them all."""
        length, mode, version, allowance, steps, _ = order
        expired = self._release_older_than(allowance.oldest_useful) if allowance.oldest_useful else None
        if mode != self._mode and self._start < self._now:
            self.abandon()
        if steps is not None:
            length = math.ceil(steps / self._width)
        self._stepper.learn = mode.learns
        if self._episodes is None:
            self._episodes = self._reset(length + 1)
        if mode != self._mode:
            self._mode = mode
            self._rollout.forget_policy()
        self._policy.begin(mode)
        wanted = self._width if steps is None else math.ceil(steps / length)
        kept_ticks = self._now - self._start
        while (missing := wanted - sum((self._counts // length).tolist())) > 0:
            # Run the fewest ticks that could complete the missing unrolls. If some are fillers, the loop goes on.
            begun = self._counts % length
            begun.sort()
            ticks = length - begun.item(-min(missing, self._width))
            self._make_room(ticks)
            self._run(ticks, version)
            if self._now - self._start - kept_ticks > 2 * length + 1:  # An env that only resets would loop for ever.
                self._check(slice(self._start + kept_ticks, self._now))
        self._check(slice(self._start + kept_ticks, self._now))
        whole_unrolls = self._counts - self._counts % length
        batch, finished, envs = self._emit(self._episodes, whole_unrolls, length)
        return Collected(batch, finished, NO_LEAGUE, expired, self._episodes.first_open_id, envs)

    def _check(self, ticks: slice) -> None:
        """Refuses NaN rewards, and fillers that were real steps. No row of these ticks may have been handed over."""
        buffers = self._rollout.buffers
        rewards = buffers["rewards"].rows[ticks]
        real = buffers["pending"].rows[ticks]
        if np.count_nonzero(np.isnan(rewards) & real):
            raise BatchError(NAN_REWARD)
        if self._stepper.fillers:
            ends = buffers["terminateds"].rows[ticks] | buffers["truncateds"].rows[ticks]
            self._stepper.autoreset.check_fillers(~real, ends, rewards)

    def _make_room(self, ticks: int) -> None:
        if self._now + ticks < self._rollout.ticks:
            return
        kept_ticks = self._now + 1 - self._start
        if kept_ticks + ticks > self._rollout.ticks:
            # Fillers leave rows over, which each rewind copies. More room makes rewinds rarer.
            self._rollout.ticks = (kept_ticks + ticks) * (3 if self._stepper.fillers else 1)
        self._rollout.rewind(self._start, self._now + 1)
        self._rewound += self._start
        self._start = 0
        self._now = kept_ticks - 1

    def _run(self, ticks: int, version: int) -> None:
        stepper = self._stepper
        policy = self._policy
        rollout = self._rollout
        buffers = rollout.buffers
        obs = buffers["obs"].rows
        rewards = buffers["rewards"].rows
        pending = buffers["pending"].rows
        terminateds = buffers["terminateds"].rows
        truncateds = buffers["truncateds"].rows
        first = self._now
        stop = self._now + ticks
        width = self._width
        rewound = self._rewound
        infos = self._infos
        step = stepper.step
        info_rows = [buffers[key.name].rows for key in infos.columns.keys]
        keeps_env_obs = policy.keeps_env_obs
        for tick in range(first, stop):
            mask = stepper.mask
            actions = policy.act(rollout, tick, stepper.obs, mask, stepper.info)
            rewards[tick], terminateds[tick], truncateds[tick], finals = step(actions, rewound + tick)
            obs[tick + 1] = stepper.obs
            if keeps_env_obs:
                buffers["raw_obs"].rows[tick + 1] = stepper.raw_obs
                buffers["raw_successors"].rows[tick] = stepper.raw_successors
            if info_rows:
                for rows, values in zip(info_rows, infos.values, strict=True):
                    rows[tick] = values
            if finals is not None:
                ended = terminateds[tick] | truncateds[tick]
                buffers["finals"].write((tick, ended), finals, int(np.count_nonzero(ended)))
            if mask is not None and stepper.final_masks is not None:
                rollout.note_final_masks(tick, stepper)
            if policy.is_recurrent:
                ended = terminateds[tick] | truncateds[tick]
                restarted = ~pending[tick] if stepper.fillers else ended
                pending[tick + 1] = ~ended
                if np.count_nonzero(restarted):
                    policy.restart(restarted)
        policy.pause(rollout, stop, stepper.mask)
        counts = self._counts + ticks
        if stepper.fillers:
            pending[first + 1 : stop + 1] = ~(terminateds[first:stop] | truncateds[first:stop])
            counts -= np.bincount((~pending[first:stop]).ravel().nonzero()[0] % width, None, width)
        else:
            pending[first + 1 : stop + 1] = True
        buffers["versions"].rows[first:stop] = version
        self._now = stop
        self._counts = counts

    def _choose(self, quotas: Array) -> Array:
        """Takes each env's oldest pending rows out of the buffers, and returns their cells, env after env."""
        start = self._start
        width = self._width
        pending = self._rollout.buffers["pending"].rows[start : self._now]
        left = self._counts - quotas
        places = pending.T.ravel().nonzero()[0]
        # In the transpose each env's pending rows stand together. Skip the newest `left` of each.
        skipped = (left.cumsum() - left).repeat(quotas)
        cells: Array = _cells_by_env(len(pending), width).take(places.take(skipped + np.arange(len(skipped))))
        flat = pending.ravel()
        flat[cells] = False
        self._counts = left
        is_any_left = len(cells) < len(places)
        self._start = start + int(flat.argmax()) // width if is_any_left else self._now
        return cells + start * width

    def _emit(self, episodes: EpisodeCounter, quotas: Array, length: int) -> tuple[SampleBatch, Episodes, Array]:
        """Hands over each env's quota of rows, the episodes that end in them, and the env that played each."""
        buffers = self._rollout.buffers
        width = self._width
        cells = self._choose(quotas)
        columns, ends = self._rollout.columns(cells)
        infos = self._infos
        last_rows = ends.nonzero()[0]
        columns["eps_id"], columns["t"], records = episodes.number(quotas, last_rows, columns["rewards"], length)
        last_cells = cells.take(last_rows)
        if infos.columns.keys:
            columns[INFO] = self._rollout.info(cells)
        records["terminated"] = columns["terminateds"].take(last_rows)
        numbers = (last_cells + self._rewound * width).tolist()
        ended = Episodes(records, infos.log.take(numbers) if infos.log else {})
        finished, envs = infos.scores.whole_games(ended, numbers, last_cells % width)
        lasts = cells[length - 1 :: length]
        bootstrap_obs = buffers["obs"].take(lasts + width)
        if self._stepper.fillers:
            final_obs = buffers["obs"].take(last_cells + width)
        else:
            final_obs = buffers["finals"].take(last_cells)
            bootstrap_obs = nest.where(ends[length - 1 :: length], buffers["finals"].take(lasts), bootstrap_obs)
        parts = {COLUMNS: columns, BOOTSTRAP_OBS: bootstrap_obs, FINAL_OBS: final_obs}
        parts[INITIAL_STATE] = buffers["state"].take(cells[::length])
        return SampleBatch.from_parts(parts, len(cells), length), finished, envs
