"""Turns items into a train batch."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import COLUMNS, GROUP, REPLAYED, WEIGHTS_VERSION
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch, offsets_of
from headrace.core.codec import codec
from headrace.core.codec.items import Items
from headrace.core.codec.layout import Layout
from headrace.core.interfaces import Batch
from headrace.core.nest import Array

_origins = itertools.count(1)
"""It runs on from batch to batch, so that groups stay apart in `concat_samples` too."""


class _Pieces(NamedTuple):
    """One policy's share of a batch. Each list has an entry for each piece."""

    stretches: list[codec.Stretch]
    versions: list[Array]
    replayed: list[bool]
    origins: list[int]


def decode(
    items: Sequence[Items],
    empty: codec.Allocator = np.empty,
    like: Mapping[str | None, Layout] | None = None,
    is_ragged: bool = False,
) -> Batch:
    """Each policy's part gets the order of keys of its layout in `like`. With `is_ragged` none has unrolls."""
    like = like or {}
    by_policy: dict[str | None, _Pieces] = {}
    for piece, origin in zip(items, _origins, strict=False):
        for policy in piece.policies:
            packed, start, stop = stretch = policy.stretch(piece.start, piece.stop)
            if start == stop:
                continue
            if policy.policy_id not in by_policy:
                by_policy[policy.policy_id] = _Pieces([], [], [], [])
            pieces = by_policy[policy.policy_id]
            pieces.stretches.append(stretch)
            pieces.versions.append(policy.versions[packed.offsets[start] : packed.offsets[stop]])
            pieces.replayed.append(piece.replayed)
            pieces.origins.append(origin)
    if None in by_policy:
        return _decode_one(by_policy[None], empty, like.get(None), is_ragged)
    return MultiAgentBatch(
        {str(key): _decode_one(pieces, empty, like.get(key), is_ragged) for key, pieces in by_policy.items()}
    )


def _decode_one(pieces: _Pieces, empty: codec.Allocator, like: Layout | None, is_ragged: bool) -> SampleBatch:
    stretches = pieces.stretches
    parts = codec.unpack(stretches, empty)
    if like and like is not stretches[0][0].layout:
        parts = nest.in_order(parts, like.structure)
    rows = list(map(len, pieces.versions))
    parts[COLUMNS][WEIGHTS_VERSION] = np.concatenate(pieces.versions, dtype=np.int64)
    parts[COLUMNS][REPLAYED] = np.array(pieces.replayed).repeat(rows)
    unroll_lengths = {packed.unroll_length for packed, _, _ in stretches}
    if len(unroll_lengths) == 1 and None not in unroll_lengths and not is_ragged:
        return SampleBatch.from_parts(parts, sum(rows), unroll_lengths.pop())
    lengths = np.concatenate([np.diff(packed.offsets[start : stop + 1]) for packed, start, stop in stretches])
    batch = SampleBatch.from_parts(parts, sum(rows), None, offsets_of(lengths))
    if GROUP in batch:
        batch.origins = np.array(pieces.origins).repeat([stop - start for _, start, stop in stretches])
    return batch
