"""The inference server of a stream: a threaded Ray actor, to which the learner's relay pushes the weights."""

import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import cached_property, partial
from typing import NamedTuple, NoReturn

import numpy as np
import ray

from headrace.cluster.actors import this_node
from headrace.cluster.channel import ChannelAddress, Connection, Listener, listen
from headrace.cluster.health import in_background
from headrace.core import nest
from headrace.core.errors import ResourceError, WorkerError
from headrace.core.interfaces import Part, PartKey, Serialized, Snapshot
from headrace.core.process.context import WorkerContext, set_for_process
from headrace.core.process.seeds import seed_global_generators
from headrace.core.spaces.infos import split_infos
from headrace.core.spaces.masks import read_mask
from headrace.core.spaces.values import Space
from headrace.policies.spec import connectors_for
from headrace.weights.relay import Health
from headrace.weights.snapshot import MemoryChannel
from headrace.workers.inference import messages
from headrace.workers.inference.batcher import Batcher, Job
from headrace.workers.inference.forward_pass import ForwardPasses, Query
from headrace.workers.inference.frames import ObsReader
from headrace.workers.inference.served_policies import MemberId, NoWeightsError, PolicySource, ServedPolicies
from headrace.workers.set_config import SetConfig

CONTROL = "control"
"""The concurrency group of the relay's calls. They must not queue behind requests, which may be waiting for them."""
_MAX_QUEUED = 1024


class ServerSettings(NamedTuple):
    config: SetConfig
    entropy: int
    num_callers: int
    capacity: int
    import_paths: list[str]
    context: WorkerContext


class _RegisteredPolicy:
    """A policy as the learner has described it."""

    def __init__(self, name: str, spec: Serialized) -> None:
        self.member = MemberId(name, name)
        self.weights = MemoryChannel()
        self._spec = spec
        self._plain_row_type: str | None = None
        """The row type of a request whose `obs` was one array with the space's dtype and shape.

        Later requests of that row type need no check of their `obs`.
        """

    def source(self) -> PolicySource:
        return PolicySource(self._spec.load, self.weights)

    @cached_property
    def _spaces(self) -> tuple[Space, ObsReader, Space]:
        """The observation space, its reader and the action space. The first is that of the connectors' output."""
        spec = self._spec.load()
        _, observation_space, _ = connectors_for(spec)
        return observation_space, ObsReader(observation_space), spec.action_space

    def query(self, request: messages.Request, row_type: str) -> Query:
        """Checks the request against the spaces, so that a bad one never reaches a shared pass."""
        obs, state, *masks = request.inputs
        if row_type == self._plain_row_type:
            count = len(obs)
        else:
            space, reader, _ = self._spaces
            count = reader.count(obs)
            is_batch = type(obs) is np.ndarray and obs.ndim > 0
            if is_batch and obs.dtype == space.dtype and obs.shape[1:] == space.shape:
                self._plain_row_type = row_type
            obs = reader.conform(obs, (count,))
        mask = None
        if masks:
            *_, action_space = self._spaces
            mask = read_mask(action_space, masks[0], (count,))
        infos = None if request.info is None else split_infos(request.info, count)
        return Query(self.member, request.explore, row_type, count, obs, state, mask, infos)


