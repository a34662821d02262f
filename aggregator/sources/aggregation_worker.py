"""An aggregation actor: it samples from its share of the workers, mixes in replay, and answers with whole batches."""

import pickle
import time

from headrace.aggregator.assembly import Assembler, make_mixer
from headrace.aggregator.config import Options
from headrace.aggregator.serving.session import Failure, Report
from headrace.aggregator.sources.actors import DirectRoute
from headrace.aggregator.sources.requests import Member
from headrace.core.errors import WorkerError
from headrace.core.unroll import Fragment, fresh_steps
from headrace.weights.snapshot import Snapshot

_PATIENCE_S = 0.25
_TICK_S = 0.05


class AggregationWorker:
    """The batches stay compressed: decoding into place costs the learner no more than copying them would."""

    def __init__(self, name: str, options: Options, share: int, num_shares: int) -> None:
        self._name = name
        self._options = options
        self._route = DirectRoute(options)
        self._mixer = make_mixer(options, share, num_shares)
        self._assembler = Assembler(options.train_batch_size, self._mixer)
        self._snapshot = Snapshot(-1, {})
        self._report = Report()

    def add(self, member: Member) -> None:
        self._route.add(member)

    def remove(self, name: str) -> None:
        self._route.remove(name, self._report)

    def ring(self) -> bytes:
        return pickle.dumps(self._mixer.buffer.state() if self._mixer else None, 5)

    def load(self, ring: bytes) -> int:
        """Returns the bytes in the ring."""
        if not self._mixer:
            return 0
        self._mixer.buffer.load(pickle.loads(ring))
        return self._mixer.buffer.nbytes

    def next_batch(self, snapshot: Snapshot | None = None) -> bytes:
        """A report with one batch; or without, if there is a failure to tell of or the workers are slow."""
        self._snapshot = snapshot or self._snapshot
        # When the answer comes must not decide what a deterministic run holds.
        deadline = float("inf") if self._options.deterministic else time.monotonic() + _PATIENCE_S
        while (plan := self._assembler.plan()) is None and not self._report.failures:
            if not self._route.requests.members:
                plan = self._assembler.flush()
                break
            if time.monotonic() > deadline:
                break
            self._route.issue(self._snapshot)
            self._absorb(self._route.poll(_TICK_S))
        held = self._assembler.fresh_steps
        if held < self._options.train_batch_size:
            self._route.issue(self._snapshot)
        report, self._report = self._report, Report()
        if plan and plan.unrolls:
            report.fragments.append(Fragment.of(plan.unrolls))
        report.heard_from = list(set(report.heard_from))
        replay_bytes = self._mixer.buffer.nbytes if self._mixer else 0
        report.gauges[self._name] = self._route.gauges() | {"num_steps_buffered": held, "replay_bytes": replay_bytes}
        return report.dumps()

    def _absorb(self, report: Report) -> None:
        fragments, report.fragments = report.fragments, []
        self._report.extend(report)
        for fragment in fragments:
            try:
                self._assembler.add(fragment)
            except WorkerError as error:
                self._report.count("num_steps_dropped", fresh_steps(fragment.unrolls))
                self._report.failures.append(Failure(fragment.unrolls[0].source, f"is refused. {error}", True))
