"""What SimpleAggregator and TreeAggregator have in common: all that the caller sees."""

import atexit
import logging
import os
import threading
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

from headrace.aggregator.config import Options
from headrace.aggregator.ledger import Ledger
from headrace.aggregator.prefetcher import Pipeline
from headrace.aggregator.serving.packing import Cutter
from headrace.aggregator.sources.inline import Source
from headrace.aggregator.state import State, load_state, save_state
from headrace.core import codec
from headrace.core.batch import SampleBatch
from headrace.core.checks import flag, real_number, whole_number
from headrace.core.closing import Closing
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Workers
from headrace.core.unroll import Fragment, Unroll
from headrace.replay.mixer import ReplayMixer
from headrace.replay.ring import RingState
from headrace.weights.snapshot import Snapshot, Snapshotter

logger = logging.getLogger("headrace")


def check_actors(name: str, actors: Any) -> list[Any]:
    if not isinstance(actors, Sequence | set):
        raise OptionTypeError(f"{name} must be a list of Ray actors, not {actors!r}.")
    if not actors:
        raise OptionError(f"There are no workers: {name} is empty.")
    for actor in actors:
        if not hasattr(actor, "__ray_call__"):
            raise OptionTypeError(f"{name} must hold Ray actors, not {actor!r}.")
    return list(actors)


