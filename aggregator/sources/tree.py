"""Fragments through aggregation actors, as the learner's process sees them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.credit import Ask
from headrace.aggregator.sources.aggregation_worker import AggregationWorker
from headrace.aggregator.sources.links import Endpoint, RayCall
from headrace.aggregator.sources.requests import Peer, RequestOptions, Requests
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


@dataclass(eq=False)
class Branch:
    """An aggregation actor."""

    name: str
    supervisor: Supervisor[Actor]
    started: Ref
    """A call that returns once the actor has started."""
    peer: Peer | None = None
    """The connection to the actor, while it has workers or owes news of them."""

    @property
    def gauges(self) -> Mapping[str, int]:
        """What the actor last reported about its workers."""
        return self.peer.gauges if self.peer else {}


class Assignment(NamedTuple):
    """A worker, and the aggregation actor that samples from it."""

    worker: Endpoint
    branch: Branch


def _gather(actor: Endpoint, weights: Snapshot | None, ask: Ask) -> RayCall:
    arguments = [ask, for_ray(weights)] if weights else [ask]
    return RayCall(actor.actor.gather.remote(*arguments))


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
        self._requests = Requests(weights, replace(options, timeout_s=self._timeout_s), waker, _gather)
        self.branches: list[Branch] = []
        launch_any = helper_launcher(AggregationWorker)
        for index in range(num_branches):
            launch = partial(launch_any, options, config.fresh_steps_per_batch)
            supervisor = supervise(launch, config.max_worker_restarts, config.worker_start_timeout_s)
            started: Ref = supervisor.actor.__ray_ready__.remote()
            self.branches.append(Branch(f"aggregation actor {index}", supervisor, started))

    def _peers(self) -> list[Peer]:
        peers = [branch.peer for branch in self.branches]
        return [peer for peer in peers if peer]

    def _live_actors(self) -> list[Actor]:
        return [branch.supervisor.actor for branch in self.branches if not branch.supervisor.stopped]

    def connect(self, worker: Endpoint, assignments: Sequence[Assignment]) -> Assignment:
        num_workers = Counter(assignment.branch for assignment in assignments)
        branch = min(self.branches, key=lambda branch: num_workers[branch])
        if not branch.supervisor.stopped:
            branch.supervisor.actor.add.remote(worker)
        return Assignment(worker, branch)

    def disconnect(self, assignment: Assignment, report: Report) -> None:
        supervisor = assignment.branch.supervisor
        if not supervisor.stopped:
            supervisor.actor.remove.remote(assignment.worker.name)

    def gauges(self) -> dict[str, int]:
        """The totals of what the aggregation actors last reported."""
        totals = Counter(num_requests_in_flight=0)
        for branch in self.branches:
            totals.update(branch.gauges)
        return totals

    def request(self, assignments: Sequence[Assignment], demand: Demand | None) -> None:
        # An actor is not asked before it has started, or its start would count against `sample_timeout_s`.
        # A deterministic run waits for all of them, so that their order is fixed.
        started = [branch for branch in self.branches if branch.supervisor.ready_at is not None]
        if self._config.deterministic and len(started) < len(self.branches):
            return
        with_workers = {assignment.branch for assignment in assignments}
        needing_weights = {assignment.branch for assignment in assignments if not assignment.worker.fetches_weights}
        idle = []
        for branch in started:
            if branch in with_workers:
                branch.peer = branch.peer or self._connect_to(branch)
                branch.peer.fetches_weights = branch not in needing_weights
            # A branch without workers is still asked until it has reported the requests that it gave up.
            elif branch.peer and not branch.gauges.get("num_requests_in_flight"):
                if self._requests.count_of(branch.peer):
                    idle.append(branch.peer)
                else:
                    branch.peer = None
        self._requests.request(self._peers(), demand, skip=idle)

    def _connect_to(self, branch: Branch) -> Peer:
        actor = branch.supervisor.actor
        return self._requests.connect(Endpoint(branch.name, actor, max_in_flight=_ANSWERS_IN_FLIGHT, takes_credit=True))

    def poll(self, assignments: Sequence[Assignment], timeout: float) -> Report:
        report = self._requests.poll(self._peers(), timeout)
        sources = {fragment.source for fragment in report.fragments}
        delivering = {assignment.branch for assignment in assignments if assignment.worker.name in sources}
        for branch in self.branches:
            if branch in delivering:
                branch.supervisor.note_delivery()
            self._follow_start(branch, assignments, report)
            for failure in [failure for failure in report.failures if failure.name == branch.name]:
                report.failures.remove(failure)
                self._fail(branch, failure, report)
        return report

    def _follow_start(self, branch: Branch, assignments: Sequence[Assignment], report: Report) -> None:
        """Restarts the actor if that is due, and notes when it has started."""
        supervisor = branch.supervisor
        if supervisor.restart_if_due():
            branch.started = supervisor.actor.__ray_ready__.remote()
            for assignment in assignments:
                if assignment.branch is branch:
                    supervisor.actor.add.remote(assignment.worker)
        elif not supervisor.stopped and supervisor.ready_at is None:
            # If the actor died while starting, its first request reports that.
            if wait_for_calls([branch.started], 0):
                supervisor.note_ready()
            elif late := supervisor.late_start(branch.name):
                report.failures.append(late)

    def _fail(self, branch: Branch, failure: Failure, report: Report) -> None:
        branch.peer = None
        try:
            confirm_ray()
            branch.supervisor.fail(failure._replace(fatal=failure.fatal or self._config.deterministic))
            report.count("num_aggregation_worker_restarts")
        except (WorkerError, ResourceError) as error:
            report.error = error

    def awaited(self, assignments: Sequence[Assignment]) -> dict[str, int]:
        oldest = self._requests.awaited(self._peers())
        return {
            f"{worker.name}, through {branch.name}": oldest.get(branch.name, NEVER_STALE)
            for worker, branch in assignments
        }

    def settle(self) -> None:
        """Each actor runs its `settle` after the requests that are in flight to it."""
        timeout_s = self._timeout_s + self._config.worker_start_timeout_s
        silent_among({actor: actor.settle.remote() for actor in self._live_actors()}, "settle", timeout_s, check_ray)

    def close(self, assignments: Sequence[Assignment]) -> None:
        self._requests.close(self._peers())
        kill([branch.supervisor.actor for branch in self.branches])
