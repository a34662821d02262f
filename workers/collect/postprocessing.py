"""Runs the user's `postprocess` on a fragment, and checks that its result has the rows that it was given."""

from collections.abc import Callable

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import COLUMNS, GROUP, TEAM, WEIGHTS_VERSION
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import BatchError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Batch, Policy
from headrace.workers.collect.env_obs import UNCONNECTED
from headrace.workers.collect.interfaces import Collected
from headrace.workers.config import Postprocess

_FIXED = ("eps_id", "t", "agent_id", "valid", WEIGHTS_VERSION)
"""These say which step a row is, and so how it is delivered, recorded and aged."""
_RULE = "It must return the batch that it was given, with columns added or changed."


def postprocessed(collected: Collected, function: Postprocess, policy_of: Callable[[str], Policy]) -> Collected:
    expired = collected.expired
    if expired:
        expired = expired._replace(batch=_by_policy(expired.batch, function, policy_of))
    return collected._replace(batch=_by_policy(collected.batch, function, policy_of), expired=expired)


def _by_policy(batch: Batch, function: Postprocess, policy_of: Callable[[str], Policy]) -> Batch:
    if not batch.count:
        return batch
    if isinstance(batch, SampleBatch):
        return _apply(function, batch, policy_of(DEFAULT_POLICY_ID))
    return MultiAgentBatch({key: _apply(function, part, policy_of(key)) for key, part in batch.items()})


def _apply(function: Postprocess, batch: SampleBatch, policy: Policy) -> SampleBatch:
    env_obs = batch.pop(UNCONNECTED, None)
    count = batch.count
    unroll_length = batch.unroll_length
    offsets = batch.offsets
    ends = batch.episode_ends().copy()
    names = [*_FIXED, TEAM] if unroll_length else [*_FIXED, TEAM, GROUP]
    fixed = {name: nest.copy(batch[name]) for name in names if name in batch}
    parts = dict(batch.parts)
    result = function(batch, policy)
    if not isinstance(result, SampleBatch):
        raise BatchError(f"postprocess returned {type(result).__name__}, which is no SampleBatch. {_RULE}")
    if result.count != count:
        raise BatchError(f"postprocess was given {count} rows, and returned {result.count}. {_RULE}")
    if result.offsets is not None and (offsets is None or not np.array_equal(result.offsets, offsets)):
        raise BatchError(f"postprocess changed where the batch's sequences start. {_RULE}")
    for name, column in fixed.items():
        if name not in result or not all(map(np.array_equal, nest.leaves(result[name]), nest.leaves(column))):
            raise BatchError(f"postprocess changed or removed the column {name!r}, which says what step a row is.")
    if not np.array_equal(result.episode_ends(), ends):
        raise BatchError("postprocess changed where episodes end. It may only swap `terminateds` and `truncateds`.")
    # A new batch that was made of the columns alone has the same rows, and so gets their sequences back.
    parts |= result.parts
    if env_obs is not None:
        parts[COLUMNS] = parts[COLUMNS] | {UNCONNECTED: env_obs}
    return SampleBatch.from_parts(parts, count, unroll_length, offsets)