class _Registry:
    """The policies that the learner has sent, against which each request is checked.

    Ray wraps every method of an actor's class, so the code that runs for each request is kept out of StreamServer.
    """

    def __init__(self, passes: ForwardPasses, num_callers: int, timeout_s: float) -> None:
        self.is_ready = False
        self._passes = passes
        self._timeout_s = timeout_s
        self._num_callers = num_callers
        self._first_timesteps: dict[int, int] = {}
        """By worker index, the timestep of its first request to this server."""
        self.policies: dict[str, _RegisteredPolicy] = {}
        self._version = -1
        """The version of the last snapshot that the learner sent."""
        self._updated = threading.Condition()

    def update(self, snapshot: Snapshot, specs: Mapping[str, Serialized | None]) -> None:
        added = {}
        for name, spec in specs.items():
            if spec is not None:
                added[name] = _RegisteredPolicy(name, spec)
            elif removed := self.policies.pop(name, None):
                self._passes.policies.remove(removed.member)
        parts_by_policy: dict[str, dict[PartKey, Part]] = {}
        for (kind, name), part in snapshot.parts.items():
            parts_by_policy.setdefault(name, {})[kind, name] = part
        for name, parts in parts_by_policy.items():
            if policy := added.get(name) or self.policies.get(name):
                policy.weights.publish(Snapshot(snapshot.version, parts))
        # Register the new policies last, so that no pass finds one without weights.
        for name, policy in added.items():
            self._passes.policies.sources[policy.member] = policy.source()
            self.policies[name] = policy
        with self._updated:
            self._version = snapshot.version
            self._updated.notify_all()

    def set_ready(self) -> None:
        with self._updated:
            self.is_ready = True
            self._updated.notify_all()

    def wait_until_ready(self, min_snapshot: int) -> None:
        """A worker may hear of a broadcast or of a new policy before this server does."""
        if self.is_ready and self._version >= min_snapshot:
            return
        with self._updated:
            if not self._updated.wait_for(lambda: self.is_ready and self._version >= min_snapshot, self._timeout_s):
                raise ResourceError(f"The server did not get the learner's policies in {self._timeout_s:g} s.")

    def policy(self, name: str) -> _RegisteredPolicy:
        policy = self.policies.get(name)
        if policy is None:
            raise NoWeightsError(f"No weights are published for policy {name!r}.")
        return policy

    def read_request(self, message: messages.Message) -> tuple[Query, float]:
        """Returns the request's query, and how long its worker was away."""
        began_at = time.monotonic()
        request, row_type = messages.read_request(message)
        self.wait_until_ready(request.min_snapshot)
        if request.worker_index not in self._first_timesteps:
            self._note_first_timestep(request.worker_index, request.timestep)
        query = self.policy(request.policy_name).query(request, row_type)
        self._passes.count("check_s", time.monotonic() - began_at)
        return query, request.away_s

    def _note_first_timestep(self, worker_index: int, timestep: int) -> None:
        """Estimates the steps taken before this server started, so that a policy's `timestep` survives a restart.

        It is the sum over the workers. One that has not called yet counts as the average of the others.
        """
        if len(self._first_timesteps) < self._num_callers:
            self._first_timesteps[worker_index] = timestep
            known = list(self._first_timesteps.values())
            estimate = sum(known) * self._num_callers // len(known)
            self._passes.first_timestep = max(self._passes.first_timestep, estimate)


def _answer_to(query: Query) -> bytes:
    output = query.output()
    return messages.write_answer(output.version, output.num_rows, output.structure, output.leaves)


class ChannelInbox:
    """Makes jobs of the requests on the local channel, and sends their answers.

    A worker has at most one request unanswered, which bounds the memory of both ends.
    """

    def __init__(
        self, listener: Listener, read: Callable[[memoryview], tuple[Query, float]], count_error: Callable[[], None]
    ) -> None:
        """`read` checks a request, and gives its query and how long its worker was away."""
        self.address = listener.address
        self.num_requests = 0
        self._listener = listener
        self._read_request = read
        self._count_error = count_error

    def poll(self, timeout_s: float) -> list[Job[list[Query]]]:
        jobs = []
        for connection, message in self._listener.poll(timeout_s):
            try:
                query, away_s = self._read_request(message)
            except Exception as error:
                self._send_error(connection, error)
            else:
                jobs.append(Job(query.count, [query], partial(self._answer, connection, query), away_s))
        return jobs

    def _answer(self, connection: Connection, query: Query, failure: Exception | None) -> None:
        self.num_requests += 1
        try:
            if failure:
                raise failure
            connection.send(_answer_to(query))
        except Exception as error:
            self._send_error(connection, error)

    def _send_error(self, connection: Connection, error: Exception) -> None:
        self._count_error()
        connection.send(messages.write_failure("".join(traceback.format_exception(error))))

    def wake(self) -> None:
        self._listener.wake()

    def close(self) -> None:
        self._listener.close()


