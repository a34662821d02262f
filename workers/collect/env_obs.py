"""The env's own observations, from before any connector: they go to the recorder, and never to the learner."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.conversion import ENV_OBS
from headrace.core.errors import BatchError
from headrace.core.interfaces import Batch

UNCONNECTED = "_headrace_env_obs"
"""A collector's column: a tuple of each row's observation and its successor. Without it, the policy saw the env's."""


@contextmanager
def with_env_obs(batch: Batch, always: bool = True) -> Iterator[None]:
    """Inside, the batch has the columns `env_obs` and `new_env_obs`. Afterwards it has no trace of them.

    Unless `always`, only the steps of policies with connectors get them.
    """
    parts = [batch] if isinstance(batch, SampleBatch) else list(batch.values())
    parts = [part for part in parts if always or UNCONNECTED in part]
    taken = sorted({name for part in parts for name in ENV_OBS if name in part})
    if taken:
        raise BatchError(
            f"The policy's extras hold {taken}, but output_env_obs needs those names. Rename them, or set it to False."
        )
    for part in parts:
        pair = part.pop(UNCONNECTED) if UNCONNECTED in part else (part["obs"], part.next_obs())
        part.update(zip(ENV_OBS, pair, strict=True))
    try:
        yield
    finally:
        for part in parts:
            for name in ENV_OBS:
                del part[name]
