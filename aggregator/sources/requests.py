"""Keeps requests in flight to a set of actors, reads the answers in order, and notices who is lost."""

import pickle
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import ray

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving.calls import Request
from headrace.aggregator.task_pool import Ref, TaskPool, ready
from headrace.core.interfaces import Actor, Snapshot, WeightsReader
from headrace.core.report import Failure, Report
from headrace.weights.remote import StoredBlob, for_ray

_CHECK_DEADLINES_EVERY_S = 0.05


class Endpoint(NamedTuple):
    """An actor that is ready for requests."""

    name: str
    actor: Actor
    token: str = ""
    fetches_weights: bool = False
    runs_calls_in_order: bool = True


def submit_sample(worker: Endpoint, weights: Snapshot | None) -> Ref:
    parts = weights.parts if weights else {}
    large = {key: part.content.ref for key, part in parts.items() if isinstance(part.content, StoredBlob)}
    small = weights and Snapshot(weights.version, {key: part for key, part in parts.items() if key not in large})
    ref: Ref = worker.actor.__ray_call__.remote(
        Request(worker.name, worker.token, small, tuple(large)), *large.values()
    )
    return ref


@dataclass(eq=False)
class _Link:
    endpoint: Endpoint
    version_sent: int = -1
    deadline: float = 0.0
    """For its oldest request."""


class Requests:
    """A Source whose actors come and go. One that does not fetch its weights gets those it lacks with a request.

    With `in_turn`, answers are read one at a time, actor after actor, whichever is ready first.
    """

    def __init__(
        self,
        weights: WeightsReader,
        max_in_flight: int,
        timeout_s: float,
        in_turn: bool,
        submit: Callable[[Endpoint, Snapshot | None], Ref] = submit_sample,
    ) -> None:
        self.pool: TaskPool[str] = TaskPool(max_in_flight)
        self._weights, self._timeout_s, self._in_turn, self._submit = weights, timeout_s, in_turn, submit
        self._links: dict[str, _Link] = {}
        self._turns: deque[str] = deque()
        self._checked = 0.0

    @classmethod
    def to_workers(cls, weights: WeightsReader, config: AggregatorConfig) -> "Requests":
        return cls(
            weights, config.max_sample_requests_in_flight_per_worker, config.sample_timeout_s, config.deterministic
        )

    @property
    def names(self) -> Collection[str]:
        return self._links

    def add(self, endpoint: Endpoint) -> None:
        self._links[endpoint.name] = _Link(endpoint)
        self._turns.append(endpoint.name)

    def remove(self, name: str, report: Report) -> None:
        """Counts the requests that are given up."""
        if self._links.pop(name, None):
            self._turns.remove(name)
            report.count("num_requests_lost", len(self.pool.in_flight(name)))
            self.pool.reset_workers(self._links)

    def request(self, skip: Collection[str] = ()) -> None:
        for name, link in self._links.items():
            while name not in skip and self.pool.has_room(name):
                if not self.pool.in_flight(name):
                    link.deadline = time.monotonic() + self._timeout_s
                elif not link.endpoint.runs_calls_in_order:
                    break  # It would mix up both the fragments' order and their weights.
                newer = None if link.endpoint.fetches_weights else self._weights.newer_than(link.version_sent)
                self.pool.add(name, self._submit(link.endpoint, newer and for_ray(newer)))
                link.version_sent = newer.version if newer else link.version_sent

    def poll(self, timeout: float) -> Report:
        """An actor that fails is removed."""
        report = Report()
        awaited = list(self._turns)[: 1 if self._in_turn else None]
        oldest = {refs[0]: name for name in awaited if (refs := self.pool.in_flight(name))}
        if not oldest:
            time.sleep(timeout)
        for ref in ready(oldest, timeout):
            self._turns.rotate(-1)
            self._read(oldest.pop(ref), ref, report)
        now = time.monotonic()
        if now - self._checked > _CHECK_DEADLINES_EVERY_S:
            self._checked = now
            for ref, name in oldest.items():
                if now > self._links[name].deadline and not ready([ref]):
                    self._fail(Failure(name, f"gave no answer in {self._timeout_s:g} s (sample_timeout_s)."), report)
        return report

    def _read(self, name: str, ref: Ref, report: Report) -> None:
        try:
            answer: Report = pickle.loads(ray.get(ref, timeout=self._timeout_s))
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            self._fail(Failure(name, f"{'failed' if fatal else 'died'}: {error}", fatal), report)
            return
        report.extend(answer)
        if any(failure.name == name for failure in answer.failures):
            self.remove(name, report)
        else:
            self.pool.remove(ref)
            self._links[name].deadline = time.monotonic() + self._timeout_s

    def _fail(self, failure: Failure, report: Report) -> None:
        report.failures.append(failure)
        self.remove(failure.name, report)

    def waiting_for(self) -> list[str]:
        return [name for name in list(self._links) if self.pool.in_flight(name)]

    def close(self) -> None:
        for name in list(self._links):
            self.remove(name, Report())
