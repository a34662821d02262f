"""TreeAggregator: fragments are gathered by aggregation actors."""

from typing import Unpack

from headrace.aggregator.config import AggregatorConfig, AggregatorOptions
from headrace.aggregator.stream import SampleStream
from headrace.core import limits
from headrace.core.checks import refuse_unknown, whole_number
from headrace.core.interfaces import BatchT, Workers


class TreeAggregator(SampleStream[BatchT]):
    """`SimpleAggregator`'s options, methods and promises, for many workers.

    Aggregation actors each sample from a share of the workers and join their fragments, so the learner's process makes
    one call a batch instead of one a fragment. Their queues add policy lag, so use a tree only once that process is
    short of CPU. The actors reserve no CPUs, are replaced if they fail, and end with `close()`. Replay stays in the
    learner's process.

    Args:
        workers: As for `SimpleAggregator`, but not a WorkerSet with `num_workers=0`.
        num_aggregation_workers: How many aggregation actors there are.
        *args: `SimpleAggregator`'s positional options, in its order.
        **options: `SimpleAggregator`'s keywords.
    """

    def __init__(
        self,
        workers: Workers[BatchT],
        num_aggregation_workers: int,
        *args: float,
        **options: Unpack[AggregatorOptions],
    ) -> None:
        refuse_unknown("TreeAggregator", options, AggregatorOptions.__annotations__)
        config = AggregatorConfig(*args, **options)  # type: ignore[arg-type]
        num_aggregation_workers = whole_number("num_aggregation_workers", num_aggregation_workers, 1, limits.ACTORS)
        super().__init__(workers, config, num_aggregation_workers)
