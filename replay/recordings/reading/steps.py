"""The steps in stored files, whatever their format."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np

from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import MissingExtraError, StorageError
from headrace.core.nest import Nest
from headrace.replay.recordings.header import Header, restore
from headrace.replay.recordings.jsonl.reader import FORMATS, JsonReader
from headrace.replay.recordings.parquet.reader import ParquetReader
from headrace.replay.recordings.projection import ADDED_RUN_ID, Projection
from headrace.replay.recordings.reading.files import StoredFile
from headrace.replay.recordings.reading.partitions import Partition
from headrace.replay.recordings.reading.shuffling import Interleaving, RowStream, interleaved
from headrace.replay.recordings.reading.unpacking import as_seekable, as_stream, is_parquet
from headrace.replay.recordings.rows import RUN_ID, Rows

_RUN_FOLDER = re.compile(r"([^/]+)/worker-\d+/[^/]+$")


class _FileReader(Protocol):
    header: Header | None
    num_groups: int

    def read_group(self, index: int) -> RowStream: ...


def read_files(files: Sequence[StoredFile], projection: Projection) -> RowStream:
    """File after file."""
    for file in files:
        yield from read_file(file, projection)


def read_files_interleaved(
    files: Sequence[StoredFile], projection: Projection, interleaving: Interleaving, within_files: bool
) -> RowStream:
    """The files in a random order, and several by turns. `within_files` does the same with each one's row groups."""
    # With few files, several row groups of each are open, so that about `width` are decoded at any time.
    inner = interleaving._replace(width=max(interleaving.width // max(len(files), 1), 1)) if within_files else None
    order = interleaving.random.permutation(len(files))
    return interleaved(
        (read_file(files[index], projection, inner, is_interleaved=True) for index in order), interleaving
    )


def read_file(
    file: StoredFile,
    projection: Projection,
    interleaving: Interleaving | None = None,
    is_interleaved: bool = False,
    note_header: Callable[[Header | None, Rows], None] | None = None,
) -> RowStream:
    """The chosen columns that the file has, and perhaps others. Any failure is a StorageError that names the file.

    `is_interleaved` says that other files or row groups are open too, so this one should hold little memory.
    """
    projection = projection._replace(in_path=frozenset(file.partitions))
    try:
        with ExitStack() as stack:
            reader: _FileReader
            if is_parquet(file):
                source = stack.enter_context(as_seekable(file, may_use_memory=not is_interleaved))
                reader = ParquetReader(source, projection, is_interleaved)
            else:
                reader = JsonReader(partial(as_stream, file), projection)
            order = (
                interleaving.random.permutation(reader.num_groups).tolist()
                if interleaving
                else range(reader.num_groups)
            )
            groups = (stack.enter_context(closing(reader.read_group(index))) for index in order)
            from_path = _named_by_path(file, projection)
            for rows in interleaved(groups, interleaving) if interleaving else chain.from_iterable(groups):
                if projection.required:
                    _check_columns(file, projection, [*rows, *from_path])
                batch = SampleBatch(rows)  # SampleBatch checks that the columns are equally long.
                if not batch.count:
                    continue
                rows = dict(batch)
                for name, partition in from_path.items():
                    if name not in rows:
                        rows[name] = _column(name, partition, reader.header, batch.count)
                if note_header:
                    note_header(reader.header, rows)
                yield rows
    except (MissingExtraError, Warning):
        raise
    except UnicodeDecodeError as error:
        raise StorageError(f"Cannot read {file.name}: {error}. {FORMATS}.") from error
    except KeyError as error:
        raise StorageError(f"Cannot read {file.name}: a record lacks {error}.") from error
    except Exception as error:  # Damaged bytes can make a decoder raise nearly anything.
        raise StorageError(f"Cannot read {file.name}: {str(error).rstrip('.') or type(error).__name__}.") from error


def _check_columns(file: StoredFile, projection: Projection, found: Collection[str]) -> None:
    lacking = sorted((projection.names or set()) - {RUN_ID if name == ADDED_RUN_ID else name for name in found})
    if lacking:
        with closing(read_file(file, Projection())) as steps:
            known = sorted(next(steps, {}))
        raise StorageError(f"columns names {lacking}, which it lacks or holds as null. It has {known}")


def _column(name: str, partition: Partition, header: Header | None, size: int) -> Nest:
    if name == ADDED_RUN_ID:
        return np.broadcast_to(np.array(partition.text), size)
    if header and name in header.columns:  # The header has the column's recorded dtype.
        spec = header.columns[name]
        is_text = spec.dtypes[0].kind in "SU"
        return restore(name, spec, np.full(size, partition.text if is_text else partition.value))
    return np.full(size, partition.text if name == "module_id" else partition.value)


def _named_by_path(file: StoredFile, projection: Projection) -> dict[str, Partition]:
    """The columns that a file's path gives: its run, which version 1 may have nowhere else, and its partitions."""
    found = {}
    run = _RUN_FOLDER.search(file.name)
    if run:
        found[ADDED_RUN_ID] = Partition(run[1], run[1])
    found |= {ADDED_RUN_ID if name == RUN_ID else name: partition for name, partition in file.partitions.items()}
    return {name: partition for name, partition in found.items() if name != ADDED_RUN_ID or projection.needs_run}
