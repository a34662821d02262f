"""One worker's service to one aggregator: it loads weights, samples and packs."""

import traceback

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.packing import Packer
from headrace.aggregator.serving.user_worker import UserProducer
from headrace.core.errors import HeadraceError
from headrace.core.fragment import NO_EPISODES, fresh_steps
from headrace.core.interfaces import Producer, ProducerOwner, Snapshot, WeightsReader, Worker
from headrace.core.report import Failure, Report


class Session:
    def __init__(self, worker: Worker | ProducerOwner, name: str, config: AggregatorConfig, run: int) -> None:
        self.name = name
        self.own = isinstance(worker, ProducerOwner)
        self.weights: WeightsReader | None = None
        """Where it looks for newer weights before each fragment. Without one, the requests bring them."""
        self.error: Exception | None = None
        self._producer: Producer = worker.as_producer() if isinstance(worker, ProducerOwner) else UserProducer(worker)
        self._version = -1
        self._fragments_per_request = config.fragments_per_request
        self._packer = Packer(name, config.rollout_fragment_length, compress=config.compress, stamped=self.own)
        self._producer.begin(run)

    def serve(self, report: Report, brought: Snapshot | None, oldest_useful: int) -> Report:
        """Adds the answer to one request to `report`, and returns that."""
        report.heard_from.append(self.name)
        try:
            for _ in range(self._fragments_per_request):
                stage = "fetching the weights"
                newer = self.weights.newer_than(self._version) if self.weights else brought
                if newer and newer.version > self._version:
                    parts = {key: part.content.load(writable=self.own) for key, part in newer.parts.items()}
                    stage = "set_weights"
                    self._producer.load(parts, newer.version)
                    self._version = newer.version
                    report.count("num_weight_syncs", bool(parts))
                stage = "sample"
                # Each of these rows would take a whole unroll with it.
                if oldest_useful and (stale := self._producer.release_older_than(oldest_useful)):
                    report.episodes.append(stale.episodes or NO_EPISODES)
                    report.count("num_steps_sampled", stale.batch.count)
                    report.count("num_steps_dropped", stale.batch.count)
                batch, episodes, frozen, connector_updates, unwritten = self._producer.produce()
                stage = "packing its fragment"
                report.fragments.append(self._packer.pack(batch, self._version, episodes, frozen))
                report.count("num_steps_sampled", fresh_steps(report.fragments[-1].selections))
                if connector_updates:
                    report.connector_updates.append(connector_updates)
                report.recording[self.name] = unwritten
        except Exception as error:
            self.error = error
            curable = self.own and stage in ("sample", "fetching the weights") and not isinstance(error, HeadraceError)
            reason = f"failed in {stage}:\n{traceback.format_exc()}"
            report.failures.append(Failure(self.name, reason, fatal=not curable, alive=True))
        return report

    def close(self) -> None:
        if self.weights:
            self.weights.close()