class StreamServer:
    """One life of a server. It holds nothing of an episode, so a new life can answer any request."""

    def __init__(self, index: int, life: int, settings: ServerSettings) -> None:
        sys.path += [path for path in settings.import_paths if path not in sys.path]
        set_for_process(settings.context)
        config = settings.config
        seeds = np.random.SeedSequence([settings.entropy, life, index])
        self._seed = int(seeds.generate_state(1)[0])
        # Longer than the learner waits, so that a stuck server is replaced before it fails a request.
        self._timeout_s = 2 * config.inference_timeout_s + config.worker_start_timeout_s
        self._warm_up: Future[None] | None = None
        self._drawing_states_since: float | None = None
        """When the running call of `initial_states` began. The learner takes a long one for a hang, as with a pass."""
        self._policies = ServedPolicies(config.inference_device, settings.capacity, self._seed)
        self._passes = ForwardPasses(self._policies)
        self._registry = _Registry(self._passes, settings.num_callers, self._timeout_s)
        listener = listen() if config.transport == "auto" else None
        count_error = partial(self._passes.count, "num_errors")
        self._inbox = ChannelInbox(listener, self._registry.read_request, count_error) if listener else None
        self._batcher = Batcher(
            self._passes.run,
            config.inference_max_batch_size,
            settings.num_callers,
            config.inference_max_wait_s,
            _MAX_QUEUED,
            self._inbox,
        )

    # The learner's calls

    @ray.method(concurrency_group=CONTROL)
    def update(self, snapshot: Snapshot | None, specs: Mapping[str, Serialized | None]) -> Health:
        """Takes new weights, and the specs of the policies that came with them, or None for those that were removed.

        It waits for no pass, since its reply is how the learner tells that a pass hangs.
        """
        if self._batcher.failure:
            raise self._batcher.failure
        if snapshot:
            self._registry.update(snapshot, specs)
            if self._warm_up is None:
                self._warm_up = in_background(self._build_first_policy)
        # Requests wait for the reply that says "ready", since the learner looks for hangs only after that reply.
        if self._warm_up and self._warm_up.done():
            self._warm_up.result()
            self._registry.set_ready()
        busy_since = self._drawing_states_since or self._batcher.busy_since
        has_answered = self._passes.stats()["num_forward_passes"] > 0
        return Health(self._registry.is_ready, has_answered, busy_since)

    def _build_first_policy(self) -> None:
        """Builds one policy before the server is ready, so that a slow import is not taken for a pass that hangs."""
        with self._passes.lock:
            for policy in list(self._registry.policies.values())[:1]:
                self._policies.activate(policy.member)
        # Seed afterwards, since the policy's constructor may have given all servers the same seed.
        seed_global_generators([self._seed], 0)

    # The workers' calls

    def answer(self, request: bytes) -> bytes:
        """One request, through Ray."""
        with self._passes.counting_errors():
            query, away_s = self._registry.read_request(request)
            self._batcher.submit(query.count, [query], self._timeout_s, away_s)
            return _answer_to(query)

    def channel_address(self, node: str) -> ChannelAddress | None:
        """Where a worker on that node can reach the server other than through Ray."""
        return self._inbox.address if self._inbox and node == this_node() else None

    def initial_states(self, name: str, count: int, min_snapshot: int) -> bytes:
        """The pickle of a list of states, of one row each."""
        self._registry.wait_until_ready(min_snapshot)
        with self._passes.counting_errors(), self._passes.lock:
            self._batcher.check_open()
            self._drawing_states_since = time.monotonic()
            try:
                member = self._registry.policy(name).member
                caller, _ = self._policies.activate(member)
                return pickle.dumps([nest.copy(caller.initial_state(1)) for _ in range(count)], 5)
            finally:
                self._drawing_states_since = None

    # The user's calls

    def stats(self) -> dict[str, float]:
        """Those of a RayInferenceWorkerSet, and `num_local_requests` for the requests on the local channel."""
        return self._passes.stats() | {"num_local_requests": self._inbox.num_requests if self._inbox else 0}

    def save(self, model_dir: str | os.PathLike[str]) -> None:
        """Writes all policies, on their newest weights, for `load_policies_from_checkpoint`."""
        self._registry.wait_until_ready(0)
        self._batcher.check_open()
        self._passes.save(model_dir)

    def close(self) -> None:
        self._batcher.close()
        self._policies.close()

    shutdown = close


class FailedServer:
    """Takes the name of a server that will not be replaced, so that its waiting workers learn why."""

    def __init__(self, message: str) -> None:
        self._message = message

    def answer(self, *_: object) -> NoReturn:
        raise WorkerError(self._message)

    channel_address = answer
    initial_states = answer
