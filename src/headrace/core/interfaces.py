"""Every seam: first the protocols that users meet, then those through which Headrace's packages meet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeAlias, runtime_checkable

from typing_extensions import TypeVar

from headrace.core.batch import SampleBatch
from headrace.core.episodes import Episode, Episodes
from headrace.core.multi_agent import MultiAgentBatch
from headrace.core.nest import Array, Nest
from headrace.core.report import Outage, Report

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
    - `seed(n)` gives each copy its own random numbers. A policy that keeps a random generator needs it.
    - `get_state()` and `set_state(state)` store and restore more than the weights, such as an optimiser.
    - `close()` releases what the policy holds.

    `headrace.testing.check_policy` tests a policy against all of this.
    """

    def compute_actions(
        self, obs: Nest, state: Nest, *, explore: bool = True, action_mask: Array | None = None
    ) -> tuple[Nest, Nest, Mapping[str, Nest]]:
        """Chooses an action for each of a batch of observations.

        **Do not call it on an env's own observations.** It skips the policy's connectors, so a policy that normalises
        or stacks them chooses other actions, often without an error. Use `compute_batch_actions` or
        `local_policy_inference`.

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
    """Samples fragments. Any Ray actor with these two methods can feed an aggregator, and they may be `async`.

    `headrace.testing.check_worker` tests a worker against this.
    """

    def sample(self) -> Mapping[str, Nest]:
        """Returns the next fragment: a SampleBatch, or a dict of arrays with a row for each step.

        No column is required, but all fragments must have the same columns, dtypes and row shapes. One without an
        `unroll_length` is cut into unrolls of `rollout_fragment_length`, or stays flat if that does not divide it.
        """

    def set_weights(self, weights: Nest, /) -> object:
        """Takes what the learner's `get_weights()` gave. The result is ignored.

        It is called before the first `sample()`, and then between two whenever there is a newer version.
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
    def newer_than(self, version: int) -> Snapshot | None:
        """The parts that a holder of `version` lacks, or None if that is the newest."""

    def close(self) -> None: ...


class WeightsChannel(WeightsReader, Protocol):
    def publish(self, snapshot: Snapshot) -> None: ...


# Between an aggregator and its workers


class LeagueFacts(NamedTuple):
    """What a multi-agent worker knows of a batch, beyond its rows."""

    serials: Mapping[str, int] = {}
    """By policy. A policy gets a new one whenever it is added, frozen, unfrozen or changed while frozen."""
    frozen: Collection[str] = ()
    """The batch's policies that are not being trained."""
    in_teams: bool = False
    """Whether the unrolls that share a `team` must stay together."""
    num_dropped: int = 0
    """The steps that it left out, because a policy was removed."""


NO_LEAGUE = LeagueFacts()


class Produced(NamedTuple):
    """A fragment as it was sampled, and what its worker has to tell beside it."""

    batch: Batch
    episodes: Episodes | None = None
    """Those that ended; None if they must be added up from the rows."""
    league: LeagueFacts = NO_LEAGUE
    connector_updates: Mapping[str, Nest] | None = None
    recording_buffer_size: int = 0
    timestep: int = 0
    unseen_info_keys: Collection[str] | None = None
    """None if there is no news of them."""


class Producer(Protocol):
    """A worker, as the aggregator's code in its process sees it."""

    def begin(self, run: int, timestep: int, /) -> None:
        """Starts afresh for a new aggregator, from `timestep` on. `run` counts how often that one was resumed."""

    def load(self, parts: Mapping[PartKey, Nest], version: int, /) -> None: ...

    def produce(self) -> Produced: ...

    def release_older_than(self, version: int, /) -> Produced | None:
        """Hands over the rows that are left over from earlier fragments, if any of them is older."""

    def wait_for_storage(self, timeout_s: float, /) -> Outage | None:
        """None once its recording, if it has one, can take another fragment."""


class ProducerOwner(ABC):
    """Headrace's own worker. It stamps each row with its version, and a new one may succeed where it raised."""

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


class FleetSpec(NamedTuple):
    num_envs: int = 1
    unroll_length: int | None = None
    """None if only the fragments will tell."""
    seeded: bool = True
    central_inference: bool = False
    has_actors: bool = True
    sets_unroll_length: bool = False
    """Whether every fragment comes in unrolls of `unroll_length`."""
    rank: int = 0


class FleetListener(NamedTuple):
    """An aggregator, as its fleet sees it."""

    on_change: Callable[[Sequence[Actor], Sequence[Actor]], None]
    """Gets the members that were added, and those that are about to be stopped."""
    on_takeover: Callable[[], None]
    max_restarts: int
    sample_timeout_s: float
    before_call: Callable[[], None]
    """In a deterministic run, waits until a call to the members can overtake no request."""
    on_lost: Callable[[Actor, str], bool]
    """Gets a member that was found dead, and why. Returns whether a replacement will come without the caller."""
    on_retire: Callable[[str, int], None]
    """Gets a policy's id and serial. No row of it with that serial, or a lower one, may be delivered any more."""


class Evaluation(NamedTuple):
    num_episodes: int
    explore: bool
    timestep: int
    timeout_s: float


