"""Shuffles steps and episodes in bounded memory, and cuts steps into batches of one size."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from headrace.core import nest
from headrace.core.nest import Array
from headrace.replay.recordings.rows import Rows, concatenate, count, kind_of, nbytes, pieces_of, take

_DRAW_BYTES = 2 << 20


def in_batches_of(size: int, parts: Iterable[Rows]) -> Iterator[Rows]:
    """Rows of different kinds never share a batch, so each kind ends with one that may be shorter."""
    waiting: dict[Hashable, tuple[list[Rows], int]] = {}
    for rows in parts:
        earlier, held = waiting.pop(kind := kind_of(rows), ([], 0))
        earlier.append(rows)
        if held + (total := count(rows)) < size:
            waiting[kind] = earlier, held + total
            continue
        start = size - held if held else 0
        if held:
            yield concatenate([*earlier[:-1], take(rows, slice(start))])
        stop = total - (total - start) % size
        if start < stop:
            yield from pieces_of(take(rows, slice(start, stop)), size)
        if stop < total:
            waiting[kind] = [take(rows, slice(stop, None))], total - stop
    for earlier, _ in waiting.values():
        yield concatenate(earlier)


class _Pool:
    """Rows of one kind, in arrays that grow and shrink in place."""

    def __init__(self, like: Rows, usual_size: int) -> None:
        self._order, self._usual_size = nest.flatten(like, sorted_levels=0)[1], usual_size
        leaves, self._structure = nest.flatten(like)
        self._leaves: list[Array] = [np.empty((0, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        self.size = 0

    def add(self, rows: Rows) -> None:
        stop, room = self.size + count(rows), len(self._leaves[0])
        if stop > room:
            self._resize(max(stop, min(room * 5 // 4, self._usual_size)))
        for place, leaf in enumerate(nest.leaves(rows)):
            if leaf.dtype != (own := self._leaves[place]).dtype:
                own = self._leaves[place] = own.astype(np.promote_types(own.dtype, leaf.dtype), copy=False)
            own[self.size : stop] = leaf
        self.size = stop

    def draw(self, size: int, random: np.random.Generator) -> Rows:
        """Takes out random rows, and moves the last of the others into their places."""
        chosen, rest = random.choice(self.size, size, replace=False), self.size - size
        stays = np.ones(size, bool)
        stays[chosen[chosen >= rest] - rest] = False
        holes, last = chosen[chosen < rest], rest + np.flatnonzero(stays)
        drawn = [leaf.take(chosen, axis=0) for leaf in self._leaves]
        for leaf in self._leaves:
            leaf[holes] = leaf.take(last, axis=0)
        self.size = rest
        if rest + size < len(self._leaves[0]) // 2:
            self._resize(rest + size)
        rows: Rows = nest.in_order(nest.unflatten(self._structure, drawn), self._order)
        return rows

    def _resize(self, rows: int) -> None:
        for leaf in self._leaves:  # A new array would, for a moment, double the memory. No view of these is kept.
            leaf.resize((rows, *leaf.shape[1:]), refcheck=False)


def shuffled_steps(
    parts: Iterable[Rows], buffer_size: int, batch_size: int | None, random: np.random.Generator
) -> Iterator[Rows]:
    """Every row once. Each is drawn from at least `buffer_size`, for as long as there are that many."""
    pools: dict[Hashable, _Pool] = {}
    held, size = 0, batch_size or buffer_size

    def draw() -> Rows:
        nonlocal held
        sizes = np.cumsum([pool.size for pool in pools.values()])
        kind, pool = list(pools.items())[sizes.searchsorted(random.integers(held), side="right")]
        rows = pool.draw(taken := min(size, pool.size), random)
        held -= taken
        if not pool.size:
            del pools[kind]
        return rows

    for rows in parts:
        if (kind := kind_of(rows)) not in pools:
            pools[kind] = _Pool(rows, buffer_size)
            size = batch_size or max(min(size, _DRAW_BYTES * count(rows) // max(nbytes(rows), 1)), 1)
        pools[kind].add(rows)
        held += count(rows)
        while held >= buffer_size + size:
            yield draw()
    while held:
        yield draw()


def shuffled_episodes(episodes: Iterable[Rows], buffer_size: int, random: np.random.Generator) -> Iterator[Rows]:
    """Every episode once, drawn from those that hold about `buffer_size` steps."""
    waiting: list[Rows] = []
    held = 0
    for episode in episodes:
        waiting.append(nest.copy(episode))  # A view would keep all the rows that were read with it.
        held += count(episode)
        while held > buffer_size:
            place = random.integers(len(waiting))
            waiting[place], waiting[-1] = waiting[-1], waiting[place]
            held -= count(waiting[-1])
            yield waiting.pop()
    yield from (waiting[place] for place in random.permutation(len(waiting)))
