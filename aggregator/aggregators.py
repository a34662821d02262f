"""SimpleAggregator: batches are assembled in the learner's process."""

import os
from collections.abc import Collection
from typing import Literal, Unpack

from headrace.aggregator.config import AggregatorConfig, AggregatorOptions
from headrace.aggregator.config import AggregatorConfig as Config
from headrace.aggregator.stream import SampleStream
from headrace.core import limits
from headrace.core.checks import checks_keywords, refuse_unknown, whole_number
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
        seed: For the draws from replay. `deterministic=True` needs it, and a WorkerSet then needs its own too.

    Raises:
        OptionError: An option has a value that cannot work with these workers, or there are none.
        OptionTypeError: An option is unknown or of the wrong type, or `workers` is not as described.
        StorageError: `resume_from` cannot be read.
    """

    @checks_keywords
    def __init__(
        self,
        workers: Workers[BatchT],
        max_sample_requests_in_flight_per_worker: int = Config.max_sample_requests_in_flight_per_worker,
        replay_proportion: float = Config.replay_proportion,
        replay_buffer_num_slots: int = Config.replay_buffer_num_slots,
        train_batch_size: int = Config.train_batch_size,
        rollout_fragment_length: int = Config.rollout_fragment_length,
        broadcast_interval: int = Config.broadcast_interval,
        *,
        fragments_per_request: int = Config.fragments_per_request,
        max_policy_lag: int | None = Config.max_policy_lag,
        deterministic: bool = Config.deterministic,
        seed: int | None = Config.seed,
        max_queued_batches: int = Config.max_queued_batches,
        sample_timeout_s: float = Config.sample_timeout_s,
        worker_start_timeout_s: float = Config.worker_start_timeout_s,
        max_worker_restarts: int = Config.max_worker_restarts,
        replay_buffer_max_bytes: int | None = Config.replay_buffer_max_bytes,
        compress: bool = Config.compress,
        resume_from: str | os.PathLike[str] | None = Config.resume_from,
        transport: Literal["auto", "ray"] = Config.transport,
        resume_without: Collection[str] = Config.resume_without,
        max_train_batch_size: int | None = Config.max_train_batch_size,
        progress: bool = Config.progress,
    ) -> None:
        config = Config(
            max_sample_requests_in_flight_per_worker,
            replay_proportion,
            replay_buffer_num_slots,
            train_batch_size,
            rollout_fragment_length,
            broadcast_interval,
            fragments_per_request,
            max_policy_lag,
            deterministic,
            seed,
            max_queued_batches,
            sample_timeout_s,
            worker_start_timeout_s,
            max_worker_restarts,
            replay_buffer_max_bytes,
            compress,
            resume_from,
            transport,
            resume_without,
            max_train_batch_size,
            progress,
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