class Fleet(Protocol):
    """The workers, as the aggregator in the learner's process sees them."""

    @property
    def spec(self) -> FleetSpec: ...

    def members(self) -> list[Actor]: ...

    def inline_worker(self) -> ProducerOwner | None:
        """The worker in this process, if there are no actors."""

    def index_of(self, member: Actor) -> int | None:
        """Its `worker_index`, if the fleet gives it one."""

    def can_replace(self, member: Actor) -> bool: ...

    def stop(self, member: Actor, alive: bool) -> None:
        """Waits for nothing."""

    def shortage(self, member: Actor, late: bool) -> str | None:
        """The resources for lack of which it cannot start. If it is `late`, those that others are using count too."""

    def claim_run(self, run: int) -> int:
        """The first number from `run` on under which no resumed stream has recorded in the same place."""

    def replace(self, member: Actor) -> Actor | None:
        """A new worker in the place of a stopped one; None if that has been removed meanwhile."""

    def subscribe(self, listener: FleetListener) -> Callable[[], None]:
        """Takes over from any earlier listener. Returns what ends the subscription."""

    def evaluate(self, evaluation: Evaluation) -> Future[list[Episode]]:
        """Plays in another process, on the weights that the learner has now."""

    def delivers(self, policy_id: str) -> bool:
        """False if the policy's steps are to stay out of the batches: there is none, or `deliver_frozen` forbids."""

    def saved_settings(self) -> dict[str, object]:
        """What has been set on the envs, as JSON by name. It waits for no worker."""

    def resume_settings(self, saved: Mapping[str, object]) -> None:
        """Gives the envs what `saved_settings` gave, before their next reset. Raises rather than lose any of it."""

    def flush_recording(self) -> None:
        """Returns once all that the living workers have sampled is in finished files. Any thread may call it."""

    def follow_league(self, timeout_s: float | None) -> None:
        """Tells the members of strategies and frozen policies that were changed in place.

        It waits `timeout_s` at most for them to have heard, or with None as long as they have for starting.
        """


class FleetOwner(Workers[BatchT]):
    """Headrace's own set of workers. Any other `Workers` gets an adapter."""

    @abstractmethod
    def as_fleet(self) -> Fleet: ...


# Inside the aggregator, and inside a worker


class Demand(NamedTuple):
    """What a lag bound lets a source sample, in fresh steps, those in flight included."""

    allowed: float
    """As many can still be delivered in time."""
    needed: int
    """The caller is waiting for as many. They are sampled whatever is allowed."""
    version: int
    steps_per_version: float

    def admits(self, coming: int, more: int) -> bool:
        return coming < self.needed or coming + more <= self.allowed

    def oldest_useful(self, coming: int) -> int:
        """Older rows would come too late among the last of `coming` steps."""
        return max(self.version - int(max(self.allowed - coming, 0) // max(self.steps_per_version, 1)), 0)


class Source(Protocol):
    """Where fragments come from. One thread at a time calls these, but any may call `check` and `waiting_for`."""

    def check(self) -> None:
        """Raises if what the source runs on is lost."""

    def request(self, demand: Demand | None) -> None:
        """Asks for as much as the bounds allow."""

    def poll(self, timeout: float) -> Report:
        """What has come in, after waiting up to `timeout` for anything."""

    def is_idle(self) -> bool:
        """Whether no answer is on its way."""

    def waiting_for(self) -> list[str]: ...

    def close(self) -> None: ...


class Selector(Protocol):
    """Chooses among keys, and knows nothing of what is stored under them."""

    def insert(self, keys: range) -> None: ...

    def remove(self, keys: range) -> None: ...

    def sample(self) -> int: ...


class ActingMode(NamedTuple):
    explore: bool = True
    random_actions: bool = False
    frozen: bool = False

    @property
    def learns(self) -> bool:
        """Whether the connectors' statistics follow what is seen."""
        return self.explore and not self.frozen


class Collector(Protocol):
    """Steps envs with policies."""

    @property
    def holds_rows(self) -> bool:
        """Whether rows from earlier calls are still to come."""

    def collect(self, length: int, mode: ActingMode, version: int, steps: int | None = None) -> Batch:
        """A fragment's worth of unrolls of `length`, or whole unrolls of any length that hold at least `steps`."""

    def finished_episodes(self) -> Episodes:
        """Those that ended in the rows that it last handed over."""

    def league_facts(self, batch: Batch) -> LeagueFacts:
        """Of the batch that it last handed over."""

    def release_older_than(self, version: int) -> SampleBatch | None:
        """As a Producer's."""

    def is_over(self, eps_id: int) -> bool: ...

    def abandon(self) -> None:
        """Gives up the episodes under way, and the rows left over from them."""

    def keep_env_obs(self) -> None:
        """Has it hand over the observations from before the connectors too. Call it before the first `collect`."""


class BatchWriter(Protocol):
    """A Recorder, as a worker sees it."""

    @property
    def buffer_size(self) -> int: ...

    def write(self, batch: Batch, /) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class DescribingWriter(ABC):
    """A BatchWriter whose files say what each policy saw."""

    wants_env_obs: bool | None = False
    """Whether its batches are to have the columns `env_obs` and `new_env_obs`. None is only behind connectors."""

    @abstractmethod
    def describe_policies_with(self, describe: Callable[[str], Mapping[str, object]], /) -> None:
        """`describe` gives JSON for a policy's id. It is asked once for each id, until this is called again."""


class PatientWriter(ABC):
    """A BatchWriter that outlasts a storage outage, if its worker holds back meanwhile."""

    @abstractmethod
    def wait_for_storage(self, timeout_s: float, /) -> Outage | None:
        """As a Producer's."""
