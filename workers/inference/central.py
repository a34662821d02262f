"""The learner's end of `inference="central"`: it starts the actors, and publishes the weights."""

import logging
import math
import secrets
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.cluster.actors import Actors, Needs
from headrace.core import nest
from headrace.core.errors import ResourceError
from headrace.core.nest import Nest
from headrace.policies import building
from headrace.policies.calling import PolicyCaller
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.spec import PolicySpec
from headrace.policies.strategy import StrategySpec
from headrace.workers.config import WorkerConfig
from headrace.workers.inference.client import InferenceClient
from headrace.workers.inference.keeper import KEEPER, Keeper, Shelved
from headrace.workers.inference.link import Route
from headrace.workers.inference.parameters import ask
from headrace.workers.inference.stream_server import launch
from headrace.workers.set_options import SetOptions

logger = logging.getLogger("headrace")

_FEWEST_THREADS = 64
_CLOSE_S = 2.0


def _same_leaf(a: Any, b: Any) -> bool:
    if type(a) is np.ndarray and type(b) is np.ndarray and not a.dtype.hasobject:
        return a.dtype == b.dtype and np.array_equal(a, b)
    return bool(cloudpickle.dumps(a) == cloudpickle.dumps(b))


def _same(a: Nest, b: Nest) -> bool:
    (ours, structure), (theirs, other) = nest.flatten(a), nest.flatten(b)
    return structure == other and all(map(_same_leaf, ours, theirs))


class CentralInference:
    """The keeper owns the servers, since it can replace one while the learner is busy, or waits for a batch."""

    def __init__(self, actors: Actors, options: SetOptions, config: WorkerConfig, num_workers: int) -> None:
        self._actors, self._options, self._config, self._num_workers = actors, options, config, num_workers
        self._needs = Needs(options.inference_num_cpus, options.inference_num_gpus, {})
        actors.check(options.num_inference_servers, self._needs, "inference servers")
        names = tuple(f"server {index}" for index in range(options.num_inference_servers))
        namespace = f"headrace-{uuid.uuid4().hex}"
        self._route = Route(namespace, names, options.inference_timeout_s, options.worker_start_timeout_s)
        self._version = 0
        self._clients: dict[str, PolicySpec] = {}
        self._shelf: dict[str, Shelved] = {}
        self._strategies: dict[str, Shelved] = {}
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self._keeper = actors.start(
            Keeper, Needs(0, 0, {}), {}, name=KEEPER, namespace=namespace, scheduling_strategy=here
        )

    def start_servers(self) -> None:
        """After the first policies are enrolled, so that each server can warm up."""
        options, route, seed = self._options, self._route, self._config.seed
        callers = max(self._num_workers // len(route.servers), 1)
        settings = {
            "namespace": route.namespace,
            "entropy": secrets.randbits(32) if seed is None else seed,
            "device": options.inference_device,
            "max_batch_size": options.inference_max_batch_size,
            "max_wait_s": options.inference_max_wait_s,
            "num_callers": callers,
            "capacity": self._config.policy_map_capacity,
            # Longer than the callers wait, since only they can have a stuck server restarted.
            "timeout_s": 2 * route.timeout_s + route.start_timeout_s,
        }
        actor_options = self._actors.options(self._needs, math_threads=max(math.floor(self._needs.num_cpus), 1))
        actor_options["max_concurrency"] = max(2 * callers, _FEWEST_THREADS)
        self._ask("start_servers", route.servers, partial(launch, actor_options, settings))

    @property
    def servers(self) -> list[Any]:
        servers: list[Any] = self._ask("servers")
        return servers

    def enrol(self, policy_id: str, policy: Any, spec: PolicySpec) -> None:
        caller, connectors = PolicyCaller(policy), connectors_of(policy)
        factory = partial(InferenceClient, self._route, caller.initial_state(1), connectors, caller.wants_info)
        self._clients[policy_id] = PolicySpec(factory, spec.observation_space, spec.action_space)
        if connectors and not (spec.config or {}).get("connectors"):  # Each copy brings its own.
            spec = replace(spec, observation_space=connectors.observation_space)
        self._strategies[policy_id] = Shelved(ray.put(StrategySpec(policy_id, [policy_id], [1.0], spec)))
        states = {policy_id: connectors.get_state()} if connectors else {}
        self._send({policy_id: policy.get_weights()}, states, {policy_id: self._strategies[policy_id]})

    def publish(self, weights: Mapping[str, Nest], connector_states: Mapping[str, Nest], version: int) -> None:
        self._version = version
        self._send(weights, connector_states, {})

    def _send(self, weights: Mapping[str, Nest], states: Mapping[str, Nest], new: Mapping[str, Shelved]) -> None:
        for key, own in weights.items():
            if key not in self._shelf or not _same(own, ray.get(self._shelf[key].ref)):
                self._shelf[key] = Shelved(ray.put(own))
        shelved = {key: self._shelf[key] for key in weights}
        self._log(self._ask("publish", shelved, states, self._version, new))

    def _ask(self, method: str, *args: Any, timeout_s: float | None = None) -> Any:
        return ask(self._keeper, method, *args, timeout_s=timeout_s or self._route.start_timeout_s)

    def _log(self, news: list[str]) -> None:
        for line in news:
            logger.warning("%s", line)

    def client(self, policy_id: str) -> building.PackedPolicy:
        """What a worker builds in the policy's place."""
        spec = self._clients[policy_id]
        assert spec.policy_class is not None
        return building.pack(spec.policy_class(None, None, {"policy_id": policy_id, "worker_index": 0}), spec)

    def close(self) -> None:
        try:
            if ray.is_initialized():
                with suppress(ResourceError):  # A dead keeper has nothing to tell, and took the servers with it.
                    self._log(self._ask("news", timeout_s=_CLOSE_S))
                    self._actors.stop(self._ask("servers", timeout_s=_CLOSE_S), grace_s=_CLOSE_S)
        finally:
            self._actors.stop([self._keeper], grace_s=0)
            self._shelf, self._strategies = {}, {}
