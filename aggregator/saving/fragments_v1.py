"""Reads the replay of a state file of format version 1, where each unroll stands by itself."""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from headrace.aggregator.saving.fragments import stored_int
from headrace.aggregator.serving.packing import Packer
from headrace.core import nest
from headrace.core.batch.columns import COLUMNS, WEIGHTS_VERSION
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.codec.chunks import BEST_RATIO, decode_into
from headrace.core.codec.items import Items
from headrace.core.codec.layout import BY_ENDING, BY_STEP, LeafLayout, layout_from_text
from headrace.core.interfaces import LeagueFacts
from headrace.core.nest import Array
from headrace.replay.ring import RingState

_LARGE_BYTES = 4096
"""An unroll's smaller arrays stand side by side in one record, and each larger one in chunks."""
_LEAST_OVERHEAD = 1350
"""The least that the writer of format 1 added to each fragment's bytes, for its Python objects."""


def from_saved(index: Mapping[str, Any], data: bytes) -> Items:
    """Raises, with any kind of error, unless each unroll can be decoded."""
    chunks = _Chunks(index["chunk_sizes"], data)
    by_policy: dict[Any, list[SampleBatch]] = {}
    for saved in index["unrolls"]:
        text = index["layouts"][stored_int(saved["layout"], "a layout")]
        by_policy.setdefault(saved["policy_id"], []).append(_unroll(text, saved, chunks))
    if not by_policy:
        raise ValueError("a fragment has no unrolls")
    batches = {policy_id: SampleBatch.concat_samples(unrolls) for policy_id, unrolls in by_policy.items()}
    if list(batches) != [None] and not all(isinstance(policy_id, str) for policy_id in batches):
        raise ValueError(f"a fragment has the policies {list(batches)!r:.80}")
    league = LeagueFacts(in_teams=any("team" in saved for saved in index["unrolls"]))
    batch = batches[None] if None in batches else MultiAgentBatch(batches)
    fragment = Packer("", 1).pack(batch, 0, league=league)
    stored = fragment and fragment.for_replay()
    if not stored:
        raise ValueError("a fragment has no steps")
    return stored


class _Chunks:
    def __init__(self, sizes: list[int], data: bytes) -> None:
        self._data = data
        self._edges = list(accumulate((stored_int(size, "a chunk's size") for size in sizes), initial=0))
        if self._edges[-1] != len(data):
            raise ValueError(f"a fragment's chunks take {len(data)} bytes, not {self._edges[-1]}")

    def _span(self, number: int) -> tuple[int, int]:
        return self._edges[stored_int(number, "a chunk", 0, len(self._edges) - 2)], self._edges[number + 1]

    def exactly(self, number: int, size: int) -> bytes:
        start, stop = self._span(number)
        if stop - start != size:
            raise ValueError(f"a chunk has {stop - start} bytes, not {size}")
        return self._data[start:stop]

    def block(self, numbers: list[int], total: int) -> bytes:
        """The bytes of chunks that split `total` evenly."""
        spans = list(map(self._span, numbers))
        size = total // len(spans)
        if total % len(spans) or not all(stop - start <= size <= BEST_RATIO * (stop - start) for start, stop in spans):
            raise ValueError(f"a block's chunks cannot hold {total} bytes")
        decoded = bytearray(total)
        decode_into(self._data, np.array(spans), [size] * len(spans), memoryview(decoded))
        return bytes(decoded)


def _unroll(text: str, saved: Mapping[str, Any], chunks: _Chunks) -> SampleBatch:
    length, *rest = json.loads(text)
    layout = layout_from_text(json.dumps(rest))
    stored_int(length, "an unroll's length", 1)
    stored_int(saved["steps"], "an unroll's steps", 1, length)
    versions = np.frombuffer(chunks.exactly(saved["versions"], 8 * length), "<i8")
    stored_int(int(versions.min()), "a weights version")
    num_finals = stored_int(saved["num_finals"], "num_finals", 0, length)
    rows = [length if leaf.axis == BY_STEP else 1 for leaf in layout.leaves]
    sizes = {position: rows[position] * leaf.row_bytes for position, leaf in enumerate(layout.leaves)}
    of_finals = {position: size for position, size in sizes.items() if layout.leaves[position].axis == BY_ENDING}
    of_unroll = {position: size for position, size in sizes.items() if position not in of_finals}
    raw = _entries(of_unroll, 1, saved["record"], [saved["blocks"]], chunks)
    raw |= _entries(of_finals, num_finals, saved["final_records"], saved["final_blocks"], chunks)
    arrays = [
        _array(raw[position], leaf, num_finals if position in of_finals else rows[position])
        for position, leaf in enumerate(layout.leaves)
    ]
    parts = nest.unflatten(layout.structure, arrays)
    columns = parts.pop(COLUMNS) | {WEIGHTS_VERSION: versions}
    if not isinstance(saved["flat"], bool):
        raise ValueError(f"an unroll's flat is {saved['flat']!r:.40}")
    if saved["flat"]:
        return SampleBatch(columns, lengths=[length], **parts)
    return SampleBatch(columns, unroll_length=length, **parts)


def _entries(
    sizes: Mapping[int, int], count: int, record: int, blocks: Sequence[list[list[int]]], chunks: _Chunks
) -> dict[int, bytes]:
    """By position, the bytes of leaves that have these sizes in each of `count` entries."""
    small = {position: size for position, size in sizes.items() if size < _LARGE_BYTES}
    large = [position for position in sizes if position not in small]
    if large and len(blocks) != count:
        raise ValueError("an unroll lacks a final observation")
    records = memoryview(chunks.exactly(record, count * sum(small.values())))
    pieces: dict[int, list[bytes | memoryview]] = {position: [] for position in sizes}
    for entry in range(count):
        for position, size in small.items():
            pieces[position].append(records[:size])
            records = records[size:]
        for position, numbers in zip(large, blocks[entry] if large else (), strict=True):
            pieces[position].append(chunks.block(numbers, sizes[position]))
    return {position: b"".join(own) for position, own in pieces.items()}


def _array(raw: bytes, leaf: LeafLayout, rows: int) -> Array:
    return np.ndarray((rows, *leaf.shape), leaf.dtype, raw)


def merged(rings: Sequence[RingState]) -> RingState:
    """Merges the rings of a tree, where each aggregation actor had its own."""
    if len(rings) < 2:
        return rings[0] if rings else RingState()
    newest_first = zip_longest(*[reversed(ring.fragments) for ring in rings])
    fragments = [fragment for row in newest_first for fragment in row if fragment][::-1]
    kept = [fragment for ring in rings for fragment in ring.kept]
    if rings[0].share and all(len(ring.kept) == 1 for ring in rings):
        # Where there were fewer demonstrations than rings, format 1 repeated them so that each ring had one.
        kept = list({fragment.policies[0].packed.payload: fragment for fragment in kept}.values())
    return RingState(fragments, kept, rings[0].random_state, rings[0].share)


def least_byte_limit(ring: RingState) -> int:
    """The file does not tell the `replay_buffer_max_bytes` that its ring had, but that was at least this."""
    return sum(fragment.nbytes + _LEAST_OVERHEAD for fragment in (*ring.fragments, *ring.kept))
