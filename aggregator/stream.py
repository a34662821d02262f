"""SampleStream: all that the caller sees of either aggregator."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Self

from gymnasium.envs.registration import EnvSpec
from typing_extensions import TypeVar

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.demonstrations import Demonstrations
from headrace.aggregator.engine import Engine
from headrace.aggregator.ledger import Ledger
from headrace.aggregator.members import ActiveMembers, check_actors, fleet_of, weights_owner_of
from headrace.aggregator.profiling.profile import Profile
from headrace.aggregator.profiling.trace import learner_spans, write_trace
from headrace.aggregator.saving.resuming import resumable_state
from headrace.aggregator.saving.state import State, load_state, save_state
from headrace.aggregator.serving.session import StreamPosition
from headrace.aggregator.sources.inline import InlineSource
from headrace.aggregator.sources.source import Source
from headrace.core.batch.episodes import NO_EPISODES, Episode, Episodes
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import flag, real_number, whole_number
from headrace.core.closing import Closing
from headrace.core.errors import OptionError
from headrace.core.files import local_path
from headrace.core.interfaces import Batch, BatchT, EnvWorkers, EvaluationRequest, FaultLimits, WeightsChannel, Workers
from headrace.core.nest import Nest
from headrace.core.process.interrupts import deferred_signals
from headrace.core.process.lifetime import Lifetime
from headrace.core.process.seeds import seed_of_rank
from headrace.policies.recorded_steps import RecordedSteps
from headrace.replay.ring import RingState
from headrace.weights.snapshot import LearnersChannel

WorkersT = TypeVar("WorkersT", bound=Workers[Batch], default=Any, covariant=True)

logger = logging.getLogger("headrace")

# How long a batch waits for the workers to hear of a league's change. A stuck worker still gets it later, in order.
_LEAGUE_CHANGE_WAIT_S = 2.0


def _close(engine: Engine, cleanup: ExitStack) -> None:
    with cleanup:
        engine.close()


def _left_of(timeout: float | None, began_at: float) -> float | None:
    """What is left of a timeout. It is rounded, since an error may state it."""
    return timeout and max(timeout - round(time.monotonic() - began_at, 2), 0)


class SampleStream(Closing, Generic[BatchT, WorkersT]):
    """An endless iterator of train batches: what `sample_stream` returns, and the base of both aggregators.

        with sample_stream("CartPole-v1", policy) as stream:
            for batch in stream:
                learner.update(batch)

    Each turn of that loop is a call of `next_batch()`, so leaving it and coming back loses and repeats nothing. To
    choose the moment of each broadcast yourself, use `iter_train_batches`.

    Get one from `sample_stream`, `SimpleAggregator` or `TreeAggregator`, and not by calling this class. After
    `close()`, `stats()`, `profile()` and `pop_episodes()` still work, and what needs the workers or the replay raises
    ClosedError, as any use in a forked child does.
    """

    def __init__(
        self,
        workers: WorkersT,
        config: AggregatorConfig,
        num_aggregation_workers: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        fleet = fleet_of(workers)
        config = replace(config, seed=seed_of_rank(config.seed, fleet.spec.rank))
        config.check_fleet(fleet.spec, num_aggregation_workers)
        if config.deterministic and not fleet.spec.seeded:
            logger.warning("deterministic=True, but the WorkerSet has no seed, so its episodes will not repeat.")
        self._workers = workers
        self._config = config
        self._fleet = fleet
        self._env_workers = fleet if isinstance(fleet, EnvWorkers) else None
        self._active = ActiveMembers(fleet)
        self._popped: list[Episode] = []
        """The episodes that `pop_episodes` is about to return. If an interrupt comes first, the next call does."""
        self._popped_arrays = NO_EPISODES
        """The same episodes, for a signal handler that saves the stream just then."""

        ledger = Ledger(clock)
        saved = self._resume(ledger)
        self._run = saved.run if saved else 0
        position = StreamPosition(self._run, ledger.timesteps)
        source, weights = self._open_source(position, num_aggregation_workers, clock)
        version = saved.weights_version if saved else 0
        self._engine = Engine(source, weights, config, ledger, version, fleet.spec, clock)
        self._cleanup = ExitStack()
        self._lifetime = Lifetime("stream", partial(_close, self._engine, self._cleanup))
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            limits = FaultLimits(config.max_worker_restarts, config.sample_timeout_s, not config.deterministic)
            self.call_on_close(fleet.subscribe(self._engine, limits))
            self._engine.publish_first(weights_owner_of(workers).prepare_broadcast(version, None))
            if saved and config.replay_proportion:
                self._engine.load_replay(saved.ring, "the saved replay buffer")
            if config.progress:
                from headrace.aggregator.profiling.progress import ProgressLine  # Only now is rich needed.

                self.call_on_close(ProgressLine(self._engine.stats, self._engine.profiler.profile).close)
            self._engine.start()
            on_failure.pop_all()
        self._lifetime.watch(self, self._lifetime.close, in_thread=fleet.spec.has_actors)

    def _resume(self, ledger: Ledger) -> State | None:
        """Gives the ledger and the envs what `resume_from` holds. The state that it returns has this run's number."""
        if self._config.resume_from is None:
            return None
        saved = resumable_state(load_state(self._config.resume_from), self._config, self._fleet.spec, self._env_workers)
        ledger.restore(saved.ledger, max(len(self._fleet.members()), 1))
        ledger.history.restore_unpopped(saved.episodes)
        run = saved.run + 1
        if self._env_workers:
            run = self._env_workers.resume(run, saved.settings)
        return saved._replace(run=run)

    def _open_source(
        self, position: StreamPosition, num_aggregation_workers: int, clock: Callable[[], float]
    ) -> tuple[Source, WeightsChannel]:
        inline = self._fleet.inline_worker()
        if inline:
            weights = LearnersChannel()
            return InlineSource(inline, self._config, position, weights), weights
        from headrace.aggregator.sources.actors import open_actor_source  # Only now is Ray needed.

        spec = self._fleet.spec
        return open_actor_source(self._active, spec, self._config, position, num_aggregation_workers, clock)

    @property
    def workers(self) -> WorkersT:
        """The workers that it was given, or the WorkerSet that `sample_stream` made."""
        return self._workers

    def _take(self, timeout: float | None) -> BatchT:
        engine = self._engine
        taken = None
        try:
            with deferred_signals:
                engine.check_open()
                if self._env_workers:
                    timeout = self._follow_league(self._env_workers, timeout)
                taken = engine.take(timeout)
                engine.sample_ahead()
                owner = weights_owner_of(self._workers)
                updates = engine.pop_connector_updates()
                if updates:
                    owner.merge_connector_updates(updates)
                assert taken.batch is not None
                owner.check_acting(taken.batch)
        except BaseException:
            if taken:
                engine.give_back(taken)
            raise
        # Not `cast`: Python runs signal handlers at each call, and none must come between here and the caller.
        return taken.batch  # type: ignore[return-value]

    def _follow_league(self, env_workers: EnvWorkers, timeout: float | None) -> float | None:
        """Returns what is left of the timeout."""
        began_at = time.monotonic()
        patience_s = _LEAGUE_CHANGE_WAIT_S if timeout is None else min(timeout, _LEAGUE_CHANGE_WAIT_S)
        env_workers.follow_league(None if self._config.deterministic else patience_s)
        return _left_of(timeout, began_at)

    def next_batch(self, timeout: float | None = None) -> BatchT:
        """Broadcasts if that is due, and returns the next train batch.

        After a SampleTimeoutError, a StorageError or a KeyboardInterrupt it may be called again, and no step is lost.

        Args:
            timeout: The most seconds to wait; None waits for as long as the workers keep to their own time limits. With
                `num_workers=0` it is checked only between fragments.

        Returns:
            A `SampleBatch`, or a `MultiAgentBatch` for a PettingZoo env.

        Raises:
            SampleTimeoutError: No batch was ready in time. The message names what is awaited.
            WorkerError: A worker failed for good, and all the batches from before that have been delivered.
            ResourceError: Ray has died or frozen.
            StorageError: The recording could not be stored for `output_write_timeout_s`.
        """
        if timeout is not None:
            real_number("timeout", timeout, allow_zero=True)
        if self.should_broadcast():
            began_at = time.monotonic()
            self._broadcast(math.inf if timeout is None else timeout)
            timeout = _left_of(timeout, began_at)
        return self._take(timeout)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchT:
        return self.next_batch()

    def iter_train_batches(self, max_yield: int = 999) -> Iterator[BatchT]:
        """Waits for one batch and yields it, then yields those that are ready, and ends. It never broadcasts.

            while True:
                for batch in stream.iter_train_batches():
                    learner.update(batch)
                    if stream.should_broadcast():
                        stream.broadcast_new_weights()

        It raises as `next_batch` does, and may be left at any point without losing a step.

        Args:
            max_yield: It also ends after the batch with which this many fresh fragments have been taken.
        """
        return self._cycle(whole_number("max_yield", max_yield))

    def _cycle(self, max_yield: int) -> Iterator[BatchT]:
        self._lifetime.check_process()
        stop = self._engine.fragments_taken + max_yield
        yield self._take(None)
        while self._engine.fragments_taken < stop and self._has_batch():
            yield self._take(None)

    def _has_batch(self) -> bool:
        self._lifetime.check_process()
        with deferred_signals:
            return self._engine.has_batch()

    def should_broadcast(self) -> bool:
        """Whether `broadcast_interval` fresh fragments were taken since the last broadcast.

        A fragment is taken when its first row is handed to you. Where envs are stepped as they are ready, each
        `num_envs_per_worker * rollout_fragment_length` fresh steps of unrolls count as one fragment.
        """
        self._lifetime.check_process()
        return self._engine.is_broadcast_due

    def broadcast_new_weights(self) -> None:
        """Copies the learner's weights now, on this thread, as the next version. A new stream starts at version 0.

        You may change the weights as soon as it returns. It does not wait for the workers, which load them before a
        later fragment; each row's `weights_version` says which version chose its action.
        """
        self._lifetime.check_process()
        self._broadcast(math.inf)

    def _broadcast(self, timeout_s: float) -> None:
        with deferred_signals:
            self._engine.broadcast(weights_owner_of(self._workers).prepare_broadcast, timeout_s)

    def stats(self) -> dict[str, float]:
        """A new dict of plain numbers, all from one instant. A resumed stream goes on from the saved counts.

        Fresh steps; in a multi-agent stream, valid agent steps. The first is always the sum of the other three:

        - `num_steps_sampled`: reached the aggregator; in a tree, were reported to the learner's process.
        - `num_steps_delivered`: were handed to you.
        - `num_steps_dropped`: were too old, or lost to `close()`, a resume or a league's change.
        - `num_steps_buffered`: are on their way to you.

        Batches and speed:

        - `num_batches`: batches handed to you.
        - `num_steps_replayed`: replayed steps in those batches.
        - `steps_per_s`: fresh steps delivered a second, from this run's first batch until now, or until `close()`.
        - `learner_wait_fraction`: the share of that time in which you waited for a batch.
        - `learner_broadcast_fraction`: the share in which you copied weights.

        Shares of all the workers' time, which `profile()` has in full:

        - `worker_env_fraction`: stepping and resetting envs, or waiting for them.
        - `worker_policy_fraction`: choosing actions.
        - `worker_weights_fraction`: fetching and loading weights.
        - `worker_idle_fraction`: between two requests.

        Episodes:

        - `episodes`: those that ended in fresh steps which were delivered, too old, or withheld by a league.
        - `episode_return_mean`: the mean return of the last 100; NaN before the first.
        - `episode_len_mean`: their mean length; NaN before the first.

        Weights:

        - `weights_version`: the current version.
        - `num_weight_syncs`: how often a worker loaded new weights.
        - `policy_lag_mean`: the versions by which a fresh row was behind when delivered. Frozen policies don't count.
        - `policy_lag_max`: the greatest such lag.

        Workers:

        - `num_workers`: the actors that are sampling, starting or being replaced now.
        - `num_local_channels`: those of them that are served over a Unix socket instead of by Ray calls.
        - `num_requests_in_flight`: requests running or queued at the workers now.
        - `num_requests_lost`: requests that were in flight to a worker that failed or was removed.
        - `num_worker_restarts`: how often a worker was replaced.
        - `num_aggregation_worker_restarts`: how often an aggregation actor was replaced.

        Bytes and memory:

        - `num_bytes_received`: the fragments' arrays, as they were sent to the learner's process.
        - `num_bytes_decoded`: the same arrays, uncompressed.
        - `compression_ratio`: the second over the first.
        - `replay_bytes`: the memory that the fragments kept for replay take now.
        - `recording_buffer_size`: steps that the workers have sampled and not yet written.
        """
        self._lifetime.check_process()
        with deferred_signals:
            num_workers = len(self._active.members()) if self._engine.is_open else 0
            return self._engine.stats() | {"num_workers": num_workers}

    def profile(self) -> Profile:
        """The seconds that each worker and the learner have spent in each stage so far. Print it for advice.

        It asks no worker, so it is cheap and never waits. A resumed stream starts from zero.
        """
        self._lifetime.check_process()
        return self._engine.profiler.profile()

    def trace(self, path: str | os.PathLike[str], seconds: float) -> None:
        """Writes the stages of the last `seconds`, of every worker and the learner, as a Chrome trace for Perfetto.

        Each process always remembers its latest 65,536 stages: a few seconds of the cheapest envs, and minutes of slow
        ones. So call this in or after the stretch that you want to see. It returns once each worker has finished its
        requests and answered. One that gives no answer in `sample_timeout_s` is left out, with a warning.

        Args:
            path: A local path. Missing folders are made, and an earlier file is replaced.
            seconds: How far to look back.

        Raises:
            OptionError: No batch has been taken yet, so there is nothing to look back on.
            StorageError: The file cannot be written, or `path` is a URL.
        """
        self._lifetime.check_process()
        target = local_path(path, "a trace")
        end = time.time()
        start = end - real_number("seconds", seconds)
        self._engine.check_open()
        if not self._engine.profiler.has_seen_batch:
            raise OptionError(
                f"trace() writes the {seconds:g} s before the call, and no batch has been taken yet. Call it in or "
                "after your loop."
            )
        learner = learner_spans(self._engine.profiler, start, end)
        write_trace(target, learner, self._engine.worker_spans(start, end))

    def pop_episodes(self) -> list[Episode]:
        """The episodes that ended since the last call, each once: those that `stats()["episodes"]` counts.

        At least the newest 100,000 are kept. It also works after `close()`.
        """
        self._lifetime.check_process()
        with deferred_signals:
            popped = self._engine.pop_episodes()
            self._popped += popped.as_objects()
            self._popped_arrays = Episodes.concatenate([self._popped_arrays, popped])
        self._popped_arrays = NO_EPISODES
        episodes, self._popped = self._popped, []
        return episodes

    def evaluate(
        self,
        num_episodes: int,
        explore: bool = False,
        *,
        env: str | EnvSpec | Callable[[], object] | None = None,
        seed: int | None = None,
        render: bool = False,
        timeout: float = 3600.0,
    ) -> Future[list[Episode]]:
        """Plays whole episodes in another process, on the weights and the connectors' statistics as they are now.

        Nothing of it reaches the batches, the statistics or a recording. Evaluations take turns in one more actor,
        which the first call starts; with `num_workers=0` that call also starts Ray. Where `set_attr` gave the envs
        different values, the episodes are shared among those tasks. Gymnasium's normalising wrappers play with the
        workers' statistics, frozen.

        Args:
            num_episodes: How many episodes to play.
            explore: Whether the policy explores, as it does while sampling.
            env: Another env with the same spaces, such as one of held-out levels, given as for `sample_stream`. It
                gets nothing that `set_attr` has set.
            seed: Makes the episodes start alike in each evaluation: episode i begins with `reset(seed=seed + i)`.
            render: Whether each episode gets `frames`. An id is made with `render_mode="rgb_array"`, and a callable
                must make one plain or PettingZoo env in that mode.
            timeout: The seconds of play after which the future fails with SampleTimeoutError.

        Returns:
            At once, a future of the list of `Episode`. It can be cancelled until it is done. It fails with
            OptionError if `env` has other spaces, or cannot be rendered.

        Raises:
            OptionError: The workers are your own, and not a WorkerSet.
            ResourceError: 32 evaluations are waiting already.
        """
        self._lifetime.check_process()
        count = whole_number("num_episodes", num_episodes)
        explore = flag("explore", explore)
        render = flag("render", render)
        timeout = real_number("timeout", timeout)
        with deferred_signals:
            evaluation = EvaluationRequest(count, explore, self._engine.timestep(), timeout, env, seed, render)
            if self._env_workers is None:
                raise OptionError(
                    "evaluate() needs a WorkerSet, since Headrace cannot play episodes on your own workers."
                )
            return self._env_workers.evaluate(evaluation)

    def reset(self, remote_workers: Sequence[object]) -> None:
        """From now on samples from exactly these Ray actors. What has arrived from the others is still delivered.

        It stops no actor. A stream that has raised WorkerError goes on with them. For a WorkerSet, use its `resize`.

        Raises:
            OptionError: The list is empty, or the stream has `num_workers=0`.
            OptionTypeError: It is not a list of Ray actors.
        """
        self._lifetime.check_process()
        actors = check_actors("remote_workers", remote_workers)
        if not self._fleet.spec.has_actors:
            raise OptionError("A stream with num_workers=0 cannot take on remote workers.")
        with deferred_signals:
            self._engine.change_workers(partial(self._active.choose, actors))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all that `resume_from=` needs to one file, and returns once every delivered step is recorded.

        The file holds the replay buffer, the counters, the weights version, the random state, what `set_attr` has set,
        and the episodes that are not yet popped. It appears whole or not at all. It does not hold the weights, nor the
        steps on their way to you, which a resumed stream counts as dropped. Saving also works after a WorkerError or a
        ResourceError, and from a signal handler.

        Args:
            path: A local path. Missing folders are made, and an earlier file is replaced.

        Raises:
            StorageError: The file cannot be written, or `path` is a URL. Or the file is written, but a worker could
                not finish its recording's files; it keeps the rows.
        """
        self._lifetime.check_process()
        self._engine.check_open()
        settings = self._env_workers.saved_settings() if self._env_workers else {}
        with deferred_signals:
            saved = self._engine.saved()
            episodes = Episodes.concatenate([self._popped_arrays, *saved.unpopped])
        max_bytes = self._config.replay_buffer_max_bytes
        state = State(self._run, saved.version, saved.ledger, saved.ring or RingState(), episodes, settings, max_bytes)
        # The state comes first, so that an outage of the recording's storage cannot cost it.
        save_state(path, state)
        if self._env_workers:
            self._env_workers.flush_recording()
            with deferred_signals:
                self._engine.note_recording_flushed()

    def fill_replay(
        self,
        recording: str | os.PathLike[str] | Iterable[SampleBatch],
        fill_values: Mapping[str, Nest] | None = None,
        keep: bool = True,
        share: float | None = None,
        apply_connectors: bool | None = None,
    ) -> int:
        """Loads demonstrations into the replay buffer, and returns the steps loaded.

        Episodes are laid end to end and cut into the stream's unrolls; the last steps, which fill none, are left out.
        For a stream of sequences of any length, each episode or recorded group is one item.
        It stops with a warning once the buffer is full. It first waits for a fresh fragment, to learn the columns.

        Args:
            recording: The path or URI of a recording, or an iterable of batches.
            fill_values: By name, a value for each column that the stream has and the recording lacks.
            keep: Whether the demonstrations are pinned, so that fresh fragments never push them out.
            share: The part of the replayed steps, from 0 to 1, that is drawn from all that is pinned, however many
                fresh fragments join it. Without a share, now or in an earlier call, every item is equally likely.
            apply_connectors: By default the recording's header tells how to take its steps to the policy's side of
                the connectors. True says that they are the env's own, and accepts the connectors' present statistics.
                False says that they are the policy's already.

        Raises:
            OptionError: `replay_proportion` is 0, the stream is multi-agent, an item exceeds `max_train_batch_size`,
                or there is a `share` and nothing to pin.
            BatchError: The recording's columns do not fit the stream's, or cannot be taken through its connectors.
            StorageError: The recording cannot be read.
        """
        self._lifetime.check_process()
        converter = RecordedSteps(self._workers.local_worker(), apply_connectors)
        demonstrations = Demonstrations(recording, fill_values, keep, share, converter)
        demonstrations.check(self._config)
        with deferred_signals:
            example = self._engine.example()
            ring = self._engine.saved().ring or RingState()
        loaded = demonstrations.to_load(example, self._fleet.spec.num_envs, self._config, ring)
        with deferred_signals:
            self._engine.load_replay(loaded, "the recording")
        return sum(fragment.steps for fragment in (*loaded.fragments, *loaded.kept))

    def call_on_close(self, callback: Callable[[], object]) -> None:
        """Has `close()` call it once sampling has stopped, before the callbacks that were given earlier."""
        self._cleanup.callback(callback)

    def close(self) -> None:
        """Stops sampling and drops what is buffered, in bounded time. It may be repeated, and `with` calls it.

        A stream from `sample_stream` also stops its workers, and Ray if it started that. An aggregator leaves the
        workers that it was given running. In a forked child it does nothing.
        """
        self._lifetime.close()
