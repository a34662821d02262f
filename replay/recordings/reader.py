"""Streams a recording back as batches."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from headrace.core.batch.columns import END_FLAGS
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.checks import flag, whole_number
from headrace.core.errors import OptionError, OptionTypeError, StorageError
from headrace.replay.recordings.location import Filesystem
from headrace.replay.recordings.projection import ADDED_RUN_ID, Projection
from headrace.replay.recordings.reading.files import Locations, StoredFile, find_files
from headrace.replay.recordings.reading.gathering import MISSING_STEPS, gathered, ordering_of
from headrace.replay.recordings.reading.shuffling import (
    Interleaving,
    RowStream,
    in_batches_of,
    shuffled_episodes,
    shuffled_steps,
)
from headrace.replay.recordings.reading.steps import read_file, read_files, read_files_interleaved
from headrace.replay.recordings.rows import LIFE, Rows

_READ_AT_ONCE = 8
_TURNS_IN_A_BUFFER = 64
_FEWEST_ROWS_A_TURN = 16
_ALL_ROWS = 1 << 62
_EPISODE_MARKS = ["eps_id", "t", *END_FLAGS]


def read_recording(
    path: Locations,
    *,
    columns: Iterable[str] | None = None,
    batch_size: int | None = None,
    shuffle_buffer: int = 0,
    by_episode: bool = False,
    seed: int | None = None,
    filesystem: "Filesystem | None" = None,
    filesystem_kwargs: Mapping[str, object] | None = None,
) -> Generator[SampleBatch, None, None]:
    """Yields every step of a recording once, as flat, writable batches. It needs the extra `offline`, and no Ray.

    It reads Headrace's Parquet and JSON Lines, also zipped or saved again by another tool, and RLlib's files. By
    default files come in the order of their paths, a few megabytes or one episode at a time. It holds the shuffle
    buffer and up to 8 open files, however many there are. To free those before the end, call the result's `close()`.

    Args:
        path: A file, a folder, a URI, or a list of them. A file that two of them cover comes once.
        columns: The columns to give, in this order. By default all that were recorded, but for `run_id`.
        batch_size: The steps in each batch but the last. Steps whose columns or shapes differ never share a batch,
            so each such kind has a last one.
        shuffle_buffer: If above 0, several files are read at once, in a random order, and steps or episodes are drawn
            at random from a buffer of this many steps.
        by_episode: Whether each batch is one agent's episode in the order of `t`, however the rows were sorted.
            Unfinished ones come last, and one that lacks steps comes in its consecutive parts, with a warning. It
            excludes `batch_size`.
        seed: The same seed gives the same order. Without one, each call has its own.
        filesystem: "s3", "gcs", "abs", or a pyarrow or fsspec filesystem. By default the URI's scheme decides.
        filesystem_kwargs: For the constructor of a filesystem that is given by a name or a scheme.

    Raises:
        OptionError: At the call, if an option cannot be used.
        StorageError: At the call, if a path does not exist. While reading, if a file is damaged, lacks one of
            `columns`, or holds null where a value belongs.
    """
    names = _column_names(columns)
    buffer_size = whole_number("shuffle_buffer", shuffle_buffer, 0)
    size = None if batch_size is None else whole_number("batch_size", batch_size)
    if flag("by_episode", by_episode) and size:
        raise OptionError("With by_episode each batch is one episode, so it cannot have a batch_size too.")
    random = np.random.default_rng(None if seed is None else whole_number("seed", seed, 0))
    files = find_files(path, filesystem, filesystem_kwargs)
    projection = Projection(
        None if names is None else frozenset(names), for_episodes=by_episode, required=names is not None
    )
    return _batches(files, projection, names, size, buffer_size, random)


def _column_names(columns: object) -> list[str] | None:
    if columns is None:
        return None
    names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [None]
    if not all(isinstance(name, str) for name in names):
        raise OptionTypeError(f"columns must be a list of column names, not {columns!r}.")
    if not names:
        raise OptionError("columns is empty. Name at least one, or pass None for all.")
    return list(map(str, names))


def _batches(
    files: Sequence[StoredFile],
    projection: Projection,
    names: Sequence[str] | None,
    batch_size: int | None,
    buffer_size: int,
    random: np.random.Generator,
) -> Generator[SampleBatch, None, None]:
    keep = partial(_chosen, names)
    with closing(_steps(files, projection, buffer_size, random)) as steps:
        parts: Iterator[Rows] = _episodes(steps, keep) if projection.for_episodes else map(keep, steps)
        if buffer_size and projection.for_episodes:
            parts = shuffled_episodes(parts, buffer_size, random)
        elif buffer_size:
            parts = shuffled_steps(parts, buffer_size, batch_size, random)
        yield from map(SampleBatch, in_batches_of(batch_size, parts) if batch_size else parts)


def _steps(
    files: Sequence[StoredFile], projection: Projection, buffer_size: int, random: np.random.Generator
) -> RowStream:
    if buffer_size and not projection.for_episodes:
        turn = max(buffer_size // _TURNS_IN_A_BUFFER, _FEWEST_ROWS_A_TURN)
        return read_files_interleaved(files, projection, Interleaving(random, _READ_AT_ONCE, turn), within_files=True)
    if buffer_size and len(files) > 1 and _can_be_sorted(files[0], projection):
        return read_files_interleaved(
            files, projection, Interleaving(random, _READ_AT_ONCE, _ALL_ROWS), within_files=False
        )
    return read_files(files, projection)


def _can_be_sorted(file: StoredFile, projection: Projection) -> bool:
    """Whether its rows have `eps_id` and `t`. Without them, files must be read in order to join an episode."""
    with closing(read_file(file, projection)) as steps:
        return ordering_of(next(steps, {})).can_sort


def _chosen(names: Sequence[str] | None, rows: Rows) -> Rows:
    if names is None:
        return {name: value for name, value in rows.items() if name not in (ADDED_RUN_ID, LIFE)}
    return {name: rows[name] if name in rows else np.array(rows[ADDED_RUN_ID]) for name in names}


def _episodes(steps: Iterable[Rows], keep: Callable[[Rows], Rows]) -> Iterator[Rows]:
    warned = False
    for episode in gathered(map(_with_episode_marks, steps), keep, whole=True):
        if episode.lacks_steps and not warned:
            warned = True
            warnings.warn(f"{MISSING_STEPS} Each stretch of consecutive steps comes as a batch.", stacklevel=3)
        yield episode.rows


def _with_episode_marks(rows: Rows) -> Rows:
    if rows.keys().isdisjoint(_EPISODE_MARKS):
        raise StorageError(
            f"The recording has none of {_EPISODE_MARKS}, so nothing tells its episodes apart. "
            "Read it without by_episode."
        )
    return rows
