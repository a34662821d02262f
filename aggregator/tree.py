"""TreeAggregator: batches are assembled by aggregation actors."""

from collections.abc import Sequence
from typing import Any

from headrace.aggregator.base import BaseAggregator
from headrace.aggregator.config import Options
from headrace.aggregator.serving.session import Report
from headrace.aggregator.sources.actors import RaySource, check_ray
from headrace.aggregator.sources.inline import Source
from headrace.aggregator.sources.tree import TreeRoute
from headrace.core.interfaces import Workers
from headrace.replay.ring import RingState
from headrace.weights.snapshot import Snapshot


class TreeAggregator(BaseAggregator):
    """SimpleAggregator's options and promises, for many workers.

    `num_aggregation_workers` actors each sample from a share of the workers and keep a share of the replay slots,
    so the learner's process makes one call a batch instead of one a fragment.
    """

    def __init__(self, workers: Workers, num_aggregation_workers: int, *args: Any, **options: Any) -> None:
        parsed = Options.parse("TreeAggregator", *args, **options)
        parsed.check_tree(num_aggregation_workers, inline=getattr(workers, "_inline_worker", None) is not None)
        self._num_rings = num_aggregation_workers
        super().__init__(workers, parsed)

    def _open(self, snapshot: Snapshot) -> tuple[Source, None]:
        check_ray()
        self._route = TreeRoute(self._options, self._num_rings)
        return RaySource(self._workers, self._options, self._run, snapshot, self._route), None

    def _rings(self) -> list[RingState]:
        return self._pipeline.errand(self._route.rings)

    def _add_to_rings(self, rings: Sequence[RingState]) -> None:
        def add() -> None:
            self._route.add_to_rings(rings)
            self._pipeline.absorb(Report())

        self._pipeline.errand(add)
