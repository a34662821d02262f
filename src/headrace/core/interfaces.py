"""The protocols that users implement or call, and then those through which two of Headrace's packages meet.

A seam within one package stands in that package, as `Source` and `Collector` do.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeAlias, runtime_checkable

from typing_extensions import TypeVar

from headrace.core.batch.episodes import Episode, Episodes
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.nest import Array, Nest
from headrace.core.report import Outage

if TYPE_CHECKING:
    from ray.actor import ActorHandle

    Actor: TypeAlias = ActorHandle[object]
else:
    Actor = object

Batch: TypeAlias = SampleBatch | MultiAgentBatch
BatchT = TypeVar("BatchT", bound=Batch, default=SampleBatch, covariant=True)

DEFAULT_POLICY_ID = "default_policy"
DEFAULT_SAMPLE_TIMEOUT_S = 180.0


class PolicyOutput(NamedTuple):
    """What a policy answers. Every array has a row for each observation. A policy may return any 3-tuple instead.

    Attributes:
        actions: An array, or a dict or tuple of arrays, as the action space has it.
        state: The next recurrent state; `()` for a feed-forward policy.
        extras: `action_logp`, `vf_preds` and the like, by name. Each becomes a column of the batch.
    """

    actions: Nest
    state: Nest
    extras: Mapping[str, Nest]


@runtime_checkable
class Policy(Protocol):
    """Chooses actions. It is any object with these three methods, in any framework, and needs no base class.

    A class or factory is called with `(observation_space, action_space, config)`. These methods are optional:

    - `get_initial_state(batch_size)` gives the recurrent state with which episodes start.
    - `seed(n)` gives each copy its own random numbers. Only a policy that keeps a JAX key needs it.
    - `get_state()` and `set_state(state)` store and restore more than the weights, such as an optimiser.
    - `close()` releases what the policy holds.

    `headrace.testing.check_policy` tests a policy against all of this.
    """

    def compute_actions(
        self, obs: Nest, state: Nest, *, explore: bool = True, action_mask: Array | None = None
    ) -> tuple[Nest, Nest, Mapping[str, Nest]]:
        """Chooses an action for each of a batch of observations.

        Headrace calls it behind the policy's connectors. To act on an env's own observations, use
        `compute_batch_actions` or `local_policy_inference`.

        It also gets `timestep` and `info` if its signature names them.

        Args:
            obs: `[N, ...]`, nested as the space is, as the connectors give them.
            state: `[N, ...]`, the recurrent state from the last call or from `get_initial_state`; else `()`.
            explore: Whether to draw the actions. If false, it is to choose its best.
            action_mask: `[N, ...]` flags that are true where a choice is allowed, or None if the env gives no mask.

        Returns:
            `(actions, state, extras)`, as `PolicyOutput` describes them. Actions and extras may be torch or JAX arrays.
        """

    def get_weights(self) -> Nest:
        """What a copy needs to act as this policy does, usually a dict of NumPy arrays. Each broadcast calls it."""

    def set_weights(self, weights: Nest, /) -> None:
        """Takes what `get_weights` of another copy gave, and acts on it from the next call on."""


PolicyFactory: TypeAlias = Callable[..., Policy]


class Worker(Protocol):
    """Samples fragments: any object with these two methods, which may be `async`.

    Give `sample_stream` a callable that makes one as `worker=`, or give an aggregator Ray actors of your own.
    `headrace.testing.check_worker` tests a worker against this.
    """

    def sample(self) -> Mapping[str, Nest] | None:
        """Returns the next fragment: a SampleBatch or a dict of arrays with a row for each step, or None for none yet.

        No column is required, but all fragments must have the same columns, dtypes and row shapes. A SampleBatch with
        `lengths` or an `unroll_length` keeps its sequences. Plain rows are cut into unrolls of
        `rollout_fragment_length` for as long as that divides them and they do not vary in number; else each fragment
        is one sequence.

        A column `weights_version` is believed, and a negative value exempts its row from the lag bound. Without one,
        the rows get the version that the worker had when the call began.
        """

    def set_weights(self, weights: Nest, /) -> object:
        """Takes what the learner's `get_weights()` gave. The result is ignored.

        It is called before the first `sample()`, and then before a later one whenever there is a newer version. If it
        names an argument `version`, it gets that number too.
        """


class HasWeights(Protocol):
    def get_weights(self) -> Nest: ...


class Workers(Protocol[BatchT]):
    """What an aggregator is given: the source of the weights, and the actors that sample."""

    def local_worker(self) -> HasWeights: ...

    def remote_workers(self) -> Collection[object]: ...


@runtime_checkable
class Aggregator(Protocol[BatchT]):
    """An endless stream of train batches, as `sample_stream`, `SimpleAggregator` and `TreeAggregator` give it.

    Iterating calls `next_batch`, and leaving the `with` block calls `close`:

        with aggregator:
            for batch in aggregator:
                learner.update(batch)

    To choose the moment of each broadcast yourself:

        while True:
            for batch in aggregator.iter_train_batches():
                learner.update(batch)
                if aggregator.should_broadcast():
                    aggregator.broadcast_new_weights()
    """

    def next_batch(self, timeout: float | None = None) -> BatchT:
        """Broadcasts if that is due, and returns the next SampleBatch or MultiAgentBatch.

        Args:
            timeout: The most seconds to wait for it.

        Raises:
            SampleTimeoutError: If no batch was ready in time. It may be called again, and no step is lost.
            WorkerError: If a worker has failed for good.
            ClosedError: After `close()`.
        """

    def iter_train_batches(self, max_yield: int = 999) -> Iterator[BatchT]:
        """Waits for one batch, and then yields those that are ready, until `max_yield` fragments are taken.

        It never broadcasts. Leaving the loop early loses no step, and repeats none.
        """

    def should_broadcast(self) -> bool:
        """Whether `broadcast_interval` fresh fragments were taken since the last broadcast."""

    def broadcast_new_weights(self) -> None:
        """Copies the local worker's weights now, as the next version. Workers load it between two fragments."""

    def stats(self) -> dict[str, float]:
        """The stream's counts, rates and means by name, all from one instant. `SampleStream.stats` lists them."""

    def reset(self, remote_workers: Sequence[object]) -> None:
        """From now on samples from exactly these actors. What has arrived from the others is still delivered."""

    def close(self) -> None:
        """Stops sampling, and drops what is buffered. Workers that it was given go on living. It may be repeated."""

    def __iter__(self) -> Iterator[BatchT]: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *exc_info: object) -> None: ...


