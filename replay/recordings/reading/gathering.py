"""Gathers steps into episodes, in whatever order they come, in bounded memory."""

import sqlite3
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from headrace.core.errors import StorageError
from headrace.replay.recordings.episodes.joiner import MOST_OPEN_EPISODES, split_by_episode
from headrace.replay.recordings.projection import ADDED_RUN_ID
from headrace.replay.recordings.reading.chains import AmbiguousError, Chain, Ordering, Segment, chains_of
from headrace.replay.recordings.reading.segment_store import Records, SegmentStore
from headrace.replay.recordings.rows import (
    AGENT_INDEX,
    IDS,
    LIFE,
    RUN_ID,
    Rows,
    is_flat,
    kind_of,
    obs_checksum,
    rows_within,
    slices_of,
    take,
)

MISSING_STEPS = (
    "Some episodes lack steps: rows were filtered out, only some of a run's files are read, or rows are out of order "
    "and have no eps_id and t to sort them by."
)
_MOST_PART_BYTES = 256 << 20
_MOST_BUFFERED_BYTES = 256 << 20
_MOST_BYTES_AT_ONCE = 128 << 20


class EpisodePart(NamedTuple):
    rows: Rows
    """Consecutive steps."""
    lacks_steps: bool
    """Whether the episode had steps before these that the recording lacks, or that cannot be put in order."""
    continues: bool = False
    """Whether these follow the part before, which was cut off for its size."""


def ordering_of(rows: Rows) -> Ordering:
    has_t = is_flat(rows, "t") and rows["t"].dtype.kind in "iuf"
    return Ordering(is_flat(rows, "eps_id"), has_t, is_flat(rows, AGENT_INDEX))


def gathered(
    batches: Iterable[Rows], keep: Callable[[Rows], Rows], *, whole: bool = False, may_be_endless: bool = False
) -> Generator[EpisodePart, None, None]:
    """Every step once, with the columns that `keep` returns, and each episode's in the order of `t`.

    An episode comes as soon as it has ended, if its steps came in order. All others come after the last batch; with
    `may_be_endless`, as soon as too much is held. Unless `whole`, a long one is cut into parts.
    """
    try:
        with closing(SegmentStore()) as store:
            gatherer = _Gatherer(store, keep, whole, may_be_endless)
            for rows in batches:
                for some in slices_of(rows, rows_within(_MOST_BYTES_AT_ONCE, rows)):
                    yield from gatherer.add(some)
            while key := store.oldest_key():
                yield from gatherer.release(key)
    except sqlite3.OperationalError as error:
        raise StorageError(f"Unfinished episodes could not be kept in a temporary file (TMPDIR): {error}.") from error


