"""Fragments from Ray actors."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Generic

import ray

from headrace.aggregator.config import AggregatorConfig
from headrace.aggregator.members import ActiveMembers
from headrace.aggregator.serving.session import StreamPosition
from headrace.aggregator.sources.requests import RequestOptions, Requests
from headrace.aggregator.sources.roster import Link, Roster, Route
from headrace.aggregator.sources.source import Demand, RemoteSource, Waker
from headrace.aggregator.sources.tree import Tree
from headrace.cluster.health import check_ray, explained, watching, without_rays_errors
from headrace.cluster.ray_session import current_session
from headrace.core.codec.items import NEVER_STALE
from headrace.core.errors import ResourceError, WorkerError
from headrace.core.interfaces import FleetSpec, WeightsChannel
from headrace.core.process.stages import Span
from headrace.core.report import Report
from headrace.weights.broadcaster import Broadcaster

# Asking Ray about a starting worker costs as much as a small fragment, and the start may take for ever. So it is not
# asked at each poll.
_LOOK_WHILE_STARTING_S = 0.01
_LOOK_AT_MEMBERS_S = 0.05


def open_actor_source(
    active: ActiveMembers,
    spec: FleetSpec,
    config: AggregatorConfig,
    position: StreamPosition,
    num_aggregation_workers: int,
    clock: Callable[[], float],
) -> tuple[RemoteSource, WeightsChannel]:
    """The source, and the channel from which its workers get their weights. The caller closes both."""
    options = RequestOptions(
        config.sample_timeout_s,
        config.steps_per_permit(spec),
        in_turn=config.deterministic,
        clock=clock,
        waits_for_all=spec.steps_as_ready,
        polls_seldom=config.deterministic,
    )
    with ExitStack() as on_failure, without_rays_errors():
        cleanup = on_failure.enter_context(ExitStack())
        cleanup.enter_context(watching())
        check_ray()
        waker = Waker()
        cleanup.callback(waker.close)
        weights = Broadcaster(config.worker_start_timeout_s)
        on_failure.callback(weights.close)
        route: Route[Any]
        if num_aggregation_workers:
            with current_session():
                route = Tree(weights, config, options, waker, num_aggregation_workers)
        else:
            route = Requests(weights, options, waker, for_channel=weights.shared_index)
        roster = Roster[Any](active, config, position, weights, route)
        cleanup.callback(roster.close)
        on_failure.pop_all()
    return ActorSource[Any](roster, route, waker, cleanup), weights


class ActorSource(RemoteSource, Generic[Link]):
    """Samples from the roster's workers: directly, or through a tree of aggregation actors."""

    def __init__(self, roster: Roster[Link], route: Route[Link], waker: Waker, cleanup: ExitStack) -> None:
        self._roster = roster
        self._route = route
        self._waker = waker
        self._cleanup = cleanup
        self._session = current_session()
        self._unsent: Report | None = None
        """The news of workers that have left, which the next `poll` passes on."""
        self._advanced_at = 0.0
        self._looked_at_members_at = 0.0

    def wake(self) -> None:
        self._waker.wake()

    def check_health(self) -> None:
        self._session.check()
        check_ray()

    def request(self, demand: Demand | None) -> None:
        check_ray()
        try:
            with self._session:
                self._follow_roster()
                self._route.request(self._roster.links(), demand)
        except (OSError, ray.exceptions.RayError) as error:
            raise explained(error) from error

    def _follow_roster(self) -> None:
        if self._roster.is_behind:
            self._unsent = self._unsent or Report()
            self._roster.follow(self._unsent)

    def poll(self, timeout: float) -> Report:
        check_ray()
        try:
            with self._session:
                return self._poll(timeout)
        except (OSError, ray.exceptions.RayError) as error:
            raise explained(error) from error

    def _poll(self, timeout: float) -> Report:
        roster = self._roster
        if roster.has_starting:
            timeout = min(timeout, _LOOK_WHILE_STARTING_S)
        report = self._route.poll(roster.links(), timeout)
        now = time.monotonic()
        if roster.has_starting and now - self._advanced_at >= _LOOK_WHILE_STARTING_S:
            self._advanced_at = now
            roster.advance(report)
        if now - self._looked_at_members_at >= _LOOK_AT_MEMBERS_S:
            self._looked_at_members_at = now
            self._follow_roster()  # `request` follows the roster too, but is not called while the queue is full.
            report.failures += roster.found_dead()
        if self._unsent:
            report.extend(self._unsent)
            self._unsent = None
        roster.note_deliveries(report)
        for failure in report.failures:
            try:
                roster.fail(failure, report)
            except (WorkerError, ResourceError) as error:
                report.error = report.error or error
        report.gauges = self._route.gauges()
        return report

    def awaited(self) -> dict[str, int]:
        starting = self._roster.starting() if self._roster.has_starting else []
        return dict.fromkeys(starting, NEVER_STALE) | self._route.awaited(self._roster.links())

    def settle(self) -> None:
        with self._session, without_rays_errors():
            self._route.settle()

    def spans(self, start: float, end: float) -> dict[int, list[Span]]:
        with self._session, without_rays_errors():
            return self._roster.spans(start, end)

    def close(self) -> None:
        self._cleanup.close()
