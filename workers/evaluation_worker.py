"""The actor that plays the episodes of `stream.evaluate()`."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from headrace.core.context import entered
from headrace.core.episodes import Episodes
from headrace.core.interfaces import ActingMode, Evaluation, PartKey
from headrace.core.nest import Nest
from headrace.workers.env_access import Setting
from headrace.workers.multi_agent.policy_mapping import PolicyMapping
from headrace.workers.policy_set import LeagueChange
from headrace.workers.remote_worker import RemoteRolloutWorker

_PLAY_S = 0.25


class EvaluationInputs(NamedTuple):
    """All that the learner had when it asked for an evaluation."""

    evaluation: Evaluation
    parts: Mapping[PartKey, Nest]
    mapping: PolicyMapping | None
    settings: Sequence[Setting]


class EvaluationWorker(RemoteRolloutWorker):
    """Each env plays its share of the episodes, so that short ones are not favoured."""

    def begin_evaluation(self, inputs: EvaluationInputs) -> None:
        evaluation = inputs.evaluation
        producer = self.as_producer()
        producer.begin(self._identity.run, evaluation.timestep)
        self.apply_league_change(LeagueChange(mapping=inputs.mapping))
        producer.load(inputs.parts, 0)
        for setting in inputs.settings:
            self.ask_envs(setting)
        self._identity.timestep = evaluation.timestep
        self._mode = ActingMode(evaluation.explore, frozen=True)
        self._first_id = self._identity.next_episode_id
        self._owed = np.bincount(np.arange(evaluation.num_episodes) % self.num_envs, minlength=self.num_envs)

    def play(self) -> Episodes:
        """The episodes that end within a short time, which lets the caller tell work from a hang."""
        wanted, ends_at = [], time.monotonic() + _PLAY_S
        while self._owed.any() and time.monotonic() < ends_at:
            with entered(self._context):
                self._collect()
            ended = self._collector.finished_episodes()
            for place, env in enumerate(((ended.table["eps_id"] - self._first_id) % self.num_envs).tolist()):
                if self._owed[env]:
                    self._owed[env] -= 1
                    wanted.append(ended.between(place, place + 1))
        return Episodes.concatenate(wanted)
