"""The actor that plays the episodes of `stream.evaluate()`."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from headrace.core.batch.episodes import Episode
from headrace.core.errors import OptionError, WorkerError
from headrace.core.interfaces import EvaluationRequest, PartKey
from headrace.core.nest import Array, Nest
from headrace.core.process.context import entered
from headrace.core.process.pickling import Pickled
from headrace.core.process.seeds import seed_global_generators
from headrace.workers.actors import arguments
from headrace.workers.actors.rollout import RemoteRolloutWorker
from headrace.workers.collect.counters import NUM_SEEDS
from headrace.workers.collect.interfaces import ActingMode, Collected
from headrace.workers.config import WorkerConfig, WorkerInfo
from headrace.workers.envs.access import Call, Setting
from headrace.workers.envs.declared_spaces import check_same_spaces
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.envs.filming import make_filmed
from headrace.workers.envs.making import EnvLike
from headrace.workers.envs.worker_envs import WorkerEnvs, open_envs
from headrace.workers.envs.wrapper_statistics import Statistics, observation_kinds, pooled
from headrace.workers.fleet.evaluation_rounds import one_episode_each, plan_rounds, tasks_of
from headrace.workers.league.packed_mapping import PackedMapping
from headrace.workers.policy_set import LeagueChange

_PLAY_S = 0.25
_MOST_REPLAYS = 10
"""How often in a row a round may begin again because an env was lost."""


class OtherEnv(NamedTuple):
    """An env that is played in the place of the stream's."""

    env: EnvLike
    stream_info: EnvInfo
    """Has the spaces that the env must have."""


class EvaluationInputs(NamedTuple):
    """All that the learner had when it asked for an evaluation."""

    request: EvaluationRequest
    parts: Mapping[PartKey, Nest]
    mapping: PackedMapping | None
    settings: Sequence[Setting]
    num_workers: int


class EvaluationActor:
    """Holds one EvaluationWorker at a time, so that a change of env costs no new process."""

    def __init__(self) -> None:
        self._worker: EvaluationWorker | None = None

    def open(self, config: WorkerConfig, worker_info: WorkerInfo, other: OtherEnv | None, render: bool) -> None:
        """Closes the envs that it has, and makes new ones. A league's policies must then be sent again."""
        self.close()
        env = other.env if other else config.env
        config = replace(config, env=partial(make_filmed, env) if render else env)
        self._worker = EvaluationWorker(config, worker_info, other.stream_info if other else None)
        self._worker.check_started()

    @property
    def _open_worker(self) -> "EvaluationWorker":
        assert self._worker
        return self._worker

    def apply_league_change(self, change: LeagueChange) -> None:
        self._open_worker.apply_league_change(change)

    def begin(self, inputs: EvaluationInputs) -> bool:
        return self._open_worker.begin_evaluation(inputs)

    def use_statistics(self, by_worker: Mapping[int, Statistics]) -> None:
        self._open_worker.use_statistics(by_worker)

    def play(self) -> Pickled:
        return arguments.writable_argument(self._open_worker.play())  # Ray would give read-only views of the frames.

    def close(self) -> None:
        worker = self._worker
        self._worker = None
        if worker:
            worker.close()


