"""Fragments through aggregation actors, as the learner's process sees them."""

import math
import pickle
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import ray

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.sources.aggregation_worker import AggregationWorker
from headrace.aggregator.sources.links import Endpoint
from headrace.aggregator.sources.requests import Requests
from headrace.aggregator.task_pool import Ref, ready
from headrace.cluster.actors import helper_launcher, supervise
from headrace.cluster.supervisor import Supervisor
from headrace.core.errors import WorkerError
from headrace.core.interfaces import Actor, Demand, Snapshot, WeightsReader
from headrace.core.report import Failure, Report
from headrace.replay.admission import Receipt
from headrace.replay.ring import RingState
from headrace.weights.remote import for_ray

_BATCHES_IN_FLIGHT = 2
_SHORTEST_TIMEOUT_S = 5.0


@dataclass
class Branch:
    """An aggregation actor, and its share of the workers."""

    supervisor: Supervisor[Actor]
    started: Ref
    workers: dict[str, Endpoint] = field(default_factory=dict)
    gauges: dict[str, int] = field(default_factory=dict)
    version_sent: int = -1
    receipts: deque[Receipt] = field(default_factory=deque)
    """For its ring. They go with the next call."""

    def take_receipts(self) -> list[Receipt]:
        return [self.receipts.popleft() for _ in range(len(self.receipts))]

    @property
    def idle(self) -> bool:
        """One without workers is asked only until it has handed over what it held."""
        return not (self.workers or self.gauges.get("num_steps_buffered") or self.gauges.get("num_requests_in_flight"))


