"""Workers that hand out a few fragments in turn, again and again, so that only the transport is measured."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import cycle

import numpy as np

from headrace.core.batch.columns import TRANSITION
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.closing import Closing
from headrace.core.interfaces import Actor
from headrace.core.nest import Array
from headrace.workers.rollout_worker import RolloutWorker

_COLUMNS = (*TRANSITION, "action_logp")
# A single fragment would stay in the CPU's cache, and show one moment of one game.
_DIFFERENT_FRAGMENTS = 8
_OPENING_FRAGMENTS = 3
# The IMPALA paper's shallow Atari network has 1.7 million float32 parameters; the other is an MLP of 64 x 64.
ATARI_WEIGHTS = {"conv": 77_984, "dense": 1_606_144, "heads": 15_872}
VECTOR_WEIGHTS = {"first": 320, "second": 4160, "heads": 195}


def atari_fragment(game: str = "Breakout", num_envs: int = 8, length: int = 50) -> list[dict[str, Array]]:
    """Several fragments of real frames, 4 x 84 x 84, from random play that is past the opening screen."""
    with RolloutWorker(f"ALE/{game}-v5", None, num_envs, length, seed=0) as worker:
        for _ in range(_OPENING_FRAGMENTS):
            worker.sample()
        return _fragments(worker, num_envs * length)


def vector_fragment(length: int = 50) -> list[dict[str, Array]]:
    """Several fragments of CartPole."""
    with RolloutWorker("CartPole-v1", None, 1, length, seed=0) as worker:
        return _fragments(worker, length)


def _fragments(worker: RolloutWorker, rows: int) -> list[dict[str, Array]]:
    batches = (worker.sample() for _ in range(_DIFFERENT_FRAGMENTS))
    return [{name: batch[name][:rows] for name in _COLUMNS} for batch in batches]


def random_weights(sizes: Mapping[str, int]) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}


class ReadyMadeWorker:
    """The aggregator takes it for a user's own actor. Each fragment is compressed anew, and weights are copied in."""

    def __init__(self, fragments: Sequence[Mapping[str, Array]], length: int, weights: Mapping[str, Array]) -> None:
        self._fragments = cycle([{name: np.array(column) for name, column in one.items()} for one in fragments])
        self._length = length
        self._weights = {name: np.array(array) for name, array in weights.items()}

    def sample(self) -> SampleBatch:
        return SampleBatch(next(self._fragments), unroll_length=self._length)

    def get_weights(self) -> dict[str, Array]:
        return self._weights

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        for name, array in weights.items():
            self._weights[name][...] = array


class ReadyMadeWorkers(Closing):
    """`num_workers` actors with the same fragments, and a local worker that holds the weights."""

    def __init__(
        self,
        fragments: Sequence[Mapping[str, Array]],
        length: int,
        weights: Mapping[str, Array],
        num_workers: int,
        address: str | None = None,
    ) -> None:
        from headrace.cluster.actors import Actors, Needs, kill, launcher

        self.num_envs_per_worker = len(fragments[0]["obs"]) // length
        self._local = ReadyMadeWorker(fragments, length, weights)
        with ExitStack() as cleanup:
            actors = Actors(address, num_workers, wait_for_resources=False)
            cleanup.callback(actors.close)
            needs = Needs(1, 0, {})
            actors.check(num_workers, needs)
            launch = launcher(ReadyMadeWorker, **actors.options(needs))
            self._remote = [launch(fragments, length, weights) for _ in range(num_workers)]
            cleanup.callback(kill, self._remote)
            self._cleanup = cleanup.pop_all()

    def local_worker(self) -> ReadyMadeWorker:
        return self._local

    def remote_workers(self) -> list[Actor]:
        return self._remote

    def close(self) -> None:
        self._cleanup.close()
