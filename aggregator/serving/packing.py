"""Packs one worker's batches into fragments."""

from collections.abc import Collection

import numpy as np

from headrace.aggregator.serving.episode_tally import TALLIED, EpisodeTally
from headrace.core import codec
from headrace.core.batch import SampleBatch
from headrace.core.columns import COLUMNS, STAMPS, WEIGHTS_VERSION
from headrace.core.fragment import NEVER_STALE, NO_EPISODES, Episodes, Fragment, Selection, Unrolls, narrowed
from headrace.core.interfaces import Batch


class Packer:
    """Takes the batches in order. `stamped` says that their `weights_version` column can be trusted."""

    def __init__(self, source: str, fragment_length: int, *, compress: bool = True, stamped: bool = False) -> None:
        self._source = source
        self._fragment_length = fragment_length
        self._compress = compress
        self._stamped = stamped
        self._tally = EpisodeTally()
        self._number = 0

    def pack(
        self, batch: Batch, version: int, episodes: Episodes | None = None, frozen: Collection[str] = ()
    ) -> Fragment:
        """`episodes` are a multi-agent batch's. They count once its last unroll is taken."""
        self._number += 1
        selections: list[Selection] = []
        parts = {None: batch} if isinstance(batch, SampleBatch) else {key: batch[key] for key in batch}
        for place, (policy_id, part) in enumerate(parts.items(), 1):
            if not part.count:
                continue
            unrolls = self._unrolls(part, version, policy_id, policy_id in frozen)
            count = len(unrolls.versions)
            if episodes is not None and place == len(parts):
                unrolls = unrolls._replace(episodes=episodes._replace(unroll=np.full(len(episodes.lengths), count - 1)))
            whole = Selection(unrolls, 0, count, unrolls.step_offsets.item(-1), self._source, self._number)
            pieces = [whole] if policy_id is None else whole.split_where_changes(np.diff(unrolls.step_offsets) > 0)
            selections += [piece for piece in pieces if piece.steps]
        return Fragment.of(selections)

    def tally(self, batch: SampleBatch) -> Episodes:
        """For rows that come before the next batch's, and are not to be packed."""
        return self._tally.add(batch, batch.count, one_env=False)

    def _unrolls(self, batch: SampleBatch, version: int, policy_id: str | None, frozen: bool) -> Unrolls:
        flat = batch.unroll_length is None and batch.count % self._fragment_length != 0
        length = batch.count if flat else batch.unroll_length or self._fragment_length
        count = batch.count // length
        if self._stamped:
            versions = narrowed(batch[WEIGHTS_VERSION].reshape(count, length))
            version = int(versions.min())
        else:
            versions = np.full((count, length), version, np.min_scalar_type(version))
        if any(name in batch for name in STAMPS):
            columns = {name: value for name, value in batch.parts[COLUMNS].items() if name not in STAMPS}
            batch = SampleBatch.from_parts(batch.parts | {COLUMNS: columns}, batch.count, batch.unroll_length)
        packed = batch.pack(length, self._compress)
        step_offsets, episodes = np.arange(0, batch.count + 1, length), NO_EPISODES
        if policy_id is None:
            parts = codec.unpack([packed.whole], only=TALLIED) if batch.is_compressed else batch.parts
            episodes = self._tally.add(parts[COLUMNS], length, one_env=batch.unroll_length is None)
        elif "valid" in batch:
            step_offsets[1:] = np.count_nonzero(batch["valid"].reshape(count, length), axis=1).cumsum()
        return Unrolls(packed, step_offsets, versions, NEVER_STALE if frozen else version, episodes, policy_id, flat)
