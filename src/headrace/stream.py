"""Where the parts meet: WorkerSet with its recorder, and `sample_stream`."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from headrace.aggregator.base import BaseAggregator
from headrace.aggregator.config import Options
from headrace.aggregator.simple import SimpleAggregator
from headrace.aggregator.state import read_manifest
from headrace.core.checks import refuse_unknown, whole_number
from headrace.core.errors import OptionError, OptionTypeError
from headrace.workers import envs
from headrace.workers.config import WorkerConfig
from headrace.workers.worker_set import OPTION_NAMES, BaseWorkerSet

_PREFIX = "output_"
_NOT_OPTIONS = ("output", "worker_index", "unknown")
_SHARED = ("rollout_fragment_length", "seed", "worker_start_timeout_s")


def _make_recorder(output: Any, options: dict[str, Any], config: WorkerConfig) -> Callable[..., Any] | None:
    if output is None:
        if options:
            raise OptionError(f"{_PREFIX}{next(iter(options))} is given, but output is not.")
        return None
    from headrace.replay.offline.recorder import Recorder, new_run_id

    known = [_PREFIX + name for name in inspect.signature(Recorder).parameters if name not in _NOT_OPTIONS]
    refuse_unknown("The recorder", [_PREFIX + name for name in options], known)
    if isinstance(output, os.PathLike | str) and "://" not in str(output) and not options.get("filesystem"):
        output = os.path.abspath(os.path.expanduser(output))  # The workers may stand in another folder.
    options = {"env_name": envs.name_of(config.env), "run_id": new_run_id()} | options
    recorder = partial(Recorder, output, **options)
    recorder().close()  # A bad option or place fails here, before anything starts.
    return recorder


class WorkerSet(BaseWorkerSet):
    """`num_workers` Ray actors of RolloutWorker, and the local worker that holds the caller's policy.

    It uses the Ray that is running, joins `address`, or starts one on loopback. With `num_workers=0` the one worker
    runs in this process. With `output`, each worker records what it samples. docs/options.md lists every option.
    """

    def __init__(
        self, env: Any, policy: Any = None, num_workers: int = 2, num_envs_per_worker: int | None = None, **options: Any
    ) -> None:
        check: Callable[[WorkerSet], None] | None = options.pop("_check", None)
        recording = {
            name.removeprefix(_PREFIX): options.pop(name) for name in list(options) if name.startswith(_PREFIX)
        }
        recorder = partial(_make_recorder, options.pop("output", None), recording)
        super().__init__(env, policy, num_workers, num_envs_per_worker, recorder, **options)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if check:
                check(self)
            self._start()
            on_failure.pop_all()


def check_stream_options(parsed: Options, num_aggregation_workers: int, options: Mapping[str, Any]) -> None:
    """Refuses, before anything starts, what the workers and the aggregator could each accept alone."""
    parsed.check_inference(central=options.get("inference") == "central")
    if whole_number("num_aggregation_workers", num_aggregation_workers, 0):
        parsed.check_tree(num_aggregation_workers, inline=options.get("num_workers") == 0)
    if parsed.resume_from is not None:
        read_manifest(parsed.resume_from)


def sample_stream(
    env: Any = None, policy: Any = None, *, num_aggregation_workers: int = 0, **options: Any
) -> BaseAggregator:
    """Builds the workers, the aggregator and, if need be, Ray. Closing the stream stops them all.

        with sample_stream(env="CartPole-v1", policy=policy, num_workers=2) as stream:
            for batch in stream:
                learner.update(batch.time_major())

    It takes the options of WorkerSet and of SimpleAggregator, which docs/options.md lists. With
    `num_aggregation_workers` the aggregator is a TreeAggregator.
    """
    known = [*OPTION_NAMES, *Options.names(), "num_aggregation_workers", "output"]
    refuse_unknown("sample_stream", [name for name in options if not name.startswith(_PREFIX)], known)
    if env is None:
        raise OptionTypeError("sample_stream needs env: a Gymnasium id, or a callable that makes an environment.")
    ours = {name: value for name, value in options.items() if name in Options.names()}
    theirs = {name: value for name, value in options.items() if name not in ours or name in _SHARED}
    parsed = Options(**ours)
    check_stream_options(parsed, num_aggregation_workers, options)

    def check(workers: WorkerSet) -> None:
        parsed.check_replay(workers.num_envs_per_worker, workers.rollout_fragment_length)

    with ExitStack() as on_failure:
        workers = on_failure.enter_context(WorkerSet(env, policy, _check=check, **theirs))
        stream: BaseAggregator
        if num_aggregation_workers:
            from headrace.aggregator.tree import TreeAggregator  # It imports Ray.

            stream = TreeAggregator(workers, num_aggregation_workers, **ours)
        else:
            stream = SimpleAggregator(workers, **ours)
        stream._cleanup.enter_context(on_failure.pop_all())
    return stream
