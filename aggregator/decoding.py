"""Turns items into a train batch."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import COLUMNS, GROUP, REPLAYED, WEIGHTS_VERSION
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch, offsets_of
from headrace.core.codec import codec
from headrace.core.codec.buffers import BufferPool
from headrace.core.codec.chunks import ChunkJob, decode_chunks
from headrace.core.codec.items import Items
from headrace.core.codec.layout import Layout
from headrace.core.interfaces import Batch
from headrace.core.nest import Array, Nest
from headrace.core.process.helper_threads import HelperThreads

# For less than this, waking another thread takes longer than its share of the work.
_LEAST_BYTES_A_THREAD = 2 << 20
# With smaller chunks, threads would spend their time handing the GIL to one another.
_LEAST_BYTES_A_CHUNK = 1 << 17

_origins = itertools.count(1)
"""Numbers the items of all batches, so that groups from different fragments stay apart in `concat_samples` too."""

_Unpack: TypeAlias = Callable[[Sequence[codec.PackedRange]], dict[str, Nest]]


class Unpacker:
    """Unpacks a stream's batches into reused memory, and large compressed arrays on several threads."""

    def __init__(self, num_threads: int | None = None) -> None:
        self._memory = BufferPool()
        self._threads = HelperThreads("headrace-decoder", num_threads)

    def unpack(self, packed_ranges: Sequence[codec.PackedRange]) -> dict[str, Nest]:
        return codec.unpack(packed_ranges, self._memory.empty, decode=self._decode)

    def _decode(self, jobs: list[ChunkJob]) -> None:
        nbytes = sum([len(target) for _, target in jobs])
        num_threads = min(self._threads.num_threads, len(jobs), nbytes // _LEAST_BYTES_A_THREAD)
        if num_threads < 2 or nbytes < _LEAST_BYTES_A_CHUNK * len(jobs):
            decode_chunks(jobs)
            return
        self._threads.share(decode_chunks, jobs, num_threads)

    def close(self) -> None:
        self._threads.close()
        self._memory.clear()


class _PolicyShare(NamedTuple):
    """One policy's share of a batch. Each list has an entry for each `Items` that has rows of the policy."""

    packed_ranges: list[codec.PackedRange]
    versions: list[Array]
    replayed: list[bool]
    origins: list[int]


def decode(
    items: Sequence[Items],
    like: Mapping[str | None, Layout] | None = None,
    is_ragged: bool = False,
    unpack: _Unpack = codec.unpack,
) -> Batch:
    """Each policy's part gets the order of keys of its layout in `like`. With `is_ragged`, no part has unrolls."""
    like = like or {}
    by_policy: dict[str | None, _PolicyShare] = {}
    for some, origin in zip(items, _origins, strict=False):
        for policy in some.policies:
            start = policy.item_offsets[some.start]
            stop = policy.item_offsets[some.stop]
            if start == stop:
                continue
            share = by_policy.get(policy.policy_id)
            if share is None:
                share = by_policy[policy.policy_id] = _PolicyShare([], [], [], [])
            packed = policy.packed
            share.packed_ranges.append((packed, start, stop))
            share.versions.append(policy.versions[packed.offsets[start] : packed.offsets[stop]])
            share.replayed.append(some.replayed)
            share.origins.append(origin)
    if None in by_policy:
        return _decode_one(by_policy[None], like.get(None), is_ragged, unpack)
    return MultiAgentBatch(
        {str(key): _decode_one(share, like.get(key), is_ragged, unpack) for key, share in by_policy.items()}
    )


def _decode_one(share: _PolicyShare, like: Layout | None, is_ragged: bool, unpack: _Unpack) -> SampleBatch:
    packed_ranges = share.packed_ranges
    parts = unpack(packed_ranges)
    if like and like is not packed_ranges[0][0].layout:
        parts = nest.in_order(parts, like.structure)
    rows = list(map(len, share.versions))
    parts[COLUMNS][WEIGHTS_VERSION] = np.concatenate(share.versions, dtype=np.int64)
    parts[COLUMNS][REPLAYED] = np.array(share.replayed).repeat(rows)
    unroll_lengths = {packed.unroll_length for packed, _, _ in packed_ranges}
    if len(unroll_lengths) == 1 and None not in unroll_lengths and not is_ragged:
        return SampleBatch.from_parts(parts, sum(rows), unroll_lengths.pop())
    lengths = np.concatenate([np.diff(packed.offsets[start : stop + 1]) for packed, start, stop in packed_ranges])
    batch = SampleBatch.from_parts(parts, sum(rows), None, offsets_of(lengths))
    if GROUP in batch:
        batch.origins = np.array(share.origins).repeat([stop - start for _, start, stop in packed_ranges])
    return batch
