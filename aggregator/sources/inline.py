"""Fragments from a worker in this process."""

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.session import Progress, Session
from headrace.core.errors import WorkerError
from headrace.core.interfaces import Demand, ProducerOwner, WeightsReader
from headrace.core.report import Report


class InlineSource:
    """Samples in the caller's thread, through the same session as a remote worker, without Ray."""

    def __init__(
        self, worker: ProducerOwner, config: AggregatorConfig, progress: Progress, weights: WeightsReader
    ) -> None:
        self._session = Session(worker, "the worker in this process", config, progress.start_of(1))
        self._session.weights = weights
        self._oldest_useful = 0

    def check(self) -> None:
        """It runs on nothing but this process."""

    def request(self, demand: Demand | None) -> None:
        """Nothing is sampled ahead."""
        self._oldest_useful = demand.oldest_useful(demand.needed) if demand else 0

    def poll(self, timeout: float) -> Report:
        report = self._session.serve(Report(), None, self._oldest_useful)
        for failure in report.failures:
            report.error = WorkerError(f"{failure.name} {failure.reason}")
            report.error.__cause__ = self._session.error
        return report

    def is_idle(self) -> bool:
        return True

    def waiting_for(self) -> list[str]:
        return [self._session.name]

    def close(self) -> None:
        self._session.close()
