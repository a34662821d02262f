"""Who the workers are: greets the new ones, and replaces or drops those that fail."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import ray

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.serving import calls
from headrace.aggregator.serving.session import Progress
from headrace.aggregator.sources.links import Endpoint
from headrace.aggregator.task_pool import Ref, ready
from headrace.cluster.actors import this_node
from headrace.cluster.supervisor import Supervisor
from headrace.core.errors import WorkerError
from headrace.core.interfaces import Actor, Fleet
from headrace.core.report import Failure, Outage, Report
from headrace.weights.broadcaster import Broadcaster

logger = logging.getLogger("headrace")

_LOOK_EVERY_S = 5.0
_RESTARTS_BEFORE_ANY_FRAGMENT = 2


@dataclass
class _Worker:
    supervisor: Supervisor[Actor]
    token: str
    reply: Ref
    looked_at: float = field(default_factory=time.monotonic)
    shortage: str | None = None
    """What it cannot start without."""


class Roster:
    def __init__(self, fleet: Fleet, config: AggregatorConfig, progress: Progress, weights: Broadcaster) -> None:
        self.workers: dict[str, _Worker] = {}
        self.starting: list[str] = []
        """Those that are yet to reply to their greeting, or to be replaced."""
        self._fleet, self._config, self._weights = fleet, replace(config, resume_from=None), weights
        self._progress = progress
        self._indices: dict[Actor, int] = {}
        """Of the actors that the fleet does not number."""
        self._greetings = Counter[str]()
        self._any_delivered = False

    def change(self, added: Sequence[Actor], removed: Sequence[Actor] | None) -> list[str]:
        """Returns the names of the workers that left. With `removed=None`, all but `added` leave."""
        present = {worker.supervisor.actor: name for name, worker in self.workers.items()}
        leaving = [
            name for actor, name in present.items() if (actor not in added if removed is None else actor in removed)
        ]
        for name in leaving:
            self._forget(name)
        limits = self._config.max_worker_restarts, self._config.worker_start_timeout_s
        for actor in dict.fromkeys(added):
            if actor not in present:
                self._greet(Supervisor(actor, self._fleet.stop, self._fleet.replace, *limits))
        return leaving

    def _index_of(self, actor: Actor) -> int:
        if index := self._fleet.index_of(actor) or self._indices.get(actor):
            return index
        taken = [self._fleet.index_of(member) or 0 for member in self._fleet.members()]
        return self._indices.setdefault(actor, max([0, *taken, *self._indices.values()]) + 1)

    def _greet(self, supervisor: Supervisor[Actor]) -> None:
        actor = supervisor.actor
        index = self._index_of(actor)
        name, token, start = f"worker {index} ({actor!r})", uuid.uuid4().hex, self._progress.start_of(index)
        self._greetings[name] += 1
        if (count := self._greetings[name]) > 1:  # Word from its earlier session may still be on the way.
            name += f", added {count} times,"
        greeting = calls.Greeting(name, token, self._config, start, this_node(), self._weights.shared.address)
        self.workers[name] = _Worker(supervisor, token, supervisor.actor.__ray_call__.remote(calls.greet, greeting))
        self.starting.append(name)

    def _forget(self, name: str) -> None:
        del self.workers[name]
        if name in self.starting:
            self.starting.remove(name)

    def advance(self, report: Report) -> list[Endpoint]:
        """Returns the workers that have become ready, and adds to `report` those that never will."""
        for name in list(self.starting):
            if (supervisor := self.workers[name].supervisor).restart_if_due():
                self._forget(name)
                if not supervisor.stopped:
                    self._greet(supervisor)
        greeted = {
            self.workers[name].reply: name for name in self.starting if not self.workers[name].supervisor.stopped
        }
        replied = set(ready(greeted))
        for reply, name in greeted.items():
            if reply not in replied and (late := self._late_start(name)):
                report.failures.append(late)
        if self._config.deterministic and len(replied) < len(greeted):
            return []  # They join together, so that their order does not depend on who started first.
        admitted = [self._admit(name, report) for reply, name in greeted.items() if reply in replied]
        return [endpoint for endpoint in admitted if endpoint]

    def _late_start(self, name: str) -> Failure | None:
        """While others sample, one that the cluster has no room for is tried again and again."""
        worker = self.workers[name]
        late = worker.supervisor.late_start(name)
        if not late and time.monotonic() - worker.looked_at < _LOOK_EVERY_S:
            return None
        shortage = self._fleet.shortage(worker.supervisor.actor, late is not None)
        at_work = len(self.workers) - len(self.starting)
        if shortage and not (late or worker.shortage):
            logger.warning("Going on with %d workers, while %s cannot start: %s.", at_work, name, shortage)
        worker.looked_at, worker.shortage = time.monotonic(), shortage
        if not (late and shortage):
            return late
        if at_work:
            worker.supervisor.in_a_row = 0
        return late._replace(reason=f"{late.reason} Resources are short: {shortage}.")

    def waiting_for(self) -> list[str]:
        starting = {name: worker.shortage for name in list(self.starting) if (worker := self.workers.get(name))}
        return [f"{name}, which is starting" + (f": {why}" if why else "") for name, why in starting.items()]

    def _admit(self, name: str, report: Report) -> Endpoint | None:
        worker = self.workers[name]
        actor = worker.supervisor.actor
        try:
            reply: calls.Reply = ray.get(worker.reply)
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            report.failures.append(Failure(name, f"could not start: {error}", fatal))
            return None
        if reply.needs_remote_weights:
            worker.reply = actor.__ray_call__.remote(
                calls.use_remote_weights, worker.token, self._weights.remote(), reply
            )
            return None
        self.starting.remove(name)
        worker.supervisor.note_ready()
        return Endpoint(name, actor, worker.token, reply.fetches_weights, reply.runs_calls_in_order, reply.channel)

    def name_of(self, actor: Actor) -> str | None:
        """None unless it is at work."""
        found = (name for name, worker in self.workers.items() if worker.supervisor.actor == actor)
        return next((name for name in found if name not in self.starting), None)

    def note_deliveries(self, recording: Mapping[str, int | Outage]) -> None:
        for name, news in recording.items():
            if not isinstance(news, Outage) and (worker := self.workers.get(name)):
                self._any_delivered = True
                worker.supervisor.note_delivery()

    def fail(self, failure: Failure, report: Report) -> None:
        """Replaces the worker, or drops it, or raises WorkerError."""
        name, worker = failure.name, self.workers.get(failure.name)
        message = f"{name} {failure.reason.rstrip()}"
        if worker and not worker.supervisor.stopped:
            self._forget(name)
        if failure.fatal:
            raise WorkerError(message)
        if worker is None or worker.supervisor.stopped:
            return
        if self._config.deterministic:
            raise WorkerError(f"{message}\nWith deterministic=True a lost worker is not replaced.")
        if self._fleet.can_replace(worker.supervisor.actor):
            hopeless = not (self._any_delivered or self._config.restarts_were_chosen or worker.shortage)
            if hopeless and (restarts := worker.supervisor.in_a_row) >= _RESTARTS_BEFORE_ANY_FRAGMENT:
                advice = "Set max_worker_restarts to try for longer."
                reason = f"{failure.reason.rstrip()}\nIt failed {restarts + 1} times before any fragment came. {advice}"
                failure = failure._replace(reason=reason, fatal=True)
            worker.supervisor.fail(failure)
            report.count("num_worker_restarts")
            self.workers[name] = worker
            self.starting.append(name)
        elif self.workers:
            logger.warning("Going on with %d workers, without %s", len(self.workers), message)
        else:
            raise WorkerError(f"{message}\nIt was the last worker, and only a WorkerSet's can be rebuilt.")

    def close(self) -> None:
        """Waits for nobody: a worker gets this ahead of any later call from this process."""
        for worker in list(self.workers.values()):
            if not worker.supervisor.stopped and ray.is_initialized():
                worker.supervisor.actor.__ray_call__.remote(calls.dismiss, worker.token)