class BaseAggregator(Closing):
    """See the `Aggregator` protocol for the loops that use it."""

    _num_rings = 1

    def __init__(self, workers: Workers, options: Options) -> None:
        for method in ("local_worker", "remote_workers"):
            if not callable(getattr(workers, method, None)):
                raise OptionTypeError(f"workers needs a {method}() method, and {type(workers).__name__} has none.")
        self._inline = getattr(workers, "_inline_worker", None)
        if self._inline is None:
            check_actors("workers.remote_workers()", list(workers.remote_workers()))
        options.check_inference(central=bool(getattr(workers, "inference_servers", list)()))
        self._envs_per_worker: int = getattr(workers, "num_envs_per_worker", 1)
        length = getattr(workers, "rollout_fragment_length", options.rollout_fragment_length)
        options.check_replay(self._envs_per_worker, length)
        saved = None if options.resume_from is None else load_state(options.resume_from)
        if saved and options.replay_proportion and hasattr(workers, "rollout_fragment_length"):
            saved.check_unroll_length(length)
        if options.deterministic and not getattr(workers, "_seeded", True):
            logger.warning("deterministic=True, but the WorkerSet has no seed, so its episodes will not repeat.")
        if earlier := getattr(workers, "_aggregator", None):
            earlier._pipeline.close("This aggregator is closed: a newer one took over its WorkerSet.")
        self._workers: Any = workers
        self._options = options
        self._run = saved.run + 1 if saved else 0
        self._snapshotter = Snapshotter()
        self._broadcasting = threading.Lock()
        self._taken_at_broadcast = 0
        self._kept = (0, 0)
        ledger = Ledger()
        if saved:
            ledger.restore(saved.ledger)
        snapshot = self._snapshot(saved.weights_version if saved else 0)
        source, mixer = self._open(snapshot)
        threaded = not options.deterministic and self._inline is None
        self._pipeline = Pipeline(source, options, mixer, ledger, snapshot.version, threaded)
        self._cleanup = ExitStack()
        atexit.register(self.close)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if saved and options.replay_proportion:
                self._load_rings(saved.shared_among(self._num_rings))
            if hasattr(self._workers, "_aggregator"):
                self._workers._aggregator = self
            self._pipeline.start()
            on_failure.pop_all()

    @abstractmethod
    def _open(self, snapshot: Snapshot) -> tuple[Source, ReplayMixer | None]: ...

    @abstractmethod
    def _rings(self) -> list[RingState]: ...

    @abstractmethod
    def _add_to_rings(self, rings: Sequence[RingState]) -> None: ...

    def _load_rings(self, rings: Sequence[RingState]) -> None:
        with self._pipeline.lock:
            for ring in rings:
                for fragment in (*ring.kept, *ring.fragments):
                    self._pipeline.assembler.check(fragment)
        self._add_to_rings(rings)
        kept = [fragment for ring in rings for fragment in ring.kept]
        self._kept = (self._kept[0] + len(kept), self._kept[1] + sum(fragment.nbytes for fragment in kept))

    @property
    def workers(self) -> Any:
        """The workers that it was given, or the WorkerSet that `sample_stream` made."""
        return self._workers

    def _snapshot(self, version: int) -> Snapshot:
        local = self._workers.local_worker()
        parts = local._publish(version) if hasattr(local, "_publish") else {None: local.get_weights()}
        return self._snapshotter.take(parts, version)

    def _take(self, timeout: float | None, *, only_if_ready: bool = False) -> Any:
        pipeline = self._pipeline
        batch = pipeline.take(timeout, only_if_ready=only_if_ready)
        if pipeline.connector_updates:
            with pipeline.lock:
                updates, pipeline.connector_updates = pipeline.connector_updates, []
            if merge := getattr(self._workers.local_worker(), "_merge_connector_updates", None):
                merge(updates)
        return batch

    def next_batch(self, timeout: float | None = None) -> Any:
        """Broadcasts if that is due, and returns the next SampleBatch or MultiAgentBatch.

        After `timeout` seconds it raises SampleTimeoutError, and may be called again.
        """
        if timeout is not None:
            real_number("timeout", timeout, allow_zero=True)
        if self.should_broadcast():
            self.broadcast_new_weights()
        return self._take(timeout)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self.next_batch()

    def iter_train_batches(self, max_yield: int = 999) -> Iterator[Any]:
        """Yields a batch, and then those that are ready, until `max_yield` fragments are taken. Never broadcasts."""
        return self._cycle(whole_number("max_yield", max_yield))

    def _cycle(self, max_yield: int) -> Iterator[Any]:
        ledger = self._pipeline.ledger
        stop = ledger.fragments_taken + max_yield
        yield self._take(None)
        while ledger.fragments_taken < stop and (batch := self._take(None, only_if_ready=True)) is not None:
            yield batch

    def should_broadcast(self) -> bool:
        """Whether `broadcast_interval` fresh fragments were taken since the last broadcast."""
        return self._pipeline.ledger.fragments_taken - self._taken_at_broadcast >= self._options.broadcast_interval

    def broadcast_new_weights(self) -> None:
        """Snapshots the weights now, on this thread, as the next version."""
        pipeline = self._pipeline
        with self._broadcasting:
            pipeline.check_open()
            snapshot = self._snapshot(pipeline.version + 1)
            with pipeline.lock:
                pipeline.source.publish(snapshot)
                pipeline.version = snapshot.version
                self._taken_at_broadcast = pipeline.ledger.fragments_taken

    def stats(self) -> dict[str, float]:
        """Plain numbers from one instant. docs/options.md lists them."""
        return self._pipeline.stats()

    def reset(self, remote_workers: Sequence[Any]) -> None:
        """From now on samples from exactly these actors. What has arrived from the others is still delivered."""
        wanted = check_actors("remote_workers", remote_workers)
        self._change(wanted, None)

    def _change(self, added: Sequence[Any], removed: Sequence[Any] | None) -> None:
        pipeline = self._pipeline

        def change() -> None:
            leaving = [h for h in pipeline.source.handles() if h not in added] if removed is None else removed
            pipeline.absorb(pipeline.source.change(added, leaving))
            if removed is None:
                pipeline.error = None

        pipeline.errand(change)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the replay buffer, counters, version and random state to one file, for `resume_from=`."""
        pipeline = self._pipeline
        pipeline.check_open()
        rings = self._rings() if self._options.replay_proportion else []
        with pipeline.lock:
            ledger, version = pipeline.ledger.state(), pipeline.version
            # Steps on their way to the caller are not saved, so the resumed stream has dropped them.
            ledger["counts"]["num_steps_dropped"] += pipeline.stats()["num_steps_buffered"]
        save_state(path, State(self._run, version, ledger, rings))

    def fill_replay(self, recording: Any, fill_values: Mapping[str, Any] | None = None, keep: bool = True) -> int:
        """Loads a recording into the replay buffer until that is full, and returns the steps loaded.

        `fill_values` stands in for columns that the recording lacks. With `keep`, fresh fragments never push it out.
        """
        from headrace.replay.offline.demonstrations import as_unrolls

        flag("keep", keep)
        if not self._options.replay_proportion:
            raise OptionError("fill_replay needs a replay_proportion above 0, or nothing of it would be replayed.")
        example = self._example()
        if example.policy_id is not None or example.flat:
            raise OptionError("fill_replay needs a single-agent stream whose fragments are whole unrolls.")
        length = example.packed.layout.length
        like = SampleBatch._from_parts(codec.unpack([example.packed]), length, length)
        cutter = Cutter("the recording", length, compress=self._options.compress)
        unrolls = (u for batch in as_unrolls(recording, like, fill_values) for u in cutter.cut(batch, 0).unrolls)
        slots = self._options.replay_buffer_num_slots - self._kept[0]
        room = (self._options.replay_buffer_max_bytes or float("inf")) - self._kept[1]
        fragments: list[Fragment] = []
        while group := list(islice(unrolls, self._envs_per_worker)):
            fragment = Fragment.of(group)
            room -= fragment.nbytes
            if len(fragments) >= slots or room < 0:
                logger.warning("The replay buffer is full: the rest of the recording was not loaded.")
                break
            fragments.append(fragment)
        count = self._num_rings
        shares = [fragments[(share - self._kept[0]) % count :: count] for share in range(count)]
        self._load_rings([RingState([], share, None) if keep else RingState(share, [], None) for share in shares])
        return sum(unroll.steps for fragment in fragments for unroll in fragment.unrolls)

    def _example(self) -> Unroll:
        """An unroll of the live stream, to show which columns it has."""
        pipeline = self._pipeline
        deadline = time.monotonic() + self._options.worker_start_timeout_s + self._options.sample_timeout_s
        while (example := pipeline.assembler.example) is None:
            pipeline.wait_for_more(deadline)
        return example

    def close(self) -> None:
        """Stops sampling, and drops what is buffered. Workers that it was given go on living."""
        atexit.unregister(self.close)
        if getattr(self._workers, "_aggregator", None) is self:
            self._workers._aggregator = None
        with self._cleanup:
            self._pipeline.close()
