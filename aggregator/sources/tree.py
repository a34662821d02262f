"""Fragments through aggregation actors, as the learner's process sees them."""

import logging
import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import ray

from headrace.aggregator.assembly import make_mixer
from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.sources.aggregation_worker import AggregationWorker
from headrace.aggregator.sources.links import Endpoint
from headrace.aggregator.sources.requests import Requests
from headrace.aggregator.task_pool import Ref, ready
from headrace.cluster.actors import helper_launcher, kill, supervise
from headrace.cluster.health import check_ray, confirm_ray, patiently
from headrace.cluster.supervisor import Supervisor
from headrace.core.errors import ResourceError, WorkerError
from headrace.core.fragment import Fragment
from headrace.core.interfaces import Actor, Demand, Snapshot, WeightsReader
from headrace.core.report import Failure, Report
from headrace.replay.admission import Receipt
from headrace.replay.ring import RingState
from headrace.weights.remote import for_ray

logger = logging.getLogger("headrace")

_BATCHES_IN_FLIGHT = 2
_TICK_S = 0.1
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
    kept: list[Fragment] = field(default_factory=list)
    """The demonstrations that are pinned in its ring, for its replacement."""
    kept_share: float | None = None

    def pinned(self) -> RingState:
        return RingState([], list(self.kept), share=self.kept_share)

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
        self._timeout_s = timeout_s
        self._calling = threading.Lock()
        """Held over a call that changes a ring, since any thread may save or fill the rings."""
        self._demand: Demand | None = None
        self.branches: dict[str, Branch] = {}
        self._branch_of: dict[str, Branch] = {}
        """Also of workers that have left, whose steps may still be on their way."""
        launch_any = helper_launcher(AggregationWorker)
        for index in range(num_branches):
            name = f"aggregation actor {index}"
            launch = partial(launch_any, name, self._config, fragment_steps, index, num_branches)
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
        with self._calling:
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
                if report.fragments:  # It answers without a batch too.
                    supervisor.note_delivery()
            if supervisor.stopped:
                self._restart_if_due(branch)
            elif supervisor.ready_at is None:
                if ready([branch.started]):  # If it died instead, the first request says so.
                    supervisor.note_ready()
                elif late := supervisor.late_start(name):
                    report.failures.append(late)
        for failure in [failure for failure in report.failures if failure.name in self.branches]:
            report.failures.remove(failure)
            self._fail(failure, report)
        return report

    def _restart_if_due(self, branch: Branch) -> None:
        supervisor = branch.supervisor
        with self._calling:
            if not supervisor.restart_if_due():
                return
            branch.started, branch.version_sent = supervisor.actor.__ray_ready__.remote(), -1
            if branch.kept:
                supervisor.actor.load.remote(pickle.dumps(branch.pinned(), 5))
        for worker in branch.workers.values():
            supervisor.actor.add.remote(worker)

    def _fail(self, failure: Failure, report: Report) -> None:
        branch = self.branches[failure.name]
        report.count("num_steps_dropped", branch.gauges.get("num_steps_buffered", 0))
        report.count("num_requests_lost", branch.gauges.get("num_requests_in_flight", 0))
        branch.gauges = report.gauges[failure.name] = {}
        try:
            confirm_ray()
            branch.supervisor.fail(failure._replace(fatal=failure.fatal or self._config.deterministic))
            report.count("num_aggregation_worker_restarts")
        except (WorkerError, ResourceError) as error:
            report.error = error

    def _running(self) -> dict[str, Branch]:
        return {name: branch for name, branch in self.branches.items() if not branch.supervisor.stopped}

    def _answers(self, refs: Mapping[str, Ref]) -> dict[str, bytes]:
        """Those of the actors that are neither dead nor frozen, and that Ray still reaches."""
        starting = any(self.branches[name].supervisor.ready_at is None for name in refs)
        deadline = time.monotonic() + self._timeout_s + starting * self._config.worker_start_timeout_s
        awaited, answers = {ref: name for name, ref in refs.items()}, {}
        while awaited and time.monotonic() < deadline:
            try:
                for ref in patiently(lambda: ready(awaited, _TICK_S)):
                    name = awaited.pop(ref)
                    answers[name] = ray.get(ref, timeout=self._timeout_s)
            except ray.exceptions.RayTaskError as error:
                raise WorkerError(f"{name} failed: {error}") from error
            except ray.exceptions.RayError:
                continue  # It is lost, which its next request will tell of.
            except (ResourceError, OSError):
                break
        return answers

    def rings(self) -> list[RingState]:
        """Any thread may call it. A ring that is lost is given as its replacement has it."""
        with self._calling:
            running = self._running().items() if ray.is_initialized() else ()
            refs = {name: branch.supervisor.actor.ring.remote(branch.take_receipts()) for name, branch in running}
        answers, rings = self._answers(refs), []
        for index, (name, branch) in enumerate(self.branches.items()):
            if name in answers:
                rings.append(pickle.loads(answers[name]))
            elif mixer := make_mixer(self._config, index, len(self.branches)):
                logger.warning("%s is lost, so the saved replay lacks its share, demonstrations apart.", name)
                rings.append(branch.pinned()._replace(random_state=mixer.ring.state().random_state))
        return rings

    def add_to_rings(self, rings: Sequence[RingState]) -> dict[str, int]:
        """Any thread may call it. Returns the size of each ring whose actor answered."""
        confirm_ray()
        refs: dict[str, Ref] = {}
        with self._calling:
            for (name, branch), ring in zip(self.branches.items(), rings, strict=True):
                branch.kept += ring.kept
                branch.kept_share = branch.kept_share if ring.share is None else ring.share
                if not branch.supervisor.stopped:
                    refs[name] = branch.supervisor.actor.load.remote(pickle.dumps(ring, 5))
        answers = self._answers(refs)
        check_ray()
        for name, ring in zip(self.branches, rings, strict=True):
            if ring.fragments and name not in answers:
                logger.warning("%s is lost, and with it its share of the replay that was being loaded.", name)
        return {name: pickle.loads(size) for name, size in answers.items()}

    def retire(self, policy_id: str, serial: int) -> dict[str, int]:
        """Any thread may call it. Returns the size of each ring whose actor answered."""
        confirm_ray()
        with self._calling:
            running = self._running().items()
            refs = {name: branch.supervisor.actor.retire.remote(policy_id, serial) for name, branch in running}
        return {name: pickle.loads(size) for name, size in self._answers(refs).items()}

    def wait_for_answers(self) -> None:
        """An actor gets this behind the requests in flight to it."""
        running = self._running().items()
        self._answers({name: branch.supervisor.actor.wait_for_answers.remote() for name, branch in running})

    def is_idle(self) -> bool:
        return self._requests.is_idle()

    def waiting_for(self) -> list[str]:
        return [
            f"{worker}, through {name}" for name, branch in self.branches.items() for worker in list(branch.workers)
        ]

    def close(self) -> None:
        self._requests.close()
        kill([branch.supervisor.actor for branch in self.branches.values()])
