"""The actors behind `inference="central"`."""

import math
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.core.errors import WorkerError
from headrace.core.nest import Nest
from headrace.workers import building
from headrace.workers.actors import Actors, Needs
from headrace.workers.config import WorkerConfig
from headrace.workers.inference.client import PARAMETERS, InferenceClient
from headrace.workers.inference.parameters import ParameterServer
from headrace.workers.inference.server import RayInferenceWorkerSet
from headrace.workers.policies.calling import PolicyCaller
from headrace.workers.policies.pipeline import connectors_of
from headrace.workers.policies.spec import PolicySpec
from headrace.workers.policies.strategy import StrategySpec
from headrace.workers.set_options import SetOptions

_CHECK_WEIGHTS_EVERY_S = 0.01
_MOST_CALLERS = 256


class StreamParameters(ParameterServer):
    """It also holds each policy's strategy, and follows the aggregator's versions even if a new one starts at 0."""

    def __init__(self) -> None:
        super().__init__()
        self._strategies: dict[str, StrategySpec] = {}

    def enrol(self, strategy: StrategySpec, weights: Nest, version: int, connector_state: Nest) -> None:
        self._strategies[strategy.id] = strategy
        self.publish({strategy.id: weights}, {strategy.id: connector_state}, version)

    def publish(self, weights: Mapping[str, Nest], connector_states: Mapping[str, Nest], version: int) -> None:
        for key, own in weights.items():
            self._weights.pop((key, key), None)
            self.set_weights(key, key, own, version, connector_state=connector_states.get(key))

    def strategy(self, policy_id: str) -> StrategySpec:
        return self._strategies[policy_id]


class StreamServer(RayInferenceWorkerSet):
    """Finds the parameter server by name: Ray cannot promise to restart an actor whose arguments hold a handle."""

    def __init__(self, name: str, namespace: str, **options: Any) -> None:
        super().__init__(name, None, None, ray.get_actor(PARAMETERS, namespace), None, **options)


class CentralInference:
    """Ray restarts a server that dies. That is safe here, as it is not for a worker: a server holds no episode, and
    fetches the current weights before its first pass.
    """

    def __init__(self, actors: Actors, options: SetOptions, config: WorkerConfig, num_workers: int) -> None:
        self._actors = actors
        self._options = options
        self._namespace = f"headrace-{uuid.uuid4().hex}"
        self._version = -1
        self._clients: dict[str, tuple[PolicySpec, Nest, Any]] = {}
        count = options.num_inference_servers
        needs = Needs(options.inference_num_cpus, options.inference_num_gpus, {})
        actors.check(count, needs, "inference servers")
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self.parameters = actors.start(
            StreamParameters, Needs(0, 0, {}), {}, name=PARAMETERS, namespace=self._namespace, scheduling_strategy=here
        )
        self._names = [f"server {index}" for index in range(count)]
        settings = {
            "namespace": self._namespace,
            "device": options.inference_device,
            "max_batch_size": options.inference_max_batch_size,
            "max_wait_s": options.inference_max_wait_s,
            "num_callers": max(num_workers // count, 1),
            "check_weights_every_s": _CHECK_WEIGHTS_EVERY_S,
            "capacity": config.policy_map_capacity,
            "timeout_s": options.inference_timeout_s,
        }
        self.servers = [
            actors.start(
                StreamServer,
                needs,
                settings | {"name": name},
                math_threads=max(math.floor(needs.num_cpus), 1),
                name=name,
                namespace=self._namespace,
                max_concurrency=_MOST_CALLERS,
                max_restarts=-1,
                max_task_retries=2,
            )
            for name in self._names
        ]

    def enrol(self, policy_id: str, policy: Any, spec: PolicySpec) -> None:
        connectors = connectors_of(policy)
        self._clients[policy_id] = spec, PolicyCaller(policy).initial_state(1), connectors
        strategy = StrategySpec(policy_id, [policy_id], [1.0], spec)
        state = connectors.get_state() if connectors else None
        self._tell("enrol", strategy, policy.get_weights(), max(self._version, 0), state)

    def publish(self, weights: Mapping[str, Nest], connector_states: Mapping[str, Nest], version: int) -> None:
        if version <= self._version:  # A new aggregator counts from 0, which the servers would take for old.
            for server in self.servers:
                ray.kill(server, no_restart=False)
        self._tell("publish", weights, connector_states, version)
        self._version = version

    def _tell(self, method: str, *args: Any) -> None:
        if self._actors.call([self.parameters], method, *args, timeout_s=self._options.worker_start_timeout_s):
            raise WorkerError("The parameter server is dead or does not answer.")

    def client(self, policy_id: str) -> building.Stored:
        """What a worker builds in the policy's place."""
        spec, state, connectors = self._clients[policy_id]
        timeout_s = self._options.inference_timeout_s
        factory = partial(InferenceClient, self._namespace, self._names, state, connectors, timeout_s)
        client = factory(None, None, {"policy_id": policy_id, "worker_index": 0})
        return building.store(client, PolicySpec(factory, spec.observation_space, spec.action_space))

    def close(self) -> None:
        try:
            self._actors.stop(self.servers, grace_s=2.0)
        finally:
            self._actors.stop([self.parameters], grace_s=0)
