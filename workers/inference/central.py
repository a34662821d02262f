"""The learner's end of `inference="central"`: it starts the actors, and publishes the weights."""

import itertools
import logging
import math
import secrets
import sys
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import methodcaller

from headrace.cluster.actors import Actors, Needs
from headrace.cluster.health import patiently
from headrace.core import nest
from headrace.core.errors import ResourceError
from headrace.core.interfaces import Actor, PartKey
from headrace.core.nest import Nest
from headrace.core.process.seeds import seed_of_rank
from headrace.policies import worker_specs
from headrace.policies.calling import PolicyCaller
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.spec import PolicySpec, for_actor, listed_connectors
from headrace.policies.state import live_weights
from headrace.weights.relay import Relay
from headrace.weights.snapshot import Snapshotter
from headrace.workers.fleet.recipe import FleetRecipe
from headrace.workers.inference.client import InferenceClient, InfoClient
from headrace.workers.inference.link import ServerNames
from headrace.workers.inference.manager import LIMITS, MANAGER, ServerManager, ask_manager
from headrace.workers.inference.parameters import ask
from headrace.workers.inference.stream_server import ServerSettings, launch
from headrace.workers.inference.subscription import REMOVED
from headrace.workers.policy_set import PolicySet, Serials

logger = logging.getLogger("headrace")

_FEWEST_THREADS = 64
_CLOSE_S = 2.0
_LIVES_PER_MANAGER = 1_000_000
_SHORTEST_TIMEOUT_S = 5.0
# A worker must give up on a frozen server, and have it replaced, before the learner gives up on the worker.
_SHARE_OF_SAMPLE_TIMEOUT = 0.75


