"""Makes one batch of whole episodes out of several fragments, for a worker's `sample`."""

from collections.abc import Sequence

import numpy as np

from headrace.core import nest
from headrace.core.batch.episodes import Episodes
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.interfaces import Batch, LeagueFacts
from headrace.workers.collect.interfaces import Collected


def joined(pieces: list[Collected]) -> Collected:
    """For pieces that hold whole groups."""
    if len(pieces) == 1:
        return pieces[0]
    episodes = []
    num_sequences = 0
    for piece in pieces:
        episodes.append(piece.episodes.placed_at(piece.episodes.table["place"] + num_sequences))
        if isinstance(piece.batch, SampleBatch) and piece.batch.offsets is not None:
            num_sequences += len(piece.batch.offsets) - 1
    leagues = [piece.league for piece in pieces]
    league = LeagueFacts(
        {key: serial for one in leagues for key, serial in one.serials.items()},
        {key for one in leagues for key in one.frozen},
        leagues[-1].in_teams,
        sum(one.num_dropped for one in leagues),
    )
    return Collected(_concatenated([piece.batch for piece in pieces]), Episodes.concatenate(episodes), league)


def episode_ids(batch: Batch) -> set[int]:
    parts = [batch] if isinstance(batch, SampleBatch) else batch.values()
    return {eps_id for part in parts if part.count for eps_id in np.unique(part["eps_id"]).tolist()}


def whole_episodes(fragments: list[Batch], wanted: Sequence[int]) -> Batch:
    """The rows of the wanted episodes as a flat batch: episode after episode, and within one, agent after agent."""
    rows = _concatenated(fragments)
    if isinstance(rows, SampleBatch):
        return _select(rows, wanted)
    selected = {key: _select(batch, wanted) for key, batch in rows.items()}
    return MultiAgentBatch({key: batch for key, batch in selected.items() if batch.count})


def _concatenated(fragments: list[Batch]) -> Batch:
    if single := [fragment for fragment in fragments if isinstance(fragment, SampleBatch)]:
        return SampleBatch.concat_samples(single)
    return MultiAgentBatch.concat_samples(fragment for fragment in fragments if isinstance(fragment, MultiAgentBatch))


def _select(batch: SampleBatch, wanted: Sequence[int]) -> SampleBatch:
    ids = batch["eps_id"]
    ends = batch.episode_ends()
    # The sort is stable. `t` is no key, since it starts again when an agent comes back into an episode.
    order = np.lexsort([batch[name] for name in ("agent_id", "eps_id") if name in batch])
    rows = order[np.isin(ids[order], wanted)]
    finals = (ends.cumsum() - 1)[rows[ends[rows]]]
    return SampleBatch(nest.take(dict(batch), rows), final_obs=nest.take(batch.final_obs, finals))
