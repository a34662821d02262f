"""SampleStream: all that the caller sees of either aggregator."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self

from typing_extensions import TypeVar

from headrace.aggregator.adapters import check_actors, fleet_of, weights_owner_of
from headrace.aggregator.assembly import make_mixer
from headrace.aggregator.batch_queue import BatchQueue
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.ledger import Ledger
from headrace.aggregator.membership import Membership
from headrace.aggregator.prefetcher import Prefetcher
from headrace.aggregator.rings import Rings
from headrace.aggregator.serving.session import History
from headrace.aggregator.sources.inline import InlineSource
from headrace.aggregator.state import State, load_state, save_state
from headrace.core.batch import SampleBatch
from headrace.core.checks import flag, real_number, whole_number
from headrace.core.closing import Closing
from headrace.core.episodes import Episode
from headrace.core.interfaces import Batch, BatchT, Evaluation, Source, WeightsChannel, Workers
from headrace.core.interrupts import held
from headrace.core.lifetime import Lifetime
from headrace.core.nest import Nest
from headrace.core.seeds import seed_of_rank
from headrace.weights.snapshot import MemoryChannel, Snapshotter

if TYPE_CHECKING:
    from headrace.aggregator.sources.actors import ActorSource

WorkersT = TypeVar("WorkersT", bound=Workers[Batch], default=Any, covariant=True)

logger = logging.getLogger("headrace")

# A worker that is stuck must not hold up the batches of the others. It still hears of the change, in order.
_TELLING_S = 2.0


def _close(prefetcher: Prefetcher, cleanup: ExitStack) -> None:
    with cleanup:
        prefetcher.close()


class SampleStream(Closing, Generic[BatchT, WorkersT]):
    """What `sample_stream` returns, and the base of both aggregators. See `Aggregator` for the loops that use it."""

    def __init__(self, workers: WorkersT, config: AggregatorConfig, num_aggregation_workers: int = 0) -> None:
        fleet = fleet_of(workers)
        config = replace(config, seed=seed_of_rank(config.seed, fleet.spec.rank))
        self._workers, self._config, self._fleet = workers, config, fleet
        config.check_fleet(fleet.spec, num_aggregation_workers)
        saved = None if config.resume_from is None else load_state(config.resume_from)
        if saved and config.replay_proportion and fleet.spec.unroll_length:
            saved.check_unroll_length(fleet.spec.unroll_length)
        if config.deterministic and not fleet.spec.seeded:
            logger.warning("deterministic=True, but the WorkerSet has no seed, so its episodes will not repeat.")
        self._run = fleet.claim_run(saved.run + 1) if saved else 0
        ledger = Ledger()
        if saved:
            ledger.restore(saved.ledger, max(len(fleet.members()), 1))
        history = History(self._run, ledger.timesteps)
        self._broadcasting = threading.Lock()
        self._taken_at_broadcast = 0
        self._popped: list[Episode] = []
        """An interrupt at the end of `pop_episodes` leaves them here."""
        self._actors: ActorSource | None = None
        self._channel: WeightsChannel
        source: Source
        if inline := fleet.inline_worker():
            self._channel, self._snapshotter = MemoryChannel(), Snapshotter()
            source = InlineSource(inline, config, history, self._channel)
        else:
            from headrace.aggregator.sources import actors  # Only now is Ray needed.

            source = self._actors = actors.ActorSource(fleet, config, history, num_aggregation_workers)
            self._channel, self._snapshotter = source.weights, Snapshotter(source.weights.shared.allocate)
        tree = self._actors.tree if self._actors else None
        mixer = None if tree else make_mixer(config)
        on_receipt = mixer.admission.settle if mixer else tree.settle if tree and config.replay_proportion else None
        self._queue = queue = BatchQueue(config, mixer, ledger, saved.weights_version if saved else 0, on_receipt)
        self._prefetcher = Prefetcher(source, queue, config, has_actors=not inline)
        self._membership = Membership(self._prefetcher, queue, self._actors, config)
        self._rings = Rings(self._prefetcher, queue, config, tree)
        self._cleanup = ExitStack()
        self._lifetime = Lifetime("stream", partial(_close, self._prefetcher, self._cleanup))
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.call_on_close(fleet.subscribe(self._membership.listener()))
            self._publish(queue.version, None)
            if self._actors:
                self._membership.change(fleet.members(), [])
            if saved and config.replay_proportion:
                self._rings.load(saved.only_of(fleet.delivers).shared_among(self._rings.count))
            # Until the caller shows otherwise, it is taken to broadcast when that is due.
            queue.pace(config.broadcast_interval * config.fragment_steps(fleet.spec))
            self._prefetcher.start()
            on_failure.pop_all()
        self._lifetime.watch(self, self._lifetime.close, in_thread=not inline)

    @property
    def workers(self) -> WorkersT:
        """The workers that it was given, or the WorkerSet that `sample_stream` made."""
        return self._workers

    def _take(self, timeout: float | None, asked_at: float) -> BatchT:
        queue, taken = self._queue, None
        try:
            with held:
                if not queue.closed:
                    patience_s = _TELLING_S if timeout is None else min(timeout, _TELLING_S)
                    self._fleet.follow_league(None if self._config.deterministic else patience_s)
                taken = self._prefetcher.take(timeout, asked_at)
                self._prefetcher.sample_ahead()
                if queue.connector_updates:
                    with queue.lock:
                        updates, queue.connector_updates = queue.connector_updates, []
                    weights_owner_of(self._workers).merge_connector_updates(updates)
        except BaseException:
            queue.unclaimed = taken or queue.unclaimed
            raise
        # Not `cast`: Python runs signal handlers at each call, and none must come between here and the caller.
        return taken.batch  # type: ignore[return-value]

    def next_batch(self, timeout: float | None = None) -> BatchT:
        """Broadcasts if that is due, and returns the next SampleBatch or MultiAgentBatch.

        After `timeout` seconds it raises SampleTimeoutError. After that, as after a KeyboardInterrupt, it may be
        called again, and no step is lost.
        """
        if timeout is not None:
            real_number("timeout", timeout, allow_zero=True)
        asked_at = time.monotonic()
        if self.should_broadcast():
            self._broadcast(math.inf if timeout is None else timeout)
            timeout = timeout and max(timeout - (time.monotonic() - asked_at), 0)
            asked_at = time.monotonic()
        return self._take(timeout, asked_at)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchT:
        return self.next_batch()

    def iter_train_batches(self, max_yield: int = 999) -> Iterator[BatchT]:
        """Yields a batch, and then those that are ready, until `max_yield` fragments are taken. Never broadcasts."""
        return self._cycle(whole_number("max_yield", max_yield))

    def _cycle(self, max_yield: int) -> Iterator[BatchT]:
        self._lifetime.check_process()
        ledger = self._queue.ledger
        stop = ledger.fragments_taken + max_yield
        yield self._take(None, time.monotonic())
        while ledger.fragments_taken < stop and self._is_ready():
            yield self._take(None, time.monotonic())

    def _is_ready(self) -> bool:
        self._lifetime.check_process()
        with held:
            self._queue.check_open()
            return self._prefetcher.is_ready()

    def should_broadcast(self) -> bool:
        """Whether `broadcast_interval` fresh fragments were taken since the last broadcast."""
        self._lifetime.check_process()
        taken = self._queue.ledger.fragments_taken - self._taken_at_broadcast
        return taken >= self._config.broadcast_interval and self._queue.unclaimed is None

    def broadcast_new_weights(self) -> None:
        """Snapshots the weights now, on this thread, as the next version."""
        self._lifetime.check_process()
        self._broadcast(math.inf)

    def _broadcast(self, timeout_s: float) -> None:
        with held, self._broadcasting:
            self._queue.check_open()
            self._publish(self._queue.version + 1, timeout_s)

    def _publish(self, version: int, timeout_s: float | None) -> None:
        queue = self._queue
        parts = weights_owner_of(self._workers).prepare_broadcast(version, timeout_s)
        snapshot = self._snapshotter.take(parts, version)
        if self._actors:
            self._actors.weights.send_ahead(snapshot, timeout_s)
        with queue.lock:
            queue.check_open()
            self._channel.publish(snapshot)
            queue.advance(version)
            self._taken_at_broadcast = queue.ledger.fragments_taken

    def stats(self) -> dict[str, float]:
        """Plain numbers from one instant. docs/options.md lists them."""
        self._lifetime.check_process()
        with held:
            return self._queue.stats()

    def pop_episodes(self) -> list[Episode]:
        """The episodes that ended since the last call, each once: those that `stats()["episodes"]` counts.

        At least the newest 100,000 are kept. It also works after `close()`.
        """
        self._lifetime.check_process()
        with held:
            with self._queue.lock:
                popped = self._queue.ledger.history.pop()
            self._popped += popped.as_objects()
        episodes, self._popped = self._popped, []
        return episodes

    def evaluate(self, num_episodes: int, explore: bool = False, *, timeout: float = 3600.0) -> Future[list[Episode]]:
        """Plays whole episodes in another process, on the weights and the connectors' statistics as they are now.

        It returns at once, and nothing of it reaches the batches, the statistics or a recording. The future fails if
        the episodes take over `timeout` seconds, and can be cancelled until it is done.
        """
        self._lifetime.check_process()
        count, timeout = whole_number("num_episodes", num_episodes), real_number("timeout", timeout)
        with held:
            with self._queue.lock:
                self._queue.check_open()
                timestep = max(self._queue.ledger.timesteps.values(), default=0)
            return self._fleet.evaluate(Evaluation(count, flag("explore", explore), timestep, timeout))

    def reset(self, remote_workers: Sequence[object]) -> None:
        """From now on samples from exactly these actors. What has arrived from the others is still delivered."""
        self._lifetime.check_process()
        self._membership.change(check_actors("remote_workers", remote_workers), None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the replay buffer, counters, version and random state to one file, for `resume_from=`.

        It also works after a WorkerError or a ResourceError, and from a signal handler.
        """
        self._lifetime.check_process()
        queue = self._queue
        queue.check_open()
        rings = self._rings.states()
        with held, queue.lock:
            ledger, version = queue.ledger.state(), queue.version
            ledger["counts"] = queue.counts_on_resuming()
        save_state(path, State(self._run, version, ledger, rings))

    def fill_replay(
        self,
        recording: str | os.PathLike[str] | Iterable[SampleBatch],
        fill_values: Mapping[str, Nest] | None = None,
        keep: bool = True,
        share: float | None = None,
    ) -> int:
        """Loads a recording into the replay buffer until that is full, and returns the steps loaded.

        `fill_values` stands in for columns that the recording lacks. With `keep`, fresh fragments never push it out.

        `share`, from 0 to 1, is the part of the replayed steps that is drawn from all that was kept, however many fresh
        fragments join it. Without a share, now or in an earlier call, every unroll in the buffer is equally likely.
        """
        self._lifetime.check_process()
        return self._rings.fill(recording, fill_values, flag("keep", keep), share, self._fleet.spec.num_envs)

    def call_on_close(self, callback: Callable[[], object]) -> None:
        """Has `close()` call it once sampling has stopped, before the callbacks that were given earlier."""
        self._cleanup.callback(callback)

    def close(self) -> None:
        """Stops sampling, and drops what is buffered. Workers that it was given go on living.

        In a forked child it does nothing.
        """
        self._snapshotter = Snapshotter()  # The old one holds the weights.
        self._lifetime.close()
