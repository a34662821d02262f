"""The learner's end of `inference="central"`: it starts the actors, and publishes the weights."""

import itertools
import logging
import math
import secrets
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import ray

from headrace.cluster.actors import Actors, Needs, helper_launcher
from headrace.cluster.supervisor import DEFAULT_MAX_RESTARTS
from headrace.core import nest
from headrace.core.errors import ResourceError
from headrace.core.interfaces import Actor, PartKey
from headrace.core.nest import Nest
from headrace.policies import building
from headrace.policies.calling import PolicyCaller
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.spec import PolicySpec, on_cpu
from headrace.policies.strategy import StrategySpec
from headrace.weights.remote import for_ray
from headrace.weights.snapshot import Snapshotter
from headrace.workers.inference.client import InferenceClient, InfoClient
from headrace.workers.inference.link import ServerNames
from headrace.workers.inference.manager import MANAGER, ServerManager
from headrace.workers.inference.parameters import ask
from headrace.workers.inference.stream_server import ServerSettings, launch
from headrace.workers.plan import WorkerPlan
from headrace.workers.policy_set import PolicySet

logger = logging.getLogger("headrace")

_FEWEST_THREADS = 64
_CLOSE_S = 2.0


class CentralInference:
    """The manager owns the servers, since it can replace one while the learner is busy, or waits for a batch."""

    def __init__(self, actors: Actors, plan: WorkerPlan, policies: PolicySet) -> None:
        self._actors, self._plan, self._policies, config = actors, plan, policies, plan.settings
        self._needs = Needs(config.inference_num_cpus, config.inference_num_gpus, {})
        actors.check(config.num_inference_servers, self._needs, "inference servers")
        servers = tuple(f"server {index}" for index in range(config.num_inference_servers))
        namespace = f"headrace-{uuid.uuid4().hex}"
        self._names = ServerNames(namespace, servers, config.inference_timeout_s, config.worker_start_timeout_s)
        self._version = 0
        self._serials = itertools.count()  # The snapshots' own, since a new aggregator counts from 0 again.
        self._snapshotter = Snapshotter()
        self._clients: dict[str, PolicySpec] = {}
        self._recurrent: set[str] = set()
        self._manager = helper_launcher(ServerManager, name=MANAGER, namespace=namespace)(ray.kill)

    def start_servers(self) -> None:
        for policy_id in self._policies.ids:  # First, so that each server can warm up.
            self._enrol(policy_id)
        plan, names = self._plan, self._names
        callers = max(plan.num_workers // len(names.servers), 1)
        entropy = secrets.randbits(32) if plan.worker.seed is None else plan.worker.seed
        config = replace(plan.settings, weights_fn=None)
        capacity, context = plan.worker.policy_map_capacity, plan.learners.context(plan.worker.seed, plan.spec.num_envs)
        settings = ServerSettings(config, names.namespace, entropy, callers, capacity, sys.path, context)
        actor_options = self._actors.options(self._needs, math_threads=max(math.floor(self._needs.num_cpus), 1))
        actor_options["max_concurrency"] = max(2 * callers, _FEWEST_THREADS)
        self._tell("start_servers", names.servers, partial(launch, actor_options, settings), DEFAULT_MAX_RESTARTS)

    def limit_restarts(self, max_restarts: int) -> None:
        self._tell("limit_restarts", max_restarts)

    def servers(self, timeout_s: float | None = None) -> list[Actor]:
        servers: list[Actor] = ask(self._manager, "servers", timeout_s=timeout_s or self._names.start_timeout_s)
        return servers

    def client(self, policy_id: str) -> building.PackedPolicy:
        """What a worker builds in the policy's place. From now on the servers know the policy."""
        if policy_id not in self._clients:
            self._enrol(policy_id)
        spec = self._clients[policy_id]
        assert spec.policy_class is not None
        return building.pack(spec.policy_class(None, None, {"policy_id": policy_id, "worker_index": 0}), spec)

    def _enrol(self, policy_id: str) -> None:
        policy, spec = self._policies.policy(policy_id), self._policies.spec(policy_id)
        spec = spec if self._needs.num_gpus else on_cpu(spec)
        caller, connectors = PolicyCaller(policy), connectors_of(policy)
        if nest.leaves(initial_state := caller.initial_state(1)):
            self._recurrent.add(policy_id)
        client = InfoClient if caller.wants_info else InferenceClient
        factory = partial(client, self._names, initial_state, connectors)
        self._clients[policy_id] = PolicySpec(factory, spec.observation_space, spec.action_space)
        if connectors and not (spec.config or {}).get("connectors"):  # Each copy brings its own.
            spec = replace(spec, observation_space=connectors.observation_space)
        parts: dict[PartKey, Nest] = {("strategy", policy_id): StrategySpec(policy_id, [policy_id], [1.0], spec)}
        if connectors:
            parts["connectors", policy_id] = connectors.get_state()
        # A frozen policy's weights are never compared again, so they need not stay in this process.
        snapshotter = self._snapshotter if policy_id in self._policies.trained else Snapshotter()
        self._send(snapshotter, {policy_id: policy.get_weights()}, parts)

    def publish(
        self, weights: Mapping[str, Nest], connector_parts: Mapping[PartKey, Nest], version: int
    ) -> Mapping[PartKey, Nest]:
        """Returns what the workers get in the weights' place: word that an initial state may have changed with them."""
        self._version = version
        self._send(self._snapshotter, weights, connector_parts)
        recurrent = {policy_id: version for policy_id in weights if policy_id in self._recurrent}
        return self._policies.weight_parts(recurrent) if recurrent else {}

    def _send(self, snapshotter: Snapshotter, weights: Mapping[str, Nest], others: Mapping[PartKey, Nest]) -> None:
        parts = dict(others)
        for policy_id, own in weights.items():
            parts |= {("weights", policy_id): own, ("version", policy_id): self._version}
        self._tell("publish_and_report", for_ray(snapshotter.take(parts, next(self._serials))))

    def _tell(self, method: str, *args: object, timeout_s: float | None = None) -> None:
        """Logs any warnings that the manager answers with."""
        for warning in ask(self._manager, method, *args, timeout_s=timeout_s or self._names.start_timeout_s) or ():
            logger.warning("%s", warning)

    def close(self) -> None:
        try:
            if ray.is_initialized():
                with suppress(ResourceError):  # A dead manager has nothing to tell, and took the servers with it.
                    self._tell("pop_warnings", timeout_s=_CLOSE_S)
                    self._actors.stop(self.servers(_CLOSE_S), grace_s=_CLOSE_S)
        finally:
            self._actors.stop([self._manager], grace_s=0)
            self._snapshotter = Snapshotter()
