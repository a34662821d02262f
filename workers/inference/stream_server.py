"""The inference server of a stream."""

import os
import pickle
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import ray

from headrace.cluster.actors import launcher, this_node
from headrace.core import nest
from headrace.core.errors import ClosedError
from headrace.core.interfaces import Actor
from headrace.core.process.context import WorkerContext, set_for_process
from headrace.core.process.seeds import seed_global_generators
from headrace.policies.calling import PolicyCaller
from headrace.policies.strategy import StrategySpec
from headrace.workers.inference import passes
from headrace.workers.inference.frames import DataFrame
from headrace.workers.inference.local import LocalInbox
from headrace.workers.inference.manager import MANAGER
from headrace.workers.inference.parameters import ask
from headrace.workers.inference.passes import Piece
from headrace.workers.inference.server import RayInferenceWorkerSet
from headrace.workers.inference.subscription import Subscription
from headrace.workers.set_config import SetConfig

_ASK_EVERY_S = 0.01


class ServerSettings(NamedTuple):
    config: SetConfig
    namespace: str
    entropy: int
    num_callers: int
    capacity: int
    import_paths: list[str]
    context: WorkerContext


class StreamServer(RayInferenceWorkerSet):
    """One life of the server `name`. It holds no episode, and is on the current weights from its first pass."""

    def __init__(self, name: str, life: int, settings: ServerSettings) -> None:
        sys.path += [path for path in settings.import_paths if path not in sys.path]
        config, manager = settings.config, ray.get_actor(MANAGER, settings.namespace)
        # Longer than the callers wait, since only they can have a stuck server restarted.
        timeout_s = 2 * config.inference_timeout_s + config.worker_start_timeout_s
        self._subscription = Subscription(manager, timeout_s, use_channel=config.transport == "auto")
        self._strategies_lock = threading.Lock()
        self._num_callers = settings.num_callers
        self._first_timesteps: dict[int, int] = {}
        set_for_process(settings.context)
        self._local: LocalInbox[list[Piece]] | None = None
        if config.transport == "auto":
            with suppress(OSError):  # Then all requests come through Ray.
                self._inbox = self._local = LocalInbox(self._read, _write)
        seed = int(np.random.SeedSequence([settings.entropy, life, *name.encode()]).generate_state(1)[0])
        super().__init__(
            name,
            None,
            None,
            self._subscription,
            None,
            device=config.inference_device,
            max_batch_size=config.inference_max_batch_size,
            max_wait_s=config.inference_max_wait_s,
            num_callers=settings.num_callers,
            capacity=settings.capacity,
            timeout_s=timeout_s,
            seed=seed,
        )
        # The first policy may import a framework, which must not count against a caller's deadline.
        for policy_id in self._subscription.policy_ids()[:1]:
            with self._policies.using(self._strategy_of(policy_id), policy_id):
                pass
        seed_global_generators([seed], 0)  # Only now, since the policy's constructor may seed all servers alike.
        ask(manager, "ready", name, life, this_node(), self._local and self._local.address, timeout_s=timeout_s)

    def _strategy_of(self, policy_id: str) -> StrategySpec:
        with self._strategies_lock:
            if policy_id not in self._strategies:
                self._strategies[policy_id] = self._subscription.strategy(policy_id)
            return self._strategies[policy_id]

    def _all_strategies(self) -> list[StrategySpec]:
        return [self._strategy_of(policy_id) for policy_id in self._subscription.policy_ids()]

    def _forget_outdated(self) -> None:
        with self._computing:
            while self._subscription.outdated:
                policy_id = self._subscription.outdated.popleft()
                self._strategies.pop(policy_id, None)
                self._frame_checks.pop(policy_id, None)
                self._policies.forget(policy_id, policy_id)
            self._caller = None

    def save(self, model_dir: str | os.PathLike[str]) -> None:
        self._subscription.refresh()
        self._forget_outdated()
        super().save(model_dir)

    def _read(self, request: bytes | memoryview) -> tuple[int, list[Piece]]:
        *parts, worker_index, timestep = pickle.loads(request)
        frame, firsts = DataFrame(*parts), self._first_timesteps
        if worker_index not in firsts and len(firsts) < self._num_callers:
            # The policies' timestep goes on from all callers' earlier rows. One yet to call counts as their average.
            firsts[worker_index] = timestep
            self._rows_before = max(self._rows_before, sum(list(firsts.values())) * self._num_callers // len(firsts))
        # As each request comes, so that it overlaps with the wait for the other callers.
        self._subscription.refresh(unless_within_s=_ASK_EVERY_S)
        if self._subscription.outdated:
            self._forget_outdated()
        self._strategy_of(str(frame.identifier))  # `_split` finds it among the remembered ones.
        pieces = self._split(frame, {})
        return pieces[0].inputs.count, pieces

    def answer(self, request: bytes) -> bytes:
        """One frame, through Ray, which passes bytes on much faster than small arrays."""
        with self._counting_errors():
            rows, pieces = self._read(request)
            self._batcher.submit(rows, pieces, self._timeout_s)
            return _write(pieces)

    def initial_states(self, policy_id: str, count: int) -> bytes:
        self._subscription.refresh()
        self._forget_outdated()
        with self._counting_errors(), self._computing:
            if self._batcher.closed:
                raise ClosedError("The inference server is shut down.")
            with self._policies.using(self._strategy_of(policy_id), policy_id) as (policy, _):
                caller = PolicyCaller(policy)
                return pickle.dumps([nest.copy(caller.initial_state(1)) for _ in range(count)], 5)

    def stats(self) -> dict[str, float]:
        """`num_local_requests` are those of `num_requests` that came over the local channel."""
        requests, errors = (self._local.num_requests, self._local.num_errors) if self._local else (0, 0)
        stats = super().stats()
        return stats | {"num_local_requests": requests, "num_errors": stats["num_errors"] + errors}

    def shutdown(self) -> None:
        super().shutdown()
        self._subscription.close()


def _write(pieces: list[Piece]) -> bytes:
    """The actions, state and version, and the policy's own extras."""
    return pickle.dumps({name: value for name, value in passes.join(pieces).items() if name != "policy_id"}, 5)


def launch(actor_options: Mapping[str, object], settings: ServerSettings, name: str, life: int) -> Actor:
    return launcher(StreamServer, **actor_options)(name, life, settings)
