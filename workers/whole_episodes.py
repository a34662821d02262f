"""Picks whole episodes out of fragments, for `sample(num_episodes=...)`."""

import numpy as np

from headrace.core import nest
from headrace.core.batch import SampleBatch
from headrace.core.interfaces import Batch
from headrace.core.multi_agent import MultiAgentBatch


def whole_episodes(fragments: list[Batch], wanted: range) -> Batch:
    """The rows of the wanted episodes as a flat batch: episode after episode, and within one, agent after agent."""
    if single := [fragment for fragment in fragments if isinstance(fragment, SampleBatch)]:
        return _select(SampleBatch.concat_samples(single), wanted)
    joined = MultiAgentBatch.concat_samples(fragment for fragment in fragments if isinstance(fragment, MultiAgentBatch))
    selected = {key: _select(batch, wanted) for key, batch in joined.items()}
    return MultiAgentBatch({key: batch for key, batch in selected.items() if batch.count})


def _select(batch: SampleBatch, wanted: range) -> SampleBatch:
    ids, ends = batch["eps_id"], batch.episode_ends()
    # The sort is stable. `t` is no key, since it starts again when an agent comes back into an episode.
    order = np.lexsort([batch[name] for name in ("agent_id", "eps_id") if name in batch])
    rows = order[(ids[order] >= wanted.start) & (ids[order] < wanted.stop)]
    finals = (ends.cumsum() - 1)[rows[ends[rows]]]
    return SampleBatch(nest.take(dict(batch), rows), final_obs=nest.take(batch.final_obs, finals))
