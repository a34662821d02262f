"""Who the workers are: greets the new ones, and replaces or drops those that fail."""

import itertools
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from headrace.aggregator.config import Options
from headrace.aggregator.serving import calls
from headrace.aggregator.serving.session import Failure, Report
from headrace.aggregator.sources.requests import Member
from headrace.cluster.supervisor import RestartBudget
from headrace.core.errors import WorkerError
from headrace.weights.shared import Address

logger = logging.getLogger("headrace")


@dataclass(eq=False)
class Seat:
    """A worker's place, which its replacements inherit."""

    handle: Any
    budget: RestartBudget
    name: str = ""
    token: str = ""
    greeting: Any = None
    deadline: float = 0.0
    """For the greeting to come back, or, if `lost`, for the replacement to start."""
    lost: bool = False


class Roster:
    """`serve_weights(needs_actor)` is called for each worker that fetches its weights, and returns that actor."""

    def __init__(
        self, workers: Any, options: Options, run: int, board: Address, serve_weights: Callable[[bool], Any]
    ) -> None:
        self.seats: dict[str, Seat] = {}
        self.starting: list[Seat] = []
        self._workers = workers
        self._options = replace(options, resume_from=None)
        self._run = run
        self._board = board
        self._serve_weights = serve_weights
        self._numbers = itertools.count()

    def handles(self) -> list[Any]:
        return [seat.handle for seat in self.seats.values()]

    def change(self, added: Sequence[Any], removed: Sequence[Any]) -> list[str]:
        """Returns the names of the workers that left."""
        leaving = [seat for seat in self.seats.values() if seat.handle in removed]
        for seat in leaving:
            self._unseat(seat)
        present = set(self.handles())
        for handle in dict.fromkeys(added):
            if handle not in present:
                self._greet(Seat(handle, RestartBudget(self._options.max_worker_restarts)))
        return [seat.name for seat in leaving]

    def _greet(self, seat: Seat) -> None:
        seat.name, seat.lost = f"worker {next(self._numbers)} ({seat.handle!r})", False
        seat.token = uuid.uuid4().hex
        arguments = seat.name, seat.token, self._options, self._run, self._board
        seat.greeting = seat.handle.__ray_call__.remote(calls.greet, *arguments)
        seat.deadline = time.monotonic() + self._options.worker_start_timeout_s
        self.seats[seat.name] = seat
        self.starting.append(seat)

    def _unseat(self, seat: Seat) -> None:
        del self.seats[seat.name]
        if seat in self.starting:
            self.starting.remove(seat)

    def advance(self, report: Report) -> list[Member]:
        """Returns the workers that have become ready, and adds to `report` those that never will."""
        now = time.monotonic()
        for seat in [seat for seat in self.starting if seat.lost and now >= seat.deadline]:
            self._unseat(seat)
            seat.handle = self._workers._replace(seat.handle)
            if seat.handle is not None:
                self._greet(seat)
        greeted = [seat for seat in self.starting if not seat.lost]
        refs = [seat.greeting for seat in greeted]
        ready = set(ray.wait(refs, num_returns=len(refs), timeout=0)[0]) if refs else set()
        for seat in greeted:
            if seat.greeting not in ready and now > seat.deadline:
                reason = f"did not start in {self._options.worker_start_timeout_s:g} s (worker_start_timeout_s)."
                report.failures.append(Failure(seat.name, reason, False))
        if self._options.deterministic and len(ready) < len(refs):
            return []  # They join together, so that their order does not depend on who started first.
        return [member for seat in greeted if seat.greeting in ready and (member := self._admit(seat, report))]

    def _admit(self, seat: Seat, report: Report) -> Member | None:
        try:
            greeting: calls.Greeting = ray.get(seat.greeting)
        except ray.exceptions.RayError as error:
            fatal = isinstance(error, ray.exceptions.RayTaskError)
            report.failures.append(Failure(seat.name, f"could not start: {error}", fatal))
            return None
        actor = self._serve_weights(greeting.needs_board_actor) if greeting.fetches_weights else None
        if greeting.needs_board_actor:
            seat.greeting = seat.handle.__ray_call__.remote(calls.use_board_actor, actor, greeting)
            return None
        self.starting.remove(seat)
        # An actor that runs calls side by side would mix up both the fragments' order and their weights.
        in_flight = self._options.max_sample_requests_in_flight_per_worker if greeting.runs_calls_in_order else 1
        timeout_s = self._options.sample_timeout_s
        return Member(seat.name, seat.handle, in_flight, timeout_s, greeting.fetches_weights, seat.token)

    def close(self) -> None:
        """Waits for nobody: a worker gets this ahead of any later call from this process."""
        for seat in list(self.seats.values()):
            if not seat.lost and ray.is_initialized():
                seat.handle.__ray_call__.remote(calls.dismiss, seat.token)

    def note_work(self, names: Sequence[str]) -> None:
        for name in names:
            if seat := self.seats.get(name):
                seat.budget.note_work()

    def fail(self, failure: Failure, report: Report) -> None:
        """Replaces the worker, or drops it, or raises."""
        seat = self.seats.get(failure.name)
        if seat and not seat.lost:
            self._unseat(seat)
        story = f"{failure.name} {failure.reason.rstrip()}"
        if failure.fatal:
            raise WorkerError(story)
        if seat is None or seat.lost:
            return
        if self._options.deterministic:
            raise WorkerError(f"{story}\nWith deterministic=True a lost worker is not replaced.")
        if not hasattr(self._workers, "_replace") or not self._workers._stop(seat.handle, failure.alive):
            if not self.seats:
                raise WorkerError(f"{story}\nIt was the last worker, and only a WorkerSet's can be rebuilt.")
            logger.warning("Going on with %d workers, without %s", len(self.seats), story)
            return
        pause = seat.budget.spend()
        if pause is None:
            raise WorkerError(f"{story}\nIt has used up max_worker_restarts={seat.budget.limit}.")
        logger.warning("Restart %d of %d in %.1f s: %s", seat.budget.used, seat.budget.limit, pause, story)
        report.count("num_worker_restarts")
        seat.lost, seat.deadline = True, time.monotonic() + pause
        self.seats[seat.name] = seat
        self.starting.append(seat)