# Weights

PartKey: TypeAlias = tuple[str, str]
"""A kind, such as "weights" or "connectors", and a policy's id."""
ALL_WEIGHTS: PartKey = ("weights", "")
"""Stands for whatever the worker's `set_weights` takes."""


class Serialized(Protocol):
    def load(self, writable: bool = True) -> Nest:
        """What has come through Ray is read-only, and must be copied to be `writable`."""


class Part(NamedTuple):
    changed_at: int
    content: Serialized


class Snapshot(NamedTuple):
    """One version of the weights, in parts, so that only those that changed need travel."""

    version: int
    parts: Mapping[PartKey, Part]


class WeightsReader(Protocol):
    """The one way in which workers, aggregation actors and inference servers get weights."""

    def newer_than(self, version: int, needed: int = 0) -> Snapshot | None:
        """The parts that a holder of `version` lacks, or None if there are none yet.

        A reader on another node may lag behind the learner. It waits for the weights only to reach version `needed`.
        """

    def close(self) -> None: ...


class WeightsChannel(WeightsReader, Protocol):
    def prepare(self, parts: Mapping[PartKey, Nest], version: int, timeout_s: float | None) -> Snapshot:
        """Copies the weights, and does all else that is slow, so that `publish` can be called under a lock."""

    def publish(self, snapshot: Snapshot) -> None: ...


# Between an aggregator and its workers


class LeagueFacts(NamedTuple):
    """What a multi-agent worker knows of a batch, beyond its rows."""

    serials: Mapping[str, int] = {}
    """Each policy's *serial*: it rises whenever the policy is added, frozen, unfrozen or changed while frozen.

    It tells a retired policy's rows from those of a later policy with the same id.
    """
    frozen: Collection[str] = ()
    """The batch's policies that are not being trained."""
    in_teams: bool = False
    """Whether the unrolls that share a `team` must stay together."""
    num_dropped: int = 0
    """The steps that the worker left out, because a policy was removed."""


