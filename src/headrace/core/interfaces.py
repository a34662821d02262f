"""The interfaces that users implement, and the one that they call."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, runtime_checkable

from headrace.core.nest import Array, Nest

DEFAULT_POLICY_ID = "default_policy"


class PolicyOutput(NamedTuple):
    """What a policy answers. Everything has a leading batch axis; any 3-tuple will do."""

    actions: Nest
    state: Nest
    """The next recurrent state; `()` for a feed-forward policy."""
    extras: Mapping[str, Nest]
    """`action_logp`, `vf_preds` and the like. Each becomes a column."""


@runtime_checkable
class Policy(Protocol):
    """Chooses actions. A class or factory is called with `(observation_space, action_space, config)`.

    Optional methods: `get_initial_state(batch_size)`, `seed(n)`, `get_state()`, `set_state(state)` and `close()`.
    `compute_actions` also gets `timestep` and `info` if its signature names them.
    """

    def compute_actions(
        self, obs: Nest, state: Nest, *, explore: bool = True, action_mask: Array | None = None
    ) -> tuple[Nest, Nest, Mapping[str, Nest]]: ...

    def get_weights(self) -> Nest: ...

    def set_weights(self, weights: Nest, /) -> None: ...


PolicyFactory: TypeAlias = Callable[..., Policy]


class Worker(Protocol):
    """Samples fragments. Any Ray actor with these two methods can feed an aggregator."""

    def sample(self) -> Mapping[str, Nest]: ...

    def set_weights(self, weights: Nest) -> None: ...


class Notes(NamedTuple):
    """What one of Headrace's own workers has to tell beside a fragment."""

    episodes: Sequence[tuple[float, int]] = ()
    """Return and length of each multi-agent episode that ended."""
    frozen: Collection[str] = ()
    """The fragment's policies that are not being trained."""
    connector_updates: Mapping[str, Nest] | None = None
    recording_buffer_size: int = 0


@runtime_checkable
class OwnWorker(Worker, Protocol):
    """Headrace's own worker, which stamps each row with its version. This part of it is private."""

    def _begin(self, run: int) -> None:
        """Starts afresh for a new aggregator. `run` counts how often that one was resumed."""

    def _load(self, parts: Mapping[Any, Nest], version: int) -> None:
        """Takes the parts of the weights that changed. The key None stands for all that `set_weights` takes."""

    def _notes(self) -> Notes: ...

    def _serve(self) -> bytes:
        """Answers a request through the session that the aggregator left on it. A call without arguments is the
        cheapest that Ray has.
        """


class Workers(Protocol):
    """What an aggregator is given: the source of the weights, and the actors that sample."""

    def local_worker(self) -> Any:
        """Anything with `get_weights()`."""

    def remote_workers(self) -> Sequence[Any]: ...


@runtime_checkable
class Aggregator(Protocol):
    """An endless stream of train batches.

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

    def next_batch(self, timeout: float | None = None) -> Any: ...

    def iter_train_batches(self, max_yield: int = 999) -> Iterator[Any]: ...

    def should_broadcast(self) -> bool: ...

    def broadcast_new_weights(self) -> None: ...

    def stats(self) -> dict[str, float]: ...

    def reset(self, remote_workers: Sequence[Any]) -> None: ...

    def close(self) -> None: ...

    def __iter__(self) -> Iterator[Any]: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *exc_info: object) -> None: ...
