"""Makes a user's own worker look like Headrace's, in that worker's process."""

import asyncio
import inspect
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from headrace.core.batch import SampleBatch
from headrace.core.errors import BatchError
from headrace.core.interfaces import ALL_WEIGHTS, Batch, PartKey, Produced, Worker
from headrace.core.multi_agent import MultiAgentBatch
from headrace.core.nest import Nest


class UserProducer:
    def __init__(self, worker: Worker) -> None:
        for method in ("sample", "set_weights"):
            if not callable(getattr(worker, method, None)):
                raise TypeError(f"A worker needs a {method}() method, and {type(worker).__name__} has none.")
        self._worker = worker

    def begin(self, run: int, timestep: int) -> None:
        """It goes on from where it is."""

    def load(self, parts: Mapping[PartKey, Nest], version: int) -> None:
        if ALL_WEIGHTS in parts:
            _finished(self._worker.set_weights(parts[ALL_WEIGHTS]))

    def release_older_than(self, version: int) -> None:
        return None

    def wait_for_storage(self, timeout_s: float) -> None:
        return None

    def produce(self) -> Produced:
        return Produced(as_batch(_finished(self._worker.sample())))


def _finished(result: object) -> object:
    """Finishes the call if the actor's method is a coroutine. Its own event loop is busy running this."""
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, result).result()


def as_batch(sampled: object) -> Batch:
    """Accepts Headrace's batches, plain mappings, and RLlib's batches of one policy."""
    if type(sampled) is dict:
        return SampleBatch(sampled)
    if isinstance(sampled, (SampleBatch, MultiAgentBatch)):
        return sampled
    if inspect.getattr_static(sampled, "decompress_if_needed", None):
        rllib: Any = sampled
        rllib.decompress_if_needed()
        by_policy = getattr(rllib, "policy_batches", {None: rllib})
        if len(by_policy) != 1:
            raise BatchError(f"An RLlib batch must hold one policy's steps, not those of {list(by_policy)}.")
        (only,) = by_policy.values()
        # `infos` holds arbitrary Python objects, which no train batch can carry.
        sampled = {name: only[name] for name in only if name != "infos"}
    if not isinstance(sampled, Mapping):
        raise BatchError(f"sample() must return a SampleBatch or a mapping of arrays, not {type(sampled).__name__}.")
    return SampleBatch(sampled)
