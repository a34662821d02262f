"""Shuffles steps and episodes in bounded memory, and cuts steps into batches of one size.

Several files are read by turns, so that a small shuffle buffer sees all of them at once.
"""

from collections.abc import Generator, Hashable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple, TypeAlias

import numpy as np

from headrace.core import nest
from headrace.core.nest import Array
from headrace.replay.recordings.rows import Rows, concatenate, count, kind_of, rows_within, slices_of, take

_DRAW_BYTES = 2 << 20
_LARGE_ROW_BYTES = 8192

RowStream: TypeAlias = Generator[Rows, None, None]


class Interleaving(NamedTuple):
    random: np.random.Generator
    width: int
    """The streams that are open at once."""
    rows_a_turn: int


def interleaved(streams: Iterable[RowStream], interleaving: Interleaving) -> RowStream:
    """Every row once. A stream is begun only when there is room for it."""
    waiting = iter(streams)
    open_streams = list[RowStream]()
    try:
        while True:
            while len(open_streams) < interleaving.width and (stream := next(waiting, None)) is not None:
                open_streams.append(_in_turns(stream, interleaving.rows_a_turn))
            if not open_streams:
                return
            turn = int(interleaving.random.integers(len(open_streams)))
            rows = next(open_streams[turn], None)
            if rows is None:
                del open_streams[turn]
            else:
                yield rows
    finally:
        for stream in open_streams:
            stream.close()


def _in_turns(stream: RowStream, size: int) -> RowStream:
    with closing(stream):
        for rows in stream:
            yield from slices_of(rows, size)


def in_batches_of(size: int, parts: Iterable[Rows]) -> Iterator[Rows]:
    """Rows of different kinds never share a batch, so each kind ends with one that may be shorter."""
    waiting: dict[Hashable, tuple[list[Rows], int]] = {}
    for rows in parts:
        kind = kind_of(rows)
        total = count(rows)
        earlier, buffered = waiting.pop(kind, ([], 0))
        earlier.append(rows)
        if buffered + total < size:
            waiting[kind] = earlier, buffered + total
            continue
        start = size - buffered if buffered else 0
        if buffered:
            yield concatenate([*earlier[:-1], take(rows, slice(start))])
        stop = total - (total - start) % size
        if start < stop:
            yield from slices_of(take(rows, slice(start, stop)), size)
        if stop < total:
            waiting[kind] = [take(rows, slice(stop, None))], total - stop
    for earlier, _ in waiting.values():
        yield concatenate(earlier)


class _ShuffleBuffer:
    """Rows of one kind, in arrays that grow and shrink in place."""

    def __init__(self, like: Rows, usual_size: int) -> None:
        self._order = nest.flatten(like, sorted_levels=0)[1]
        self._usual_size = usual_size
        leaves, self._structure = nest.flatten(like)
        self._leaves: list[Array] = [np.empty((0, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        self.size = 0

    def add(self, rows: Rows) -> None:
        stop = self.size + count(rows)
        room = len(self._leaves[0])
        if stop > room:
            self._resize(max(stop, min(room * 5 // 4, self._usual_size)))
        for place, leaf in enumerate(nest.leaves(rows)):
            own = self._leaves[place]
            if leaf.dtype != own.dtype:
                own = own.astype(np.promote_types(own.dtype, leaf.dtype), copy=False)
                self._leaves[place] = own
            own[self.size : stop] = leaf
        self.size = stop

    def draw(self, size: int, random: np.random.Generator) -> Rows:
        """Takes out random rows, and moves the last of the others into their places."""
        chosen = random.choice(self.size, size, replace=False)
        rest = self.size - size
        stays = np.ones(size, bool)
        stays[chosen[chosen >= rest] - rest] = False
        holes = chosen[chosen < rest]
        last = rest + np.flatnonzero(stays)
        drawn = [leaf.take(chosen, axis=0) for leaf in self._leaves]
        for leaf in self._leaves:
            _move_rows(leaf, last, holes)
        self.size = rest
        if rest + size < len(self._leaves[0]) // 2:
            self._resize(rest + size)
        rows: Rows = nest.in_order(nest.unflatten(self._structure, drawn), self._order)
        return rows

    def _resize(self, rows: int) -> None:
        for leaf in self._leaves:  # A new array would, for a moment, double the memory. No view of these is kept.
            leaf.resize((rows, *leaf.shape[1:]), refcheck=False)


def _move_rows(array: Array, sources: Array, targets: Array) -> None:
    """No row may be among both. Large rows go one by one, which spares a temporary copy of them all."""
    if array.strides[0] < _LARGE_ROW_BYTES:
        array[targets] = array.take(sources, axis=0)
        return
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        array[target] = array[source]


def shuffled_steps(
    parts: Iterable[Rows], buffer_size: int, batch_size: int | None, random: np.random.Generator
) -> Iterator[Rows]:
    """Every row once. Each is drawn from at least `buffer_size`, for as long as there are that many."""
    buffers: dict[Hashable, _ShuffleBuffer] = {}
    buffered = 0
    size = batch_size or buffer_size

    def draw() -> Rows:
        nonlocal buffered
        sizes = np.cumsum([buffer.size for buffer in buffers.values()])
        kind, buffer = list(buffers.items())[sizes.searchsorted(random.integers(buffered), side="right")]
        taken = min(size, buffer.size)
        rows = buffer.draw(taken, random)
        buffered -= taken
        if not buffer.size:
            del buffers[kind]
        return rows

    for rows in parts:
        kind = kind_of(rows)
        if kind not in buffers:
            buffers[kind] = _ShuffleBuffer(rows, buffer_size)
            size = batch_size or min(size, rows_within(_DRAW_BYTES, rows))
        buffers[kind].add(rows)
        buffered += count(rows)
        while buffered >= buffer_size + size:
            yield draw()
    while buffered:
        yield draw()


def shuffled_episodes(episodes: Iterable[Rows], buffer_size: int, random: np.random.Generator) -> Iterator[Rows]:
    """Every episode once, drawn from those that hold about `buffer_size` steps."""
    waiting: list[Rows] = []
    buffered = 0
    for episode in episodes:
        waiting.append(nest.copy(episode))  # A view would keep all the rows that were read with it.
        buffered += count(episode)
        while buffered > buffer_size:
            place = random.integers(len(waiting))
            waiting[place], waiting[-1] = waiting[-1], waiting[place]
            buffered -= count(waiting[-1])
            yield waiting.pop()
    yield from (waiting[place] for place in random.permutation(len(waiting)))