class _Gatherer:
    def __init__(self, store: SegmentStore, keep: Callable[[Rows], Rows], whole: bool, may_be_endless: bool) -> None:
        self._store = store
        self._keep = keep
        self._whole = whole
        self._may_be_endless = may_be_endless
        self._kinds: dict[tuple[Ordering, Hashable], int] = {}
        """A number for each kind of rows. Those of different kinds are never one episode."""
        self._raw_bytes: dict[str, int] = {}
        """The size of each unfinished episode, oldest first. It is kept only if the batches may be endless."""

    def add(self, rows: Rows) -> Iterator[EpisodePart]:
        ordering = ordering_of(rows)
        id_names = [name for name in (*IDS, AGENT_INDEX) if is_flat(rows, name)]
        scope_names = [name for name in (RUN_ID, ADDED_RUN_ID) if is_flat(rows, name)][:1]
        if is_flat(rows, LIFE):
            scope_names.append(LIFE)
        if ordering.can_sort:
            rows = _sorted(rows, scope_names + id_names)
        rows, spans = split_by_episode(rows, scope_names + id_names)
        kept = self._keep(rows)
        records = Records(kept)
        kind = self._kinds.setdefault((ordering, kind_of(kept)), len(self._kinds))
        t = rows["t"].astype(np.int64).tolist() if ordering.has_t else None
        for values, span, ended in spans:
            scope = " ".join(map(str, values[: len(scope_names)]))
            ids = dict(zip(id_names, values[len(scope_names) :], strict=True))
            key = f"{kind} {ids}"
            start = t[span.start] if t else 0
            stop = t[span.stop - 1] + 1 if t else 0
            is_whole = ended and start <= 0 and (ordering.can_sort or not any(self._store.newest_first(key)))
            if is_whole:
                yield EpisodePart(take(kept, span), lacks_steps=False)
                continue
            first_obs = obs_checksum(rows, "obs", span.start)
            last_obs = obs_checksum(rows, "new_obs", span.stop - 1)
            size = records.row_bytes * (span.stop - span.start)
            self._store.put(key, Segment(0, scope, start, stop, ended, first_obs, last_obs, size), records, span)
            if ended:
                yield from self._finish(key, scope, ordering) if ordering.can_sort else self.release(key)
            if self._may_be_endless:
                yield from self._make_room(key, size)

    def _finish(self, key: str, scope: str, ordering: Ordering) -> Iterator[EpisodePart]:
        """The episode that has just ended, if its segments came in order and none is missing."""
        chain: Chain = []
        for segment in (segment for segment in self._store.newest_first(key) if segment.scope == scope):
            if chain and not ordering.follows(segment, chain[-1]):
                break
            chain.append(segment)
            if segment.start <= 0:
                break
        return self._parts(chain[::-1], lacks_steps=False) if chain[-1].start <= 0 else iter(())

    def _make_room(self, key: str, size: int) -> Iterator[EpisodePart]:
        self._raw_bytes[key] = self._raw_bytes.get(key, 0) + size
        if not any(self._store.newest_first(key)):
            del self._raw_bytes[key]
        elif self._raw_bytes[key] > _MOST_PART_BYTES:
            yield from self.release(key)
        while self._store.nbytes > _MOST_BUFFERED_BYTES or len(self._raw_bytes) > MOST_OPEN_EPISODES:
            yield from self.release(next(iter(self._raw_bytes)))

    def release(self, key: str) -> Iterator[EpisodePart]:
        """Gives out all the steps that are held under the key."""
        self._raw_bytes.pop(key, None)
        kind, _, ids = key.partition(" ")
        ordering = list(self._kinds)[int(kind)][0]
        segments = list(self._store.newest_first(key))[::-1]
        try:
            for chain, lacks_steps in chains_of(segments, ordering, may_guess=self._may_be_endless):
                yield from self._parts(chain, lacks_steps)
        except AmbiguousError:
            raise StorageError(
                f"Several steps have the same t in the episode {ids}, and they are out of order, so nothing tells "
                "which belong together. Rows were repeated, runs were joined without a run_id for each, or an agent "
                f"respawned and the rows lack the column {LIFE!r}: read the files as they were recorded."
            ) from None

    def _parts(self, chain: Chain, lacks_steps: bool) -> Iterator[EpisodePart]:
        first = 0
        size = 0
        for stop, segment in enumerate(chain, 1):
            size += segment.raw_bytes
            if stop == len(chain) or (size > _MOST_PART_BYTES and not self._whole):
                yield EpisodePart(self._store.take(chain[first:stop]), lacks_steps and not first, continues=first > 0)
                first = stop
                size = 0


def _sorted(rows: Rows, id_names: Sequence[str]) -> Rows:
    """The rows by episode and `t`, if they are out of order. Otherwise each step would be a segment of its own."""
    t = rows["t"]
    ids = [rows[name] for name in id_names if (rows[name] != rows[name][0]).any()]
    order = np.lexsort([t, *ids[::-1]])
    same_episode = np.ones(len(t) - 1, bool)
    for column in ids:
        same_episode &= column[order[1:]] == column[order[:-1]]
    # Where a `t` repeats, only the order in which the rows came can tell their episodes apart.
    repeats = (t[order[1:]] == t[order[:-1]])[same_episode]
    out_of_order = (np.diff(order) < 0)[same_episode]
    return take(rows, order) if out_of_order.any() and not repeats.any() else rows
