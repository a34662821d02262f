"""Fragments from Ray actors."""

import time
from collections.abc import Sequence
from contextlib import ExitStack

import ray

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.session import Progress
from headrace.aggregator.sources.requests import Requests
from headrace.aggregator.sources.roster import Roster
from headrace.aggregator.sources.tree import Tree
from headrace.cluster.health import check_ray, confirm_ray, explained, watching, without_rays_errors
from headrace.core.errors import ResourceError, WorkerError
from headrace.core.interfaces import Actor, Demand, Fleet
from headrace.core.report import Failure, Report
from headrace.weights.broadcaster import Broadcaster

_WAIT_WHILE_STARTING_S = 0.01


class ActorSource:
    """Samples from the roster's workers: straight, or through a tree of aggregation actors."""

    def __init__(
        self, fleet: Fleet, config: AggregatorConfig, progress: Progress, num_aggregation_workers: int
    ) -> None:
        steps = config.fragment_steps(fleet.spec)
        with ExitStack() as cleanup, without_rays_errors():
            cleanup.enter_context(watching())
            check_ray()
            self.weights = Broadcaster(config.worker_start_timeout_s)
            cleanup.callback(self.weights.close)
            self._roster = Roster(fleet, config, progress, self.weights)
            cleanup.callback(self._roster.close)
            self.tree = Tree(self.weights, config, steps, num_aggregation_workers) if num_aggregation_workers else None
            self._inner = self.tree or Requests.to_workers(self.weights, config, steps, self.weights.shared)
            cleanup.callback(self._inner.close)
            self._cleanup = cleanup.pop_all()
        self._advanced_at = 0.0
        self.found_dead: dict[Actor, str] = {}
        """Any thread may add a worker, and why. An idle one's death would else be noticed only at its next request."""

    def check(self) -> None:
        check_ray()

    def request(self, demand: Demand | None) -> None:
        check_ray()
        try:
            self._inner.request(demand)
        except (OSError, ray.exceptions.RayError) as error:
            raise explained(error) from error

    def poll(self, timeout: float) -> Report:
        check_ray()
        try:
            return self._poll(timeout)
        except (OSError, ray.exceptions.RayError) as error:
            raise explained(error) from error

    def _poll(self, timeout: float) -> Report:
        starting = bool(self._roster.starting)
        report = self._inner.poll(min(timeout, _WAIT_WHILE_STARTING_S) if starting else timeout)
        # A worker may wait for resources for good, and asking Ray about it costs as much as a small fragment.
        if starting and time.monotonic() - self._advanced_at >= _WAIT_WHILE_STARTING_S:
            self._advanced_at = time.monotonic()
            for endpoint in self._roster.advance(report):
                self._inner.add(endpoint)
        self._roster.note_deliveries(report.recording)
        while self.found_dead:
            actor, why = self.found_dead.popitem()
            if (name := self._roster.name_of(actor)) and all(failure.name != name for failure in report.failures):
                report.failures.append(Failure(name, f"died: {why}"))
        for failure in report.failures:
            self._inner.remove(failure.name, report)
            try:
                confirm_ray()  # Workers die with Ray, and are then not to blame.
                self._roster.fail(failure, report)
            except (WorkerError, ResourceError) as error:
                report.error = report.error or error
        return self._with_gauges(report)

    def change(self, added: Sequence[Actor], removed: Sequence[Actor] | None) -> Report:
        check_ray()
        report = Report()
        with without_rays_errors():
            for name in self._roster.change(added, removed):
                self._inner.remove(name, report)
                report.recording[name] = 0
        return self._with_gauges(report)

    def _with_gauges(self, report: Report) -> Report:
        gauges = self._inner.gauges() if isinstance(self._inner, Requests) else {}  # A tree's actors tell their own.
        report.gauges["the learner"] = {"num_workers": len(self._roster.workers), **gauges}
        return report

    def wait_for_answers(self) -> None:
        with without_rays_errors():
            self._inner.wait_for_answers()

    def is_idle(self) -> bool:
        return self._inner.is_idle()

    def waiting_for(self) -> list[str]:
        return self._roster.waiting_for() + self._inner.waiting_for()

    def close(self) -> None:
        self._cleanup.close()
