"""The two aggregators. They are one SampleStream, and differ in who gathers the fragments."""

from typing import Unpack

from headrace.aggregator.config import AggregatorConfig, AggregatorKeywords, AggregatorOptions
from headrace.aggregator.stream import SampleStream
from headrace.core import limits
from headrace.core.checks import refuse_unknown, whole_number
from headrace.core.interfaces import BatchT, Workers


class SimpleAggregator(SampleStream[BatchT]):
    """Joins the workers' fragments into train batches, mixes in replay, and keeps the workers' weights current.

    It assembles the batches in the learner's process, and starts sampling at once. `SampleStream` has its methods, and
    `sample_stream` explains the options that are not listed here. Closing it leaves the workers running.

    Args:
        workers: A `WorkerSet`, or any object with `local_worker()`, whose `get_weights()` gives the weights, and
            `remote_workers()`, which lists Ray actors that are each a `Worker`. Such actors are never replaced.
        rollout_fragment_length: The unrolls into which plain rows from your own actors are cut. A WorkerSet
            has a length of its own, and one that differs from it is refused.
        **options: The other keywords that `sample_stream` lists for batches, replay, throughput and faults, apart from
            those of the workers. `seed` is for the draws from replay. `deterministic=True` needs it, and a WorkerSet
            then needs its own too.

    Raises:
        OptionError: An option has a value that cannot work with these workers, or there are none.
        OptionTypeError: An option is unknown or of the wrong type, or `workers` is not as described.
        StorageError: `resume_from` cannot be read.
    """

    def __init__(
        self,
        workers: Workers[BatchT],
        max_sample_requests_in_flight_per_worker: int = AggregatorConfig.max_sample_requests_in_flight_per_worker,
        replay_proportion: float = AggregatorConfig.replay_proportion,
        replay_buffer_num_slots: int = AggregatorConfig.replay_buffer_num_slots,
        train_batch_size: int = AggregatorConfig.train_batch_size,
        rollout_fragment_length: int = AggregatorConfig.rollout_fragment_length,
        broadcast_interval: int = AggregatorConfig.broadcast_interval,
        **options: Unpack[AggregatorKeywords],
    ) -> None:
        refuse_unknown("SimpleAggregator", options, [*AggregatorOptions.__annotations__, "workers"])
        config = AggregatorConfig(
            max_sample_requests_in_flight_per_worker,
            replay_proportion,
            replay_buffer_num_slots,
            train_batch_size,
            rollout_fragment_length,
            broadcast_interval,
            **options,
        )
        super().__init__(workers, config)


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