NO_LEAGUE = LeagueFacts()


class Produced(NamedTuple):
    """A fragment as it was sampled, and what its worker has to tell beside it."""

    batch: Batch
    episodes: Episodes | None = None
    """The episodes that ended; None if they must be added up from the rows."""
    league: LeagueFacts = NO_LEAGUE
    connector_updates: Mapping[str, Nest] | None = None
    recording_buffer_size: int = 0
    timestep: int = 0
    unseen_info_keys: Collection[str] | None = None
    """The `info_keys` that no env has given yet. None if there is no news of them."""
    version: int | None = None
    """The version of rows without a `weights_version`. None stands for the version that was last loaded."""
    is_dropped: bool = False
    """Whether these are rows that were too old to be sent. They are only counted."""


class Allowance(NamedTuple):
    """What a lag bound lets a worker do in one call. The defaults are for a stream without one."""

    oldest_useful: int = 0
    """Leftover rows from before this version are to be dropped. Else the unroll that they begin would be too old."""
    may_begin: int | None = None
    """How many episodes, groups or calls the worker may begin. It goes on with those that it has begun."""


class UnderWay(NamedTuple):
    """The episodes, groups or calls of a worker that goes on with them from one request to the next."""

    num_begun: int
    """How many were ever begun."""
    num_open: int
    """How many are under way now."""
    expected_steps: float
    """The steps that the open ones are expected to have in all, as a `SizeForecast` gives them."""
    mean_steps: float | None
    """The mean of those that finished lately. None until one has, and then `expected_steps` means nothing either."""
    oldest: int
    """The lowest version in them that counts toward the policy lag, or NEVER_STALE."""


class Producer(Protocol):
    """A worker, as the aggregator's code in its process sees it."""

    def begin(self, run: int, timestep: int, /) -> None:
        """Starts afresh for a new aggregator, from `timestep` on. `run` counts how often that one was resumed."""

    def load(self, parts: Mapping[PartKey, Nest], version: int, /) -> None: ...

    def produce(self, allowance: Allowance, /) -> Sequence[Produced]:
        """Does about one fragment's worth of work, and returns what that has finished, which may be nothing."""

    def under_way(self) -> UnderWay | None:
        """None if each call of `produce` finishes all that it begins."""

    def wait_for_storage(self, timeout_s: float, /) -> Outage | None:
        """Returns None once the worker's recording, if it has one, can take another fragment."""


class ProducerOwner(ABC):
    """A worker that Headrace has made. If it raises, Headrace can make a new one."""

    @abstractmethod
    def as_producer(self) -> Producer: ...


class WeightsOwner(ABC):
    """The learner's side of Headrace's own workers."""

    @abstractmethod
    def prepare_broadcast(self, version: int, timeout_s: float | None) -> Mapping[PartKey, Nest]:
        """The parts that workers are to load as `version`.

        Inference servers have theirs when it returns, unless there is a timeout and they are late.
        """

    @abstractmethod
    def merge_connector_updates(self, updates: Sequence[Mapping[str, Nest]]) -> None: ...

    @abstractmethod
    def check_acting(self, batch: Batch) -> None:
        """Raises if the workers' compiled policies act on the batch otherwise than the learner's own would."""


class FleetSpec(NamedTuple):
    """What an aggregator knows of its workers before any fragment has come."""

    num_envs: int = 1
    unroll_length: int | None = None
    """None if only the fragments will tell."""
    seeded: bool = True
    central_inference: bool = False
    has_actors: bool = True
    sets_unroll_length: bool = False
    """Whether every fragment comes in unrolls of `unroll_length`."""
    rank: int = 0
    whole_episodes: bool = False
    """Whether every fragment holds whole episodes instead."""
    step_bytes: int = 0
    """The least that one step takes, as far as the spaces tell."""
    steps_as_ready: bool = False
    """Whether each env is stepped as soon as it is ready, so that the batches depend on timing."""


@dataclass(eq=False)
class Member:
    """One place in a fleet, and the actor that holds it now. This is the one record of who a worker is."""

    index: int
    actor: Actor
    found_dead: str | None = None
    """Why it died, if a call of the user's found it dead. Else an idle actor's death shows at its next request."""


