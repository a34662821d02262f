"""Packs one worker's batches into fragments, and says which of their sequences make each item."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from headrace.aggregator.serving.episode_tally import TALLIED, EpisodeTally
from headrace.core import limits
from headrace.core.batch.columns import COLUMNS, GROUP, REPLAYED, STAMPS, TEAM, WEIGHTS_VERSION
from headrace.core.batch.episodes import NO_EPISODES, Episodes
from headrace.core.batch.sample_batch import SampleBatch, labels_of, offsets_of, take_sequences
from headrace.core.codec import codec
from headrace.core.codec.items import NEVER_STALE, Items, PolicyRows, narrowed
from headrace.core.errors import BatchError
from headrace.core.interfaces import NO_LEAGUE, Batch, LeagueFacts
from headrace.core.nest import Array


class _PolicySequences(NamedTuple):
    """One policy's sequences, in the order of their items."""

    policy_id: str | None
    batch: SampleBatch
    offsets: Array
    is_step: Array
    """Marks the rows that are not padding."""
    labels: Array | None
    """Each sequence's group or team. Without them each is an item by itself."""


class Packer:
    """Takes one worker's batches, in order."""

    def __init__(self, source: str, unroll_length: int, compress: bool = True, worker_index: int = 0) -> None:
        """Plain rows are cut into unrolls of `unroll_length`."""
        self._source = source
        self._unroll_length = unroll_length
        self._compress = compress
        self._tally = EpisodeTally(worker_index)
        self._plain_counts: set[int] = set()
        """Up to two different row counts of the worker's plain fragments. With two, none is cut any more."""

    def pack(
        self, batch: Batch, version: int, episodes: Episodes | None = None, league: LeagueFacts = NO_LEAGUE
    ) -> Items | None:
        """Returns None if the batch has no steps. `version` is for rows without a `weights_version`.

        If `episodes` is None, a single agent's episodes are added up from the rows.
        """
        count = batch.count
        if not count:
            return None
        if count > limits.STEPS:
            raise BatchError(f"A fragment has {count:,} rows, and the limit is {limits.STEPS:,}.")
        if not isinstance(batch, SampleBatch):
            policies = [self._in_order(key, part, count, league) for key, part in batch.items() if part.count]
            return self._pack_joined([one for one in policies if one], version, episodes or NO_EPISODES, league)
        if batch.unroll_length is None and labels_of(batch, GROUP) is not None:
            only = self._in_order(None, batch, count, league)
            assert only
            return self._pack_joined([only], version, episodes, league)
        return self._pack_single(batch, version, episodes)

    def _cut_length(self, rows: int, rows_of_fragment: int) -> int | None:
        """The length of the unrolls to cut plain rows into. None once fragments differ, as each may be one game."""
        if len(self._plain_counts) < 2:
            self._plain_counts.add(rows_of_fragment)
        return None if len(self._plain_counts) > 1 or rows % self._unroll_length else self._unroll_length

    def _pack_single(self, batch: SampleBatch, version: int, episodes: Episodes | None) -> Items:
        """For one policy's sequences that are each an item. This is the usual case, and so is kept quick."""
        is_plain = batch.unroll_length is None and batch.offsets is None
        cut_length = self._cut_length(batch.count, batch.count) if is_plain else None
        versions, has_lag = _versions_of(batch, version)
        packed = _without_stamps(batch).pack(cut_length, self._compress)
        offsets = packed.offsets
        if episodes is None:
            parts = codec.unpack([packed.whole], only=TALLIED) if batch.is_compressed else batch.parts
            episodes = self._tally.add(parts[COLUMNS], offsets, one_env=is_plain)
        count = len(offsets) - 1
        if WEIGHTS_VERSION not in batch:
            oldest = [version] * count
        elif has_lag is None and versions.argmin() == versions.argmax():  # All are equal. This test is the quickest.
            oldest = [versions.item(0)] * count
        else:
            oldest = _oldest_by_sequence(versions, has_lag, np.array(offsets)).tolist()
        rows = PolicyRows(packed, range(count + 1), versions, has_lag)
        return Items(0, count, [rows], offsets, oldest, episodes, self._source, was_cut=cut_length is not None)

    def _in_order(
        self, policy_id: str | None, batch: SampleBatch, rows_of_fragment: int, league: LeagueFacts
    ) -> _PolicySequences | None:
        """Sorts the sequences by group or team, and leaves out those that are all padding."""
        if batch.offsets is None:
            cut_length = self._cut_length(batch.count, rows_of_fragment)
            batch = SampleBatch.from_parts(batch.parts, batch.count, cut_length, np.array([0, batch.count]))
        sequences = _described(policy_id, batch, league)
        chosen = np.flatnonzero(np.logical_or.reduceat(sequences.is_step, sequences.offsets[:-1]))
        if not len(chosen):
            return None
        if sequences.labels is not None:
            chosen = chosen[np.argsort(sequences.labels[chosen], kind="stable")]
        if np.array_equal(chosen, np.arange(len(sequences.offsets) - 1)):
            return sequences
        return _described(policy_id, take_sequences(batch, chosen), league)

    def _pack_joined(
        self, policies: list[_PolicySequences], version: int, episodes: Episodes | None, league: LeagueFacts
    ) -> Items:
        """For several policies, or items of several sequences. Only a single agent's `episodes` may be None."""
        items_by_policy = _number_items(policies)
        count = max(int(items[-1]) for items in items_by_policy) + 1
        steps = np.zeros(count, np.int64)
        oldest = np.full(count, NEVER_STALE)
        all_rows = []
        for own, items in zip(policies, items_by_policy, strict=True):
            versions, has_lag = _versions_of(own.batch, version)
            has_lag = own.is_step if has_lag is None else own.is_step & has_lag
            if own.policy_id in league.frozen:
                has_lag = np.zeros_like(has_lag)
            np.add.at(steps, items, np.add.reduceat(own.is_step, own.offsets[:-1], dtype=np.int64))
            np.minimum.at(oldest, items, _oldest_by_sequence(versions, has_lag, own.offsets))
            rows = PolicyRows(
                _without_stamps(own.batch).pack(None, self._compress),
                items.searchsorted(np.arange(count + 1)).tolist(),
                versions,
                None if has_lag.all() else has_lag,
                own.policy_id,
                league.serials.get(own.policy_id or "", 0),
            )
            all_rows.append(rows)
        if episodes is None:
            tallied = self._tally.add(policies[0].batch.parts[COLUMNS], policies[0].offsets.tolist(), one_env=False)
            episodes = tallied.placed_at(items_by_policy[0][tallied.table["place"]])
        else:
            episodes = _with_items(episodes, policies, items_by_policy, count)
        return Items(0, count, all_rows, offsets_of(steps).tolist(), oldest.tolist(), episodes, self._source)


