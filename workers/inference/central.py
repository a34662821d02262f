"""The learner's end of `inference="central"`: it runs the servers, and sends them the policies and their weights."""

import math
import secrets
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import ray

from headrace.cluster.actors import Actors, Needs, helper_launcher, kill, launcher, stop
from headrace.cluster.waiting import wait_for_calls
from headrace.core import nest
from headrace.core.errors import WorkerError
from headrace.core.interfaces import Actor, PartKey, Serialized, Snapshot
from headrace.core.nest import Nest
from headrace.core.process.seeds import seed_of_rank
from headrace.policies import worker_specs
from headrace.policies.calling import PolicyCaller
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.spec import PolicySpec, for_actor, listed_connectors
from headrace.policies.state import live_weights
from headrace.weights.relay import ActorName, Health, Limits, Recipient, Relay
from headrace.weights.remote import serialize_for_ray
from headrace.weights.snapshot import Snapshotter
from headrace.workers.fleet.recipe import FleetRecipe
from headrace.workers.inference.client import SERVED_AS, SNAPSHOT, ClientSettings, InferenceClient, InfoClient
from headrace.workers.inference.link import ServerAddress
from headrace.workers.inference.served_policies import CONNECTORS, VERSION, WEIGHTS
from headrace.workers.inference.stream_server import CONTROL, FailedServer, ServerSettings, StreamServer
from headrace.workers.policy_set import PolicySet, Serials

_FEWEST_THREADS = 64
_CLOSE_S = 2.0
_LONGEST_PAUSE_S = 10.0
# The learner must replace a frozen server before it gives up on the workers that wait for that server.
_SHARE_OF_SAMPLE_TIMEOUT = 0.75


class _ServedPolicy(NamedTuple):
    serials: Serials
    name: str
    """Its name on the servers, where a removed policy with the same id may still be playing."""
    client: PolicySpec


class _SpecLog:
    """The spec of each served policy, with the version of the snapshot that brought it. A removed policy has None."""

    def __init__(self) -> None:
        self._unsent: deque[tuple[int, str, Serialized | None]] = deque()
        """The learner's thread appends here. The relay's thread takes an entry once it has that snapshot."""
        self._specs: dict[str, tuple[int, Serialized | None]] = {}
        """In the order of their snapshots."""

    def append(self, version: int, name: str, spec: Serialized | None) -> None:
        self._unsent.append((version, name, spec))

    def between(self, after: int, up_to: int) -> dict[str, Serialized | None]:
        """The specs that changed between two snapshots, oldest first. `up_to` must never decrease."""
        while self._unsent and self._unsent[0][0] <= up_to:
            version, name, spec = self._unsent.popleft()
            self._specs.pop(name, None)
            self._specs[name] = version, spec
        newest_first = []
        for name, (version, spec) in reversed(self._specs.items()):
            if version <= after:
                break
            newest_first.append((name, spec))
        return dict(reversed(newest_first))


class _RemovedPolicies:
    """Finds out when no worker plays a removed policy any more. It knows each by the serial at which it was added."""

    def __init__(self) -> None:
        self.serials: set[int] = set()
        self._asked_about: set[int] = set()
        self._answers: list[ray.ObjectRef[Collection[int]]] = []

    def pop_unused(self, workers: Sequence[Actor]) -> set[int]:
        """The serials that no worker uses, once all have answered. Until then it returns none, and does not wait.

        A worker that starts after a removal never has that policy, and so need not be asked.
        """
        if not self._asked_about:
            self._asked_about = set(self.serials)
            self._answers = [worker.policies_in_use.remote() for worker in workers]
        if len(wait_for_calls(self._answers, 0)) < len(self._answers):
            return set()
        asked_about = self._asked_about
        self._asked_about = set()
        try:
            unused = asked_about.difference(*ray.get(self._answers, timeout=0))
        except ray.exceptions.RayError:  # The aggregator reports that worker. Its replacement is asked next time.
            return set()
        self.serials -= unused
        return unused


