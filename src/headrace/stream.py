"""Where the parts meet: WorkerSet with its recorder, and `sample_stream`."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypedDict, Unpack, cast, overload

from headrace.aggregator.aggregators import SimpleAggregator, TreeAggregator
from headrace.aggregator.config import AggregatorConfig, AggregatorOptions
from headrace.aggregator.saving.state import run_after
from headrace.aggregator.stream import SampleStream
from headrace.core import limits
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import refuse_unknown, whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Batch, BatchT, FleetSpec, Worker
from headrace.policies.spec import PolicyLike
from headrace.replay.recordings.rows import RowMapping
from headrace.workers.config import WorkerConfig, WorkerInfo, WorkerOptions
from headrace.workers.custom.host import HostConfig
from headrace.workers.envs.making import EnvLike, MultiAgentEnvLike, SingleAgentEnvLike, name_of
from headrace.workers.fleet.own_workers import OwnWorkers
from headrace.workers.fleet.recipe import FleetPlan, Recording
from headrace.workers.set_config import SetConfig, SetOptions
from headrace.workers.worker_set import BaseWorkerSet


class OutputOptions(TypedDict, total=False):
    """Recorder's keywords with a prefix, and `output_env_obs`, which only a worker can honour."""

    output: str | os.PathLike[str] | None
    output_env_name: str
    output_run_id: str | None
    output_write_method: str
    output_write_method_kwargs: Mapping[str, object] | None
    output_write_episodes: bool
    output_write_tensors: bool
    output_max_rows_per_file: int | None
    output_max_seconds_per_file: float | None
    output_compress_columns: Collection[str] | None
    output_write_remaining_data: bool
    output_filesystem: object
    output_filesystem_kwargs: Mapping[str, object] | None
    output_to_rows: RowMapping | None
    output_write_timeout_s: float
    output_env_obs: bool | None


class WorkerSetOptions(WorkerOptions, SetOptions, OutputOptions, total=False):
    rollout_fragment_length: int
    seed: int | None


class StreamOptions(WorkerSetOptions, AggregatorOptions, total=False):
    num_workers: int
    num_envs_per_worker: int | None
    num_aggregation_workers: int


_FOR_OWN_WORKERS = {
    *AggregatorOptions.__annotations__,
    *("num_workers", "num_aggregation_workers", "weights_fn", "rank", "world_size"),
    *("address", "num_cpus", "num_gpus", "resources", "wait_for_resources"),
}


def _options_for(options: Mapping[str, object], kind: type) -> dict[str, Any]:
    """The options for which a dataclass or TypedDict has a field."""
    return {name: value for name, value in options.items() if name in kind.__annotations__}


def _recording(
    options: Mapping[str, object], env: EnvLike, suffix: str, resumed: bool
) -> AbstractContextManager[Recording | None]:
    given = {name.removeprefix("output_"): value for name, value in _options_for(options, OutputOptions).items()}
    output = given.pop("output", None)
    if output is None:
        if given:
            raise OptionError(f"output_{next(iter(given))} is given, but output is not.")
        return nullcontext()
    from headrace.replay.recordings.stream_recorder import new_recording

    given.setdefault("env_name", name_of(env))
    return new_recording(output, given, suffix, resumed)


@contextmanager
def fleet_plan(
    env: EnvLike,
    policy: PolicyLike,
    num_workers: int,
    num_envs: int | None,
    options: Mapping[str, object],
    run: int = 0,
) -> Iterator[FleetPlan]:
    """Checks a WorkerSet's options, and makes its recording's folder. That is removed again if the block fails."""
    num_workers = whole_number("num_workers", num_workers, 0, limits.ACTORS)
    if num_envs is not None:
        whole_number("num_envs_per_worker", num_envs, maximum=limits.ENVS_PER_WORKER)
    settings = SetConfig(**_options_for(options, SetConfig))
    if not num_workers and settings.inference == "central":
        raise OptionError("inference='central' needs remote workers, but num_workers is 0.")
    config = WorkerConfig(env, policy, num_envs, **_options_for(options, WorkerConfig))
    rank, world_size = settings.place()
    learner_info = WorkerInfo(num_workers=max(num_workers, 1), rank=rank, run=run)
    suffix = f"-rank-{rank}" if world_size > 1 else ""
    with _recording(options, config.env, suffix, resumed=run > 0) as recording:
        yield FleetPlan(num_workers, config, settings, recording, learner_info)