class EvaluationWorker(RemoteRolloutWorker):
    """Plays in rounds. A round begins with a reset of all envs, and gives each env a number of episodes to play.

    So short episodes are not favoured. With a seed or with frames that number is at most one: each episode then begins
    with a seeded reset, and a film belongs to the one episode that its env reports.
    """

    def __init__(self, config: WorkerConfig, worker_info: WorkerInfo, stream_info: EnvInfo | None) -> None:
        """`stream_info` is None if the env is the stream's own."""
        self._stream_info = stream_info
        self._run = worker_info.run
        self._num_played = 0
        """The episodes of its earlier evaluations."""
        super().__init__(config, worker_info, None)

    def _open_envs(self, config: WorkerConfig) -> WorkerEnvs:
        return open_envs(config, any_size=self._stream_info is not None)

    def _checked_info(self, config: WorkerConfig, in_set: bool) -> EnvInfo:
        if self._stream_info is None:
            return super()._checked_info(config, in_set)
        return check_same_spaces(self._stream_info, self._envs.info)

    def begin_evaluation(self, inputs: EvaluationInputs) -> bool:
        """Returns whether it needs `use_statistics` before it plays."""
        request = inputs.request
        producer = self.as_producer()
        self._counters.count_seeds_from(None)
        producer.begin(self._run, request.timestep)
        self.apply_league_change(LeagueChange(mapping=inputs.mapping))
        producer.load(inputs.parts, 0)
        self._counters.timestep = request.timestep
        self._mode = ActingMode(request.explore, frozen=True)
        self._settings = inputs.settings
        self._statistics: Mapping[int, Statistics] = {}
        self._renders = request.render
        self._plays_one_each = request.render or request.seed is not None
        tasks = tasks_of(inputs.settings, inputs.num_workers, self.num_envs)
        rounds = plan_rounds(tasks, request.num_episodes, self._num_played if request.seed is None else 0)
        self._rounds = deque(one_episode_each(rounds) if self._plays_one_each else rounds)
        self._num_played += request.num_episodes
        self._first_seed = request.seed
        """With a seed, that of env 0 in the present round."""
        self._owed = np.zeros(self.num_envs, np.int64)
        """By env, the episodes that it has yet to finish in the present round."""
        self._num_replays = 0
        return self.normalises or self._stream_info is not None

    def use_statistics(self, by_worker: Mapping[int, Statistics]) -> None:
        theirs = observation_kinds(pooled(list(by_worker.values())))
        ours = observation_kinds(self.wrapper_statistics())
        if theirs and ours != theirs:
            raise OptionError(
                "The stream's envs have NormalizeObservation, and the policy has learnt on what that gives. So "
                "evaluate's env needs it too, and in the same way: around each env, or around the vector env."
            )
        self._statistics = by_worker

    def play(self) -> list[tuple[int, Episode]]:
        """The episodes that end within a short time, which lets the caller tell work from a hang.

        Each comes with a number to sort it by: its seed if the evaluation has one, and else its id.
        """
        finished: list[tuple[int, Episode]] = []
        ends_at = time.monotonic() + _PLAY_S
        while (self._owed.any() or self._rounds) and time.monotonic() < ends_at:
            if not self._owed.any():
                self._begin_round()
            with entered(self._context):
                collected = self._collect(may_return_empty=True)
            finished += self._take_owed(collected)
        return finished

    def _begin_round(self) -> None:
        worker_indices, episodes = self._rounds.popleft()
        for setting in self._settings:
            with entered(self._context):
                self._envs.serve(setting, worker_indices[0])
        # Workers that have not started yet have no statistics, and the others' are then the best that there are.
        alike = [self._statistics[index] for index in worker_indices if index in self._statistics]
        statistics = pooled(alike or list(self._statistics.values())) or self.wrapper_statistics()
        self.load_wrapper_statistics(statistics, frozen=True)
        self._owed = np.array(episodes)
        self._restart_envs()

    def _restart_envs(self) -> None:
        """The collector's next call resets all envs."""
        self._collector.abandon()
        self._counters.count_seeds_from(self._first_seed)
        # Also without a seed, or the evaluations that follow one with a seed would all draw the same numbers.
        entropy = self._counters.next_seed() if self._first_seed is None else self._first_seed
        seed_global_generators([entropy], 0)
        seeds = np.random.default_rng(entropy)
        self._policies.reseed(lambda: int(seeds.integers(NUM_SEEDS)))
        if self._renders:
            self.ask_envs(Call("begin_film", (self._owed.nonzero()[0].tolist(),), {}))

    def _take_owed(self, collected: Collected) -> list[tuple[int, Episode]]:
        if collected.lost_ids and self._plays_one_each:  # A new env would begin with another seed, and no film.
            self._replay_round()
            return []
        assert collected.envs is not None
        taken: list[tuple[int, Episode]] = []
        for env, episode in zip(collected.envs.tolist(), collected.episodes.as_objects(), strict=True):
            if not self._owed[env]:
                continue
            if self._renders:
                episode.frames = cast(Array | None, self.ask_envs(Call("take_film", (env,), {}))[env])
                if episode.frames is None:  # The env was lost just now.
                    self._replay_round()
                    return taken
            self._owed[env] -= 1
            self._num_replays = 0
            taken.append((episode.eps_id if self._first_seed is None else self._first_seed + env, episode))
        if self._first_seed is not None and not self._owed.any():
            self._first_seed += self.num_envs
        return taken

    def _replay_round(self) -> None:
        """Begins the round's unfinished episodes again, from the same seeds."""
        self._num_replays += 1
        if self._num_replays > _MOST_REPLAYS:
            raise WorkerError(f"Envs were lost {self._num_replays} times in a row before an episode could end.")
        self._restart_envs()