class CentralInference:
    """The manager owns the servers, since it can replace one while the learner is busy, or waits for a batch."""

    def __init__(self, actors: Actors, recipe: FleetRecipe, policies: PolicySet) -> None:
        self._actors, self._recipe, self._policies, config = actors, recipe, policies, recipe.settings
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
        self._registered: dict[str, tuple[Serials, str]] = {}
        """Each policy's serials, and its name on the servers, where a removed one of its id may still be playing."""
        self._served: dict[int, tuple[str, str]] = {}
        """The id and name of each policy that the servers hold, by the serial at which it was added."""
        self._launch = self._launcher()
        timeouts = max(config.inference_timeout_s, _SHORTEST_TIMEOUT_S), config.worker_start_timeout_s
        self._relay = Relay(
            "parameter server", ServerManager, *timeouts, self._set_up, name=MANAGER, namespace=namespace
        )

    def _launcher(self) -> Callable[[str, int], Actor]:
        recipe, names = self._recipe, self._names
        callers = max(recipe.num_workers // len(names.servers), 1)
        seed = seed_of_rank(recipe.worker.seed, recipe.learner_info.rank)
        entropy = secrets.randbits(32) if seed is None else seed
        config = replace(recipe.settings, weights_fn=None)
        capacity, context = (
            recipe.worker.policy_map_capacity,
            recipe.learner_info.context(recipe.worker.seed, recipe.spec.num_envs),
        )
        settings = ServerSettings(config, names.namespace, entropy, callers, capacity, list(sys.path), context)
        actor_options = self._actors.options(self._needs, math_threads=max(math.floor(self._needs.num_cpus), 1))
        actor_options["max_concurrency"] = max(2 * callers, _FEWEST_THREADS)
        return partial(launch, actor_options, settings)

    def _set_up(self, life: int) -> Callable[[ServerManager], None]:
        """No server has the life of one before it, so that workers can tell them apart."""
        return methodcaller("start_servers", self._names.servers, self._launch, life * _LIVES_PER_MANAGER)

    def start_servers(self) -> None:
        """They start with the first policy, on which each warms up."""
        for policy_id in self._policies.ids:
            self._register(policy_id)
        if not self._policies.ids:
            self._send(self._snapshotter, {}, {}, None)

    def set_limits(self, max_restarts: int, sample_timeout_s: float) -> None:
        limits = int(max_restarts), _SHARE_OF_SAMPLE_TIMEOUT * sample_timeout_s
        self._send(self._snapshotter, {}, {LIMITS: limits}, None)

    def servers(self) -> list[Actor]:
        asking = partial(ask_manager, self._relay.actor, "servers", timeout_s=self._names.start_timeout_s)
        with self._relay.session:
            servers: list[Actor] = patiently(asking)
        return servers

    def client(self, policy_id: str) -> worker_specs.PackedPolicy:
        """What a worker builds in the policy's place. From now on the servers know the policy."""
        if policy_id not in self._clients or self._registered[policy_id][0] != self._policies.serials(policy_id):
            self._register(policy_id)
        spec = self._clients[policy_id]
        assert spec.policy_class is not None
        return worker_specs.pack(spec.policy_class(None, None, {"policy_id": policy_id, "worker_index": 0}), spec)

    def _register(self, policy_id: str) -> None:
        policy, spec = self._policies.policy(policy_id), self._policies.spec(policy_id)
        spec = worker_specs.for_weights_alone(spec, policy)
        if self._recipe.settings.inference_device is not None:
            spec = worker_specs.for_another_device(spec, policy)
        spec = for_actor(spec, self._needs.num_gpus)
        serials = self._policies.serials(policy_id)
        before, name = self._registered.get(policy_id, (serials, policy_id))
        name = name if before.added == serials.added else f"{policy_id[:200]}~{serials.added}"
        self._registered[policy_id], self._served[serials.added] = (serials, name), (policy_id, name)
        self._recurrent.discard(policy_id)
        caller, connectors = PolicyCaller(policy), connectors_of(policy)
        is_recurrent = bool(nest.leaves(caller.initial_state(1)))
        if is_recurrent:
            self._recurrent.add(policy_id)
        client = InfoClient if caller.wants_info else InferenceClient
        factory = partial(client, self._names, is_recurrent, connectors)
        self._clients[policy_id] = PolicySpec(factory, spec.observation_space, spec.action_space, {"served_as": name})
        if connectors and not listed_connectors(spec):  # Each copy brings its own.
            spec = replace(spec, observation_space=connectors.observation_space)
        parts: dict[PartKey, Nest] = {("spec", name): spec}
        if connectors:
            parts["connectors", name] = connectors.get_state()
        # A frozen policy's weights are never compared again, so they need not stay in this process.
        snapshotter = self._snapshotter if policy_id in self._policies.trained or before != serials else Snapshotter()
        self._send(snapshotter, {policy_id: live_weights(policy)}, parts, None)

    def release(self, serial: int) -> None:
        """Frees a removed policy that no worker plays any more."""
        policy_id, name = self._served.pop(serial)
        if self._registered[policy_id][1] == name:
            del self._clients[policy_id]
        emptied = dict.fromkeys((kind, name) for kind in ("spec", "weights", "connectors", REMOVED))
        self._send(self._snapshotter, {}, emptied, 0)

    def publish(
        self,
        weights: Mapping[str, Nest],
        connector_parts: Mapping[PartKey, Nest],
        version: int,
        timeout_s: float | None,
    ) -> Mapping[PartKey, Nest]:
        """Returns what the workers get in the weights' place: word that an initial state may have changed with them."""
        self._version = version
        served = {
            (kind, self._registered[policy_id][1]): self._policies.unstamped(policy_id, part)
            for (kind, policy_id), part in connector_parts.items()
        }
        self._send(self._snapshotter, weights, served, timeout_s)
        recurrent = {policy_id: version for policy_id in weights if policy_id in self._recurrent}
        return self._policies.weight_parts(recurrent) if recurrent else {}

    def _send(
        self,
        snapshotter: Snapshotter,
        weights: Mapping[str, Nest],
        others: Mapping[PartKey, Nest],
        timeout_s: float | None,
    ) -> None:
        parts = dict(others)
        for policy_id, own in weights.items():
            name = self._registered[policy_id][1]
            parts |= {("weights", name): own, ("version", name): self._version}
        self._relay.publish(snapshotter.take(parts, next(self._serials)))
        self._relay.wait(timeout_s)

    def close(self) -> None:
        try:
            self._relay.stop()
            # A dead manager has nothing to tell, and took the servers with it.
            with suppress(ResourceError), self._relay.session:
                for warning in ask(self._relay.actor, "pop_warnings", timeout_s=_CLOSE_S):
                    logger.warning("%s", warning)
                ask(self._relay.actor, "close_servers", _CLOSE_S, timeout_s=2 * _CLOSE_S)
        finally:
            self._relay.close()
            self._snapshotter = Snapshotter()
