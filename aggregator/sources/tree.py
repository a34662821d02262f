"""The root's view of its aggregation actors."""

import logging
import pickle
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from headrace.aggregator.config import Options
from headrace.aggregator.serving.session import Failure, Report
from headrace.aggregator.sources.aggregation_worker import AggregationWorker
from headrace.aggregator.sources.requests import Member, Requests
from headrace.cluster.supervisor import RestartBudget
from headrace.core.errors import WorkerError
from headrace.replay.ring import RingState
from headrace.weights.shared import helper_class
from headrace.weights.snapshot import Snapshot

logger = logging.getLogger("headrace")

_BATCHES_IN_FLIGHT = 2
_SHORTEST_TIMEOUT_S = 5.0


@dataclass(eq=False)
class _Branch:
    share: int
    budget: RestartBudget
    handle: Any = None
    """None between a failure and the restart."""
    restart_at: float = 0.0
    workers: dict[str, Member] = field(default_factory=dict)
    gauges: dict[str, int] = field(default_factory=dict)
    started: Any = None
    """A ref that is ready once the actor is."""
    start_deadline: float = 0.0

    @property
    def name(self) -> str:
        return f"aggregation actor {self.share}"


class TreeRoute:
    """Shares the workers among the actors, and replaces an actor that is lost."""

    def __init__(self, options: Options, num_branches: int) -> None:
        self._options = replace(options, resume_from=None)
        self._actor_class = helper_class(AggregationWorker)
        self._requests = Requests(self._submit, in_turn=options.deterministic)
        self._timeout_s = max(options.sample_timeout_s, _SHORTEST_TIMEOUT_S)
        if options.deterministic:  # Then an actor answers only once it has a whole batch.
            self._timeout_s *= 1 + options.train_batch_size / options.rollout_fragment_length
        self._branches = [_Branch(share, RestartBudget(options.max_worker_restarts)) for share in range(num_branches)]
        self._by_name = {branch.name: branch for branch in self._branches}
        for branch in self._branches:
            self._start(branch)

    def _start(self, branch: _Branch) -> None:
        branch.handle = self._actor_class.remote(branch.name, self._options, branch.share, len(self._branches))
        branch.started = branch.handle.__ray_ready__.remote()
        branch.start_deadline = time.monotonic() + self._options.worker_start_timeout_s
        for member in branch.workers.values():
            branch.handle.add.remote(member)

    def _submit(self, member: Member, snapshot: Snapshot) -> Any:
        workers = self._by_name[member.name].workers.values()
        if snapshot.version == member.version_sent or all(worker.fetches_weights for worker in workers):
            return member.handle.next_batch.remote()
        member.version_sent = snapshot.version
        return member.handle.next_batch.remote(snapshot)

    def add(self, member: Member) -> None:
        branch = min(self._branches, key=lambda branch: len(branch.workers))
        branch.workers[member.name] = member
        if branch.handle is not None:
            branch.handle.add.remote(member)

    def remove(self, name: str, report: Report) -> None:
        for branch in self._branches:
            if branch.workers.pop(name, None) and branch.handle is not None:
                branch.handle.remove.remote(name)

    def issue(self, snapshot: Snapshot) -> None:
        for branch in self._branches:
            member = self._requests.members.get(branch.name)
            if member is None and branch.workers and branch.handle is not None and self._may_ask(branch):
                member = Member(branch.name, branch.handle, _BATCHES_IN_FLIGHT, self._timeout_s)
                self._requests.add(member)
            if member is None:
                continue
            # One without workers is asked only until it has handed over what it held.
            busy = branch.workers or any(branch.gauges.get(k) for k in ("num_steps_buffered", "num_requests_in_flight"))
            if not busy and not member.refs:
                self._requests.remove(branch.name)
            member.max_in_flight = _BATCHES_IN_FLIGHT if busy else 0
        self._requests.issue(snapshot)

    def _may_ask(self, branch: _Branch) -> bool:
        """Not before it has started, or `sample_timeout_s` would run. In turn, all must have."""
        needed = self._branches if self._options.deterministic else [branch]
        return all(other.started is None for other in needed)

    def poll(self, timeout: float) -> Report:
        report = self._requests.poll(timeout)
        for name, gauges in report.gauges.items():
            self._by_name[name].gauges = gauges
            self._by_name[name].budget.note_work()
        now = time.monotonic()
        for branch in self._branches:
            if branch.handle is None:
                if now >= branch.restart_at:
                    self._start(branch)
            elif branch.started is not None:
                # If it died instead, the first request says so.
                if ray.wait([branch.started], timeout=0)[0]:
                    branch.started = None
                elif now > branch.start_deadline:
                    reason = f"did not start in {self._options.worker_start_timeout_s:g} s (worker_start_timeout_s)."
                    report.failures.append(Failure(branch.name, reason, False))
        report.failures = [self._replace(f, report) if f.name in self._by_name else f for f in report.failures]
        return report

    def _replace(self, failure: Failure, report: Report) -> Failure:
        branch = self._by_name[failure.name]
        report.count("num_steps_dropped", branch.gauges.get("num_steps_buffered", 0))
        report.count("num_requests_lost", branch.gauges.get("num_requests_in_flight", 0))
        ray.kill(branch.handle)
        branch.handle, branch.started, branch.gauges = None, None, {}
        pause = None if failure.fatal or self._options.deterministic else branch.budget.spend()
        if pause is None:
            branch.restart_at = float("inf")
            return failure._replace(fatal=True)
        logger.warning("Restart %d of %d: %s %s", branch.budget.used, branch.budget.limit, *failure[:2])
        report.count("num_aggregation_worker_restarts")
        branch.restart_at = time.monotonic() + pause
        return failure

    def _ask_all(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Each actor's answer; None from one that is lost, along with its ring."""
        refs = [
            branch.handle and getattr(branch.handle, method).remote(*given)
            for branch, given in zip(self._branches, arguments, strict=True)
        ]
        answers: list[Any] = []
        for branch, ref in zip(self._branches, refs, strict=True):
            try:
                answers.append(ref and ray.get(ref, timeout=self._options.worker_start_timeout_s))
            except ray.exceptions.RayActorError:
                answers.append(None)
            except ray.exceptions.RayError as error:
                raise WorkerError(f"{branch.name} could not hand over or take its replay buffer: {error}") from error
        return answers

    def rings(self) -> list[RingState]:
        return [pickle.loads(ring) for ring in self._ask_all("ring", [()] * len(self._branches)) if ring]

    def add_to_rings(self, rings: Sequence[RingState]) -> None:
        answers = self._ask_all("load", [(pickle.dumps(ring, 5),) for ring in rings])
        for branch, replay_bytes in zip(self._branches, answers, strict=True):
            if replay_bytes is None:
                raise WorkerError(f"{branch.name} died while its replay buffer was being filled.")
            branch.gauges["replay_bytes"] = replay_bytes

    def gauges(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for branch in self._branches:
            total.update(branch.gauges)
        return total

    def waiting_for(self) -> list[str]:
        return [f"{name}, through {branch.name}" for branch in self._branches for name in list(branch.workers)]

    def close(self) -> None:
        for branch in self._branches:
            self._requests.remove(branch.name)
            if branch.handle is not None and ray.is_initialized():
                ray.kill(branch.handle)
            branch.handle = None
