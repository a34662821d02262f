"""Fragments from Ray actors."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

import ray

from headrace.aggregator.config import Options
from headrace.aggregator.serving.session import Report
from headrace.aggregator.sources.inline import count_sampled
from headrace.aggregator.sources.requests import Member, Requests, submit_sample
from headrace.aggregator.sources.roster import Roster
from headrace.core.errors import ResourceError
from headrace.weights.shared import Board
from headrace.weights.snapshot import Snapshot

_WAIT_WHILE_STARTING_S = 0.01


class Route(Protocol):
    """How requests reach the workers that are ready: straight, or through aggregation actors."""

    def add(self, member: Member) -> None: ...

    def remove(self, name: str, report: Report) -> None: ...

    def issue(self, snapshot: Snapshot) -> None: ...

    def poll(self, timeout: float) -> Report: ...

    def gauges(self) -> dict[str, int]: ...

    def waiting_for(self) -> list[str]: ...

    def close(self) -> None: ...


class DirectRoute:
    def __init__(self, options: Options) -> None:
        self.requests = Requests(submit_sample, in_turn=options.deterministic)

    def add(self, member: Member) -> None:
        self.requests.add(member)

    def remove(self, name: str, report: Report) -> None:
        report.count("num_requests_lost", self.requests.remove(name))

    def issue(self, snapshot: Snapshot) -> None:
        self.requests.issue(snapshot)

    def poll(self, timeout: float) -> Report:
        return count_sampled(self.requests.poll(timeout))

    def gauges(self) -> dict[str, int]:
        return {"num_requests_in_flight": self.requests.in_flight}

    def waiting_for(self) -> list[str]:
        return self.requests.waiting_for()

    def close(self) -> None:
        for name in list(self.requests.members):
            self.requests.remove(name)


def check_ray() -> None:
    # Any call to a Ray that was shut down would start a new one, with its defaults.
    if not ray.is_initialized():
        raise ResourceError("Ray was shut down while the aggregator was open. Close the aggregator first.")


class RaySource:
    """Joins the roster of workers, the route to them and the board of weights."""

    def __init__(self, workers: Any, options: Options, run: int, snapshot: Snapshot, route: Route) -> None:
        check_ray()
        self._route = route
        self._snapshot = snapshot
        self._board = Board()
        self._publishing = threading.Lock()
        self._roster = Roster(workers, options, run, self._board.address, self._serve_weights)
        self._roster.change(list(workers.remote_workers()), [])

    def _serve_weights(self, needs_actor: bool) -> Any:
        with self._publishing:
            if needs_actor:
                return self._board.actor(self._snapshot)
            self._board.share(self._snapshot)
            return None

    def publish(self, snapshot: Snapshot) -> None:
        check_ray()
        with self._publishing:
            self._board.post(snapshot)
            self._snapshot = snapshot

    def request(self) -> None:
        check_ray()
        self._route.issue(self._snapshot)

    def poll(self, timeout: float) -> Report:
        check_ray()
        self._board.remind(self._snapshot)
        if not self._roster.starting:
            return self._route.poll(timeout)
        report = self._route.poll(min(timeout, _WAIT_WHILE_STARTING_S))
        for member in self._roster.advance(report):
            self._route.add(member)
        return report

    def settle(self, report: Report) -> Report:
        self._roster.note_work(report.heard_from)
        settled = Report()
        for failure in report.failures:
            self._route.remove(failure.name, settled)
            self._roster.fail(failure, settled)
        return settled

    def change(self, added: Sequence[Any], removed: Sequence[Any]) -> Report:
        check_ray()
        report = Report()
        for name in self._roster.change(added, removed):
            self._route.remove(name, report)
            report.recording[name] = 0
        return report

    def handles(self) -> list[Any]:
        return self._roster.handles()

    def gauges(self) -> dict[str, int]:
        return self._route.gauges() | {"num_workers": len(self._roster.seats)}

    def waiting_for(self) -> list[str]:
        return [f"{seat.name}, which is starting" for seat in list(self._roster.starting)] + self._route.waiting_for()

    def close(self) -> None:
        self._route.close()
        self._roster.close()
        with self._publishing:
            self._board.close()