class WorkerSet(BaseWorkerSet[BatchT]):
    """`num_workers` Ray actors of `RolloutWorker`, and the local worker that holds the learner's policy.

        with WorkerSet("CartPole-v1", policy) as workers, SimpleAggregator(workers) as stream:
            batch = stream.next_batch()

    It uses the Ray that is running, joins `address`, or starts one on loopback. It feeds one aggregator at a time, so
    a new one closes the last. It raises as `sample_stream` does.

    Args:
        env: A Gymnasium id, or a callable that makes a Gymnasium env, a vector env or a PettingZoo env.
        policy: An instance, class or factory; None is `RandomPolicy`. Workers get copies.
        num_workers: Ray actors that sample. With 0, one worker runs in this process, without Ray.
        num_envs_per_worker: Envs in each worker. None is 1, or the size of the vector env that `env` makes.
        **options: Those that `sample_stream` lists for envs and the policy, the cluster, PettingZoo envs, central
            inference and recording; `worker_start_timeout_s`; and `transport`, which here is that of central inference.
    """

    @overload
    def __init__(
        self: "WorkerSet[MultiAgentBatch]",
        env: MultiAgentEnvLike,
        policy: PolicyLike = None,
        num_workers: int = 2,
        num_envs_per_worker: int | None = None,
        **options: Unpack[WorkerSetOptions],
    ) -> None: ...

    @overload
    def __init__(
        self: "WorkerSet[SampleBatch]",
        env: SingleAgentEnvLike,
        policy: PolicyLike = None,
        num_workers: int = 2,
        num_envs_per_worker: int | None = None,
        **options: Unpack[WorkerSetOptions],
    ) -> None: ...

    def __init__(
        self,
        env: EnvLike,
        policy: PolicyLike = None,
        num_workers: int = 2,
        num_envs_per_worker: int | None = None,
        **options: Unpack[WorkerSetOptions],
    ) -> None:
        refuse_unknown("WorkerSet", options, [*WorkerSetOptions.__annotations__, "num_workers", "num_envs_per_worker"])
        with fleet_plan(env, policy, num_workers, num_envs_per_worker, options) as plan:
            super().__init__(plan)


@overload
def sample_stream(
    env: MultiAgentEnvLike, policy: PolicyLike = None, **options: Unpack[StreamOptions]
) -> SampleStream[MultiAgentBatch, WorkerSet[MultiAgentBatch]]: ...


@overload
def sample_stream(
    env: SingleAgentEnvLike, policy: PolicyLike = None, **options: Unpack[StreamOptions]
) -> SampleStream[SampleBatch, WorkerSet[SampleBatch]]: ...


@overload
def sample_stream(
    *, worker: Callable[[], object], **options: Unpack[StreamOptions]
) -> SampleStream[SampleBatch, OwnWorkers]: ...