class CentralInference:
    """Runs a fleet's inference servers, and gives its workers clients in the place of policies.

    `make_room` is called when a server does not start. It has workers give up their places if they leave no room,
    and returns what is missing if none can.
    """

    def __init__(
        self,
        actors: Actors,
        recipe: FleetRecipe,
        policies: PolicySet,
        worker_needs: Needs,
        make_room: Callable[[], str | None],
    ) -> None:
        config = recipe.settings
        self._actors = actors
        self._recipe = recipe
        self._policies = policies
        self._make_room = make_room
        self._needs = Needs(config.inference_num_cpus, config.inference_num_gpus, {})
        actors.reserve(config.num_inference_servers, self._needs, "inference servers", recipe.num_workers, worker_needs)
        namespace = f"headrace-{uuid.uuid4().hex}"
        names = [ActorName(namespace, f"inference server {index}") for index in range(config.num_inference_servers)]
        workers_wait_s = config.worker_start_timeout_s + 2 * config.inference_timeout_s + _LONGEST_PAUSE_S
        self._addresses = tuple(ServerAddress(name, workers_wait_s) for name in names)
        self._weights_version = 0
        self._snapshot_version = -1
        """Snapshots have their own count, since a new aggregator counts its weights from 0 again."""
        self._snapshotter = Snapshotter()
        self._specs = _SpecLog()
        self._sending = threading.Lock()
        """One thread may broadcast while another adds a policy."""
        self._served: dict[str, _ServedPolicy] = {}
        """By policy id. A removed policy stays, so that a later one with its id gets another name."""
        self._names: dict[int, str] = {}
        """The name of each policy that the servers hold, by the serial at which it was added."""
        self._removed = _RemovedPolicies()
        self._failed_servers: list[Actor] = []
        self._server_settings = _server_settings(recipe)
        limits = Limits(config.inference_timeout_s, config.worker_start_timeout_s, silence_option="inference_timeout_s")
        self._relay = Relay([self._recipient(index, name) for index, name in enumerate(names)], limits)

    # The servers' lives. The relay's thread calls these.

    def _recipient(self, index: int, name: ActorName) -> Recipient:
        launch = partial(self._launch, index, name)
        return Recipient(name, launch, self._update, self._find_room, partial(self._give_up, name))

    def _launch(self, index: int, name: ActorName, life: int) -> Actor:
        options = self._actors.options(self._needs, math_threads=max(math.floor(self._needs.num_cpus), 1))
        options["max_concurrency"] = max(2 * self._server_settings.num_callers, _FEWEST_THREADS)
        options["concurrency_groups"] = {CONTROL: 1}
        return launcher(StreamServer, **options, **name.options(life))(index, life, self._server_settings)

    def _update(self, server: Actor, snapshot: Snapshot | None, version: int) -> "ray.ObjectRef[Health]":
        specs = self._specs.between(version, snapshot.version) if snapshot else {}
        reply: ray.ObjectRef[Health] = server.update.remote(snapshot, specs)
        return reply

    def _find_room(self, is_slow: bool) -> str | None:
        # A server that is only slow to start already holds its resources. So ask what is free only after a long wait.
        shortage = partial(self._actors.shortage, len(self._addresses), self._needs, is_reserved=True)
        return shortage(free=False) or self._make_room() or (shortage(free=True) if is_slow else None)

    def _give_up(self, name: ActorName, life: int, error: WorkerError) -> None:
        self._failed_servers.append(helper_launcher(FailedServer, **name.options(life))(str(error)))

    # The fleet's calls

    def servers(self) -> list[Actor]:
        return self._relay.actors()

    def set_limits(self, max_restarts: int, sample_timeout_s: float) -> None:
        config = self._recipe.settings
        workers_patience_s = _SHARE_OF_SAMPLE_TIMEOUT * sample_timeout_s
        limits = self._relay.limits
        limits.max_restarts = max_restarts
        limits.silence_s = min(config.inference_timeout_s, workers_patience_s)
        if not config.wait_for_resources:
            limits.shortage_s = workers_patience_s

    def register_policies(self) -> None:
        for policy_id in self._policies.ids:
            self._register(policy_id)
        if not self._policies.ids:  # A server is ready only once it has a snapshot.
            self._send({}, None)

    def client(self, policy_id: str) -> worker_specs.PackedPolicy:
        """What a worker builds in the policy's place. From now on the servers know the policy."""
        if policy_id not in self._served or self._served[policy_id].serials != self._policies.serials(policy_id):
            self._register(policy_id)
        spec = self._served[policy_id].client
        assert spec.policy_class is not None
        config = {**(spec.config or {}), "worker_index": 0}
        example = spec.policy_class(None, None, config)
        return worker_specs.pack(example, spec)

    def _register(self, policy_id: str) -> None:
        policy = self._policies.policy(policy_id)
        serials = self._policies.serials(policy_id)
        name = self._name_for(policy_id, serials)
        spec = worker_specs.for_weights_alone(self._policies.spec(policy_id), policy)
        if self._recipe.settings.inference_device is not None:
            spec = worker_specs.for_another_device(spec, policy)
        spec = for_actor(spec, self._needs.num_gpus)

        caller = PolicyCaller(policy)
        connectors = connectors_of(policy)
        is_recurrent = bool(nest.leaves(caller.initial_state(1)))
        settings = ClientSettings(self._addresses, is_recurrent, connectors)
        factory = partial(InfoClient if caller.wants_info else InferenceClient, settings)
        client = PolicySpec(factory, spec.observation_space, spec.action_space)

        parts: dict[PartKey, Nest] = {(WEIGHTS, name): live_weights(policy), (VERSION, name): self._weights_version}
        if connectors:
            parts[CONNECTORS, name] = connectors.get_state()
            if not listed_connectors(spec):
                # The policy builds its own connectors, so the server cannot tell their output space from the spec.
                spec = replace(spec, observation_space=connectors.observation_space)
        with self._actors.session:
            serialized = serialize_for_ray(spec)
        # The servers build the policy anew, so they need all its parts, also those that are as before.
        self._snapshotter.forget(parts)
        version = self._send(parts, None, (name, serialized))
        client = replace(client, config={SERVED_AS: name, SNAPSHOT: version})
        if policy_id not in self._policies.trained:  # A frozen policy is not sent again, so free the copy.
            self._snapshotter.forget(parts)
        self._served[policy_id] = _ServedPolicy(serials, name, client)
        self._names[serials.added] = name

    def _name_for(self, policy_id: str, serials: Serials) -> str:
        earlier = self._served.get(policy_id)
        if earlier is None:
            return policy_id
        if earlier.serials.added == serials.added:
            return earlier.name
        return f"{policy_id[:200]}~{serials.added}"  # The name must stay within the length of a policy id.

    def note_removed(self, serials: Collection[int]) -> None:
        """Takes the serials at which the removed policies had been added."""
        self._removed.serials.update(serials)

    @property
    def has_removed(self) -> bool:
        return bool(self._removed.serials)

    def release_unused(self, workers: Sequence[Actor]) -> None:
        """Frees the removed policies that none of the workers plays any more."""
        for serial in self._removed.pop_unused(workers):
            name = self._names.pop(serial)
            # A channel keeps a part until it is replaced, so None frees the weights.
            emptied: dict[PartKey, Nest] = {(WEIGHTS, name): None, (CONNECTORS, name): None}
            self._send(emptied, 0, (name, None))
            self._snapshotter.forget([*emptied, (VERSION, name)])

    def publish(
        self,
        weights: Mapping[str, Nest],
        connector_parts: Mapping[PartKey, Nest],
        version: int,
        timeout_s: float | None,
    ) -> Mapping[PartKey, Nest]:
        """Sends the weights to the servers. Returns what the workers get instead, which is that snapshot's version."""
        self._weights_version = version
        parts: dict[PartKey, Nest] = {}
        for policy_id, own in weights.items():
            name = self._served[policy_id].name
            parts[WEIGHTS, name] = own
            parts[VERSION, name] = version
        for (_, policy_id), part in connector_parts.items():
            parts[CONNECTORS, self._served[policy_id].name] = self._policies.unstamped(policy_id, part)
        notice = {SNAPSHOT: self._send(parts, timeout_s)}
        if self._recipe.env_info.multi_agent:
            return self._policies.weight_parts(dict.fromkeys(weights, notice))
        return self._policies.weight_parts(notice)

    def _send(
        self, parts: Mapping[PartKey, Nest], timeout_s: float | None, spec: tuple[str, Serialized | None] | None = None
    ) -> int:
        """Returns the snapshot's version. `spec` is the name and spec of a policy that comes or goes with the parts."""
        with self._sending:
            snapshot = self._snapshotter.take(parts, self._snapshot_version + 1)
            self._snapshot_version = snapshot.version
            if spec:
                self._specs.append(snapshot.version, *spec)
            self._relay.publish(snapshot)
        self._relay.wait(timeout_s)
        return snapshot.version

    def close(self) -> None:
        try:
            self._relay.stop()
            stop(self._relay.started_actors(), _CLOSE_S)
        finally:
            self._relay.close()
            kill(self._failed_servers)
            self._snapshotter = Snapshotter()
            self._specs = _SpecLog()


def _server_settings(recipe: FleetRecipe) -> ServerSettings:
    seed = seed_of_rank(recipe.worker.seed, recipe.learner_info.rank)
    return ServerSettings(
        config=replace(recipe.settings, weights_fn=None),
        entropy=secrets.randbits(32) if seed is None else seed,
        num_callers=max(recipe.num_workers // recipe.settings.num_inference_servers, 1),
        capacity=recipe.worker.policy_map_capacity,
        import_paths=list(sys.path),
        context=recipe.learner_info.context(recipe.worker.seed, recipe.spec.num_envs),
    )
