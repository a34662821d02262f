"""The env's own observations, from before any connector: they go to the recorder, and never to the learner."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.core.batch import SampleBatch
from headrace.core.errors import BatchError
from headrace.core.interfaces import Batch

UNCONNECTED = "_headrace_env_obs"
"""A collector's column: a tuple of each row's observation and its successor. Without it, the policy saw the env's."""
_RECORDED = ("env_obs", "new_env_obs")


@contextmanager
def with_env_obs(batch: Batch) -> Iterator[None]:
    """Inside, the batch has the columns `env_obs` and `new_env_obs`. Afterwards it has no trace of them."""
    parts = [batch] if isinstance(batch, SampleBatch) else list(batch.values())
    if taken := sorted({name for part in parts for name in _RECORDED if name in part}):
        raise BatchError(f"The policy's extras hold {taken}, but output_env_obs needs those names. Rename them.")
    for part in parts:
        pair = part.pop(UNCONNECTED) if UNCONNECTED in part else (part["obs"], part.next_obs())
        part.update(zip(_RECORDED, pair, strict=True))
    try:
        yield
    finally:
        for part in parts:
            for name in _RECORDED:
                del part[name]
