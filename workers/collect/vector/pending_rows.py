"""Keeps rows from one fragment to the next, until their group is whole."""

from dataclasses import dataclass

import numpy as np

from headrace.core import nest
from headrace.core.nest import Array, Nest

_SMALL_BYTES = 2**17
"""New rows join a chunk that is smaller than this, so that short fragments do not make countless chunks."""


@dataclass
class _Chunk:
    leaves: list[Array]
    """The first holds each row's episode, and the second its group."""
    remaining: Array
    """The numbers of the rows that have not been taken."""
    groups: set[int]
    """The groups of the remaining rows."""

    @property
    def row_bytes(self) -> int:
        return sum([leaf.nbytes for leaf in self.leaves]) // len(self.leaves[0])

    def rows(self, numbers: Array) -> list[Array]:
        return [leaf.take(numbers, 0) for leaf in self.leaves]


class PendingRows:
    """Stores rows in chunks, so that those of a long episode are not copied again for each fragment."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._chunks: list[_Chunk] = []
        self._structure: Nest = None

    def add(self, rows: Nest, eps_ids: Array, groups: Array) -> None:
        """All rows must be nested alike."""
        if not len(eps_ids):
            return
        leaves, self._structure = nest.flatten(rows, sorted_levels=0)
        leaves = [eps_ids, groups, *leaves]
        new_groups = set(groups[_starts_of_runs(groups)].tolist())
        if self._chunks and _pending_bytes(self._chunks[-1]) < _SMALL_BYTES:
            last = self._chunks.pop()
            self.nbytes -= _pending_bytes(last)
            earlier = last.leaves if len(last.remaining) == len(last.leaves[0]) else last.rows(last.remaining)
            leaves = [np.concatenate(pair) for pair in zip(earlier, leaves, strict=True)]
            new_groups |= last.groups
        chunk = _Chunk(leaves, np.arange(len(leaves[0])), new_groups)
        self._chunks.append(chunk)
        self.nbytes += _pending_bytes(chunk)

    def take(self, groups: list[int]) -> tuple[Array, Array, Nest]:
        """The episodes, groups and rows of these groups: by episode, and within one as they were added."""
        wanted = np.array(sorted(groups))
        pieces = [
            (chunk, self._release(chunk, wanted)) for chunk in self._chunks if not chunk.groups.isdisjoint(groups)
        ]
        if len(pieces) == 1:
            ((chunk, numbers),) = pieces
            leaves = chunk.rows(numbers[chunk.leaves[0][numbers].argsort(kind="stable")])
        else:
            by_leaf = zip(*[chunk.rows(numbers) for chunk, numbers in pieces], strict=True)
            leaves = [np.concatenate(parts) for parts in by_leaf]
            order = leaves[0].argsort(kind="stable")
            leaves = [leaf.take(order, 0) for leaf in leaves]
        for chunk, _ in pieces:
            chunk.groups.difference_update(groups)
            if 2 * len(chunk.remaining) < len(chunk.leaves[0]):  # Compacting more often would cost more copies.
                chunk.leaves = chunk.rows(chunk.remaining)
                chunk.remaining = np.arange(len(chunk.remaining))
        self._chunks = [chunk for chunk in self._chunks if chunk.groups]
        return leaves[0], leaves[1], nest.unflatten(self._structure, leaves[2:])

    def _release(self, chunk: _Chunk, wanted: Array) -> Array:
        """Takes the rows of the sorted groups `wanted` out of the chunk's `remaining`, and returns their numbers."""
        groups = chunk.leaves[1][chunk.remaining]
        is_wanted = wanted.take(wanted.searchsorted(groups), mode="clip") == groups
        released: Array = chunk.remaining[is_wanted]
        chunk.remaining = chunk.remaining[~is_wanted]
        self.nbytes -= len(released) * chunk.row_bytes
        return released


def _pending_bytes(chunk: _Chunk) -> int:
    return len(chunk.remaining) * chunk.row_bytes


def _starts_of_runs(values: Array) -> Array:
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start
