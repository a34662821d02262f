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
    held: Array
    """The numbers of the rows that have not been taken."""
    groups: set[int]
    """Those of these rows."""

    @property
    def row_bytes(self) -> int:
        return sum([leaf.nbytes for leaf in self.leaves]) // len(self.leaves[0])

    def rows(self, numbers: Array) -> list[Array]:
        return [leaf.take(numbers, 0) for leaf in self.leaves]


class HeldRows:
    """Its work grows with the rows that come and go, and hardly with those that wait for a long episode's end."""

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
        names = set(groups[_starts_of_runs(groups)].tolist())
        if self._chunks and (last_bytes := _held_bytes(self._chunks[-1])) < _SMALL_BYTES:
            last = self._chunks.pop()
            self.nbytes -= last_bytes
            earlier = last.leaves if len(last.held) == len(last.leaves[0]) else last.rows(last.held)
            leaves = [np.concatenate(pair) for pair in zip(earlier, leaves, strict=True)]
            names |= last.groups
        chunk = _Chunk(leaves, np.arange(len(leaves[0])), names)
        self._chunks.append(chunk)
        self.nbytes += _held_bytes(chunk)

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
            if 2 * len(chunk.held) < len(chunk.leaves[0]):  # Any sooner, rows would be copied again and again.
                chunk.leaves = chunk.rows(chunk.held)
                chunk.held = np.arange(len(chunk.held))
        self._chunks = [chunk for chunk in self._chunks if chunk.groups]
        return leaves[0], leaves[1], nest.unflatten(self._structure, leaves[2:])

    def _release(self, chunk: _Chunk, wanted: Array) -> Array:
        """The numbers of the chunk's rows that are in the sorted groups `wanted`. It no longer holds them."""
        groups = chunk.leaves[1][chunk.held]
        is_wanted = wanted.take(wanted.searchsorted(groups), mode="clip") == groups
        released: Array = chunk.held[is_wanted]
        chunk.held = chunk.held[~is_wanted]
        self.nbytes -= len(released) * chunk.row_bytes
        return released


def _held_bytes(chunk: _Chunk) -> int:
    return len(chunk.held) * chunk.row_bytes


def _starts_of_runs(values: Array) -> Array:
    is_start = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return is_start