def _described(policy_id: str | None, batch: SampleBatch, league: LeagueFacts) -> _PolicySequences:
    offsets = batch.offsets
    assert offsets is not None
    labels = labels_of(batch, GROUP)
    if labels is None and league.in_teams:
        labels = labels_of(batch, TEAM)
    is_padded = policy_id is not None and "valid" in batch
    is_step = batch["valid"].astype(bool) if is_padded else np.ones(batch.count, bool)
    return _PolicySequences(policy_id, batch, offsets, is_step, labels)


def _number_items(policies: list[_PolicySequences]) -> list[Array]:
    """By policy, each sequence's item."""
    labels = [own.labels for own in policies if own.labels is not None]
    if len(labels) == len(policies):
        names = np.unique(np.concatenate(labels))
        return [names.searchsorted(own) for own in labels]
    firsts = offsets_of(np.array([len(own.offsets) - 1 for own in policies]))
    return [np.arange(first, end) for first, end in pairwise(firsts)]


def _with_items(
    episodes: Episodes, policies: list[_PolicySequences], items_by_policy: list[Array], count: int
) -> Episodes:
    """Says with which item each episode counts: the one that holds it whole, or else the fragment's last."""
    if not len(episodes.table):
        return episodes
    item_of: dict[int, int] = {}
    for own, items in zip(policies, items_by_policy, strict=True):
        if own.labels is None or own.batch.unroll_length:
            continue
        ids = labels_of(own.batch, "eps_id")
        if ids is not None:
            item_of.update(zip(ids.tolist(), items.tolist(), strict=True))
    found = [item_of.get(eps_id, count - 1) for eps_id in episodes.table["eps_id"].tolist()]
    return episodes.placed_at(np.maximum.accumulate(found))  # The table must stay sorted by item.


def _versions_of(batch: SampleBatch, version: int) -> tuple[Array, Array | None]:
    """Each row's version, and a mask of the rows to which the lag bound applies. None stands for all rows."""
    if WEIGHTS_VERSION not in batch:
        return _all_of_one_version(version, batch.count), None
    given = batch[WEIGHTS_VERSION]
    if not (isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "iu"):
        raise BatchError(f"Column {WEIGHTS_VERSION!r} must hold one whole number for each row, not {given!r:.80}.")
    if given.item(given.argmin()) < 0:
        return given.astype(np.int64), given >= 0
    return narrowed(given), None


def _oldest_by_sequence(versions: Array, has_lag: Array | None, offsets: Array) -> Array:
    versions = versions.astype(np.int64)
    if has_lag is not None:
        versions[~has_lag] = NEVER_STALE
    oldest: Array = np.minimum.reduceat(versions, offsets[:-1])
    return oldest


def _without_stamps(batch: SampleBatch) -> SampleBatch:
    """Without `weights_version` and `replayed`, which the aggregator writes when it decodes a batch."""
    if not (WEIGHTS_VERSION in batch or REPLAYED in batch):
        return batch
    columns = {name: value for name, value in batch.parts[COLUMNS].items() if name not in STAMPS}
    offsets = None if batch.unroll_length else batch.offsets
    return SampleBatch.from_parts(batch.parts | {COLUMNS: columns}, batch.count, batch.unroll_length, offsets)


@lru_cache(maxsize=1)
def _all_of_one_version(version: int, count: int) -> Array:
    return np.full(count, version, np.min_scalar_type(version))