class Tree:
    """A Source that shares the workers among aggregation actors, and replaces one of those that is lost."""

    def __init__(
        self, weights: WeightsReader, config: AggregatorConfig, fragment_steps: int, num_branches: int
    ) -> None:
        self._weights, self._config = weights, replace(config, resume_from=None)
        timeout_s = max(config.sample_timeout_s, _SHORTEST_TIMEOUT_S)
        if config.deterministic:  # Then an actor answers only once it has a whole batch.
            timeout_s *= 1 + config.train_batch_size / config.rollout_fragment_length
        steps = math.ceil(config.train_batch_size / (1 + config.replay_proportion))
        self._requests = Requests(weights, _BATCHES_IN_FLIGHT, timeout_s, config.deterministic, steps, self._submit)
        self._demand: Demand | None = None
        self.branches: dict[str, Branch] = {}
        self._branch_of: dict[str, Branch] = {}
        """Also of workers that have left, whose steps may still be on their way."""
        launch_any = helper_launcher(AggregationWorker)
        for share in range(num_branches):
            name = f"aggregation actor {share}"
            launch = partial(launch_any, name, self._config, fragment_steps, share, num_branches)
            supervisor = supervise(launch, config.max_worker_restarts, config.worker_start_timeout_s)
            self.branches[name] = Branch(supervisor, supervisor.actor.__ray_ready__.remote())

    def _submit(self, endpoint: Endpoint, _: Snapshot | None, oldest_useful: int) -> Ref:
        """The weights go along only while one of its workers cannot fetch them."""
        branch, arguments = self.branches[endpoint.name], dict[str, object]()
        if self._demand:  # The actors share what the lag bound allows.
            arguments["demand"] = self._demand._replace(allowed=self._requests.spare / len(self._requests.names))
        needed = not all(worker.fetches_weights for worker in branch.workers.values())
        if needed and (newer := self._weights.newer_than(branch.version_sent)):
            branch.version_sent, arguments["weights"] = newer.version, for_ray(newer)
        if receipts := branch.take_receipts():
            arguments["receipts"] = receipts
        ref: Ref = endpoint.actor.next_batch.remote(**arguments)
        return ref

    def add(self, worker: Endpoint) -> None:
        branch = min(self.branches.values(), key=lambda branch: len(branch.workers))
        branch.workers[worker.name], self._branch_of[worker.name] = worker, branch
        if not branch.supervisor.stopped:
            branch.supervisor.actor.add.remote(worker)

    def settle(self, receipt: Receipt) -> None:
        """Any thread may call it."""
        self._branch_of[receipt.fragment[0]].receipts.append(receipt)

    def remove(self, name: str, report: Report) -> None:
        for branch in self.branches.values():
            if branch.workers.pop(name, None) and not branch.supervisor.stopped:
                branch.supervisor.actor.remove.remote(name)

    def request(self, demand: Demand | None) -> None:
        self._demand = demand
        # Not before it has started, or `sample_timeout_s` would run. To be read in turn, all must have.
        started = [name for name, branch in self.branches.items() if branch.supervisor.ready_at is not None]
        if self._config.deterministic and len(started) < len(self.branches):
            return
        for name in started:
            branch = self.branches[name]
            if branch.workers and name not in self._requests.names:
                self._requests.add(Endpoint(name, branch.supervisor.actor, fetches_weights=True))
            elif branch.idle and not self._requests.pool.count_of(name):
                self._requests.remove(name, Report())
        self._requests.request(demand, skip=[name for name in started if self.branches[name].idle])

    def poll(self, timeout: float) -> Report:
        report = self._requests.poll(timeout)
        for name, branch in self.branches.items():
            supervisor = branch.supervisor
            if name in report.gauges:
                branch.gauges = report.gauges[name]
                supervisor.note_work()
            if supervisor.restart_if_due():
                branch.started, branch.version_sent = supervisor.actor.__ray_ready__.remote(), -1
                for worker in branch.workers.values():
                    supervisor.actor.add.remote(worker)
            elif not supervisor.stopped and supervisor.ready_at is None:
                if ready([branch.started]):  # If it died instead, the first request says so.
                    supervisor.note_ready()
                elif late := supervisor.late_start(name):
                    report.failures.append(late)
        for failure in [failure for failure in report.failures if failure.name in self.branches]:
            report.failures.remove(failure)
            self._fail(failure, report)
        return report

    def _fail(self, failure: Failure, report: Report) -> None:
        branch = self.branches[failure.name]
        report.count("num_steps_dropped", branch.gauges.get("num_steps_buffered", 0))
        report.count("num_requests_lost", branch.gauges.get("num_requests_in_flight", 0))
        branch.gauges = report.gauges[failure.name] = {}
        try:
            branch.supervisor.fail(failure._replace(fatal=failure.fatal or self._config.deterministic))
            report.count("num_aggregation_worker_restarts")
        except WorkerError as error:
            report.error = error

    def _ask(self, name: str, method: str, *args: object) -> bytes | None:
        """None if the actor is lost, along with its ring."""
        supervisor = self.branches[name].supervisor
        if supervisor.stopped:
            return None
        try:
            ref = getattr(supervisor.actor, method).remote(*args)
            answer: bytes = ray.get(ref, timeout=self._config.worker_start_timeout_s)
        except ray.exceptions.RayActorError:
            return None
        except ray.exceptions.RayError as error:
            raise WorkerError(f"{name} failed in {method}(): {error}") from error
        return answer

    def rings(self) -> list[RingState]:
        rings = [self._ask(name, "ring", branch.take_receipts()) for name, branch in self.branches.items()]
        return [pickle.loads(ring) for ring in rings if ring]

    def add_to_rings(self, rings: Sequence[RingState]) -> Report:
        for (name, branch), ring in zip(self.branches.items(), rings, strict=True):
            if (replay_bytes := self._ask(name, "load", pickle.dumps(ring, 5))) is None:
                raise WorkerError(f"{name} died while its replay buffer was being filled.")
            branch.gauges = branch.gauges | {"replay_bytes": pickle.loads(replay_bytes)}
        return Report(gauges={name: branch.gauges for name, branch in self.branches.items()})

    def wait_for_answers(self) -> None:
        """An actor gets this behind the requests in flight to it."""
        for name in self.branches:
            self._ask(name, "wait_for_answers")

    def is_idle(self) -> bool:
        return self._requests.is_idle()

    def waiting_for(self) -> list[str]:
        return [
            f"{worker}, through {name}" for name, branch in self.branches.items() for worker in list(branch.workers)
        ]

    def close(self) -> None:
        self._requests.close()
        for branch in self.branches.values() if ray.is_initialized() else ():
            ray.kill(branch.supervisor.actor)
