"""One worker's service to one aggregator: it loads weights, samples and packs."""

import traceback
from collections.abc import Mapping
from typing import NamedTuple

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.packing import Packer
from headrace.aggregator.serving.user_worker import UserProducer
from headrace.core.episodes import NO_EPISODES, Episodes
from headrace.core.errors import WorkerError
from headrace.core.fragment import fresh_steps
from headrace.core.interfaces import Producer, ProducerOwner, Snapshot, WeightsReader, Worker
from headrace.core.report import Failure, Report

_STORAGE_TICK_S = 0.05


class Start(NamedTuple):
    """Where a worker takes up its work."""

    worker_index: int
    run: int
    timestep: int


class Progress(NamedTuple):
    """How far a stream has come: how often it was resumed, and its workers' timesteps."""

    run: int
    timesteps: Mapping[int, int]
    """By worker index. It follows the stream."""

    def start_of(self, worker_index: int) -> Start:
        """A worker without a predecessor goes on from the furthest."""
        timestep = self.timesteps.get(worker_index) or max(self.timesteps.values(), default=0)
        return Start(worker_index, self.run, timestep)


class Session:
    def __init__(self, worker: Worker | ProducerOwner, name: str, config: AggregatorConfig, start: Start) -> None:
        self.name, self._index = name, start.worker_index
        self.is_rollout_worker = isinstance(worker, ProducerOwner)
        """Whether it is Headrace's, and not one of the user's own."""
        self.weights: WeightsReader | None = None
        """Where it looks for newer weights before each fragment. Without one, the requests bring them."""
        self.error: Exception | None = None
        self._producer: Producer = worker.as_producer() if isinstance(worker, ProducerOwner) else UserProducer(worker)
        self._version = -1
        self._fragments_per_request = config.fragments_per_request
        # An answer without a fragment would change the order of a deterministic run.
        self._storage_wait_s = config.sample_timeout_s / 2 if config.deterministic else _STORAGE_TICK_S
        self._packer = Packer(
            name,
            config.rollout_fragment_length,
            compress=config.compress,
            stamped=self.is_rollout_worker,
            worker_index=self._index,
        )
        self._producer.begin(start.run, start.timestep)

    def _with_index(self, episodes: Episodes | None) -> Episodes | None:
        if episodes is not None:
            episodes.table["worker_index"] = self._index
        return episodes

    def serve(self, report: Report, brought: Snapshot | None, oldest_useful: int) -> Report:
        """Adds the answer to one request to `report`, and returns that."""
        report.heard_from.append(self.name)
        try:
            for _ in range(self._fragments_per_request):
                stage = "recording"
                if outage := self._producer.wait_for_storage(self._storage_wait_s):
                    report.recording[self.name] = outage
                    break
                stage = "fetching the weights"
                newer = self.weights.newer_than(self._version) if self.weights else brought
                if newer and newer.version > self._version:
                    writable = self.is_rollout_worker
                    parts = {key: part.content.load(writable) for key, part in newer.parts.items()}
                    stage = "set_weights"
                    self._producer.load(parts, newer.version)
                    self._version = newer.version
                    report.count("num_weight_syncs", bool(parts))
                stage = "sample"
                # Each of these rows would take a whole unroll with it.
                if oldest_useful and (stale := self._producer.release_older_than(oldest_useful)):
                    report.episodes.append(self._with_index(stale.episodes) or NO_EPISODES)
                    report.count("num_steps_sampled", stale.batch.count)
                    report.count("num_steps_dropped", stale.batch.count)
                batch, episodes, league, connector_updates, unwritten, timestep, unseen = self._producer.produce()
                stage = "packing its fragment"
                report.fragments.append(self._packer.pack(batch, self._version, self._with_index(episodes), league))
                report.count("num_steps_sampled", steps := fresh_steps(report.fragments[-1].selections))
                if not steps and episodes is not None:  # No unroll carries them.
                    report.episodes.append(episodes)
                if league.num_dropped:
                    report.count("num_steps_sampled", league.num_dropped)
                    report.count("num_steps_dropped", league.num_dropped)
                if timestep:
                    report.timesteps[self._index] = timestep
                if unseen is not None:
                    report.unseen_info_keys.append((unseen, len((episodes or NO_EPISODES).table), steps))
                if connector_updates:
                    report.connector_updates.append(connector_updates)
                report.recording[self.name] = unwritten
        except Exception as error:
            self.error = error
            may_pass = stage in ("sample", "fetching the weights") and not isinstance(error, WorkerError)
            curable = self.is_rollout_worker and may_pass
            reason = f"failed in {stage}:\n{traceback.format_exc()}"
            report.failures.append(Failure(self.name, reason, fatal=not curable, alive=True))
        return report

    def close(self) -> None:
        if self.weights:
            self.weights.close()
