"""An aggregation actor: it samples from its share of the workers, mixes in replay, and answers with whole batches."""

import math
import pickle
import time
from collections.abc import Sequence

from headrace.aggregator.assembly import Assembler, make_mixer
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.sources.links import Endpoint
from headrace.aggregator.sources.requests import Requests
from headrace.core import wire
from headrace.core.errors import WorkerError
from headrace.core.fragment import Fragment, Selection, fresh_steps
from headrace.core.interfaces import Demand, Snapshot
from headrace.core.report import Failure, Report
from headrace.replay.admission import Receipt
from headrace.weights.snapshot import MemoryChannel

_PATIENCE_S = 0.25
_TICK_S = 0.05


class AggregationWorker:
    """The batches stay compressed: decoding into place costs the learner no more than copying them would."""

    def __init__(self, name: str, config: AggregatorConfig, fragment_steps: int, index: int, num_actors: int) -> None:
        self._name = name
        self._config = config
        self._weights = MemoryChannel()
        self._requests = Requests.to_workers(self._weights, config, fragment_steps)
        self._mixer = make_mixer(config, index, num_actors)
        self._assembler = Assembler(config.train_batch_size, self._mixer, on_retired=self._drop)
        self._report = Report()

    def add(self, worker: Endpoint) -> None:
        self._requests.add(worker)

    def remove(self, name: str) -> None:
        self._requests.remove(name, self._report)

    def wait_for_answers(self) -> None:
        self._requests.wait_for_answers()

    def _settle(self, receipts: Sequence[Receipt]) -> None:
        for receipt in receipts:
            assert self._mixer
            self._mixer.admission.settle(receipt)

    def ring(self, receipts: Sequence[Receipt]) -> bytes:
        assert self._mixer
        self._settle(receipts)
        return pickle.dumps(self._mixer.admission.state(), 5)

    def load(self, ring: bytes) -> bytes:
        """Returns the size of the ring, pickled."""
        assert self._mixer
        self._mixer.ring.load(pickle.loads(ring))
        return pickle.dumps(self._mixer.ring.nbytes)

    def retire(self, policy_id: str, serial: int) -> bytes:
        """Returns the size of the ring, pickled."""
        self._assembler.retire(policy_id, serial)
        return pickle.dumps(self._mixer.ring.nbytes if self._mixer else 0)

    def _drop(self, selection: Selection) -> None:
        self._report.count("num_steps_dropped", selection.steps)
        self._report.episodes.append(selection.episodes())
        if self._mixer:
            self._mixer.admission.settle(Receipt.of(selection, delivered=False))

    def next_batch(
        self, weights: Snapshot | None = None, demand: Demand | None = None, receipts: Sequence[Receipt] = ()
    ) -> bytes:
        """A report with one batch; or without, if there is a failure to tell of or the workers are slow."""
        self._settle(receipts)
        if weights:
            self._weights.publish(weights)
        # When the answer comes must not decide what a deterministic run holds.
        deadline = math.inf if self._config.deterministic else time.monotonic() + _PATIENCE_S
        while (plan := self._assembler.plan()) is None and not self._report.failures:
            if not self._requests.names:
                plan = self._assembler.flush()
                break
            if time.monotonic() > deadline:
                break
            self._request(demand, self._assembler.fresh_steps, self._assembler.fresh_steps_needed)
            self._absorb(self._requests.poll(_TICK_S))
        buffered = self._assembler.fresh_steps
        if buffered < self._config.train_batch_size:
            self._request(demand, buffered + (fresh_steps(plan.selections) if plan else 0), 0)
        report, self._report = self._report, Report()
        if plan and plan.selections:
            report.fragments.append(Fragment.copied_from(plan.selections))
        report.heard_from = list(set(report.heard_from))
        report.gauges[self._name] = {
            **self._requests.gauges(),
            "num_steps_buffered": buffered,
            "replay_bytes": self._mixer.ring.nbytes if self._mixer else 0,
        }
        return wire.dumps(report)

    def _request(self, demand: Demand | None, used: int, needed: int) -> None:
        self._requests.request(demand and demand._replace(allowed=demand.allowed - used, needed=needed))

    def _absorb(self, report: Report) -> None:
        fragments, report.fragments = report.fragments, []
        self._report.extend(report)
        for fragment in fragments:
            try:
                self._assembler.add(fragment)
            except WorkerError as error:
                self._report.count("num_steps_dropped", fresh_steps(fragment.selections))
                self._report.failures.append(Failure(fragment.selections[0].source, f"is refused. {error}", True))
