"""SampleStream: all that the caller sees of either aggregator."""

import atexit
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, cast

from typing_extensions import TypeVar

from headrace.aggregator.adapters import check_actors, fleet_of, weights_owner_of
from headrace.aggregator.assembly import make_mixer
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.ledger import Ledger
from headrace.aggregator.prefetcher import Prefetcher
from headrace.aggregator.rings import Rings
from headrace.aggregator.serving.session import History
from headrace.aggregator.sources.inline import InlineSource
from headrace.aggregator.state import State, load_state, save_state
from headrace.core.batch import SampleBatch
from headrace.core.checks import flag, real_number, whole_number
from headrace.core.closing import Closing
from headrace.core.episodes import Episode
from headrace.core.errors import OptionError
from headrace.core.interfaces import Actor, Batch, BatchT, Evaluation, FleetListener, Source, WeightsChannel, Workers
from headrace.core.nest import Nest
from headrace.weights.snapshot import MemoryChannel, Snapshotter

if TYPE_CHECKING:
    from headrace.aggregator.sources.actors import ActorSource

WorkersT = TypeVar("WorkersT", bound=Workers[Batch], default=Any, covariant=True)

logger = logging.getLogger("headrace")


class SampleStream(Closing, Generic[BatchT, WorkersT]):
    """What `sample_stream` returns, and the base of both aggregators. See `Aggregator` for the loops that use it."""

    def __init__(self, workers: WorkersT, config: AggregatorConfig, num_aggregation_workers: int = 0) -> None:
        fleet = fleet_of(workers)
        self._workers, self._config, self._fleet = workers, config, fleet
        config.check_fleet(fleet.spec, num_aggregation_workers)
        saved = None if config.resume_from is None else load_state(config.resume_from)
        if saved and config.replay_proportion and fleet.spec.unroll_length:
            saved.check_unroll_length(fleet.spec.unroll_length)
        if config.deterministic and not fleet.spec.seeded:
            logger.warning("deterministic=True, but the WorkerSet has no seed, so its episodes will not repeat.")
        self._run = saved.run + 1 if saved else 0
        ledger = Ledger()
        if saved:
            ledger.restore(saved.ledger, max(len(fleet.members()), 1))
        history = History(self._run, ledger.timesteps)
        self._broadcasting = threading.Lock()
        self._taken_at_broadcast = 0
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
        mixer, threaded = None if tree else make_mixer(config), not (config.deterministic or inline)
        on_receipt = mixer.admission.settle if mixer else tree.settle if tree and config.replay_proportion else None
        version = saved.weights_version if saved else 0
        self._prefetcher = Prefetcher(source, config, mixer, ledger, version, threaded, on_receipt)
        self._rings = Rings(self._prefetcher, config, tree)
        self._cleanup = ExitStack()
        atexit.register(self.close)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            takeover = partial(
                self._prefetcher.close, "This aggregator is closed: a newer one took over its WorkerSet."
            )
            limits = config.max_worker_restarts, config.sample_timeout_s
            listener = FleetListener(self._change, takeover, *limits, self._before_call, self._on_lost)
            self.call_on_close(fleet.subscribe(listener))
            self._publish(self._prefetcher.version)
            if self._actors:
                self._change(fleet.members(), [])
            if saved and config.replay_proportion:
                self._rings.load(saved.shared_among(self._rings.count))
            # Until the caller shows otherwise, it is taken to broadcast when that is due.
            self._prefetcher.start(config.broadcast_interval * config.fragment_steps(fleet.spec))
            on_failure.pop_all()

    @property
    def workers(self) -> WorkersT:
        """The workers that it was given, or the WorkerSet that `sample_stream` made."""
        return self._workers

    def _take(self, timeout: float | None, *, only_if_ready: bool = False) -> BatchT:
        prefetcher = self._prefetcher
        batch = prefetcher.take(timeout, only_if_ready=only_if_ready)
        if prefetcher.connector_updates:
            with prefetcher.lock:
                updates, prefetcher.connector_updates = prefetcher.connector_updates, []
            weights_owner_of(self._workers).merge_connector_updates(updates)
        return cast(BatchT, batch)  # The env decides which kind it is.

    def next_batch(self, timeout: float | None = None) -> BatchT:
        """Broadcasts if that is due, and returns the next SampleBatch or MultiAgentBatch.

        After `timeout` seconds it raises SampleTimeoutError, and may be called again.
        """
        if timeout is not None:
            real_number("timeout", timeout, allow_zero=True)
        if self.should_broadcast():
            self.broadcast_new_weights()
        return self._take(timeout)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> BatchT:
        return self.next_batch()

    def iter_train_batches(self, max_yield: int = 999) -> Iterator[BatchT]:
        """Yields a batch, and then those that are ready, until `max_yield` fragments are taken. Never broadcasts."""
        return self._cycle(whole_number("max_yield", max_yield))

    def _cycle(self, max_yield: int) -> Iterator[BatchT]:
        ledger = self._prefetcher.ledger
        stop = ledger.fragments_taken + max_yield
        yield self._take(None)
        while ledger.fragments_taken < stop and (batch := self._take(None, only_if_ready=True)) is not None:
            yield batch

    def should_broadcast(self) -> bool:
        """Whether `broadcast_interval` fresh fragments were taken since the last broadcast."""
        return self._prefetcher.ledger.fragments_taken - self._taken_at_broadcast >= self._config.broadcast_interval

    def broadcast_new_weights(self) -> None:
        """Snapshots the weights now, on this thread, as the next version."""
        with self._broadcasting:
            self._prefetcher.check_open()
            self._publish(self._prefetcher.version + 1)

    def _publish(self, version: int) -> None:
        snapshot = self._snapshotter.take(weights_owner_of(self._workers).prepare_broadcast(version), version)
        with self._prefetcher.lock:
            self._prefetcher.check_open()
            self._channel.publish(snapshot)
            self._prefetcher.advance(version)
            self._taken_at_broadcast = self._prefetcher.ledger.fragments_taken

    def stats(self) -> dict[str, float]:
        """Plain numbers from one instant. docs/options.md lists them."""
        return self._prefetcher.stats()

    def pop_episodes(self) -> list[Episode]:
        """The episodes that ended since the last call, each once: those that `stats()["episodes"]` counts.

        At least the newest 100,000 are kept. It also works after `close()`.
        """
        with self._prefetcher.lock:
            episodes = self._prefetcher.ledger.history.pop()
        return episodes.as_objects()

    def evaluate(self, num_episodes: int, explore: bool = False, *, timeout: float = 3600.0) -> Future[list[Episode]]:
        """Plays whole episodes in another process, on the weights and the connectors' statistics as they are now.

        It returns at once, and nothing of it reaches the batches, the statistics or a recording. The future fails if
        the episodes take over `timeout` seconds, and can be cancelled until it is done.
        """
        prefetcher = self._prefetcher
        with prefetcher.lock:
            prefetcher.check_open()
            timestep = max(prefetcher.ledger.timesteps.values(), default=0)
        count, timeout = whole_number("num_episodes", num_episodes), real_number("timeout", timeout)
        return self._fleet.evaluate(Evaluation(count, flag("explore", explore), timestep, timeout))

    def _before_call(self) -> None:
        if self._actors and self._config.deterministic and not self._prefetcher.closed:
            self._prefetcher.call(self._actors.wait_for_answers)

    def _on_lost(self, member: Actor, why: str) -> bool:
        if self._actors is None or self._config.deterministic or self._prefetcher.closed or self._prefetcher.error:
            return False
        self._actors.found_dead[member] = why
        return True

    def reset(self, remote_workers: Sequence[object]) -> None:
        """From now on samples from exactly these actors. What has arrived from the others is still delivered."""
        self._change(check_actors("remote_workers", remote_workers), None)

    def _change(self, added: Sequence[Actor], removed: Sequence[Actor] | None) -> None:
        """Removing None means removing all the others, and forgiving an error."""
        prefetcher, actors = self._prefetcher, self._actors
        if actors is None:
            raise OptionError("A stream with num_workers=0 cannot take on remote workers.")

        def change() -> None:
            prefetcher.absorb(actors.change(added, removed))
            if removed is None:
                prefetcher.error = None

        prefetcher.call(change)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the replay buffer, counters, version and random state to one file, for `resume_from=`."""
        prefetcher = self._prefetcher
        prefetcher.check_open()
        rings = self._rings.states()
        with prefetcher.lock:
            ledger, version = prefetcher.ledger.state(), prefetcher.version
            # Steps on their way to the caller are not saved, so the resumed stream has dropped them.
            ledger["counts"]["num_steps_dropped"] += int(prefetcher.stats()["num_steps_buffered"])
        save_state(path, State(self._run, version, ledger, rings))

    def fill_replay(
        self,
        recording: str | os.PathLike[str] | Iterable[SampleBatch],
        fill_values: Mapping[str, Nest] | None = None,
        keep: bool = True,
    ) -> int:
        """Loads a recording into the replay buffer until that is full, and returns the steps loaded.

        `fill_values` stands in for columns that the recording lacks. With `keep`, fresh fragments never push it out.
        """
        return self._rings.fill(recording, fill_values, flag("keep", keep), self._fleet.spec.num_envs)

    def call_on_close(self, callback: Callable[[], object]) -> None:
        """Has `close()` call it once sampling has stopped, before the callbacks that were given earlier."""
        self._cleanup.callback(callback)

    def close(self) -> None:
        """Stops sampling, and drops what is buffered. Workers that it was given go on living."""
        atexit.unregister(self.close)
        self._snapshotter = Snapshotter()  # The old one holds the weights.
        with self._cleanup:
            self._prefetcher.close()
