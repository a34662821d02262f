"""The actor that plays the episodes of `stream.evaluate()`."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from headrace.core.batch.episodes import Episodes
from headrace.core.interfaces import EvaluationRequest, PartKey
from headrace.core.nest import Nest
from headrace.core.process.context import entered
from headrace.workers.actors.rollout import RemoteRolloutWorker
from headrace.workers.collect.interfaces import ActingMode
from headrace.workers.envs.access import Setting
from headrace.workers.envs.wrapper_statistics import Statistics, pooled
from headrace.workers.fleet.evaluation_rounds import plan_rounds, tasks_of
from headrace.workers.league.packed_mapping import PackedMapping
from headrace.workers.policy_set import LeagueChange

_PLAY_S = 0.25


class EvaluationInputs(NamedTuple):
    """All that the learner had when it asked for an evaluation."""

    evaluation: EvaluationRequest
    parts: Mapping[PartKey, Nest]
    mapping: PackedMapping | None
    settings: Sequence[Setting]
    num_workers: int


class EvaluationWorker(RemoteRolloutWorker):
    """Its envs stand in for the workers' in rounds. Each plays its share, so that short episodes are not favoured."""

    _num_played = 0
    """The episodes of its earlier evaluations."""

    def begin_evaluation(self, inputs: EvaluationInputs) -> bool:
        """Returns whether it needs `use_statistics` before it plays."""
        evaluation = inputs.evaluation
        producer = self.as_producer()
        producer.begin(self._counters.run, evaluation.timestep)
        self.apply_league_change(LeagueChange(mapping=inputs.mapping))
        producer.load(inputs.parts, 0)
        self._counters.timestep = evaluation.timestep
        self._mode = ActingMode(evaluation.explore, frozen=True)
        self._settings = inputs.settings
        self._statistics: Mapping[int, Statistics] = {}
        tasks = tasks_of(inputs.settings, inputs.num_workers, self.num_envs)
        self._rounds = deque(plan_rounds(tasks, evaluation.num_episodes, self._num_played))
        self._num_played += evaluation.num_episodes
        self._owed = np.zeros(self.num_envs, np.int64)
        return self.normalises

    def use_statistics(self, by_worker: Mapping[int, Statistics]) -> None:
        self._statistics = by_worker

    def _begin_round(self) -> None:
        worker_indices, episodes = self._rounds.popleft()
        self._collector.abandon()
        with entered(self._context):
            for setting in self._settings:
                self._envs.serve(setting, worker_indices[0])
        # Workers that have not started yet have no statistics, and the others' are then the best that there are.
        alike = [self._statistics[index] for index in worker_indices if index in self._statistics]
        statistics = pooled(alike or list(self._statistics.values())) or self.wrapper_statistics()
        self.load_wrapper_statistics(statistics, frozen=True)
        self._owed = np.array(episodes)

    def play(self) -> Episodes:
        """The episodes that end within a short time, which lets the caller tell work from a hang."""
        if not self._owed.any():
            self._begin_round()
        wanted, ends_at = [], time.monotonic() + _PLAY_S
        while self._owed.any() and time.monotonic() < ends_at:
            with entered(self._context):
                collected = self._collect(may_return_empty=True)
            assert collected.envs is not None
            for place, env in enumerate(collected.envs.tolist()):
                if self._owed[env]:
                    self._owed[env] -= 1
                    wanted.append(collected.episodes.between(place, place + 1))
        return Episodes.concatenate(wanted)
