"""Fragments from a worker in this process."""

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.credit import UNBOUNDED, Ask
from headrace.aggregator.serving.session import StreamPosition, WorkerSession
from headrace.aggregator.sources.source import Demand
from headrace.aggregator.sources.worker_pacing import WorkerPacer
from headrace.core.errors import WorkerError
from headrace.core.interfaces import ProducerOwner, WeightsReader
from headrace.core.process.stages import Span
from headrace.core.redaction import redact_error
from headrace.core.report import Report


class InlineSource:
    """Samples in the caller's thread, through the same session as a remote worker, without Ray."""

    def __init__(
        self, worker: ProducerOwner, config: AggregatorConfig, position: StreamPosition, weights: WeightsReader
    ) -> None:
        self._session = WorkerSession(worker, "the worker in this process", config, position.start_of(1))
        self._session.weights = weights
        self._pacer = WorkerPacer(config.fresh_steps_per_batch, self._session.takes_credit)
        self._ask = UNBOUNDED
        self._report = Report()
        """The answer so far. If an interrupt breaks into a request, the fragments that were finished stay here."""

    def request(self, demand: Demand | None) -> None:
        """Nothing is sampled until `poll`."""
        if demand is None:
            return
        ask = self._pacer.next_ask(demand, (), self._pacer.coming(()), 1) if self._session.takes_credit else None
        self._ask = ask or Ask(0, demand.version, demand.oldest_useful(demand.needed))

    def poll(self, timeout: float) -> Report:
        report = self._session.serve(self._report, None, self._ask)
        self._report = Report()
        if report.outstanding:
            self._pacer.note_answer(report, 1, has_more=False, now=0)
        for failure in report.failures:
            redact_error(self._session.error)
            report.error = WorkerError(f"{failure.name} {failure.reason}")
            report.error.__cause__ = self._session.error
        return report

    def awaited(self) -> dict[str, int]:
        return {self._session.name: self._pacer.oldest(())}

    def spans(self, start: float, end: float) -> dict[int, list[Span]]:
        return {1: self._session.clock.spans(start, end)}

    def close(self) -> None:
        self._session.close()
