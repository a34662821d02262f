"""Fragments through aggregation actors, as the learner's process sees them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.credit import Ask
from headrace.aggregator.sources.aggregation_worker import AggregationWorker
from headrace.aggregator.sources.links import Endpoint, RayCall
from headrace.aggregator.sources.requests import RequestOptions, Requests
from headrace.aggregator.sources.source import Demand, Waker
from headrace.aggregator.task_pool import Ref
from headrace.cluster.actors import helper_launcher, kill, silent_among, supervise
from headrace.cluster.health import check_ray, confirm_ray
from headrace.cluster.supervisor import Supervisor
from headrace.cluster.waiting import wait_for_calls
from headrace.core.codec.items import NEVER_STALE
from headrace.core.errors import ResourceError, WorkerError
from headrace.core.interfaces import Actor, Snapshot, WeightsReader
from headrace.core.report import Failure, Report
from headrace.weights.remote import for_ray

_ANSWERS_IN_FLIGHT = 2
_SHORTEST_TIMEOUT_S = 5.0


@dataclass
class Branch:
    """An aggregation actor, and its share of the workers."""

    supervisor: Supervisor[Actor]
    started: Ref
    """A call that returns once the actor has started."""
    workers: dict[str, Endpoint] = field(default_factory=dict)
    """By name. A new actor is given these again."""
    version_sent: int = -1


class Tree:
    """Shares the workers among aggregation actors, samples from those actors, and replaces any that is lost."""

    def __init__(
        self, weights: WeightsReader, config: AggregatorConfig, options: RequestOptions, waker: Waker, num_branches: int
    ) -> None:
        """`options` are for the requests to the workers."""
        self._weights = weights
        self._config = config
        self._timeout_s = max(config.sample_timeout_s, _SHORTEST_TIMEOUT_S)
        if config.deterministic:  # In a deterministic run, an actor answers only once it has a whole batch.
            self._timeout_s *= 1 + config.train_batch_size / config.rollout_fragment_length
        self._requests = Requests(weights, replace(options, timeout_s=self._timeout_s), waker, self._submit)
        self.branches: dict[str, Branch] = {}
        launch_any = helper_launcher(AggregationWorker)
        for index in range(num_branches):
            name = f"aggregation actor {index}"
            launch = partial(launch_any, options, config.fresh_steps_per_batch)
            supervisor = supervise(launch, config.max_worker_restarts, config.worker_start_timeout_s)
            self.branches[name] = Branch(supervisor, supervisor.actor.__ray_ready__.remote())

    def _submit(self, endpoint: Endpoint, _: Snapshot | None, ask: Ask) -> RayCall:
        """The weights go along only while one of the branch's workers cannot fetch them."""
        branch = self.branches[endpoint.name]
        arguments: list[object] = [ask]
        is_needed = not all(worker.fetches_weights for worker in branch.workers.values())
        if is_needed and (newer := self._weights.newer_than(branch.version_sent)):
            branch.version_sent = newer.version
            arguments.append(for_ray(newer))
        return RayCall(endpoint.actor.gather.remote(*arguments))

    def add(self, worker: Endpoint) -> None:
        branch = min(self.branches.values(), key=lambda branch: len(branch.workers))
        branch.workers[worker.name] = worker
        if not branch.supervisor.stopped:
            branch.supervisor.actor.add.remote(worker)

    def remove(self, name: str, report: Report) -> None:
        for branch in self.branches.values():
            if branch.workers.pop(name, None) and not branch.supervisor.stopped:
                branch.supervisor.actor.remove.remote(name)

    def gauges(self) -> dict[str, int]:
        """The totals of what the aggregation actors last reported."""
        totals = Counter(num_requests_in_flight=0)
        for name in self.branches:
            totals.update(self._requests.gauges_of(name))
        return totals

    def _is_idle(self, name: str) -> bool:
        """A branch without workers is still asked until it has reported the requests that it gave up."""
        return not (self.branches[name].workers or self._requests.gauges_of(name).get("num_requests_in_flight"))

    def request(self, demand: Demand | None) -> None:
        # An actor is not asked before it has started, or its start would count against `sample_timeout_s`.
        # A deterministic run waits for all of them, so that their order is fixed.
        started = [name for name, branch in self.branches.items() if branch.supervisor.ready_at is not None]
        if self._config.deterministic and len(started) < len(self.branches):
            return
        for name in started:
            branch = self.branches[name]
            if branch.workers and name not in self._requests.names:
                actor = branch.supervisor.actor
                self._requests.add(
                    Endpoint(name, actor, fetches_weights=True, max_in_flight=_ANSWERS_IN_FLIGHT, takes_credit=True)
                )
            elif self._is_idle(name) and not self._requests.count_of(name):
                self._requests.remove(name, Report())
        self._requests.request(demand, skip=[name for name in started if self._is_idle(name)])

    def poll(self, timeout: float) -> Report:
        report = self._requests.poll(timeout)
        delivered = {fragment.source for fragment in report.fragments}
        for name, branch in self.branches.items():
            supervisor = branch.supervisor
            if not delivered.isdisjoint(branch.workers):
                supervisor.note_delivery()
            if supervisor.stopped:
                self._restart_if_due(branch)
            elif supervisor.ready_at is None:
                # If the actor died while starting, its first request reports that.
                if wait_for_calls([branch.started], 0):
                    supervisor.note_ready()
                elif late := supervisor.late_start(name):
                    report.failures.append(late)
        for failure in [failure for failure in report.failures if failure.name in self.branches]:
            report.failures.remove(failure)
            self._fail(failure, report)
        return report

    def _restart_if_due(self, branch: Branch) -> None:
        if branch.supervisor.restart_if_due():
            actor = branch.supervisor.actor
            branch.started = actor.__ray_ready__.remote()
            branch.version_sent = -1
            for worker in branch.workers.values():
                actor.add.remote(worker)

    def _fail(self, failure: Failure, report: Report) -> None:
        branch = self.branches[failure.name]
        try:
            confirm_ray()
            branch.supervisor.fail(failure._replace(fatal=failure.fatal or self._config.deterministic))
            report.count("num_aggregation_worker_restarts")
        except (WorkerError, ResourceError) as error:
            report.error = error

    def awaited(self) -> dict[str, int]:
        oldest = self._requests.awaited()
        return {
            f"{worker}, through {name}": oldest.get(name, NEVER_STALE)
            for name, branch in self.branches.items()
            for worker in list(branch.workers)
        }

    def settle(self) -> None:
        """Each actor runs its `settle` after the requests that are in flight to it."""
        actors = [branch.supervisor.actor for branch in self.branches.values() if not branch.supervisor.stopped]
        timeout_s = self._timeout_s + self._config.worker_start_timeout_s
        silent_among({actor: actor.settle.remote() for actor in actors}, "settle", timeout_s, check_ray)

    def close(self) -> None:
        self._requests.close()
        kill([branch.supervisor.actor for branch in self.branches.values()])
