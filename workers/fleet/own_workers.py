"""The workers that `sample_stream(worker=...)` makes, restarts and closes."""

import itertools
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from headrace.cluster.environment import import_ray
from headrace.core import limits
from headrace.core.checks import whole_number
from headrace.core.closing import Closing
from headrace.core.errors import ClosedError, HeadraceError, OptionError, WorkerError
from headrace.core.interfaces import (
    ALL_WEIGHTS,
    Actor,
    Batch,
    FaultLimits,
    FleetListener,
    FleetOwner,
    FleetSpec,
    Member,
    PartKey,
    WeightsOwner,
)
from headrace.core.nest import Nest
from headrace.core.redaction import redact_error
from headrace.workers.config import WorkerInfo
from headrace.workers.custom.host import HostConfig, RemoteWorkerHost, WorkerHost
from headrace.workers.set_config import RankCheck, SetConfig

if TYPE_CHECKING:
    from headrace.cluster.actor_group import ActorGroup

_CLOSE_S = 10.0


class _Weights(WeightsOwner):
    """The weights that `weights_fn` gives. Without that function, a broadcast only raises the version."""

    def __init__(self, settings: SetConfig) -> None:
        self._weights_fn = settings.weights_fn
        self._rank = RankCheck(settings)

    def get_weights(self) -> Nest:
        return self._weights_fn() if self._weights_fn else None

    def prepare_broadcast(self, version: int, timeout_s: float | None) -> Mapping[PartKey, Nest]:
        self._rank.check()
        return {ALL_WEIGHTS: self._weights_fn()} if self._weights_fn else {}

    def merge_connector_updates(self, updates: Sequence[Mapping[str, Nest]]) -> None:
        """Does nothing: Headrace knows of no connectors in a user's own worker."""

    def check_acting(self, batch: Batch) -> None:
        self._rank.check()


class OwnWorkers(Closing, FleetOwner[Batch]):
    """`stream.workers` for a stream from `sample_stream(worker=...)`, which closes it. It is its own Fleet."""

    def __init__(self, config: HostConfig, num_workers: int, settings: SetConfig, seed: int | None, run: int) -> None:
        rank = settings.place()[0]
        self.spec = FleetSpec(seeded=seed is not None, has_actors=num_workers > 0, rank=rank)
        self._config = config
        self._seed = seed
        self._weights = _Weights(settings)
        self._worker_info = WorkerInfo(num_workers=max(num_workers, 1), rank=rank, run=run)
        self._launch_numbers = itertools.count(1)
        self._listener: FleetListener | None = None
        self._is_closed = False
        self._inline: WorkerHost | None = None
        self._group: ActorGroup | None = None
        with ExitStack() as cleanup:
            if num_workers:
                self._start_actors(num_workers, settings, cleanup)
            else:
                self._inline = cleanup.enter_context(closing(self._make_inline()))
            self._cleanup = cleanup.pop_all()

    def _next_worker_info(self, index: int, num_restarts: int) -> WorkerInfo:
        return self._worker_info._replace(
            worker_index=index, launch_number=next(self._launch_numbers), num_restarts=num_restarts
        )

    def _make_inline(self) -> WorkerHost:
        try:
            return WorkerHost(self._config, self._next_worker_info(1, 0).context(self._seed, 1))
        except HeadraceError:
            raise
        except Exception as error:
            redact_error(error)
            raise WorkerError(f"The worker could not be made:\n{traceback.format_exc()}") from error

    def _start_actors(self, num_workers: int, settings: SetConfig, cleanup: ExitStack) -> None:
        import_ray()
        from headrace.cluster.actor_group import ActorGroup
        from headrace.cluster.actors import Actors, Needs, launcher
        from headrace.cluster.health import without_rays_errors
        from headrace.workers.actors.arguments import ImportContext, LoadedAfterImports, pickled_now

        # Pickled once, and before Ray starts: a replacement is made from what the first worker was made from.
        config = LoadedAfterImports(ImportContext.here(), pickled_now(self._config))
        needs = Needs(settings.num_cpus, settings.num_gpus, settings.resources or {})
        with without_rays_errors():
            actors = Actors(settings.address, num_workers * settings.num_cpus, settings.wait_for_resources)
            cleanup.callback(actors.close)
            launch = launcher(RemoteWorkerHost, **actors.options(needs))

        def start(index: int, num_restarts: int) -> Actor:
            return launch(config, self._next_worker_info(index, num_restarts).context(self._seed, 1))

        self._group = ActorGroup(actors, needs, start, threading.RLock(), _CLOSE_S, "its close() may not have run")
        cleanup.callback(self._group.close)
        self.resize(num_workers)

    def local_worker(self) -> _Weights:
        """Its `get_weights()` calls `weights_fn`."""
        return self._weights

    def remote_workers(self) -> list[Actor]:
        """The Ray actors that hold the workers now, in the order of their indices. It is empty with `num_workers=0`."""
        return [member.actor for member in self.members()]

    def resize(self, num_workers: int) -> None:
        """Starts more workers, or closes those with the highest indices, as `WorkerSet.resize` does."""
        num_workers = whole_number("num_workers", num_workers, 1, limits.ACTORS)
        self.as_fleet()
        if self._group is None:
            raise OptionError("A stream with num_workers=0 cannot be resized.")
        from headrace.cluster.health import confirm_ray

        confirm_ray()
        if self._listener:
            self._listener.settle()
        self._group.resize(num_workers, self._note_num_workers)

    def _note_num_workers(self, num_workers: int) -> None:
        self._worker_info = self._worker_info._replace(num_workers=num_workers)

    def close(self) -> None:
        """Calls each worker's `close()`, if it has one, and stops Ray if this started it. It may be called again."""
        self._is_closed = True
        self._cleanup.close()

    def as_fleet(self) -> "OwnWorkers":
        if self._is_closed:
            raise ClosedError("These workers are closed.")
        return self

    def members(self) -> tuple[Member, ...]:
        return self._group.members if self._group else ()

    def inline_worker(self) -> WorkerHost | None:
        return self._inline

    def subscribe(self, listener: FleetListener, limits: FaultLimits) -> Callable[[], None]:
        if self._listener:
            self._listener.close("This aggregator is closed: a newer one took over its workers.")
        self._listener = listener
        return lambda: None
