"""Where the parts meet: WorkerSet with its recorder, and `sample_stream`."""

import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from headrace.aggregator.config import AggregatorConfig, AggregatorOptions
from headrace.aggregator.simple import SimpleAggregator
from headrace.aggregator.state import run_after
from headrace.aggregator.stream import SampleStream
from headrace.aggregator.tree import TreeAggregator
from headrace.core.batch import SampleBatch
from headrace.core.checks import flag, refuse_unknown, whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Batch, BatchT
from headrace.core.multi_agent import MultiAgentBatch
from headrace.policies.spec import PolicyLike
from headrace.replay.offline.rows import RowMapping
from headrace.workers.assignment import Assignment
from headrace.workers.config import PolicyOptions, WorkerConfig
from headrace.workers.envs import EnvLike, MultiAgentEnvLike, SingleAgentEnvLike, name_of
from headrace.workers.plan import WorkerPlan, probe
from headrace.workers.set_config import SetConfig, SetOptions
from headrace.workers.worker_set import BaseWorkerSet

if TYPE_CHECKING:
    from headrace.replay.offline.stream_recorder import StreamRecording


class OutputOptions(TypedDict, total=False):
    """Recorder's keywords with a prefix, and `output_env_obs`, which only a worker can honour."""

    output: str | os.PathLike[str] | None
    output_env_name: str
    output_run_id: str | None
    output_write_method: str
    output_write_method_kwargs: Mapping[str, object] | None
    output_write_episodes: bool
    output_max_rows_per_file: int | None
    output_compress_columns: Collection[str] | None
    output_write_remaining_data: bool
    output_filesystem: object
    output_filesystem_kwargs: Mapping[str, object] | None
    output_to_rows: RowMapping | None
    output_write_timeout_s: float
    output_env_obs: bool


class WorkerSetOptions(PolicyOptions, SetOptions, OutputOptions, total=False):
    rollout_fragment_length: int
    seed: int | None


class StreamOptions(WorkerSetOptions, AggregatorOptions, total=False):
    num_workers: int
    num_envs_per_worker: int | None
    num_aggregation_workers: int


def _among(options: Mapping[str, object], kind: type) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in kind.__annotations__}


def _recording(options: Mapping[str, object], env: EnvLike, suffix: str, resumed: bool) -> "StreamRecording | None":
    given = {name.removeprefix("output_"): value for name, value in _among(options, OutputOptions).items()}
    if (output := given.pop("output", None)) is None:
        if given:
            raise OptionError(f"output_{next(iter(given))} is given, but output is not.")
        return None
    from headrace.replay.offline.recorder import Recorder, new_run_id
    from headrace.replay.offline.stream_recorder import StreamRecording

    if isinstance(output, os.PathLike | str) and "://" not in str(output) and not given.get("filesystem"):
        output = os.path.abspath(os.path.expanduser(output))  # The workers may stand in another folder.
    given.setdefault("env_name", name_of(env))
    env_obs = flag("output_env_obs", given.pop("env_obs", False))
    Recorder(output, **given).close()  # A bad option or place fails here, before anything starts.
    run_id = (given.get("run_id") or new_run_id()) + suffix
    recording = StreamRecording(output, given | {"run_id": run_id}, stamp=run_id, env_obs=env_obs)
    return recording.apart_from_earlier_runs() if given.get("run_id") and not resumed else recording


def plan_workers(
    env: EnvLike,
    policy: PolicyLike,
    num_workers: int,
    num_envs: int | None,
    options: Mapping[str, object],
    run: int = 0,
) -> WorkerPlan:
    """Checks those of the options that are a WorkerSet's, and makes one env unless its spaces are declared."""
    num_workers = whole_number("num_workers", num_workers, 0)
    if num_envs is not None:
        whole_number("num_envs_per_worker", num_envs)
    settings = SetConfig(**_among(options, SetConfig))
    if not num_workers and settings.inference == "central":
        raise OptionError("inference='central' needs remote workers, but num_workers is 0.")
    config = WorkerConfig(env, policy, num_envs, **_among(options, WorkerConfig))
    rank, world_size = settings.place()
    learners = Assignment(num_workers=max(num_workers, 1), rank=rank, run=run)
    timeout_s = settings.worker_start_timeout_s if num_workers else None
    info = config.declared() or probe(config, learners.context(config.seed, config.num_envs), timeout_s)
    config.check_against(info)
    recording = _recording(options, config.env, f"-rank-{rank}" if world_size > 1 else "", resumed=run > 0)
    plan = WorkerPlan(num_workers, config, settings, info, recording, learners)
    return plan._replace(claim_run=partial(recording.claim_run, rank)) if recording else plan


class WorkerSet(BaseWorkerSet[BatchT]):
    """`num_workers` Ray actors of RolloutWorker, and the local worker that holds the caller's policy.

    It uses the Ray that is running, joins `address`, or starts one on loopback. With `num_workers=0` the one worker
    runs in this process. With `output`, each worker records what it samples. docs/options.md lists every option.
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
        super().__init__(plan_workers(env, policy, num_workers, num_envs_per_worker, options))


@overload
def sample_stream(
    env: MultiAgentEnvLike, policy: PolicyLike = None, **options: Unpack[StreamOptions]
) -> SampleStream[MultiAgentBatch, WorkerSet[MultiAgentBatch]]: ...


@overload
def sample_stream(
    env: SingleAgentEnvLike, policy: PolicyLike = None, **options: Unpack[StreamOptions]
) -> SampleStream[SampleBatch, WorkerSet[SampleBatch]]: ...


def sample_stream(
    env: EnvLike | None = None, policy: PolicyLike = None, **options: Unpack[StreamOptions]
) -> SampleStream[Batch, WorkerSet[Batch]]:
    """Builds the workers, the aggregator and, if need be, Ray. Closing the stream stops them all.

        with sample_stream(env="CartPole-v1", policy=policy, num_workers=2) as stream:
            for batch in stream:
                learner.update(batch.time_major())

    It takes the options of WorkerSet and of SimpleAggregator, which docs/options.md lists. With
    `num_aggregation_workers` the aggregator is a TreeAggregator.
    """
    refuse_unknown("sample_stream", options, [*StreamOptions.__annotations__, "env", "policy"])
    if env is None:
        raise OptionTypeError("sample_stream needs env: a Gymnasium id, or a callable that makes an environment.")
    num_branches = whole_number("num_aggregation_workers", options.get("num_aggregation_workers", 0), 0)
    config = AggregatorConfig(**_among(options, AggregatorConfig))
    run = 0 if config.resume_from is None else run_after(config.resume_from)
    plan = plan_workers(env, policy, options.get("num_workers", 2), options.get("num_envs_per_worker"), options, run)
    config.check_fleet(plan.spec, num_branches)
    with ExitStack() as on_failure:
        workers: WorkerSet[Batch] = on_failure.enter_context(WorkerSet.from_plan(plan))
        stream: SampleStream[Batch, WorkerSet[Batch]]
        if num_branches:
            stream = TreeAggregator(workers, num_branches, **vars(config))
        else:
            stream = SimpleAggregator(workers, **vars(config))
        stream.call_on_close(on_failure.pop_all().close)
    return stream