class OwnMember(Member, ABC):
    """A member whose actor Headrace has started, and can start again."""

    @abstractmethod
    def stop(self, alive: bool) -> None:
        """Stops the actor without waiting. If it is still `alive`, it may close its envs first."""

    @abstractmethod
    def restart(self) -> bool:
        """Gives it a new actor, unless it has left its fleet meanwhile."""

    @abstractmethod
    def shortage(self, late: bool) -> str | None:
        """The resources that the actor lacks to start, if any. If it is `late`, those in use count as lacking too."""


class FleetListener(Protocol):
    """An aggregator, as its fleet sees it."""

    @property
    def is_running(self) -> bool:
        """Whether the aggregator still runs. If so, it replaces a member that is `found_dead`, or raises."""

    def settle(self) -> None:
        """In a deterministic run, waits until a call to the members can overtake no request."""

    def retire(self, policy_id: str, serial: int) -> None:
        """No row of the policy with that serial, or a lower one, may be delivered any more."""

    def close(self, why: str) -> None: ...


class FaultLimits(NamedTuple):
    """An aggregator's limits on faults, which its fleet keeps to as well."""

    max_restarts: int
    sample_timeout_s: float
    replaces_workers: bool


class Fleet(Protocol):
    """The workers, as the aggregator in the learner's process sees them."""

    @property
    def spec(self) -> FleetSpec: ...

    def members(self) -> tuple[Member, ...]:
        """The same tuple for as long as none comes or goes."""

    def inline_worker(self) -> ProducerOwner | None:
        """The worker in this process, if there are no actors."""

    def subscribe(self, listener: FleetListener, limits: FaultLimits) -> Callable[[], None]:
        """Takes over from any earlier listener, and closes that. Returns what ends the subscription."""


class EvaluationRequest(NamedTuple):
    num_episodes: int
    explore: bool
    timestep: int
    timeout_s: float
    env: object = None
    """What `sample_stream` takes as `env`, or None for the stream's own."""
    seed: int | None = None
    render: bool = False


class EnvWorkers(ABC):
    """What only a fleet of Headrace's rollout workers does for a stream, since it has the envs and the policies."""

    @abstractmethod
    def evaluate(self, evaluation: EvaluationRequest) -> Future[list[Episode]]:
        """Plays in another process, on the weights that the learner has now."""

    @abstractmethod
    def follow_league(self, timeout_s: float | None) -> None:
        """Sends the workers the strategies and frozen policies that were changed in place.

        It waits at most `timeout_s` for the workers to have them; with None, `worker_start_timeout_s`.
        """

    @abstractmethod
    def delivers(self, policy_id: str) -> bool:
        """Whether the policy exists, and `deliver_frozen` lets its steps into the batches."""

    @abstractmethod
    def saved_settings(self) -> dict[str, object]:
        """What has been set on the envs, and their wrappers' statistics, as JSON by name. It may wait for workers."""

    @abstractmethod
    def resume(self, run: int, settings: Mapping[str, object]) -> int:
        """Gives the envs what `saved_settings` gave, before their next reset. Raises rather than lose any of it.

        Returns the first number from `run` on under which no resumed stream has recorded in the same place.
        """

    @abstractmethod
    def flush_recording(self) -> None:
        """Returns once all that the living workers have sampled is in finished files. Any thread may call it."""


class FleetOwner(Workers[BatchT]):
    """A set of workers that Headrace has made. Any other `Workers` gets an adapter."""

    @abstractmethod
    def as_fleet(self) -> Fleet: ...


# Between a worker and its recorder


class BatchWriter(Protocol):
    """A Recorder, as a worker sees it."""

    @property
    def buffer_size(self) -> int: ...

    def write(self, batch: Batch, /) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class StreamWriter(ABC):
    """The BatchWriter of `output=`. Its files say what each policy saw, and it outlasts a storage outage."""

    wants_env_obs: bool | None = False
    """Whether its batches are to have the columns `env_obs` and `new_env_obs`. With None, only behind connectors."""

    @abstractmethod
    def describe_policies_with(self, describe: Callable[[str], Mapping[str, object]], /) -> None:
        """`describe` gives JSON for a policy's id. It is asked once for each id, until this is called again."""

    @abstractmethod
    def wait_for_storage(self, timeout_s: float, /) -> Outage | None:
        """Returns None once it can take another fragment. The worker must not sample during an Outage."""
