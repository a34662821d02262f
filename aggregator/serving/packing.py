"""Packs one worker's batches into fragments."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np

from headrace.aggregator.serving.episode_tally import TALLIED, EpisodeTally
from headrace.core import codec
from headrace.core.batch import SampleBatch
from headrace.core.columns import COLUMNS, REPLAYED, STAMPS, WEIGHTS_VERSION
from headrace.core.episodes import NO_EPISODES, Episodes
from headrace.core.fragment import NEVER_STALE, Fragment, Selection, Unrolls, narrowed
from headrace.core.interfaces import Batch
from headrace.core.multi_agent import MultiAgentBatch
from headrace.core.nest import Array


class Packer:
    """Takes the batches in order. `stamped` says that their `weights_version` column can be trusted."""

    def __init__(
        self, source: str, fragment_length: int, *, compress: bool = True, stamped: bool = False, worker_index: int = 0
    ) -> None:
        self._source = source
        self._fragment_length = fragment_length
        self._compress = compress
        self._stamped = stamped
        self._tally = EpisodeTally(worker_index)
        self._number = 0

    def pack(
        self, batch: Batch, version: int, episodes: Episodes | None = None, frozen: Collection[str] = ()
    ) -> Fragment:
        """Without `episodes`, a single agent's are added up from the rows."""
        self._number += 1
        if isinstance(batch, SampleBatch):
            selections = [self._select(batch, version, episodes)] if batch.count else []
        else:
            selections = self._select_valid(batch, version, episodes or NO_EPISODES, frozen)
        return Fragment.of(selections)

    def _select_valid(
        self, batch: MultiAgentBatch, version: int, episodes: Episodes, frozen: Collection[str]
    ) -> list[Selection]:
        """The episodes count once the last unroll is taken."""
        selections = []
        for place, (policy_id, part) in enumerate(batch.items(), 1):
            if not part.count:
                continue
            whole = self._select(part, version, NO_EPISODES)
            unrolls, count = whole.unrolls._replace(policy_id=policy_id), whole.stop
            steps = np.count_nonzero(part["valid"].reshape(count, -1), axis=1) if "valid" in part else None
            if steps is not None:
                unrolls = unrolls._replace(step_offsets=np.concatenate(([0], steps.cumsum())))
            if policy_id in frozen:
                unrolls = unrolls._replace(oldest=NEVER_STALE)
            if place == len(batch):
                unrolls = unrolls._replace(episodes=episodes.in_unrolls(count - 1))
            pieces = whole._replace(unrolls=unrolls).split_where_changes(np.diff(unrolls.step_offsets) > 0)
            selections += [piece for piece in pieces if piece.steps]
        return selections

    def _select(self, batch: SampleBatch, version: int, episodes: Episodes | None) -> Selection:
        rows, given_length = batch.count, batch.unroll_length
        flat = given_length is None and rows % self._fragment_length != 0
        length = rows if flat else given_length or self._fragment_length
        if self._stamped:
            versions = narrowed(batch[WEIGHTS_VERSION].reshape(-1, length))
            version = versions.item(versions.argmin())
        else:
            versions = _all_of_one_version(version, rows // length, length)
        if WEIGHTS_VERSION in batch or REPLAYED in batch:
            columns = {name: value for name, value in batch.parts[COLUMNS].items() if name not in STAMPS}
            batch = SampleBatch.from_parts(batch.parts | {COLUMNS: columns}, rows, given_length)
        packed = batch.pack(length, self._compress)
        if episodes is None:
            parts = codec.unpack([packed.whole], only=TALLIED) if batch.is_compressed else batch.parts
            episodes = self._tally.add(parts[COLUMNS], length, one_env=given_length is None)
        unrolls = Unrolls(packed, np.arange(0, rows + 1, length), versions, version, episodes, None, flat)
        return Selection(unrolls, 0, rows // length, rows, self._source, self._number)


@lru_cache(maxsize=1)
def _all_of_one_version(version: int, count: int, length: int) -> Array:
    return np.full((count, length), version, np.min_scalar_type(version))
