"""SimpleAggregator: batches are assembled in the learner's process."""

import os
from collections.abc import Sequence
from typing import Any

from headrace.aggregator.assembly import make_mixer
from headrace.aggregator.base import BaseAggregator
from headrace.aggregator.config import Options
from headrace.aggregator.sources.inline import InlineSource, Source
from headrace.core.interfaces import Workers
from headrace.replay.mixer import ReplayMixer
from headrace.replay.ring import RingState
from headrace.weights.snapshot import Snapshot


class SimpleAggregator(BaseAggregator):
    """Joins the workers' fragments into train batches, mixes in replay, and keeps the workers' weights current.

    `workers` is anything with `local_worker()`, whose `get_weights()` gives the weights, and `remote_workers()`.
    docs/options.md explains each option.
    """

    def __init__(
        self,
        workers: Workers,
        max_sample_requests_in_flight_per_worker: int = Options.max_sample_requests_in_flight_per_worker,
        replay_proportion: float = Options.replay_proportion,
        replay_buffer_num_slots: int = Options.replay_buffer_num_slots,
        train_batch_size: int = Options.train_batch_size,
        rollout_fragment_length: int = Options.rollout_fragment_length,
        broadcast_interval: int = Options.broadcast_interval,
        *,
        fragments_per_request: int = Options.fragments_per_request,
        max_policy_lag: int | None = Options.max_policy_lag,
        deterministic: bool = Options.deterministic,
        seed: int | None = Options.seed,
        max_queued_batches: int = Options.max_queued_batches,
        sample_timeout_s: float = Options.sample_timeout_s,
        worker_start_timeout_s: float = Options.worker_start_timeout_s,
        max_worker_restarts: int = Options.max_worker_restarts,
        replay_buffer_max_bytes: int | None = Options.replay_buffer_max_bytes,
        compress: bool = Options.compress,
        resume_from: str | os.PathLike[str] | None = Options.resume_from,
        **unknown: Any,
    ) -> None:
        given = locals()
        options = Options.parse("SimpleAggregator", **{name: given[name] for name in Options.names()}, **unknown)
        super().__init__(workers, options)

    def _open(self, snapshot: Snapshot) -> tuple[Source, ReplayMixer | None]:
        mixer = make_mixer(self._options)
        if self._inline is not None:
            return InlineSource(self._inline, self._options, self._run, snapshot), mixer
        from headrace.aggregator.sources.actors import DirectRoute, RaySource  # Only now is Ray needed.

        return RaySource(self._workers, self._options, self._run, snapshot, DirectRoute(self._options)), mixer

    def _rings(self) -> list[RingState]:
        with self._pipeline.lock:
            mixer = self._pipeline.assembler.mixer
            return [mixer.buffer.state()] if mixer else []

    def _add_to_rings(self, rings: Sequence[RingState]) -> None:
        with self._pipeline.lock:
            self._pipeline.unplan()
            if mixer := self._pipeline.assembler.mixer:
                mixer.buffer.load(rings[0])