def sample_stream(
    env: EnvLike | None = None,
    policy: PolicyLike = None,
    *,
    worker: Callable[[], object] | None = None,
    **options: Unpack[StreamOptions],
) -> SampleStream[Batch, Any]:
    """Starts the workers, the aggregator and, if need be, Ray. Returns an endless stream of train batches.

        with sample_stream("CartPole-v1", policy, num_workers=2) as stream:
            for batch in stream:
                learner.update(batch.time_major())

    An *unroll* is consecutive steps of one env, and a *fragment* is about one unroll of each of a worker's envs. A
    *broadcast* gives the workers the learner's weights as the next version; the loop above makes one when it is due.
    Each option below is a keyword, shown with its default.

    Envs and the policy:

    - `num_workers=2`: Ray actors that sample. 0 samples in the caller's thread, without Ray.
    - `num_envs_per_worker=None`: envs in each worker. None is 1, or the size of the vector env that `env` makes.
    - `env_stepping="lockstep"`: "threads" or "processes" gives each plain or PettingZoo env its own, where it steps as
      soon as it can. An env's process that fails is replaced. An EnvPool with a `batch_size` needs no option.
    - `env_timeout_s=180`: for one step or reset on threads or in processes. None waits for ever.
    - `rollout_fragment_length=50`: steps in an unroll. With whole episodes, each env's steps in one request.
    - `seed=None`: gives each env, each copy of the policy and the replay a repeatable random stream of its own.
    - `policy_config=None`: the config for a policy that is given as a class or factory.
    - `weights_fn=None`: a callable that gives the weights to broadcast, in place of the policy's `get_weights()`.
    - `info_keys=None`: keys of the env's info to put in `batch["info"]`; as a dict, with the value for each one's gaps.
    - `use_action_mask=True`: False ignores the env's action masks.
    - `observation_space=None`: that of one env, or a dict with each agent's. It needs `action_space` too.
    - `action_space=None`: likewise. With both spaces, no env is made in the learner's process to find them out.

    Batches and weights:

    - `batch_mode="unrolls"`: "episodes" delivers only whole episodes, row after row and without padding.
    - `group_size=1`: so many whole episodes are reset with one seed, share a `group`, and are delivered together.
    - `postprocess=None`: `fn(batch, policy)` returns each fragment with columns added or changed, in the worker.
    - `train_batch_size=500`: steps in a batch, replay included, rounded up to whole unrolls or episodes.
    - `max_train_batch_size=None`: a ceiling in rows. A batch ends early rather than pass it, or cut anything.
    - `broadcast_interval=5`: fresh fragments that you take, over all workers, before a broadcast is due.
    - `max_policy_lag=None`: no fresh row is delivered that is more versions old than this. Workers are held back.
    - `deterministic=False`: byte-identical batches from the same `seed` and calls. A lost worker then raises.
    - `resume_from=None`: the path of a file from `SampleStream.save`, to go on from.
    - `resume_without=()`: what a resume may leave behind instead of refusing: "replay", "episodes", `set_attr` names.

    Replay:

    - `replay_proportion=0`: replayed steps for each fresh one. 1 makes half of each batch replay, not all of it.
    - `replay_buffer_num_slots=0`: fragments kept for replay. They must hold more than one train batch.
    - `replay_buffer_max_bytes=None`: a second limit on those fragments, on the memory that they take.

    Throughput:

    - `max_sample_requests_in_flight_per_worker=2`: requests running or queued at each worker. At a `worker` with an
      `async def sample`, they run at once.
    - `fragments_per_request=1`: fragments in one round trip. More means less overhead, and more policy lag.
    - `max_queued_batches=2`: batches assembled ahead. While that many wait, sampling pauses.
    - `compress=True`: LZ4 on the arrays where it pays, in transit and in replay.
    - `transport="auto"`: a Unix socket to workers on the same node, and Ray to the others. "ray" uses only Ray.
    - `progress=False`: True shows the rate, score, lag and bottleneck on one live line, in a terminal or notebook.
    - `num_aggregation_workers=0`: above 0, that many actors gather the fragments, as in `TreeAggregator`.

    The cluster, where a Ray that is already running in this process is used and left running:

    - `address=None`: "auto" or "host:port" joins a cluster, and "local" starts Ray. None is RAY_ADDRESS, or "local".
    - `num_cpus=1`: the CPUs that each worker reserves, unless Headrace started Ray.
    - `num_gpus=0`: the GPUs that each worker reserves.
    - `resources=None`: a dict of Ray's custom resources that each worker reserves.
    - `wait_for_resources=False`: True waits for an autoscaler, instead of raising when the cluster is too small.
    - `rank=None`: this learner's place among several, each with a stream of its own. None asks torch.distributed,
      if that is initialised, and else is RANK, or 0.
    - `world_size=None`: how many learners there are. None asks torch.distributed, and else is WORLD_SIZE, or 1.

    Faults:

    - `sample_timeout_s=180`: how long a request may take, once it is first in its worker's queue.
    - `worker_start_timeout_s=300`: how long a worker may take to start. One that passes either limit is replaced.
    - `max_worker_restarts=5`: restarts in a row with nothing delivered, for each actor. Then WorkerError is raised.

    PettingZoo envs:

    - `policies=None`: a dict from ids to policies, a PolicyMap, or a list of ids that are each built from `policy`.
    - `policy_mapping_fn=None`: from `agent`, or `agent, eps_id`, to a policy's id or a StrategySpec, once an episode.
    - `policies_to_train=None`: the ids that get broadcasts; None is all. The others are frozen copies.
    - `policy_map_capacity=10`: policies in each worker's memory. The others wait on its disk.
    - `deliver_frozen=True`: False keeps the steps of frozen policies out of the batches.
    - `keep_agents_together=False`: delivers, drops and replays the unrolls of one env's agents as one team.
    - `include_state=False`: adds `env.state()` as the columns `state` and `new_state`.

    Central inference:

    - `inference="local"`: "central" runs the policy in servers, which batch the observations of many workers.
    - `num_inference_servers=1`: how many servers there are. Each worker keeps to one.
    - `inference_num_cpus=1`: the CPUs that each server reserves, which are also its math threads.
    - `inference_num_gpus=0`: the GPUs that each server reserves.
    - `inference_device=None`: the device of the servers' policies, such as "cuda".
    - `inference_max_batch_size=1024`: rows in a forward pass. A larger request runs alone.
    - `inference_max_wait_s=None`: how long a pass waits for other workers. None is up to the last pass's time.
    - `inference_timeout_s=60`: a server that is silent for this long, or stuck in one pass, is replaced.

    Recording, which needs the extra `offline`:

    - `output=None`: a folder or URI, below which each worker records all that it samples.
    - `output_env_name`: names a folder below `output`. By default it is the env's id, or the name of its callable.
    - `output_run_id=None`: names a folder below that one, and stands in every row. None is new and unique.
    - `output_write_method="parquet"`: or "json", for JSON Lines.
    - `output_write_method_kwargs=None`: keywords for pyarrow's `ParquetWriter`, or for `json.JSONEncoder`.
    - `output_write_episodes=False`: True makes a row a whole episode instead of a step.
    - `output_write_tensors=False`: True stores large arrays as tensors, for RLlib's reader, instead of binary cells.
    - `output_max_rows_per_file=None`: rows in a file. None is 100,000 steps. A file also ends at 64 MiB.
    - `output_max_seconds_per_file=30`: a file also ends once its oldest row is this old. None sets no limit.
    - `output_compress_columns=None`: the columns that get Parquet's codec. None is all.
    - `output_write_remaining_data=True`: with False, closing drops unfinished episodes and the rows that fill no file.
    - `output_filesystem=None`: "s3", "gcs", "abs", or a pyarrow or fsspec filesystem. None goes by the URI.
    - `output_filesystem_kwargs=None`: keywords for that filesystem, such as its region or keys.
    - `output_to_rows=None`: a function from one policy's columns to those to record. It may drop rows.
    - `output_write_timeout_s=120`: how long sampling waits for storage before StorageError is raised.
    - `output_env_obs=None`: adds `env_obs` and `new_env_obs`, from before any connector. None does if there is one.

    Args:
        env: A Gymnasium id, or a callable that makes a Gymnasium env, a vector env or a PettingZoo env.
        policy: An instance, class or factory; None is `RandomPolicy`. Workers get copies. An instance is the source
            of the weights; otherwise that is `stream.workers.local_worker().policy`.
        worker: In place of `env` and `policy`, a class or callable that makes a `Worker` of your own. Headrace makes,
            restarts and closes them, and gives them what `weights_fn` returns. The options for batches, replay,
            throughput, the cluster and faults apply, and so do `num_workers`, `rollout_fragment_length` and `seed`.
        **options: Those above.

    Returns:
        A `SampleStream` of `SampleBatch`, or of `MultiAgentBatch` for a PettingZoo env. Closing it stops all that
            this call started.

    Raises:
        OptionError: An option has a value that cannot work. Options are checked before any worker starts.
        OptionTypeError: An option is unknown, or of the wrong type.
        WorkerError: The env, or with `num_workers=0` the worker, cannot be made.
        ResourceError: The cluster is out of reach, or too small.
        StorageError: `resume_from` cannot be read, or `output` cannot be written or is not shared by the nodes.
    """
    refuse_unknown("sample_stream", options, [*StreamOptions.__annotations__, "env", "policy", "worker"])
    if env is None and worker is None:
        raise OptionTypeError("sample_stream needs env: a Gymnasium id, or a callable that makes an environment.")
    num_branches = whole_number("num_aggregation_workers", options.get("num_aggregation_workers", 0), 0, limits.ACTORS)
    num_workers = whole_number("num_workers", options.get("num_workers", 2), 0, limits.ACTORS)
    config = AggregatorConfig(**_options_for(options, AggregatorConfig))
    run = 0 if config.resume_from is None else run_after(config.resume_from)
    with ExitStack() as on_failure:
        workers: WorkerSet[Batch] | OwnWorkers
        if env is not None and worker is None:
            check_spec = partial(config.check_fleet, num_aggregation_workers=num_branches)
            with fleet_plan(env, policy, num_workers, options.get("num_envs_per_worker"), options, run) as plan:
                workers = on_failure.enter_context(WorkerSet.from_plan(plan, check_spec))
        else:
            host = _host_config(worker, config, {"env": env, "policy": policy, **options})
            config.check_fleet(FleetSpec(has_actors=num_workers > 0), num_branches)
            settings = SetConfig(**_options_for(options, SetConfig))
            workers = on_failure.enter_context(OwnWorkers(host, num_workers, settings, config.seed, run))
        stream: SampleStream[Batch]
        if num_branches:
            stream = TreeAggregator(workers, num_branches, **vars(config))
        else:
            stream = SimpleAggregator(workers, **vars(config))
        stream.call_on_close(on_failure.pop_all().close)
    return stream


def _host_config(worker: object, config: AggregatorConfig, given: Mapping[str, object]) -> HostConfig:
    if not callable(worker):
        raise OptionTypeError(
            f"worker must be a class or callable that makes a worker, not {worker!r}. Each process needs its own, so "
            "pass something like `lambda: MyWorker()`."
        )
    for name, value in given.items():
        if name not in _FOR_OWN_WORKERS and value is not None:
            raise OptionError(
                f"{name} is for Headrace's own workers, and cannot go with worker=. Yours makes its own batches: for "
                "whole episodes or groups, return a SampleBatch with `lengths`. Its weights come from weights_fn, and "
                "a Recorder can record the batches that you get."
            )
    # Calls that run at once finish in an order that depends on timing.
    max_calls = 1 if config.deterministic else config.max_sample_requests_in_flight_per_worker
    factory = cast(Callable[[], Worker], worker)
    has_weights = given.get("weights_fn") is not None
    return HostConfig(factory, config.sample_timeout_s, config.worker_start_timeout_s, max_calls, has_weights)
