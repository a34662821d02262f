"""Gathers steps into episodes, in whatever order they come, in bounded memory."""

import sqlite3
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from headrace.core.errors import StorageError
from headrace.replay.recordings.choice import STAMP
from headrace.replay.recordings.episodes.joiner import MOST_OPEN_EPISODES, split_runs
from headrace.replay.recordings.reading.chains import AmbiguousError, Chain, Clock, Piece, chains_of
from headrace.replay.recordings.reading.piece_store import PieceStore, Records
from headrace.replay.recordings.rows import (
    AGENT_INDEX,
    IDS,
    LIFE,
    RUN_ID,
    Rows,
    count,
    is_flat,
    kind_of,
    nbytes,
    obs_checksum,
    pieces_of,
    take,
)

MISSING_STEPS = (
    "Some episodes lack steps: rows were filtered out, only some of a run's files are read, or rows are out of order "
    "and have no eps_id and t to sort them by."
)
_MOST_PART_BYTES = 256 << 20
_MOST_HELD_BYTES = 256 << 20
_MOST_BYTES_AT_ONCE = 128 << 20


class EpisodePart(NamedTuple):
    rows: Rows
    """Consecutive steps."""
    lacks_steps: bool
    """Whether the episode had steps before these that the recording lacks, or that came out of order for good."""
    continues: bool = False
    """Whether these follow the part before, which was cut off for its size."""


def clock_of(rows: Rows) -> Clock:
    has_t = is_flat(rows, "t") and rows["t"].dtype.kind in "iuf"
    return Clock(is_flat(rows, "eps_id"), has_t, is_flat(rows, AGENT_INDEX))


def gathered(
    batches: Iterable[Rows], keep: Callable[[Rows], Rows], *, whole: bool = False, may_be_endless: bool = False
) -> Generator[EpisodePart, None, None]:
    """Every step once, with the columns that `keep` returns, and each episode's in the order of `t`.

    An episode comes as soon as it has ended, if its steps came in order. All others come after the last batch; with
    `may_be_endless`, as soon as too much is held. Unless `whole`, a long one is cut into parts.
    """
    try:
        with closing(PieceStore()) as store:
            gatherer = _Gatherer(store, keep, whole, may_be_endless)
            for rows in batches:
                for some in pieces_of(rows, max(_MOST_BYTES_AT_ONCE * count(rows) // max(nbytes(rows), 1), 1)):
                    yield from gatherer.add(some)
            while key := store.oldest_key():
                yield from gatherer.release(key)
    except sqlite3.OperationalError as error:
        raise StorageError(f"Unfinished episodes could not be kept in a temporary file (TMPDIR): {error}.") from error


class _Gatherer:
    def __init__(self, store: PieceStore, keep: Callable[[Rows], Rows], whole: bool, may_be_endless: bool) -> None:
        self._store, self._keep, self._whole, self._may_be_endless = store, keep, whole, may_be_endless
        self._kinds: dict[tuple[Clock, Hashable], int] = {}
        self._raw_bytes: dict[str, int] = {}
        """By key, and only if the batches may be endless."""

    def add(self, rows: Rows) -> Iterator[EpisodePart]:
        clock = clock_of(rows)
        names = [name for name in (*IDS, AGENT_INDEX) if is_flat(rows, name)]
        scope_names = [name for name in (RUN_ID, STAMP) if is_flat(rows, name)][:1]
        if is_flat(rows, LIFE):
            scope_names.append(LIFE)
        all_names = [*scope_names, *names]
        rows, runs = split_runs(_sorted(rows, all_names) if clock.can_sort else rows, all_names)
        kept, t = self._keep(rows), rows["t"].astype(np.int64).tolist() if clock.has_t else None
        records, kind = Records(kept), self._kinds.setdefault((clock, kind_of(kept)), len(self._kinds))
        for all_ids, span, ended in runs:
            start, stop = (t[span.start], t[span.stop - 1] + 1) if t else (0, 0)
            run = " ".join(map(str, all_ids[: len(scope_names)]))
            ids = all_ids[len(scope_names) :]
            key = f"{kind} {dict(zip(names, ids, strict=True))}"
            if ended and start <= 0 and (clock.can_sort or not any(self._store.newest_first(key))):
                yield EpisodePart(take(kept, span), lacks_steps=False)
                continue
            head = obs_checksum(rows, "obs", span.start)
            tail = obs_checksum(rows, "new_obs", span.stop - 1)
            size = records.row_bytes * (span.stop - span.start)
            self._store.put(key, Piece(0, run, start, stop, ended, head, tail, size), records, span)
            if ended:
                yield from self._finish(key, run, clock) if clock.can_sort else self.release(key)
            if self._may_be_endless:
                yield from self._make_room(key, size)

    def _finish(self, key: str, run: str, clock: Clock) -> Iterator[EpisodePart]:
        """The episode that has just ended, if its pieces came in order and none is missing."""
        chain: Chain = []
        for piece in (piece for piece in self._store.newest_first(key) if piece.run == run):
            if chain and not clock.follows(piece, chain[-1]):
                break
            chain.append(piece)
            if piece.start <= 0:
                break
        return self._parts(chain[::-1], lacks_steps=False) if chain[-1].start <= 0 else iter(())

    def _make_room(self, key: str, size: int) -> Iterator[EpisodePart]:
        self._raw_bytes[key] = self._raw_bytes.get(key, 0) + size
        if not any(self._store.newest_first(key)):
            del self._raw_bytes[key]
        elif self._raw_bytes[key] > _MOST_PART_BYTES:
            yield from self.release(key)
        while self._store.nbytes > _MOST_HELD_BYTES or len(self._raw_bytes) > MOST_OPEN_EPISODES:
            yield from self.release(next(iter(self._raw_bytes)))

    def release(self, key: str) -> Iterator[EpisodePart]:
        """All that is held under the key."""
        self._raw_bytes.pop(key, None)
        kind, _, ids = key.partition(" ")
        clock, pieces = list(self._kinds)[int(kind)][0], list(self._store.newest_first(key))[::-1]
        try:
            for chain, lacks_steps in chains_of(pieces, clock, may_guess=self._may_be_endless):
                yield from self._parts(chain, lacks_steps)
        except AmbiguousError:
            raise StorageError(
                f"Several steps have the same t in the episode {ids}, and they are out of order, so nothing tells "
                "which belong together. Rows were repeated, runs were joined without a run_id for each, or an agent "
                f"respawned and the rows lack the column {LIFE!r}: read the files as they were recorded."
            ) from None

    def _parts(self, chain: Chain, lacks_steps: bool) -> Iterator[EpisodePart]:
        first = size = 0
        for stop, piece in enumerate(chain, 1):
            size += piece.raw_bytes
            if stop == len(chain) or (size > _MOST_PART_BYTES and not self._whole):
                yield EpisodePart(self._store.take(chain[first:stop]), lacks_steps and not first, continues=first > 0)
                first, size = stop, 0


def _sorted(rows: Rows, id_names: Sequence[str]) -> Rows:
    """By episode and `t`, if that mends their order. Otherwise each step would be a piece of its own."""
    t, ids = rows["t"], [column for name in id_names if ((column := rows[name]) != column[0]).any()]
    order, same_episode = np.lexsort([t, *ids[::-1]]), np.ones(len(t) - 1, bool)
    for column in ids:
        same_episode &= column[order[1:]] == column[order[:-1]]
    repeats, out_of_order = (t[order[1:]] == t[order[:-1]])[same_episode], (np.diff(order) < 0)[same_episode]
    return take(rows, order) if out_of_order.any() and not repeats.any() else rows
