"""A set of rollout workers that can grow, shrink and replace its members."""

import atexit
import itertools
import logging
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import cloudpickle

from headrace.core.checks import flag, refuse_unknown, whole_number
from headrace.core.closing import Closing
from headrace.core.errors import ClosedError, OptionError, OptionTypeError, WorkerError
from headrace.core.interfaces import DEFAULT_POLICY_ID
from headrace.policies import building
from headrace.policies.calling import validate_policy_id
from headrace.workers.config import WorkerConfig
from headrace.workers.local_worker import LocalWorker, probe
from headrace.workers.multi_agent.league import League
from headrace.workers.multi_agent.policy_mapping import Casting
from headrace.workers.remote_worker import RemoteRolloutWorker
from headrace.workers.rollout_worker import RolloutWorker
from headrace.workers.set_options import SetOptions

logger = logging.getLogger("headrace")

_CLOSE_S = 2.0
_CLOSE_WHILE_RECORDING_S = 60.0
_CONFIG = [name for name in WorkerConfig.__dataclass_fields__ if name != "num_envs"]
OPTION_NAMES = ["num_workers", "num_envs_per_worker", *_CONFIG, *SetOptions.__dataclass_fields__]


class BaseWorkerSet(Closing):
    """`headrace.WorkerSet`, less the recording options, which `workers` may not import."""

    def __init__(
        self,
        env: Any,
        policy: Any,
        num_workers: int,
        num_envs_per_worker: int | None,
        make_recorder: Callable[[WorkerConfig], Callable[..., Any] | None],
        **options: Any,
    ) -> None:
        refuse_unknown("WorkerSet", options, OPTION_NAMES)
        num_workers = whole_number("num_workers", num_workers, 0)
        if num_envs_per_worker is not None:
            whole_number("num_envs_per_worker", num_envs_per_worker)
        self._options = SetOptions(**{name: value for name, value in options.items() if name not in _CONFIG})
        if not num_workers and self._options.inference == "central":
            raise OptionError("inference='central' needs remote workers, but num_workers is 0.")
        config = WorkerConfig(env, policy, num_envs_per_worker, **{k: v for k, v in options.items() if k in _CONFIG})
        info = probe(config, self._options.worker_start_timeout_s if num_workers else None)
        self.num_envs_per_worker = info.num_envs
        self.rollout_fragment_length = config.rollout_fragment_length
        self._seeded = config.seed is not None
        self._recorder = make_recorder(config)
        self._local = LocalWorker(config, info, self._options.weights_fn)
        self._cleanup = ExitStack()
        self._cleanup.callback(self._local.close)
        self._lock = threading.RLock()
        self._remote: list[Any] = []
        self._indices = itertools.count(1)
        self._aggregator: Any = None
        self._inline_worker: RolloutWorker | None = None
        self._closed = False
        self._num_workers_at_start = num_workers
        self._mapping: Callable[..., Any] | None = None

    def _start(self) -> None:
        """Apart from `__init__`, so that `sample_stream` can refuse its own options before anything runs."""
        atexit.register(self.close)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if league := self._local._league:
                self._mapping = self._for_workers(league.casting)
            if self._num_workers_at_start:
                self._open_ray(self._num_workers_at_start)
                self.resize(self._num_workers_at_start)
            else:
                self._inline_worker = self._cleanup.enter_context(RolloutWorker(**self._next_options()))
                for addition in self._local._additions():
                    self._inline_worker._add_policy(*addition)
                self._inline_worker._update_league(self._mapping)
            on_failure.pop_all()

    def _open_ray(self, num_workers: int) -> None:
        from headrace.cluster.actors import Actors, Needs  # With num_workers=0, Ray is never imported.
        from headrace.workers.inference.central import CentralInference

        options = self._options
        if building.is_instance(self._local._config.policy):
            building.copy_of(self._local._config.policy)  # Raises before Ray starts, and more clearly.
        central = options.inference == "central"
        cpus = num_workers * options.num_cpus + central * options.num_inference_servers * options.inference_num_cpus
        self._needs = Needs(options.num_cpus, options.num_gpus, options.resources or {})
        self._actors = Actors(options.address, cpus, options.wait_for_resources)
        self._cleanup.callback(self._actors.close)
        if central:
            self._local._central = CentralInference(self._actors, options, self._local._config, num_workers)
            self._cleanup.callback(self._local._central.close)
            for policy_id in self._local.policy_ids:
                self._enrol(policy_id)
            self._local._central.start_servers()
        self._cleanup.callback(lambda: self._retire(self._remote))

    def _enrol(self, policy_id: str) -> None:
        self._local._central.enrol(policy_id, self._local.get_policy(policy_id), self._local._spec(policy_id))

    def local_worker(self) -> LocalWorker:
        """The source of the weights. Its `sample()` evaluates them in this process."""
        return self._local

    def remote_workers(self) -> list[Any]:
        """The actors as they are now: one that was replaced is gone from the list."""
        return list(self._remote)

    def inference_servers(self) -> list[Any]:
        """With central inference, the servers' actors."""
        return list(self._local._central.servers) if self._local._central else []

    def _next_options(self) -> dict[str, Any]:
        return self._local._worker_options() | {"worker_index": next(self._indices), "recorder": self._recorder}

    def _new_actor(self) -> Any:
        options, central = self._next_options(), self._local._central
        if central and not self._local._league:
            options |= {"policy": central.client(DEFAULT_POLICY_ID).spec, "policy_config": None}
        actor = self._actors.start(RemoteRolloutWorker, self._needs, options)
        for addition in self._additions():
            actor._add_policy.remote(*addition)
        if self._mapping:
            actor._update_league.remote(self._mapping)
        return actor

    def _additions(self, skip: Container[str] = ()) -> Iterator[tuple[Any, ...]]:
        return self._local._additions(skip, self._local._central and self._local._central.client)

    def _for_workers(self, casting: Casting) -> Callable[..., Any] | None:
        """The mapping as it is now. A worker that starts later must not see a strategy ahead of its policies."""
        if not self._num_workers_at_start:
            return casting.mapping_fn
        try:
            copy: Callable[..., Any] | None = cloudpickle.loads(cloudpickle.dumps(casting.mapping_fn))
        except Exception as error:
            raise OptionTypeError(f"policy_mapping_fn cannot be pickled for the workers: {error}") from error
        return copy

    def resize(self, num_workers: int) -> None:
        """Adds workers, or stops the newest. An aggregator that reads from this set follows at once."""
        whole_number("num_workers", num_workers)
        with self._lock:
            self._check_open()
            if self._inline_worker:
                raise OptionError("A WorkerSet with num_workers=0 cannot be resized.")
            self._actors.check(max(num_workers - len(self._remote), 0), self._needs)
            added = [self._new_actor() for _ in range(len(self._remote), num_workers)]
            self._remote, removed = self._remote[:num_workers] + added, self._remote[num_workers:]
        try:
            if aggregator := self._aggregator:
                aggregator._change(added, removed)
        finally:
            self._retire(removed)

    def add_policy(
        self, policy_id: str, policy: Any, *, train: bool = False, policy_mapping_fn: Callable[..., Any] | None = None
    ) -> None:
        """Gives every worker one more policy: by default a frozen snapshot of `policy` as it is now.

        The mapping function goes with it, so a StrategySpec that it returns may have grown to include the policy.
        """
        validate_policy_id(policy_id)
        with self._lock:
            league = self._league("add_policy")
            before = set(league.specs)
            casting = league.casting if policy_mapping_fn is None else Casting(policy_mapping_fn)
            league.check(casting, policy_id)
            mapping = self._for_workers(casting)
            league.add(policy_id, policy, flag("train", train), casting)
            if self._local._central:
                self._enrol(policy_id)
            (addition,) = self._additions(skip=before)
            self._mapping, remote = mapping, self.remote_workers()
        self._update_leagues(remote, mapping, addition)

    def set_policy_mapping_fn(self, policy_mapping_fn: Callable[..., Any]) -> None:
        """Decides who plays in the episodes that begin from now on. Call it too when a StrategySpec has changed."""
        with self._lock:
            league, casting = self._league("set_policy_mapping_fn"), Casting(policy_mapping_fn)
            league.check(casting)
            mapping = self._mapping = self._for_workers(casting)
            league.casting, remote = casting, self.remote_workers()
        self._update_leagues(remote, mapping)

    def _league(self, caller: str) -> League:
        self._check_open()
        if self._local._league is None:
            raise OptionError(f"{caller} is for PettingZoo envs. This env has one agent.")
        return self._local._league

    def _update_leagues(self, remote: Sequence[Any], mapping: Any, addition: tuple[Any, ...] | None = None) -> None:
        if self._inline_worker:
            self._inline_worker._update_league(mapping, addition)
        else:  # A worker that is slow still gets it, in order; one that is dead, through its replacement.
            timeout_s = self._options.worker_start_timeout_s
            self._actors.call(remote, "_update_league", mapping, addition, timeout_s=timeout_s)

    def _stop(self, actor: Any, alive: bool) -> bool:
        """Ends a worker that has failed, after its recording if it still can. Returns whether it was this set's."""
        with self._lock:
            if actor not in self._remote or self._closed:
                return False
        try:
            if alive and self._recorder:
                self._retire([actor])
            else:
                self._actors.stop([actor], 0)
        except WorkerError as error:  # An env that is broken may not close either.
            logger.warning("%s", error)
        return True

    def _replace(self, actor: Any) -> Any:
        """A new worker in the place of a stopped one; None if that has been removed meanwhile."""
        with self._lock:
            if self._closed or actor not in self._remote:
                return None
            place = self._remote.index(actor)
            self._remote[place] = self._new_actor()
            return self._remote[place]

    def _retire(self, actors: Sequence[Any]) -> None:
        silent = self._actors.stop(actors, _CLOSE_WHILE_RECORDING_S if self._recorder else _CLOSE_S)
        if silent and self._recorder:
            logger.warning("%s did not close, so the rows that they had not yet written are lost.", silent)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("This WorkerSet is closed.")

    def close(self) -> None:
        """Stops the workers, and Ray if this set started it."""
        atexit.unregister(self.close)
        with self._lock:
            self._closed = True
        self._cleanup.close()
        self._remote = []
